"""Splits: events to folds. A draw depends on a sequence's key and the seed, never on an item or on row order."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from datamodules.events import Events
from datamodules.live import Segment
from datamodules.options import SplitName
from datamodules.steps import count_repeats
from datamodules.utils import disk
from datamodules.utils.arrays import spans
from datamodules.utils.hashing import hash64
from datamodules.validation.folds import Fold, HeldOut
from datamodules.validation.openings import Openings
from datamodules.validation.samples import MAX_HELD_OUT, Sample
from datamodules.validation.time_split import split_by_time

REPEAT_SHARE = 0.02
BOT_SHARE = 0.01
"""So many of the sequences, those that repeat most, have no say in whether repeats are allowed."""
ENOUGH_QUERIES = 20_000
MAX_QUERIES_EACH = 10


class Splitter:
    """The folds of one log. These are the rules for a plain table, and a contest's layout overrides some."""

    several_queries_each = True
    """Whether a ranker may learn from several targets of one sequence."""

    def __init__(self, events: Events, seed: int = 0, limit: int = MAX_HELD_OUT) -> None:
        self.events = events
        self.seed = seed
        self.sample = Sample(limit, seed)

    @cached_property
    def openings(self) -> Openings:
        return Openings(self.events)

    @property
    def default(self) -> SplitName:
        return "time" if self.events.schema.clock == "date" else "last"

    @property
    def finished(self) -> np.ndarray:
        """Mask of the sequences that are here to their end, so that their last step may be asked for."""
        return np.ones(self.events.n_sequences, dtype=bool)

    def folds(self, name: SplitName, n_folds: int = 5, cut: int | None = None) -> list[Fold]:
        """The folds on which a run is scored. The time split chooses its own `cut` unless it is given one."""
        match name:
            case "none":
                return []
            case "time":
                return [self._fed(split_by_time(self.events, self.sample, cut))]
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
            each = _queries_each(int(np.count_nonzero(self.openings.counts)))
            return self._last_tenths(each, visible_sequences=~self._one_in(5))
        fold = self.inner_fold(name)
        each = _queries_each(len(fold.held_out))
        if each < 2 or not self.several_queries_each:
            return fold
        if name == "last":
            return self._last_tenths(each, visible_sequences=np.ones(self.events.n_sequences, bool))
        if self.events.goal.window is not None:  # a later query's window would outlast the events
            return fold
        n_visible = disk.zeros(self.events.n_sequences, np.int64)
        n_visible[self.events.keys.searchsorted(fold.visible.keys)] = fold.visible.lengths
        several = Fold.of(fold.visible, self._hold_out_evenly(self.openings.count_before(n_visible), each))
        return self._fed(replace(several, cut=fold.cut))

    def allows_repeats(self, name: SplitName, cut: int | None = None) -> bool:
        """Whether enough training targets repeat an item of an earlier step. None that is held out is counted."""
        visible = self.events
        if name != "none":
            visible = (split_by_time(visible, self.sample, cut) if name == "time" else self._last_fold()).visible
        repeats = count_repeats(visible)
        voters = _all_but_highest(repeats, BOT_SHARE)
        n_targets = visible.count_each(visible.is_target).sum(where=voters)
        return bool(repeats.sum(where=voters) >= REPEAT_SHARE * max(n_targets, 1))

    def _fed(self, fold: Fold) -> Fold:
        """A fold of the time split whose queries are live: each may read the events between the cut and itself."""
        later = Segment.of(self.events, disk.piecewise(lambda times: times >= fold.cut, self.events.times))
        return replace(fold, held_out=fold.held_out.fed(later))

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
        """Up to `each` queries from the end of every sequence. Those outside the mask are hidden whole."""
        events = self.events
        openings = self.openings

        def first_numbers(counts: np.ndarray, last_numbers: np.ndarray) -> np.ndarray:
            return np.maximum(last_numbers + 1 - np.clip((counts + 1) // 10, 1, each), 0)

        firsts = disk.piecewise(first_numbers, openings.counts, openings.last_numbers)
        asked = disk.rows_where(openings.counts)
        head_lengths = disk.copied(events.lengths)
        head_lengths[asked] = openings.positions(asked, disk.taken(firsts, asked))
        chosen = disk.rows_where(visible_sequences)
        visible = events.take(chosen, disk.taken(head_lengths, chosen))
        return Fold.of(visible, self._hold_out_evenly(firsts, each))

    def _hold_out_evenly(self, firsts: np.ndarray, each: int) -> HeldOut:
        """Up to `each` queries from every sequence's tail, which begins at the opening numbered in `firsts`."""
        lengths = disk.piecewise(lambda last, first: last + 1 - first, self.openings.last_numbers, firsts)
        counts = disk.piecewise(lambda tails: tails.clip(0, each), lengths)
        pieces = disk.pieces(len(counts), each)
        sequences = disk.joined(np.arange(piece.start, piece.stop).repeat(counts[piece]) for piece in pieces)
        bins = spans(disk.zeros(len(counts), np.int64), counts)

        def middles(owners: np.ndarray, numbers: np.ndarray) -> np.ndarray:
            """Each tail is cut into `counts` equal bins. These are the middles of the bins with these numbers."""
            return firsts[owners] + (2 * numbers + 1) * lengths[owners] // (2 * counts[owners])

        positions = self.openings.positions(sequences, disk.piecewise(middles, sequences, bins))
        return self.sample.hold_out(self.events, sequences, positions)


def last_targets(events: Events, among: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The sequences within the mask `among` that have something to predict, and where their last targets begin."""
    openings = Openings(events)
    sequences = disk.rows_where((openings.counts > 0) & among)
    return sequences, openings.positions(sequences, disk.taken(openings.last_numbers, sequences))


def split_last(events: Events, among: np.ndarray | bool = True, sample: Sample = Sample()) -> Fold:  # noqa: B008
    """Holds out the last targets of each sequence within the mask `among`, and whatever follows them."""
    sequences, positions = last_targets(events, among)
    lengths = disk.copied(events.lengths)
    lengths[sequences] = positions
    return Fold.of(events.take(slice(None), lengths), sample.hold_out(events, sequences, positions))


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
