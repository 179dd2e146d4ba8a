"""Splits: events to folds. A draw depends on a sequence's key and the seed, never on an item or on row order."""

import math

import numpy as np

from datamodules.events import Events, Fold, HeldOut, Queries
from datamodules.options import SplitName
from datamodules.utils.arrays import spans
from datamodules.utils.hashing import hash64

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


class Splitter:
    """The folds of one log. These are the rules for a plain table, and a contest's layout overrides some."""

    several_queries_each = True
    """Whether a ranker may learn from several targets of one sequence."""

    def __init__(self, events: Events, seed: int = 0) -> None:
        self.events = events
        self.seed = seed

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
                return [split_by_time(self.events, self.seed)]
            case "last":
                return [self._last_fold()]
            case "folds":
                return self._folds_by_sequence(n_folds)

    def inner_fold(self, name: SplitName) -> Fold:
        """One more fold in the manner of the run's split, on which epochs and blend weights are chosen."""
        name = self._resolved(name)
        if name == "folds":  # so little is held out that what learns from the rest needs no refit
            return split_last(self.events, self.finished & self._one_in(10))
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
        tail_starts = np.ones_like(self.events.lengths)
        tail_starts[np.isin(self.events.keys, fold.visible.keys)] = fold.visible.lengths
        return Fold.of(fold.visible, _hold_out_evenly(self.events, tail_starts, each))

    def allows_repeats(self, name: SplitName) -> bool:
        """Whether enough training events repeat an earlier item of their sequence. No target is counted."""
        folds = [self._last_fold()] if name == "folds" else self.folds(name)
        visible = folds[0].visible if folds else self.events
        repeats = visible.repeats()
        n_heaviest = min(math.ceil(BOT_SHARE * len(repeats)), len(repeats) - 1)
        voters = np.argsort(repeats, kind="stable")[: len(repeats) - n_heaviest]
        return bool(repeats[voters].sum() >= REPEAT_SHARE * max(visible.lengths[voters].sum(), 1))

    def _resolved(self, name: SplitName) -> SplitName:
        return self.default if name == "none" else name

    def _one_in(self, n: int) -> np.ndarray:
        """Mask of a seeded share of the sequences."""
        return hash64(self.events.keys, self.seed + 1) % n == 0

    def _last_fold(self) -> Fold:
        return split_last(self.events, self.finished)

    def _folds_by_sequence(self, n_folds: int) -> list[Fold]:
        """Unfinished sequences have no target, so they are visible in every fold."""
        numbers = np.where(self.finished, hash64(self.events.keys, self.seed) % n_folds, -1)
        folds = []
        for number in range(n_folds):
            visible = self.events.take(np.flatnonzero(numbers != number))
            _, held_out = hold_out_last(self.events, numbers == number)
            folds.append(Fold.of(visible, held_out))
        return folds

    def _last_tenths(self, each: int, visible_sequences: np.ndarray) -> Fold:
        """Up to `each` targets from the end of every sequence. Those outside the mask are hidden whole."""
        events = self.events
        tail_starts = np.maximum(events.lengths - np.clip(events.lengths // 10, 1, each), 1)
        chosen = np.flatnonzero(visible_sequences)
        visible = events.take(chosen, np.minimum(tail_starts, events.lengths)[chosen])
        return Fold.of(visible, _hold_out_evenly(events, tail_starts, each))


def hold_out(events: Events, sequences: np.ndarray, positions: np.ndarray) -> HeldOut:
    """One event of each sequence as a target, with the events before it as the history."""
    rows = events.offsets[sequences] + positions
    queries = Queries(events.take(sequences, positions), events.known_of(rows))
    return HeldOut(queries, events.items[rows])


def hold_out_last(events: Events, among: np.ndarray | bool = True) -> tuple[np.ndarray, HeldOut]:
    """The sequences within the mask `among` that have a last event to predict, and those events."""
    sequences = np.flatnonzero((events.lengths >= 2) & among)
    return sequences, hold_out(events, sequences, events.lengths[sequences] - 1)


def split_last(events: Events, among: np.ndarray | bool = True) -> Fold:
    """Holds out the last event of each sequence within the mask `among`."""
    sequences, held_out = hold_out_last(events, among)
    lengths = events.lengths.copy()
    lengths[sequences] -= 1
    return Fold.of(events.take(slice(None), lengths), held_out)


def split_by_time(events: Events, seed: int) -> Fold:
    """Holds out all from the cut on. Each sequence that goes on after it gives one seeded target."""
    before = events.where(events.times < _cut_of(events))
    earliest = np.maximum(before.lengths, 1)  # a target needs a history
    n_choices = events.lengths - earliest
    sequences = np.flatnonzero(n_choices > 0)
    positions = earliest[sequences] + hash64(events.keys[sequences], seed) % n_choices[sequences]
    visible = before.take(np.flatnonzero(before.lengths))
    return Fold.of(visible, hold_out(events, sequences, positions))


def sample(held_out: HeldOut, limit: int, seed: int = 0) -> HeldOut:
    """At most `limit` seeded queries, in their old order."""
    if len(held_out) <= limit:
        return held_out
    draws = hash64(held_out.queries.history.keys, seed + 2)
    return held_out.take(np.sort(np.argpartition(draws, limit)[:limit]))


def _cut_of(events: Events) -> int:
    """The time at which the last tenth of the events begins. One bot's burst must not be that tenth."""
    usual_length = np.median(events.lengths[events.lengths > 0])
    outsized = events.lengths > max(OUTSIZED_SHARE * len(events), OUTSIZED_LENGTHS * usual_length)
    times = events.times[np.repeat(~outsized, events.lengths)]
    first_after = min(int(len(times) * (1 - TIME_SHARE)), len(times) - 1)
    return int(np.partition(times, first_after)[first_after])


def _queries_each(n_sequences: int) -> int:
    return int(np.clip(ENOUGH_QUERIES // max(n_sequences, 1), 1, MAX_QUERIES_EACH))


def _hold_out_evenly(events: Events, tail_starts: np.ndarray, each: int) -> HeldOut:
    """Up to `each` targets from every sequence's tail, which begins at its position in `tail_starts`."""
    tails = (events.lengths - tail_starts).clip(min=0)
    counts = np.minimum(tails, each)
    sequences = np.repeat(np.arange(events.n_sequences), counts)
    # Cut each tail into `counts` equal bins, and take the middle event of each.
    bins = spans(np.zeros_like(counts), counts)
    middles = (2 * bins + 1) * tails[sequences] // (2 * counts[sequences])
    return hold_out(events, sequences, tail_starts[sequences] + middles)
