"""The item graph, and the DataModule that turns it into batches of walks."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from datamodules.events import Events
from datamodules.graph.walks import Walker

BACKWARD = 0.8
POPULARITY_CAP = 3.0
NEGATIVES_PER_WALK = 12
NODES_PER_WALK = 32
"""A batch has at most one walk for so many nodes: the updates of a node that recurs in it add up."""


def item_graph(events: Events, weighted: bool, time_scale: float = np.inf) -> Data:
    """Links the items of consecutive events, in both directions.

    A weighted edge i -> j has min(3, ln(1 + count i / count j)) / (1 + gap / time_scale), which leads walks towards
    rare items, and 0.8 of that against the order of the events. Repeated edges add up.
    The events of a step stand in a random order, so they are linked in a random chain, and steps by a random pair.
    """
    edges = torch.empty((2, 0), dtype=torch.long)
    weights = torch.empty(0, dtype=torch.double)
    for piece in events.pieces():
        more_edges, more_weights = _links(piece, events.counts, time_scale)
        edges = torch.cat([edges, torch.from_numpy(more_edges)], dim=1)
        weights = torch.cat([weights, torch.from_numpy(more_weights)])
        edges, weights = coalesce(edges, weights, events.n_items)
    edge_weight = weights if weighted else torch.ones(len(weights))
    return Data(edge_index=edges, edge_weight=edge_weight, num_nodes=events.n_items)


def _links(events: Events, counts: np.ndarray, time_scale: float) -> tuple[np.ndarray, np.ndarray]:
    """An edge each way for every two consecutive events, and their weights. `counts` are of the whole log."""
    # The rows whose next event is in the same sequence and has another item.
    rows = np.flatnonzero((events.positions[1:] > 0) & (events.items[1:] != events.items[:-1]))
    forward = np.stack([events.items[rows], events.items[rows + 1]], dtype=np.int64)
    edges = np.hstack([forward, forward[::-1]])
    source_counts, target_counts = counts[edges]
    closeness = 1 / (1 + (events.times[rows + 1] - events.times[rows]) / time_scale)
    weights = np.log1p(source_counts / target_counts).clip(max=POPULARITY_CAP)
    return edges, weights * np.concatenate([closeness, BACKWARD * closeness])


class WalkData(LightningDataModule):
    """Each epoch, one new walk from every linked node. A batch is walks, and negatives for each of them."""

    def __init__(
        self, graph: Data, length: int = 20, p: float = 1.0, q: float = 1.0, batch_size: int = 256, seed: int = 0
    ) -> None:
        super().__init__()
        sources, targets = graph.edge_index.numpy()
        self.walker = Walker.of(sources, targets, graph.edge_weight.double().numpy(), graph.num_nodes)
        self.nodes = np.flatnonzero(np.diff(self.walker.offsets))
        self.length = length
        self.p = p
        self.q = q
        self.seed = seed
        self.batch_size = min(batch_size, len(self.nodes) // NODES_PER_WALK + 1)

    def visits(self) -> np.ndarray:
        """How often each node is expected in one batch."""
        walks = self.walker.walk(self.nodes, self.length, self.p, self.q, self.seed)
        visits_per_epoch = np.bincount(walks.ravel(), minlength=len(self.walker.offsets) - 1)
        return visits_per_epoch * self.batch_size / len(self.nodes)

    def batches(self, epoch: int, rank: int = 0, world_size: int = 1) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """A rank's share of each of the epoch's batches, which are the same for any number of ranks."""
        random = np.random.default_rng([self.seed, epoch])
        starts = random.permutation(self.nodes)
        seed = int(random.integers(2**62))
        walks = self.walker.walk(starts, self.length, self.p, self.q, seed)
        noise = np.bincount(walks.ravel()) ** 0.75  # word2vec's distribution of negatives
        draws = random.multinomial(len(walks) * NEGATIVES_PER_WALK, noise / noise.sum())
        negatives = random.permutation(np.repeat(np.arange(len(noise)), draws)).reshape(len(walks), -1)
        for start in range(0, len(walks), self.batch_size):
            own = slice(start + rank, start + self.batch_size, world_size)
            yield torch.from_numpy(walks[own]).long(), torch.from_numpy(negatives[own])

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self)


class _Epochs:
    """The batches of whichever epoch the trainer is in."""

    def __init__(self, data: WalkData) -> None:
        self.data = data

    def __len__(self) -> int:
        return math.ceil(len(self.data.nodes) / self.data.batch_size)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        trainer = self.data.trainer
        assert trainer is not None
        yield from self.data.batches(trainer.current_epoch, trainer.global_rank, trainer.world_size)
