"""AdamW that can leave untouched rows alone, and the schedules of its rate."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

WARM_UP_STEPS = 50


class _Update(NamedTuple):
    """What AdamW reads and changes for one weight, or for some of its rows."""

    weight: Tensor
    mean: Tensor
    square: Tensor
    grad: Tensor
    step: Tensor


class RowAdamW(torch.optim.Optimizer):
    """AdamW that, in a group marked `by_row`, updates only the rows with a gradient.

    A step's cost then does not grow with the table. The gradient may be sparse (one device) or dense (DDP); the
    update is the same.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "by_row": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        updates = []
        copied_rows: list[tuple[Tensor, Tensor, Tensor]] = []
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self._state_of(weight)
            tensors = [weight, state["mean"], state["square"]]
            grad = weight.grad
            if group["by_row"]:  # update copies of the touched rows, and write them back below
                rows, grad = _touched_rows(grad)
                tables = tensors
                tensors = [table.index_select(0, rows) for table in tables]
                copied_rows.extend((table, rows, part) for table, part in zip(tables, tensors, strict=True))
            values, mean, square = tensors
            updates.append(_Update(values, mean, square, grad.contiguous(), state["step"]))
        if updates:
            _apply_adamw(updates, group["lr"], group["weight_decay"])
        for table, rows, part in copied_rows:
            table.index_copy_(0, rows, part)

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        """A weight's moments and step count, on its device. They start at zero."""
        state = self.state[weight]
        if not state:
            state["mean"] = torch.zeros_like(weight)
            state["square"] = torch.zeros_like(weight)
            state["step"] = weight.new_zeros((), dtype=torch.float32)
        state["step"] = state["step"].to(weight.device)
        return state


def _apply_adamw(updates: list[_Update], lr: float, weight_decay: float) -> None:
    weights, means, squares, grads, steps = map(list, zip(*updates, strict=True))
    adamw(
        weights,
        grads,
        means,
        squares,
        [],
        steps,
        fused=True,
        amsgrad=False,
        beta1=0.9,
        beta2=0.999,
        lr=lr,
        weight_decay=weight_decay,
        eps=1e-8,
        maximize=False,
    )


def _touched_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows whose gradient is not zero, and those rows of the gradient.

    A GPU would stop to tell how many there are, so there some are listed again, with the same gradient.
    """
    rows, grad = _summed_rows(grad)
    is_moving = grad.abs().amax(dim=1) != 0
    if grad.is_cpu:
        places = is_moving.nonzero()[:, 0]
    else:
        places = torch.where(is_moving, torch.arange(len(rows), device=rows.device), is_moving.byte().argmax())
    return rows.index_select(0, places), grad.index_select(0, places)


def _summed_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Some distinct rows with their gradients, which are all of `grad`. Any further entries are zero."""
    if not grad.is_sparse:
        return torch.arange(len(grad), device=grad.device), grad
    rows, values = grad._indices()[0], grad._values()
    if len(rows) >= len(grad):
        return _summed_rows(values.new_zeros(grad.shape).index_add_(0, rows, values))
    if grad.is_cpu:
        listed, places = rows.unique(return_inverse=True)
    else:
        listed = rows.sort().values
        places = torch.searchsorted(listed, rows)  # the first entry of each row
    return listed, values.new_zeros(len(listed), grad.shape[1]).index_add_(0, places, values)


def rate_factor(schedule: str, step: int, total: int) -> float:
    """The share of the full learning rate at this step."""
    done = step / total
    if schedule == "one_cycle":  # half a cosine up over the first tenth, then half a cosine down
        rising = done < 0.1
        angle = 1 - done / 0.1 if rising else (done - 0.1) / 0.9
        lowest = 1e-3 if rising else 0.0
        return max((1 + math.cos(math.pi * angle)) / 2, lowest)
    warm_up = min(1, (step + 1) / WARM_UP_STEPS)
    if schedule == "linear":  # two fifths at the full rate, then straight down to zero
        return warm_up * min(1, (1 - done) / 0.6)
    if schedule == "steps":  # two fifths at the full rate, then a tenth of the last rate for each fifth
        return warm_up * 0.1 ** max(0, int(done * 5) - 1)
    return warm_up
