"""Softmax cross-entropy that never holds a targets x catalogue matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.networks.cpu_layers import compute_type, linear

CELLS_ON_CPU = 2**22
CELLS_ON_GPU = 2**27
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
    importances: Tensor | None = None,
    observe: Observer | None = None,
) -> tuple[Tensor, Tensor]:
    """The sum of the rows' losses, each times its entry of `importances`, and each target's probability (detached).

    The logits are `sessions @ vectors.T + biases`, with `target_logits` written into each row at `columns`.
    Each row's other columns in `barred` are left out of its softmax. `observe` is shown each chunk of probabilities.
    """
    return _SoftmaxLoss.apply(sessions, vectors, biases, target_logits, columns, barred, importances, observe)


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
        importances: Tensor | None,
        observe: Observer | None,
    ) -> tuple[Tensor, Tensor]:
        device = sessions.device.type
        dtype = compute_type(vectors)
        session_grads = torch.empty_like(sessions)
        vector_grads = torch.zeros_like(vectors)
        bias_grads = None if biases is None else torch.zeros_like(biases)
        target_probabilities = vectors.new_empty(len(sessions))
        max_cells = CELLS_ON_CPU if device == "cpu" else CELLS_ON_GPU
        size = max(MIN_ROWS, max_cells // len(vectors))
        with torch.autocast(device, enabled=False):
            sessions = sessions.to(dtype)
            vectors = vectors.to(dtype)
            target_logits = target_logits.to(dtype)
            biases = None if biases is None else biases.to(dtype)
            left_out = vectors.new_full((), LEFT_OUT)  # a GPU would stop to be sent a plain number
            zero = vectors.new_zeros(())
            for start in range(0, len(sessions), size):
                rows = slice(start, start + size)
                # Indexing, because `scatter_` copies a whole bf16 tensor on a CPU.
                chunk_rows = torch.arange(len(columns[rows]), device=columns.device)
                target_cells = (chunk_rows, columns[rows])
                logits = linear(sessions[rows], vectors, biases)
                logits[chunk_rows[:, None], barred[rows]] = left_out
                logits[target_cells] = target_logits[rows]
                probabilities = torch.softmax(logits, dim=1, out=logits)
                target_probabilities[rows] = probabilities[target_cells]
                if observe:
                    observe(probabilities)
                probabilities[target_cells] = zero
                if importances is not None:
                    probabilities *= importances[rows, None]
                session_grads[rows] = linear(probabilities, vectors.T)
                vector_grads += _vector_gradients(probabilities, sessions[rows])
                if bias_grads is not None:
                    bias_grads += probabilities.sum(dim=0)
        factors = 1 if importances is None else importances
        ctx.save_for_backward(session_grads, vector_grads, bias_grads, (target_probabilities - 1) * factors)
        ctx.mark_non_differentiable(target_probabilities)
        loss = -(target_probabilities.clamp_min(1e-37).log() * factors).sum()
        return loss, target_probabilities

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad * scale for grad in ctx.saved_tensors]
        return *grads, None, None, None, None  # the other arguments have none


def _vector_gradients(probabilities: Tensor, sessions: Tensor) -> Tensor:
    """`probabilities.T @ sessions`, in the order that is quicker for the type."""
    if sessions.dtype == torch.float32:
        return linear(sessions.T, probabilities.T).T
    return probabilities.T @ sessions


def top_columns(scores: Tensor, k: int, block: int = 16) -> Tensor:
    """`scores.topk(k).indices`, in no order. The best k lie in the k blocks with the best maxima, which is quicker."""
    n_blocks = scores.shape[1] // block
    if n_blocks <= 2 * k:
        return scores.topk(k, sorted=False).indices
    # Block b holds the columns b, b + n_blocks, b + 2 * n_blocks and so on. The `rest` are in no block.
    maxima = scores[:, : n_blocks * block].unflatten(1, (block, n_blocks)).amax(dim=1)
    blocks = maxima.topk(k, sorted=False).indices
    inside = (blocks[:, :, None] + n_blocks * torch.arange(block, device=scores.device)).flatten(1)
    rest = torch.arange(n_blocks * block, scores.shape[1], device=scores.device).expand(len(scores), -1)
    columns = torch.cat([inside, rest], dim=1)
    best = scores.gather(1, columns).topk(k, sorted=False).indices
    return columns.gather(1, best)
