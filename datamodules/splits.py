"""Splits: events to folds. A draw depends on a sequence's key and the seed, never on an item or on row order."""

import math

import numpy as np

from datamodules.events import Events, Fold, HeldOut, Queries, spans
from datamodules.kdd_split import split_clicks
from datamodules.options import TIME, SplitName
from datamodules.vocabulary import scramble

TIME_SHARE = 0.1
LIGHT_SHARE = 0.1
REPEAT_SHARE = 0.02
BOT_SHARE = 0.01
"""So many of the sequences, those that repeat most, have no say in whether repeats are allowed."""
OUTSIZED_SHARE, OUTSIZED_LENGTHS = 0.02, 20
"""A sequence with this share of the events, and so many times the median length, has no say in the cut in time."""
ENOUGH_QUERIES, MOST_QUERIES_EACH = 20_000, 10
HIDDEN_EVERY = 5
TRIP_LENGTH = "trip_length"
"""The column in which a reader gives a trip's full length, hidden stops included."""


def default_split(events: Events) -> SplitName:
    if events.schema.layout == "booking":
        return "folds"
    return "time" if events.schema.layout == "table" and events.schema.clock == "date" else "last"


def split(events: Events, name: SplitName, seed: int = 0, n_folds: int = 5) -> list[Fold]:
    match name:
        case "none":
            return []
        case "time":
            return [split_by_time(events, seed)]
        case "last":
            return [split_clicks(events) if events.schema.layout == "kdd" else split_last(events)]
        case "folds":
            return split_by_sequence(events, n_folds, seed)


def inner_fold(events: Events, name: SplitName, seed: int = 0) -> Fold:
    """One more fold inside a split's visible events, for early stopping, a ranker or a blend."""
    name = default_split(events) if name == "none" else name
    if name == "folds":
        # So little is held out that what learns from the rest needs no refit.
        return split_last(events, scramble(events.keys, seed + 1) % round(1 / LIGHT_SHARE) == 0)
    if name == "last" and events.schema.layout == "booking":  # the outer split has left no trip finished
        return split_last(events, unfinished_too=True)
    return split(events, name, seed)[0]


