"""AdamW that can leave untouched rows alone, and the schedules of its rate."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

WARM_UP_STEPS = 50


class RowAdamW(torch.optim.Optimizer):
    """In a group marked `by_row`, only rows with a gradient move, so a step's cost does not grow with the table.

    The gradient may be sparse (one device) or dense (DDP); the update is the same.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "by_row": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            updates = []
            touched: list[tuple[Tensor, Tensor, Tensor]] = []
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
                    state["step"] = weight.new_zeros((), dtype=torch.float32)
                tensors, grad = [weight, state["mean"], state["square"]], weight.grad
                if group["by_row"]:
                    rows, grad = _touched_rows(grad)
                    whole, tensors = tensors, [tensor.index_select(0, rows) for tensor in tensors]
                    touched.extend((table, rows, part) for table, part in zip(whole, tensors, strict=True))
                updates.append((*tensors, grad.contiguous(), state["step"].to(weight.device)))
                state["step"] = updates[-1][-1]
            if updates:
                weights, means, squares, grads, steps = map(list, zip(*updates, strict=True))
                settings = {"lr": group["lr"], "weight_decay": group["weight_decay"], "beta1": 0.9, "beta2": 0.999}
                adamw(
                    weights,
                    grads,
                    means,
                    squares,
                    [],
                    steps,
                    fused=True,
                    amsgrad=False,
                    eps=1e-8,
                    maximize=False,
                    **settings,
                )
            for table, rows, part in touched:
                table.index_copy_(0, rows, part)
        return loss


def _touched_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    if grad.is_sparse:
        rows, inverse = grad._indices()[0].unique(return_inverse=True)
        grad = grad._values().new_zeros(len(rows), grad.shape[1]).index_add_(0, inverse, grad._values())
        moving = grad.abs().amax(dim=1).nonzero()[:, 0]
        return rows[moving], grad.index_select(0, moving)
    rows = grad.abs().amax(dim=1).nonzero()[:, 0]
    return rows, grad.index_select(0, rows)


def rate_factor(schedule: str, step: int, total: int) -> float:
    """The share of the full learning rate at this step."""
    done = step / total
    if schedule == "one_cycle":
        angle = 1 - done / 0.1 if done < 0.1 else (done - 0.1) / 0.9
        return max((1 + math.cos(math.pi * angle)) / 2, 1e-3 * (done < 0.1))
    warm_up = min(1, (step + 1) / WARM_UP_STEPS)
    if schedule == "linear":
        return warm_up * min(1, (1 - done) / 0.6)
    if schedule == "steps":  # two fifths at the full rate, then a tenth of the last rate for each fifth
        return warm_up * 0.1 ** max(0, int(done * 5) - 1)
    return warm_up
