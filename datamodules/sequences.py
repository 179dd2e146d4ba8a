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
    """The log of each negative's probability of being drawn."""


class _EpochPlan(NamedTuple):
    """An epoch's packed rows, and which of them each step takes."""

    epoch: int
    rows: PackedRows
    batches: list[np.ndarray]


def reversed_copies(events: Events, options: InputOptions) -> Events:
    """The finished sequences backwards, if the options ask for them.

    A copy keeps its sequence's key. It is made after the split, so it stays in the same fold.
    """
    chosen = splitter_of(events).finished & (events.lengths >= 2) & reverses(events, options)
    return events.take(np.flatnonzero(chosen)).reversed()


def _training_windows(events: Events, backwards: Events, options: InputOptions) -> Windows:
    """The windows over the rows of `events` followed by those of `backwards`, shortest first."""
    offsets = np.concatenate([events.offsets, len(events) + backwards.offsets[1:]])
    if options.objective == "masked":
        windows = Windows.tiling(offsets[:-1], offsets[1:], options.max_length + 1)
        windows = windows.take(windows.lengths >= 2)
    else:  # a sequence's first event has no history, so it is no target
        windows = Windows.tiling(offsets[:-1] + 1, offsets[1:], options.max_length)
    if not len(windows.lengths):
        raise UsageError("Too little data: no sequence has two events left to train on.")
    return windows.take(np.argsort(windows.lengths, kind="stable"))