def teaching_fold(events: Events, name: SplitName, seed: int = 0) -> Fold:
    """An inner fold whose queries are learned from, so that a sequence gives several if they are few.

    They stand to the visible events as the split's own queries do: after the cut in time, at the end of a visible
    sequence, or in sequences that are held out whole.
    """
    name = default_split(events) if name == "none" else name
    if name == "folds" and TRIP_LENGTH in events.columns:  # the networks need most trips whole, to learn how they end
        return split_last(events, scramble(events.keys, seed + 1) % 3 == 0)
    if name == "folds":
        return _hide_sequences(events, seed)
    fold = inner_fold(events, name, seed)
    each = _queries_each(len(fold.held_out))
    if each < 2 or events.schema.layout != "table":
        return fold
    if name == "time":
        visible, first = fold.visible, np.ones_like(events.lengths)
        first[np.isin(events.keys, visible.keys)] = visible.lengths
    else:
        first = np.maximum(events.lengths - np.clip(events.lengths // 10, 1, each), 1)
        visible = events.take(slice(None), np.minimum(first, events.lengths))
    return Fold.of(visible, _hold_out_evenly(events, first, each))


def _hide_sequences(events: Events, seed: int) -> Fold:
    """Every fifth sequence is hidden whole, and gives queries from its second half."""
    order = np.argsort(scramble(events.keys, seed + 1))
    chosen = np.sort(order[events.lengths[order] >= 2][::HIDDEN_EVERY])
    hidden, each = events.take(chosen), _queries_each(len(chosen))
    first = hidden.lengths - np.clip(hidden.lengths // 2, 1, each)
    visible = events.take(np.setdiff1d(np.arange(events.n_sequences), chosen))
    return Fold.of(visible, _hold_out_evenly(hidden, first, each))


def _queries_each(n_sequences: int) -> int:
    return int(np.clip(ENOUGH_QUERIES // max(n_sequences, 1), 1, MOST_QUERIES_EACH))


def _hold_out_evenly(events: Events, first: np.ndarray, each: int) -> HeldOut:
    """Up to `each` targets from every sequence's tail, which begins at its position in `first`."""
    tails = (events.lengths - first).clip(min=0)
    counts = np.minimum(tails, each)
    sequences = np.repeat(np.arange(events.n_sequences), counts)
    # Cut each tail into `counts` equal bins, and take the middle event of each.
    bins = spans(np.zeros_like(counts), counts)
    middles = (2 * bins + 1) * tails[sequences] // (2 * counts[sequences])
    return hold_out(events, sequences, first[sequences] + middles)


def allows_repeats(events: Events, name: SplitName) -> bool:
    """Whether enough training events repeat an earlier item of their sequence. No target is counted."""
    if events.schema.layout == "kdd":  # the contest's targets are never items that the user has clicked
        return False
    folds = [split_last(events)] if name == "folds" else split(events, name)
    visible = folds[0].visible if folds else events
    repeats = visible.repeats()
    n_heaviest = min(math.ceil(BOT_SHARE * len(repeats)), len(repeats) - 1)
    voters = np.argsort(repeats, kind="stable")[: len(repeats) - n_heaviest]
    return bool(repeats[voters].sum() >= REPEAT_SHARE * max(visible.lengths[voters].sum(), 1))


def hold_out(events: Events, sequences: np.ndarray, positions: np.ndarray) -> HeldOut:
    """One event of each sequence as a target, with the events before it as the history."""
    rows = events.offsets[sequences] + positions
    values = {TIME: events.times, **events.columns}
    coming = {name: values[name][rows] for name, column in events.schema.columns.items() if column.known}
    return HeldOut(Queries(events.take(sequences, positions), coming), events.items[rows])


def hold_out_last(
    events: Events, among: np.ndarray | bool = True, unfinished_too: bool = False
) -> tuple[np.ndarray, HeldOut]:
    """The sequences that have a last event to predict, and those events."""
    sequences = np.flatnonzero((events.lengths >= 2) & (finished(events) | unfinished_too) & among)
    return sequences, hold_out(events, sequences, events.lengths[sequences] - 1)


def finished(events: Events) -> np.ndarray:
    """Which sequences are here to their end. A contest's test trips are not."""
    if TRIP_LENGTH not in events.columns:
        return np.ones(events.n_sequences, dtype=bool)
    stated = np.append(events.columns[TRIP_LENGTH], 0)[events.offsets[:-1]]
    return stated == events.lengths


def split_last(events: Events, among: np.ndarray | bool = True, unfinished_too: bool = False) -> Fold:
    sequences, held_out = hold_out_last(events, among, unfinished_too)
    lengths = events.lengths.copy()
    lengths[sequences] -= 1
    return Fold.of(events.take(slice(None), lengths), held_out)


def split_by_time(events: Events, seed: int) -> Fold:
    """Events that tie with the first of the last tenth fall after the cut with it."""
    before = events.where(events.times < _cut_of(events))
    earliest = np.maximum(before.lengths, 1)  # a target needs a history
    sequences = np.flatnonzero(events.lengths > earliest)
    positions = earliest[sequences] + scramble(events.keys[sequences], seed) % (events.lengths - earliest)[sequences]
    return Fold.of(before.take(np.flatnonzero(before.lengths)), hold_out(events, sequences, positions))


def _cut_of(events: Events) -> int:
    """The time at which the last tenth of the events begins. One bot's burst must not be that tenth."""
    usual_length = np.median(events.lengths[events.lengths > 0])
    outsized = events.lengths > max(OUTSIZED_SHARE * len(events), OUTSIZED_LENGTHS * usual_length)
    times = events.times[np.repeat(~outsized, events.lengths)]
    first_after = min(int(len(times) * (1 - TIME_SHARE)), len(times) - 1)
    return int(np.partition(times, first_after)[first_after])


def split_by_sequence(events: Events, n_folds: int, seed: int) -> list[Fold]:
    """Unfinished sequences have no target, so they are visible in every fold."""
    folds = np.where(finished(events), scramble(events.keys, seed) % n_folds, -1)
    return [
        Fold.of(events.take(np.flatnonzero(folds != fold)), hold_out_last(events, folds == fold)[1])
        for fold in range(n_folds)
    ]


def sample(held_out: HeldOut, limit: int, seed: int = 0) -> HeldOut:
    """At most `limit` seeded queries, in their old order."""
    if len(held_out) <= limit:
        return held_out
    draws = scramble(held_out.queries.history.keys, seed + 2)
    return held_out.take(np.sort(np.argpartition(draws, limit)[:limit]))
