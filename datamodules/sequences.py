"""The LightningDataModule of the sequence networks."""

from collections.abc import Iterator
from functools import partial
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
from datamodules.network_inputs.shards import shards_of
from datamodules.network_inputs.step_sets import Drawn, TargetSets
from datamodules.steps import step_heads, step_starts
from datamodules.utils import disk
from datamodules.utils.arrays import spans

USER_DROPOUT = 0.15
REPLAY = 1.0
"""An epoch of an update has so many old slots for each of those in windows with new events."""


class Step(NamedTuple):
    """One device's share of a global batch."""

    batch: Batch
    targets: Tensor
    """A row of tokens for each slot to predict, in the order of a draw. A short one is padded with its first."""
    shares: Tensor
    """Each target's share of its row's loss."""
    importances: Tensor | None
    """The factor on each row's loss. None means 1."""
    weight: float
    """Turns this device's summed loss into a value whose mean over devices is the global batch's mean loss."""
    negatives: Tensor
    """The sorted tokens that a sampled softmax compares with. Empty for the exact one."""
    log_probabilities: Tensor
    """The log of each negative's probability of being drawn."""


class _Targets(NamedTuple):
    """For every slot of some rows, what `Step` and `Batch` hold for those to predict."""

    tokens: np.ndarray
    shares: np.ndarray
    is_goal: np.ndarray
    importances: np.ndarray


class _PackedShard(NamedTuple):
    """A shard's windows with their places in rows, which are the same in every epoch."""

    number: int
    windows: Windows
    is_old: np.ndarray
    """For each window: whether it holds no new event, so that an epoch may leave it out."""
    taken: np.ndarray
    """Which windows an epoch takes, once they are ordered by length, and within a length the new ones first."""
    packing: Packing
    n_steps: int


class _Plan(NamedTuple):
    """A shard's rows in one epoch, and which of them each step takes."""

    epoch: int
    steps: range
    rows: PackedRows
    batches: list[np.ndarray]


def reversed_copies(events: Events, options: InputOptions) -> Events:
    """The finished sequences backwards, if the options ask for them.

    A copy keeps its sequence's key. It is made after the split, so it stays in the same fold.
    """
    if not reverses(events, options):
        return events.take(slice(0))
    chosen = splitter_of(events).finished & (events.lengths >= 2)
    return events.take(disk.rows_where(chosen)).reversed()