class SequenceDataModule(LightningDataModule):
    """Training batches of packed sequences.

    A batch depends on the seed and the epoch alone: every device makes the same global batch and takes its own rows.
    """

    def __init__(self, events: Events, options: InputOptions, seed: int = 0, repeats: bool = True) -> None:
        super().__init__()
        events = events.take(np.flatnonzero(events.lengths))
        backwards = reversed_copies(events, options)
        self.options = options
        self.seed = seed
        self.events = events
        self.encoder, self.encoded = Encoder.fit(events, backwards, options, repeats)

        self.windows = _training_windows(events, backwards, options)
        self.packing = Packing.of(self.windows.lengths)
        n_slots = int(self.windows.lengths.sum())
        batch_size = options.batch_size or np.clip(n_slots // 128, 256, 4096)
        self.n_steps = int(np.clip(round(n_slots / batch_size), 1, self.packing.n_rows))

        weights = np.sqrt(events.counts[self.encoder.classes[: self.shape.n_trained]])
        self._probabilities = inclusion_probabilities(weights, options.negatives)
        self._cumulative_probabilities = np.cumsum(self._probabilities)
        self._plan: _EpochPlan | None = None

    @property
    def shape(self) -> Shape:
        return self.encoder.shape

    def content(self) -> Tensor:
        """The content vector of each token."""
        parts = [self.events.content[name][self.encoder.classes] for name in sorted(self.events.content)]
        vectors = np.hstack([np.zeros((self.shape.n_classes, 0), np.float32), *parts])
        return torch.from_numpy(np.pad(vectors, ((0, 2), (0, 0))))  # zeros for the rare and the blank token

    def train_dataloader(self) -> DataLoader:
        rank = self.trainer.global_rank if self.trainer else 0
        world = self.trainer.world_size if self.trainer else 1
        steps = _Steps(self, rank, world)
        # Its own generator: the global one would be drawn from at another moment when a run is resumed.
        return DataLoader(steps, sampler=_EpochSampler(self.n_steps), batch_size=None, generator=torch.Generator())

    def step(self, epoch: int, index: int, rank: int = 0, world: int = 1) -> Step:
        """The share that device `rank` of `world` takes of the epoch's batch number `index`."""
        plan = self._plan_for(epoch)
        rows = plan.rows.take(plan.batches[index])
        random = np.random.default_rng([self.seed, epoch, index, 1])
        targets = self.encoded.tokens[rows.events]
        predicted = self._slots_to_predict(rows, targets, random)
        weight = world / max(int(predicted.sum()), 1)

        # A device without a row of its own still takes a step, on a row with nothing to predict.
        has_rows = rank < len(targets)
        own = slice(rank, None, world) if has_rows else slice(1)
        predicted = predicted[own] & has_rows
        batch = make_batch(self.encoder, self.encoded, rows.take(own), predicted)

        dropped = random.random(len(targets)) < USER_DROPOUT
        for name in OPTIONAL.keys() & batch.features.keys():  # so that the network can also do without them
            batch.features[name][torch.from_numpy(dropped[own])] = 0
        own_targets = torch.from_numpy(targets[own][predicted]).long()
        negatives, log_probabilities = self._negatives(random)
        return Step(batch, own_targets, weight, negatives, log_probabilities)

    def _plan_for(self, epoch: int) -> _EpochPlan:
        """Shuffles the rows, and the windows of equal length, so that every epoch has the same number of steps."""
        if self._plan is None or self._plan.epoch != epoch:
            random = np.random.default_rng([self.seed, epoch])
            lengths = self.windows.lengths
            order = np.argsort(lengths + random.random(len(lengths)) / 2)  # noise below 1 only breaks ties
            rows = self.packing.fill(self.windows.take(order))
            batches = np.array_split(random.permutation(self.packing.n_rows), self.n_steps)
            self._plan = _EpochPlan(epoch, rows, batches)
        return self._plan

    def _slots_to_predict(self, rows: PackedRows, targets: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Mask of the slots that count for the loss."""
        predicted = (rows.events != PADDING) & (targets < self.shape.n_trained)
        if self.options.objective == "masked":
            predicted &= self._masks(rows, random)
        # A CPU's bf16 products are compiled for each new size, so about 1% of the targets sit the epoch out.
        slots = np.flatnonzero(predicted)
        left_out = random.choice(slots, _surplus(len(slots)), replace=False)
        predicted.flat[left_out] = False
        return predicted

    def _masks(self, rows: PackedRows, random: np.random.Generator) -> np.ndarray:
        """Masks slots at random: at least one of every window, and never all of it."""
        starts = np.flatnonzero(rows.positions == 0)
        lengths = np.diff(starts, append=rows.positions.size)
        draws = random.random(rows.positions.size)
        lowest = np.repeat(np.minimum.reduceat(draws, starts), lengths)
        highest = np.repeat(np.maximum.reduceat(draws, starts), lengths)
        rate = self.options.mask_rate or (0.2 if self.events.schema.trips else 0.4)
        masks = ((draws < rate) | (draws == lowest)) & (draws != highest)
        return masks.reshape(rows.positions.shape)

    def _negatives(self, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The negatives' tokens and log probabilities.

        It is a systematic sample by the square root of popularity: always as many items, and none twice.
        """
        n_negatives = self.options.negatives if self.shape.sampled else 0
        points = np.arange(n_negatives) + random.random()
        bounds = self._cumulative_probabilities
        tokens = np.searchsorted(bounds[:-1], points[points < bounds[-1]])
        return torch.from_numpy(tokens), torch.from_numpy(np.log(self._probabilities[tokens])).float()


def inclusion_probabilities(weights: np.ndarray, size: int) -> np.ndarray:
    """Probabilities in proportion to the weights that add up to `size`, with none above 1."""
    certain = np.zeros(len(weights), dtype=bool)
    while not certain.all():
        probabilities = np.where(certain, 1, weights * (size - certain.sum()) / weights[~certain].sum())
        if probabilities.max() <= 1:
            return probabilities
        certain |= probabilities >= 1
    return np.ones(len(weights))


def _surplus(count: int) -> int:
    """How much to take from a count so that it has at most six significant bits."""
    return count % 2 ** max(count.bit_length() - 6, 0)


class _Steps(Dataset):
    """One device's steps, indexed by (epoch, step)."""

    def __init__(self, data: SequenceDataModule, rank: int, world: int) -> None:
        self.data = data
        self.rank = rank
        self.world = world

    def __getitem__(self, key: tuple[int, int]) -> Step:
        epoch, index = key
        return self.data.step(epoch, index, self.rank, self.world)


class _EpochSampler(Sampler):
    """Yields (epoch, step). Lightning tells the epoch to a sampler, though not to a batch sampler."""

    def __init__(self, n_steps: int) -> None:
        self.n_steps = n_steps
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.n_steps

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((self.epoch, index) for index in range(self.n_steps))
