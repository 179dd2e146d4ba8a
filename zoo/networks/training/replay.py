"""Training steps as CUDA graphs. A step is hundreds of tiny kernels, which take longer to launch than to run."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules.sequences import Step
from zoo.networks.uploads import overwrite, tensors_of

MAX_GRAPHS = 128
MIN_FREE_SHARE = 0.5
"""Of the GPU's memory. A graph keeps its gradients, so none is added once less is free."""

Shapes = tuple[torch.Size, ...]


class _Graph(NamedTuple):
    """A captured forward and backward pass, with the tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor
    grads: tuple[Tensor, ...]


class _Loss(nn.Module):
    """The network's loss as a `forward`, which is all that `functional_call` can call."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, step: Step) -> Tensor:
        return self.network.loss(step)


class Replayer:
    """`network.loss` of uploaded steps, through one graph for each shape of step.

    To autograd a replay is a single operation, so DDP and the optimiser work as ever. A shape's first step runs
    as usual, which is the warm-up that a capture needs, and spares the capture of a shape that never returns.
    """

    def __init__(self, network: nn.Module) -> None:
        self.loss = _Loss(network)
        self.weights = {name: weight for name, weight in self.loss.named_parameters() if weight.requires_grad}
        self.seen: set[Shapes] = set()
        self.graphs: dict[Shapes, _Graph] = {}
        self.has_room = True
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Tensor:
        inputs = tensors_of(step)
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes in self.graphs:
            overwrite(self.graphs[shapes].inputs, inputs)
        elif shapes in self.seen and len(step.targets) and self._has_room():
            self.graphs[shapes] = self._capture(step)
        else:
            self.seen.add(shapes)
            return self.loss(step)
        return _Replay.apply(self.graphs[shapes], *self.weights.values())

    def _has_room(self) -> bool:
        if self.has_room:
            free, total = torch.cuda.mem_get_info()
            self.has_room = len(self.graphs) < MAX_GRAPHS and free >= MIN_FREE_SHARE * total
        return self.has_room

    def _capture(self, step: Step) -> _Graph:
        # New leaves on the same memory: DDP ties the weights' own gradient nodes to a stream that is not captured.
        leaves = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            loss = torch.func.functional_call(self.loss, leaves, (step,))
            with torch.autocast("cuda", enabled=False):
                grads = torch.autograd.grad(loss, list(leaves.values()))
        return _Graph(graph, tensors_of(step), loss.detach(), grads)


class _Replay(torch.autograd.Function):
    """Runs a graph, and hands its gradients to the weights."""

    @staticmethod
    def forward(ctx: Any, captured: _Graph, *weights: Tensor) -> Tensor:
        captured.graph.replay()
        ctx.grads = captured.grads
        return captured.loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        scaled_dense = iter(torch._foreach_mul([grad for grad in ctx.grads if not grad.is_sparse], scale))
        return None, *(_scaled_sparse(grad, scale) if grad.is_sparse else next(scaled_dense) for grad in ctx.grads)


def _scaled_sparse(grad: Tensor, scale: Tensor) -> Tensor:
    """`grad * scale` without merging the duplicate rows, for whose number the host would wait."""
    return torch.sparse_coo_tensor(grad._indices(), grad._values() * scale, grad.shape, check_invariants=False)