class SequenceDataModule(LightningDataModule):
    """Training batches of packed sequences.

    A batch depends on the seed and the epoch alone: every device makes the same global batch and takes its own rows.
    An epoch goes through the log's shards in a random order, and shuffles within each.
    """

    def __init__(
        self,
        events: Events,
        options: InputOptions,
        seed: int = 0,
        repeats: bool = True,
        earlier: Encoder | None = None,
        is_new: np.ndarray | None = None,
    ) -> None:
        """For an update, `earlier` is the encoder so far, and `is_new` masks the events that its network has not seen.

        An epoch then takes the windows that hold any, and a fresh sample of the others, lest it forget them.
        """
        super().__init__()
        if not events.lengths.all():
            events = events.take(disk.rows_where(events.lengths))
        backwards = reversed_copies(events, options)
        self.options = options
        self.seed = seed
        self.events = events
        self.encoder, self.encoded = Encoder.fit(events, backwards, options, repeats, earlier)
        self._new_steps = None if is_new is None else _new_steps(events, is_new)

        window = events.goal.window if options.objective == "causal" else None  # a masked slot sees the later steps
        sets = self.encoded.sets
        self._target_sets = TargetSets([events, backwards], sets, window) if sets else None
        self._shards = shards_of(step_heads(events), step_heads(backwards))
        if not self._shards:
            raise UsageError("Too little data: no sequence has two steps left to train on.")
        self._last_packed: _PackedShard | None = None
        self._steps_by_shard = np.array([self._packed(number).n_steps for number in range(len(self._shards))])
        self.n_steps = int(self._steps_by_shard.sum())
        self.steps_per_shard = self.n_steps // len(self._shards)

        weights = np.sqrt(events.counts[self.encoder.classes[: self.shape.n_trained]])
        self._probabilities = inclusion_probabilities(weights, options.negatives)
        self._cumulative_probabilities = np.cumsum(self._probabilities)
        self._plan: _Plan | None = None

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
        plan = self._plan_for(epoch, index)
        rows = plan.rows.take(plan.batches[index - plan.steps.start])
        random = np.random.default_rng([self.seed, epoch, index, 1])
        targets = self._targets(rows, random)
        predicted = self._slots_to_predict(rows, targets.shares.sum(axis=2) > 0, random)
        weight = world / max(int(predicted.sum()), 1)

        # A device without a row of its own still takes a step, on a row with nothing to predict.
        has_rows = rank < len(predicted)
        own = slice(rank, None, world) if has_rows else slice(1)
        dropped = torch.from_numpy(random.random(len(predicted))[own] < USER_DROPOUT)
        predicted = predicted[own] & has_rows
        batch = make_batch(self.encoder, self.encoded, rows.take(own), predicted)
        # So that the network can also do without what a query may lack.
        for name in OPTIONAL.keys() & batch.features.keys():
            batch.features[name][dropped] = 0
        if batch.members:
            batch.members.kinds[dropped[batch.members.slots // predicted.shape[1]]] = 0

        tokens, shares, is_goal, importances = (torch.from_numpy(values[own][predicted]) for values in targets)
        batch = batch._replace(is_goal=is_goal)
        importances_if_any = importances if self.shape.marks else None
        return Step(batch, tokens.long(), shares, importances_if_any, weight, *self._negatives(random))

    def _targets(self, rows: PackedRows, random: np.random.Generator) -> _Targets:
        """What each slot would be asked for. A rare item is no target."""
        shape = rows.steps.shape
        if self._target_sets:
            drawn = self._target_sets.draw(rows.steps.ravel().clip(min=0), random)
        else:
            ones = np.ones(rows.steps.size, np.float32)
            drawn = Drawn(rows.steps.reshape(-1, 1), ones[:, None], ones > 0, ones)
        tokens = self.encoded.tokens[drawn.rows]
        weights = drawn.weights * (tokens < self.shape.n_trained)
        shares = weights / weights.sum(axis=1, keepdims=True).clip(min=1e-30)
        if tokens.shape[1] > 1:
            tokens, shares = _drawn_by_share(tokens, shares, random)
        by_slot = (tokens, shares, drawn.is_goal, drawn.importances)
        return _Targets(*(values.reshape(*shape, *values.shape[1:]) for values in by_slot))

    def _plan_for(self, epoch: int, index: int) -> _Plan:
        """The plan of the shard that this step belongs to."""
        if self._plan is None or self._plan.epoch != epoch or index not in self._plan.steps:
            numbers = np.random.default_rng([self.seed, epoch, 0, 2]).permutation(len(self._shards))
            ends = np.cumsum(self._steps_by_shard[numbers])
            turn = int(np.searchsorted(ends, index, side="right"))
            shard = self._packed(numbers[turn])
            self._plan = self._shuffled(shard, epoch, range(ends[turn] - shard.n_steps, ends[turn]))
        return self._plan

    def _shuffled(self, shard: _PackedShard, epoch: int, steps: range) -> _Plan:
        """Shuffles the rows, and the windows of equal length, so that every epoch has the same number of steps."""
        random = np.random.default_rng([self.seed, epoch, steps.start])
        lengths = shard.windows.lengths
        order = np.argsort(lengths + (shard.is_old + random.random(len(lengths))) / 2)  # what is added only breaks ties
        rows = shard.packing.fill(shard.windows.take(order[shard.taken]))
        batches = np.array_split(random.permutation(shard.packing.n_rows), len(steps))
        return _Plan(epoch, steps, rows, batches)

    def _packed(self, number: int) -> _PackedShard:
        """The shard with this number. Only the latest is kept."""
        if self._last_packed is None or self._last_packed.number != number:
            windows = self._shards[number].windows(self.options)
            is_old = self._are_old(windows)
            taken = _taken_windows(windows.lengths, is_old)
            lengths = windows.lengths[taken]
            packing = Packing.of(lengths)
            batch_size = self.options.batch_size or np.clip(lengths.sum() // 128, 256, 4096)
            n_steps = int(np.clip(round(lengths.sum() / batch_size), 1, packing.n_rows))
            self._last_packed = _PackedShard(number, windows, is_old, taken, packing, n_steps)
        return self._last_packed

    def _are_old(self, windows: Windows) -> np.ndarray:
        if self._new_steps is None:
            return np.zeros(len(windows.starts), bool)
        n_new_before = partial(disk.places_in, self._new_steps)
        return n_new_before(windows.starts) == n_new_before(windows.starts + windows.lengths)

    def _slots_to_predict(self, rows: PackedRows, has_target: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Mask of the slots that count for the loss."""
        predicted = (rows.steps != PADDING) & has_target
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


def _new_steps(events: Events, is_new: np.ndarray) -> np.ndarray:
    """The numbers of the steps that hold a new event, in order."""
    return disk.places_in(disk.rows_where(step_starts(events)), disk.rows_where(is_new), side="right") - 1


def _taken_windows(lengths: np.ndarray, is_old: np.ndarray) -> np.ndarray:
    """`_PackedShard.taken` for windows in the order of length: all new ones, and a share of the old of each length."""
    if not is_old.any():
        return np.arange(len(lengths))
    is_old = is_old[np.lexsort((is_old, lengths))]
    n_replayed = max(REPLAY * lengths[~is_old].sum(), lengths.max())
    share = min(n_replayed / lengths[is_old].sum(), 1)
    is_replayed = np.diff(np.ceil(np.cumsum(is_old) * share), prepend=0) > 0
    n_taken = np.bincount(lengths[~is_old | is_replayed], minlength=lengths.max() + 1)
    return spans(lengths.searchsorted(np.arange(len(n_taken))), n_taken)


def inclusion_probabilities(weights: np.ndarray, size: int) -> np.ndarray:
    """Probabilities in proportion to the weights that add up to `size`, with none above 1."""
    certain = np.zeros(len(weights), dtype=bool)
    while not certain.all():
        probabilities = np.where(certain, 1, weights * (size - certain.sum()) / weights[~certain].sum())
        if probabilities.max() <= 1:
            return probabilities
        certain |= probabilities >= 1
    return np.ones(len(weights))


def _drawn_by_share(
    tokens: np.ndarray, shares: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each row in the order of a draw by its shares, as lookahead and the multi-stage head take only its first.

    A token without a share is replaced by that first one.
    """
    arrivals = random.exponential(size=shares.shape) / shares.clip(min=1e-30)
    order = np.argsort(arrivals, axis=1)
    tokens = np.take_along_axis(tokens, order, axis=1)
    shares = np.take_along_axis(shares, order, axis=1)
    return np.where(shares > 0, tokens, tokens[:, :1]), shares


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
