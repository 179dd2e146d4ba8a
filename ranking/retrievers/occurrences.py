"""The events of a log by item: the index that counting goes through."""

from typing import NamedTuple

import numpy as np

from datamodules.events import Events
from datamodules.kinds import marks_of, strengths
from datamodules.options import TYPE
from datamodules.steps import MAX_EVENTS_IN_REACH, step_sizes, step_starts
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of
from datamodules.utils.search import first_at_least
from datamodules.utils.threads import kernel


class Occurrences(NamedTuple):
    """An index of a log's events by item, with the log's own arrays beside it.

    Item `i` has its events at the log's rows `rows[starts[i]:starts[i + 1]]`.
    """

    starts: np.ndarray
    rows: np.ndarray
    owners: np.ndarray
    """The sequence of each entry of `rows`."""
    offsets: np.ndarray
    items: np.ndarray
    times: np.ndarray
    steps: np.ndarray
    """A number for each event that rises by one at each step. Empty if every event is a step."""
    strengths: np.ndarray
    """What each event counts for as another's neighbour. Empty if all count alike."""

    @classmethod
    def of(cls, events: Events) -> "Occurrences":
        """Each item's events stand in the log's order."""
        starts = offsets_of(events.counts)
        dtype = np.int32 if len(events) < 2**31 else np.int64
        rows = disk.zeros(len(events), dtype)
        owners = disk.zeros(len(events), dtype)
        index = cls(
            starts, rows, owners, events.offsets, events.items, events.times, _step_numbers(events), _strengths(events)
        )
        next_free = starts.copy()
        for piece in disk.whole_sequences(events.offsets):
            log_rows = np.arange(events.offsets[piece.start], events.offsets[piece.stop])
            _enter(index, log_rows, piece.start + events.view(piece).owners, next_free)
        return index

    def sequence_counts(self) -> np.ndarray:
        """The number of distinct sequences that hold each item."""
        return _count_sequences(self.offsets, self.items, len(self.starts) - 1)


def most_neighbours(events: Events, before: int, after: int) -> np.ndarray:
    """For each item, a bound on how many events lie within so many steps of its own."""
    if events.goal.steps:
        before, after = max(before, MAX_EVENTS_IN_REACH), max(after, MAX_EVENTS_IN_REACH)
    bounds = np.zeros(events.n_items, np.int64)
    for piece in events.pieces():
        _add_reaches(piece.offsets, piece.items, before, after, bounds)
    return bounds


def weights_by_gap(forward: np.ndarray, backward: float, events: Events) -> np.ndarray:
    """A pair's weight for each gap in steps, from -len(forward) on. Within a step it lies between both directions."""
    within = np.sqrt(backward) * forward[0] if events.goal.steps else 0
    return np.concatenate([backward * forward[::-1], [within], forward]).astype(np.float32)


@kernel
def rows_around(steps: np.ndarray, row: int, first: int, stop: int, before: int, after: int) -> tuple[int, int]:
    """The range of rows within so many steps of `row`, whose sequence has the rows from `first` to `stop`.

    Only for an index with `steps`. Without them a call for each event would cost half as much again as the counting.
    """
    first = max(row - max(before, MAX_EVENTS_IN_REACH), first)
    stop = min(row + max(after, MAX_EVENTS_IN_REACH) + 1, stop)
    low = first_at_least(steps, first, row, steps[row] - before)
    return low, first_at_least(steps, row, stop, steps[row] + after + 1)


@kernel
def gap_between(steps: np.ndarray, row: int, other: int) -> int:
    """How many steps `other` comes after `row`."""
    return steps[other] - steps[row] if len(steps) else other - row


@kernel
def pair_weights(
    steps: np.ndarray, strengths: np.ndarray, row: int, low: int, high: int, by_gap: np.ndarray, room: np.ndarray
) -> np.ndarray:
    """Fills `room` with the weight of `row`'s pair with each row from `low` to `high`. It needs `strengths`."""
    middle = len(by_gap) // 2
    for other in range(low, high):
        room[other - low] = by_gap[middle + gap_between(steps, row, other)] * strengths[other]
    room[row - low] = 0
    return room


@kernel
def room_for_pairs(by_gap: np.ndarray) -> np.ndarray:
    return np.empty(len(by_gap) + 2 * MAX_EVENTS_IN_REACH, np.float32)


def _step_numbers(events: Events) -> np.ndarray:
    return offsets_of(step_starts(events))[1:] if events.goal.steps else np.zeros(0, np.int64)


def _strengths(events: Events) -> np.ndarray:
    """A large step makes many pairs, so each counts less."""
    if not (events.goal.steps or marks_of(events) - {TYPE}):
        return np.zeros(0, np.float32)
    return disk.piecewise(
        lambda own, sizes: own / np.sqrt(sizes, dtype=np.float32), strengths(events), step_sizes(events)
    )


@kernel
def _add_reaches(offsets: np.ndarray, items: np.ndarray, before: int, after: int, bounds: np.ndarray) -> None:
    for sequence in range(len(offsets) - 1):
        first, stop = offsets[sequence], offsets[sequence + 1]
        for row in range(first, stop):
            bounds[items[row]] += min(row - first, before) + min(stop - 1 - row, after)


@kernel
def _enter(index: Occurrences, rows: np.ndarray, owners: np.ndarray, next_free: np.ndarray) -> None:
    """Enters each row at the next free place of its item: a stable counting sort."""
    for place, row in enumerate(rows):
        item = index.items[row]
        index.rows[next_free[item]] = row
        index.owners[next_free[item]] = owners[place]
        next_free[item] += 1


@kernel
def _count_sequences(offsets: np.ndarray, items: np.ndarray, n_items: int) -> np.ndarray:
    counts = np.zeros(n_items, np.int64)
    seen_in = np.full(n_items, -1)
    for sequence in range(len(offsets) - 1):
        for item in items[offsets[sequence] : offsets[sequence + 1]]:
            counts[item] += seen_in[item] != sequence
            seen_in[item] = sequence
    return counts
