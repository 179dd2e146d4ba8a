"""Softmax cross-entropy that never holds a targets x catalogue matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.networks.cpu_layers import compute_type, linear

CELLS_ON_CPU, CELLS_ON_GPU = 2**22, 2**27
MIN_ROWS = 128
LEFT_OUT = -1e4
"""A logit that takes no share of a softmax."""

Observer = Callable[[Tensor], None]


def softmax_loss(
    sessions: Tensor,
    vectors: Tensor,
    biases: Tensor | None,
    target_logits: Tensor,
    columns: Tensor,
    barred: Tensor,
    observe: Observer | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed loss, and each target's probability (detached).

    The logits are `sessions @ vectors.T + biases`, with `target_logits` written into each row at `columns`.
    Each row's other columns in `barred` are left out of its softmax. `observe` is shown each chunk of probabilities.
    """
    return _SoftmaxLoss.apply(sessions, vectors, biases, target_logits, columns, barred, observe)


class _SoftmaxLoss(torch.autograd.Function):
    """Forms the gradients chunk by chunk during the forward pass, while the probabilities are in the cache."""

    @staticmethod
    def forward(
        ctx: Any,
        sessions: Tensor,
        vectors: Tensor,
        biases: Tensor | None,
        target_logits: Tensor,
        columns: Tensor,
        barred: Tensor,
        observe: Observer | None,
    ) -> tuple[Tensor, Tensor]:
        device, dtype = sessions.device.type, compute_type(vectors)
        session_grads, vector_grads = torch.empty_like(sessions), torch.zeros_like(vectors)
        bias_grads = None if biases is None else torch.zeros_like(biases)
        target_probabilities = vectors.new_empty(len(sessions))
        size = max(MIN_ROWS, (CELLS_ON_CPU if device == "cpu" else CELLS_ON_GPU) // len(vectors))
        with torch.autocast(device, enabled=False):
            sessions, vectors, target_logits = sessions.to(dtype), vectors.to(dtype), target_logits.to(dtype)
            biases = None if biases is None else biases.to(dtype)
            for start in range(0, len(sessions), size):
                rows = slice(start, start + size)
                # Indexing, because `scatter_` copies a whole bf16 tensor on a CPU.
                own = torch.arange(len(columns[rows]), device=columns.device), columns[rows]
                logits = linear(sessions[rows], vectors, biases)
                logits[own[0][:, None], barred[rows]] = LEFT_OUT
                logits[own] = target_logits[rows]
                probabilities = torch.softmax(logits, dim=1, out=logits)
                target_probabilities[rows] = probabilities[own]
                if observe:
                    observe(probabilities)
                probabilities[own] = 0
                session_grads[rows] = linear(probabilities, vectors.T)
                vector_grads += _by_item(probabilities, sessions[rows])
                if bias_grads is not None:
                    bias_grads += probabilities.sum(dim=0)
        ctx.save_for_backward(session_grads, vector_grads, bias_grads, target_probabilities - 1)
        ctx.mark_non_differentiable(target_probabilities)
        return -target_probabilities.clamp_min(1e-37).log().sum(), target_probabilities

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None


def _by_item(probabilities: Tensor, sessions: Tensor) -> Tensor:
    """`probabilities.T @ sessions`, in the order that is quicker for the type."""
    return linear(sessions.T, probabilities.T).T if sessions.dtype == torch.float32 else probabilities.T @ sessions


def top_columns(scores: Tensor, k: int, block: int = 16) -> Tensor:
    """`scores.topk(k).indices`, in no order. The best k lie in the k blocks with the best maxima, which is quicker."""
    n_blocks = scores.shape[1] // block
    if n_blocks <= 2 * k:
        return scores.topk(k, sorted=False).indices
    maxima = scores[:, : n_blocks * block].unflatten(1, (block, n_blocks)).amax(dim=1)
    blocks = maxima.topk(k, sorted=False).indices
    inside = (blocks[:, :, None] + n_blocks * torch.arange(block, device=scores.device)).flatten(1)
    rest = torch.arange(n_blocks * block, scores.shape[1], device=scores.device).expand(len(scores), -1)
    columns = torch.cat([inside, rest], dim=1)
    return columns.gather(1, scores.gather(1, columns).topk(k, sorted=False).indices)
