"""Training steps as CUDA graphs. A step is hundreds of tiny kernels, which take longer to launch than to run."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from datamodules.sequences import Step

MOST_GRAPHS = 64


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor


class _Loss(nn.Module):
    """`functional_call` can call nothing but `forward`."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, step: Step) -> Tensor:
        return self.network.loss(step)


class Replayer:
    """`network.loss`, with one graph for each shape of step, holding both the forward and the backward pass.

    To autograd a replay is a single operation, so DDP and the optimiser work as ever. A shape's first step runs
    as usual, which is the warm-up that a capture needs, without any step taken twice.
    """

    def __init__(self, network: nn.Module) -> None:
        self.loss = _Loss(network)
        self.weights = {name: weight for name, weight in self.loss.named_parameters() if weight.requires_grad}
        self.grads = [torch.empty_like(weight) for weight in self.weights.values()]
        self.graphs: dict[tuple[torch.Size, ...], _Graph | None] = {}
        self.pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def shapes(step: Step) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in _tensors(step))

    def __call__(self, step: Step) -> Tensor:
        shapes = self.shapes(step)
        if shapes not in self.graphs:
            if len(self.graphs) < MOST_GRAPHS and len(step.targets):
                self.graphs[shapes] = None
            return self.loss(step)
        graph = self.graphs[shapes] = self.graphs[shapes] or self._capture(step)
        torch._foreach_copy_(graph.inputs, _tensors(step))
        graph.graph.replay()
        return _Replayed.apply(graph.loss, self.grads, *self.weights.values())

    def _capture(self, step: Step) -> _Graph:
        # New leaves on the same memory: DDP ties the weights' own gradient nodes to a stream that is not captured.
        leaves = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            with torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled(), False):
                loss = torch.func.functional_call(self.loss, leaves, (step,))
            with torch.autocast("cuda", enabled=False):
                torch._foreach_copy_(self.grads, torch.autograd.grad(loss, list(leaves.values())))
        return _Graph(graph, _tensors(step), loss.detach())


def _tensors(step: Step) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(step) if isinstance(leaf, Tensor)]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.grads, scale)
