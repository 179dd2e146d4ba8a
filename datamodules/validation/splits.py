"""Splits: events to folds. A draw depends on a sequence's key and the seed, never on an item or on row order."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.events import Events, Queries
from datamodules.options import SplitName
from datamodules.utils import disk
from datamodules.utils.arrays import spans
from datamodules.utils.hashing import hash64
from datamodules.validation.folds import Fold, HeldOut

TIME_SHARE = 0.1
"""Of the events, the newest so many are held out by the time split."""
OUTSIZED_SHARE = 0.02
OUTSIZED_LENGTHS = 20
"""A sequence with that share of the events, and so many times the median length, has no say in the cut in time."""
REPEAT_SHARE = 0.02
BOT_SHARE = 0.01
"""So many of the sequences, those that repeat most, have no say in whether repeats are allowed."""
ENOUGH_QUERIES = 20_000
MAX_QUERIES_EACH = 10
MAX_HELD_OUT = 100_000
"""A split with more queries than this, over all its folds, gives a sample of them."""


class Sample(NamedTuple):
    """A seeded choice of at most `limit` queries. With one seed, a smaller sample lies within a larger one."""

    limit: int = MAX_HELD_OUT
    seed: int = 0

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """The chosen ones, in their old order, of the queries whose sequences have these keys."""
        rows = np.arange(0)
        for piece in disk.pieces(len(keys)):
            rows = np.append(rows, np.arange(piece.start, piece.stop))
            if len(rows) > self.limit:
                draws = hash64(keys[rows], self.seed + 2)
                rows = np.sort(rows[np.argpartition(draws, self.limit)[: self.limit]])
        return rows

    def hold_out(self, events: Events, sequences: np.ndarray, positions: np.ndarray) -> HeldOut:
        """Like `hold_out`, but only the chosen queries have their histories copied."""
        rows = self.rows_of(disk.taken(events.keys, sequences))
        held_out = hold_out(events, sequences[rows], positions[rows])
        return replace(held_out, share=len(rows) / len(sequences) if len(sequences) else 1.0)


class Splitter:
    """The folds of one log. These are the rules for a plain table, and a contest's layout overrides some."""

    several_queries_each = True
    """Whether a ranker may learn from several targets of one sequence."""

    def __init__(self, events: Events, seed: int = 0, limit: int = MAX_HELD_OUT) -> None:
        self.events = events
        self.seed = seed
        self.sample = Sample(limit, seed)

    @property
    def default(self) -> SplitName:
        return "time" if self.events.schema.clock == "date" else "last"

    @property
    def finished(self) -> np.ndarray:
        """Mask of the sequences that are here to their end, so that their last event may be a target."""
        return np.ones(self.events.n_sequences, dtype=bool)

    def folds(self, name: SplitName, n_folds: int = 5) -> list[Fold]:
        """The folds on which a run is scored."""
        match name:
            case "none":
                return []
            case "time":
                return [split_by_time(self.events, self.seed, self.sample.limit)]
            case "last":
                return [self._last_fold()]
            case "folds":
                return self._folds_by_sequence(n_folds)

    def inner_fold(self, name: SplitName) -> Fold:
        """One more fold in the manner of the run's split, on which epochs and blend weights are chosen."""
        name = self._resolved(name)
        if name == "folds":  # so little is held out that what learns from the rest needs no refit
            return split_last(self.events, self.finished & self._one_in(10), self.sample)
        return self.folds(name)[0]

    def ranker_fold(self, name: SplitName) -> Fold:
        """An inner fold whose queries a ranker learns from, so a sequence gives several if they are few.

        They come from after the cut in time, or else from the last tenth of each sequence.
        """
        name = self._resolved(name)
        if name == "folds":
            # The mean of the fold models answers both known and new sequences, so the ranker learns from both.
            each = _queries_each(int((self.events.lengths >= 2).sum()))
            return self._last_tenths(each, visible_sequences=~self._one_in(5))
        fold = self.inner_fold(name)
        each = _queries_each(len(fold.held_out))
        if each < 2 or not self.several_queries_each:
            return fold
        if name == "last":
            return self._last_tenths(each, visible_sequences=np.ones(self.events.n_sequences, bool))
        tail_starts = disk.full(self.events.n_sequences, 1, np.int64)
        tail_starts[self.events.keys.searchsorted(fold.visible.keys)] = fold.visible.lengths
        return Fold.of(fold.visible, self._hold_out_evenly(tail_starts, each))

    def allows_repeats(self, name: SplitName) -> bool:
        """Whether enough training events repeat an earlier item of their sequence. No target is counted."""
        folds = [self._last_fold()] if name == "folds" else self.folds(name)
        visible = folds[0].visible if folds else self.events
        repeats = visible.repeats()
        voters = _all_but_highest(repeats, BOT_SHARE)
        return bool(repeats.sum(where=voters) >= REPEAT_SHARE * max(visible.lengths.sum(where=voters), 1))

    def _resolved(self, name: SplitName) -> SplitName:
        return self.default if name == "none" else name

    def _one_in(self, n: int) -> np.ndarray:
        """Mask of a seeded share of the sequences."""
        return disk.piecewise(lambda keys: hash64(keys, self.seed + 1) % n == 0, self.events.keys)

    def _last_fold(self) -> Fold:
        return split_last(self.events, self.finished, self.sample)

    def _folds_by_sequence(self, n_folds: int) -> list[Fold]:
        """Unfinished sequences have no target, so they are visible in every fold."""
        events = self.events

        def fold_numbers(keys: np.ndarray, finished: np.ndarray | bool = True) -> np.ndarray:
            return np.where(finished, hash64(keys, self.seed) % n_folds, -1)

        numbers = disk.piecewise(fold_numbers, events.keys, self.finished)
        of_all_folds = self.sample.hold_out(events, *last_targets(events, self.finished))
        query_numbers = fold_numbers(of_all_folds.queries.history.keys)
        folds = []
        for number in range(n_folds):
            visible = events.take(disk.rows_where(numbers != number))
            held_out = of_all_folds.take(np.flatnonzero(query_numbers == number))
            folds.append(Fold.of(visible, held_out))
        return folds

    def _last_tenths(self, each: int, visible_sequences: np.ndarray) -> Fold:
        """Up to `each` targets from the end of every sequence. Those outside the mask are hidden whole."""
        events = self.events

        def tail_starts_of(lengths: np.ndarray) -> np.ndarray:
            return np.maximum(lengths - np.clip(lengths // 10, 1, each), 1)

        tail_starts = disk.piecewise(tail_starts_of, events.lengths)
        head_lengths = disk.piecewise(np.minimum, tail_starts, events.lengths)
        chosen = disk.rows_where(visible_sequences)
        visible = events.take(chosen, disk.taken(head_lengths, chosen))
        return Fold.of(visible, self._hold_out_evenly(tail_starts, each))

    def _hold_out_evenly(self, tail_starts: np.ndarray, each: int) -> HeldOut:
        """Up to `each` targets from every sequence's tail, which begins at its position in `tail_starts`."""
        lengths = self.events.lengths
        counts = disk.piecewise(lambda ends, starts: np.clip(ends - starts, 0, each), lengths, tail_starts)
        pieces = disk.pieces(len(counts), each)
        sequences = disk.joined(np.arange(piece.start, piece.stop).repeat(counts[piece]) for piece in pieces)
        bins = spans(disk.zeros(len(counts), np.int64), counts)

        def middles(owners: np.ndarray, numbers: np.ndarray) -> np.ndarray:
            """Each tail is cut into `counts` equal bins. These are the middles of the bins with these numbers."""
            starts = tail_starts[owners]
            return starts + (2 * numbers + 1) * (lengths[owners] - starts) // (2 * counts[owners])

        return self.sample.hold_out(self.events, sequences, disk.piecewise(middles, sequences, bins))


def hold_out(events: Events, sequences: np.ndarray, positions: np.ndarray) -> HeldOut:
    """One event of each sequence as a target, with the events before it as the history."""
    rows = disk.piecewise(lambda owners, steps: events.offsets[owners] + steps, sequences, positions)
    queries = Queries(events.take(sequences, positions), events.known_of(rows))
    return HeldOut(queries, disk.taken(events.items, rows))


def last_targets(events: Events, among: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The sequences within the mask `among` that have a last event to predict, and its position in each."""
    sequences = disk.rows_where((events.lengths >= 2) & among)
    return sequences, disk.piecewise(lambda owners: events.lengths[owners] - 1, sequences)


def hold_out_last(events: Events, among: np.ndarray | bool = True) -> tuple[np.ndarray, HeldOut]:
    """The sequences of `last_targets`, and all their queries."""
    sequences, positions = last_targets(events, among)
    return sequences, hold_out(events, sequences, positions)


def split_last(events: Events, among: np.ndarray | bool = True, sample: Sample = Sample()) -> Fold:  # noqa: B008
    """Holds out the last event of each sequence within the mask `among`."""
    sequences, positions = last_targets(events, among)
    lengths = disk.copied(events.lengths)
    lengths[sequences] = positions
    return Fold.of(events.take(slice(None), lengths), sample.hold_out(events, sequences, positions))


def split_by_time(events: Events, seed: int, limit: int = MAX_HELD_OUT) -> Fold:
    """Holds out all from the cut on. Each sequence that goes on after it gives one seeded target."""
    cut = _cut_of(events)
    n_before = events.piecewise(lambda piece: piece.count_each(piece.times < cut))
    begun = disk.rows_where(n_before)
    visible = events.take(begun, disk.taken(n_before, begun))

    earliest = disk.piecewise(lambda counts: np.maximum(counts, 1), n_before)  # a target needs a history
    sequences = disk.rows_where(events.lengths > earliest)

    def draw_positions(owners: np.ndarray) -> np.ndarray:
        n_choices = events.lengths[owners] - earliest[owners]
        return earliest[owners] + hash64(events.keys[owners], seed) % n_choices

    positions = disk.piecewise(draw_positions, sequences)
    return Fold.of(visible, Sample(limit, seed).hold_out(events, sequences, positions))


def sample(held_out: HeldOut, limit: int, seed: int = 0) -> HeldOut:
    """At most `limit` seeded queries, in their old order."""
    if len(held_out) <= limit:
        return held_out
    return held_out.take(Sample(limit, seed).rows_of(held_out.queries.history.keys))


def _cut_of(events: Events) -> int:
    """The time at which the last tenth of the events begins. One bot's burst must not be that tenth."""
    usual_length = disk.median(disk.piecewise(lambda lengths: lengths[lengths > 0], events.lengths))
    longest = max(OUTSIZED_SHARE * len(events), OUTSIZED_LENGTHS * usual_length)
    times = events.piecewise(lambda piece: piece.times[np.repeat(piece.lengths <= longest, piece.lengths)])
    first_after = min(int(len(times) * (1 - TIME_SHARE)), len(times) - 1)
    return disk.nth_lowest(times, first_after)


def _all_but_highest(counts: np.ndarray, share: float) -> np.ndarray:
    """Mask that leaves out a share of the counts, the highest and among equals the latest. One always stays."""
    n_counts = len(counts)
    n_kept = max(n_counts - math.ceil(share * n_counts), 1)
    if n_counts <= n_kept:
        return np.ones(n_counts, bool)
    # Each count with its index packed in, so that no two are equal.
    ranks = disk.joined(
        counts[piece] * n_counts + np.arange(piece.start, piece.stop) for piece in disk.pieces(n_counts)
    )
    return ranks <= disk.nth_lowest(ranks, n_kept - 1)


def _queries_each(n_sequences: int) -> int:
    return int(np.clip(ENOUGH_QUERIES // max(n_sequences, 1), 1, MAX_QUERIES_EACH))
