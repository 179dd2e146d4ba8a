"""The LightningDataModule of the sequence networks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from datamodules.batches import Batch, make_batch
from datamodules.encoder import OPTIONAL, Encoder, Shape, reverses
from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.layout import splitter_of
from datamodules.network_inputs.options import InputOptions
from datamodules.network_inputs.packing import PADDING, PackedRows, Packing, Windows

USER_DROPOUT = 0.15


class Step(NamedTuple):
    """One device's share of a global batch."""

    batch: Batch
    targets: Tensor
    weight: float
    """Turns this device's summed loss into a value whose mean over devices is the global batch's mean loss."""
    negatives: Tensor
    """The sorted tokens that a sampled softmax compares with. Empty for the exact one."""
    log_probabilities: Tensor
    """The log of each negative's chance of being drawn."""


def reversed_copies(events: Events, options: InputOptions) -> Events:
    """Finished sequences backwards, rows whole. A copy keeps its key, and is made after the split, in its fold."""
    chosen = splitter_of(events).finished & (events.lengths >= 2) & reverses(events, options)
    return events.take(np.flatnonzero(chosen)).reversed()


class SequenceDataModule(LightningDataModule):
    """Batches depend on the seed and the epoch alone: every device makes the same global one and takes its rows."""

    def __init__(self, events: Events, options: InputOptions, seed: int = 0, repeats: bool = True) -> None:
        super().__init__()
        events = events.take(np.flatnonzero(events.lengths))
        backwards = reversed_copies(events, options)
        self.options, self.seed, self.events = options, seed, events
        self.encoder, self.encoded = Encoder.fit(events, backwards, options, repeats)

        offsets = np.concatenate([events.offsets, len(events) + backwards.offsets[1:]])
        if options.objective == "masked":
            windows = Windows.tiling(offsets[:-1], offsets[1:], options.max_length + 1)
            windows = windows.take(windows.lengths >= 2)
        else:
            windows = Windows.tiling(offsets[:-1] + 1, offsets[1:], options.max_length)
        if not len(windows.lengths):
            raise UsageError("Too little data: no sequence has two events left to train on.")
        self.windows = windows.take(np.argsort(windows.lengths, kind="stable"))
        self.layout = Packing.of(self.windows.lengths)
        n_slots = int(windows.lengths.sum())
        batch_size = options.batch_size or np.clip(n_slots // 128, 256, 4096)
        self.n_steps = int(np.clip(round(n_slots / batch_size), 1, self.layout.n_rows))

        weights = np.sqrt(events.counts[self.encoder.classes[: self.shape.n_trained]])
        self._probabilities = inclusion_probabilities(weights, options.negatives)
        self._draws_up_to = np.cumsum(self._probabilities)
        self._plan: tuple[int, PackedRows, list[np.ndarray]] | None = None

    @property
    def shape(self) -> Shape:
        return self.encoder.shape

    def content(self) -> Tensor:
        """The content vector of each token."""
        parts = [self.events.content[name][self.encoder.classes] for name in sorted(self.events.content)]
        vectors = np.hstack([np.zeros((self.shape.n_classes, 0), np.float32), *parts])
        return torch.from_numpy(np.pad(vectors, ((0, 2), (0, 0))))

    def train_dataloader(self) -> DataLoader:
        rank, world = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        steps = _Steps(self, rank, world)
        # Its own generator: the global one would be drawn from at another moment when a run is resumed.
        return DataLoader(steps, sampler=_EpochSampler(self.n_steps), batch_size=None, generator=torch.Generator())

    def step(self, epoch: int, index: int, rank: int = 0, world: int = 1) -> Step:
        all_rows, batches = self._plan_for(epoch)
        rows = PackedRows(all_rows.events[batches[index]], all_rows.positions[batches[index]])
        random = np.random.default_rng([self.seed, epoch, index, 1])
        targets = self.encoded.tokens[rows.events]
        predicted = (rows.events != PADDING) & (targets < self.shape.n_trained)
        if self.options.objective == "masked":
            predicted &= self._masks(rows, random)
        # A CPU's bf16 products are compiled for each new size, so about 1% of the targets sit the epoch out.
        slots = np.flatnonzero(predicted)
        predicted.flat[random.choice(slots, _surplus(len(slots)), replace=False)] = False
        weight = world / max(int(predicted.sum()), 1)
        # A device without a row of its own still takes a step, on a row with nothing to predict.
        own = slice(rank, None, world) if rank < len(targets) else slice(1)
        predicted = predicted[own] & (rank < len(targets))
        batch = make_batch(self.encoder, self.encoded, PackedRows(rows.events[own], rows.positions[own]), predicted)
        dropped = torch.from_numpy((random.random(len(targets)) < USER_DROPOUT)[own])
        for name in OPTIONAL.keys() & batch.features.keys():  # so that the network can also do without them
            batch.features[name][dropped] = 0
        return Step(batch, torch.from_numpy(targets[own][predicted]).long(), weight, *self._negatives(random))

    def _plan_for(self, epoch: int) -> tuple[PackedRows, list[np.ndarray]]:
        """Windows of equal length swap places and rows are shuffled, so every epoch has the same number of steps."""
        if self._plan is None or self._plan[0] != epoch:
            random = np.random.default_rng([self.seed, epoch])
            lengths = self.windows.lengths
            rows = self.layout.fill(self.windows.take(np.argsort(lengths + random.random(len(lengths)) / 2)))
            self._plan = epoch, rows, np.array_split(random.permutation(self.layout.n_rows), self.n_steps)
        return self._plan[1:]

    def _masks(self, rows: PackedRows, random: np.random.Generator) -> np.ndarray:
        """Each slot by chance, but at least one of every window and never all."""
        starts = np.flatnonzero(rows.positions == 0)
        lengths = np.diff(starts, append=rows.positions.size)
        draws = random.random(rows.positions.size)
        lowest, highest = (np.repeat(edge.reduceat(draws, starts), lengths) for edge in (np.minimum, np.maximum))
        rate = self.options.mask_rate or (0.2 if self.events.schema.trips else 0.4)
        masks = ((draws < rate) | (draws == lowest)) & (draws != highest)
        return masks.reshape(rows.positions.shape)

    def _negatives(self, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A systematic sample by the root of popularity: always as many items, and none twice."""
        points = np.arange(self.options.negatives if self.shape.sampled else 0) + random.random()
        tokens = np.searchsorted(self._draws_up_to[:-1], points[points < self._draws_up_to[-1]])
        return torch.from_numpy(tokens), torch.from_numpy(np.log(self._probabilities[tokens])).float()


def inclusion_probabilities(weights: np.ndarray, size: int) -> np.ndarray:
    """Chances in proportion to the weights that add up to `size`, with none above 1."""
    certain = np.zeros(len(weights), dtype=bool)
    while not certain.all():
        probabilities = np.where(certain, 1, weights * (size - certain.sum()) / weights[~certain].sum())
        if probabilities.max() <= 1:
            return probabilities
        certain |= probabilities >= 1
    return np.ones(len(weights))


def _surplus(count: int) -> int:
    """What must go for a count to have at most six significant bits."""
    return count % 2 ** max(count.bit_length() - 6, 0)


class _Steps(Dataset):
    def __init__(self, data: SequenceDataModule, rank: int, world: int) -> None:
        self.data, self.rank, self.world = data, rank, world

    def __getitem__(self, place: tuple[int, int]) -> Step:
        return self.data.step(*place, self.rank, self.world)


class _EpochSampler(Sampler):
    """Yields (epoch, step). Lightning tells the epoch to a sampler, though not to a batch sampler."""

    def __init__(self, n_steps: int) -> None:
        self.n_steps, self.epoch = n_steps, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.n_steps

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((self.epoch, index) for index in range(self.n_steps))
