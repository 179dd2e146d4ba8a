"""Reads the latest of some live events into a table of neighbours, with weights that fade with time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.clock import START_OF_TIME
from datamodules.live import PLACE_MASK, REACH, Segment
from datamodules.utils.threads import kernel
from ranking.retrievers.neighbour_table import Neighbours

HALF_LIVES_READ = 12
"""An older event would count for next to nothing."""
PAIR_DECAY = 0.5
"""The factor on a pair for each event between its two."""


class Lookups(NamedTuple):
    """What each row of a table reads: events from `since` to before `until`. One from `now` on has its full weight."""

    until: np.ndarray
    now: np.ndarray
    anchors: np.ndarray = np.zeros(0, np.int64)
    """The item that each row is about, where the reader asks for one."""
    since: np.ndarray | int = START_OF_TIME


class _Rows(NamedTuple):
    """The lookups in one segment, and the table that is being filled: a row each, newest entry first."""

    starts: np.ndarray
    stops: np.ndarray
    now: np.ndarray
    anchors: np.ndarray
    rate: float
    items: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray


type Reader = Callable[[Segment, _Rows], None]


def gather(
    segments: Sequence[Segment], read: Reader, lookups: Lookups, half_life: float, most: int
) -> tuple[Neighbours, np.ndarray]:
    """A row of at most `most` entries for each lookup, and each row's total weight. An item may stand in it often."""
    n_rows = len(lookups.until)
    since = np.maximum(lookups.since, lookups.now - _horizon(half_life))
    items = np.empty((n_rows, most), np.int32)
    weights = np.empty((n_rows, most), np.float32)
    sizes = np.zeros(n_rows, np.int32)
    for segment in reversed(segments):
        starts = segment.times.searchsorted(since)
        stops = segment.times.searchsorted(lookups.until)
        if (stops > starts).any():
            rate = np.log(2) / half_life
            read(segment, _Rows(starts, stops, lookups.now, lookups.anchors, rate, items, weights, sizes))
    table = Neighbours(most * np.arange(n_rows + 1), sizes, items.reshape(-1), weights.reshape(-1))
    return table, _totals(weights, sizes)


def all_events(segment: Segment, rows: _Rows) -> None:
    """Every event's item."""
    _read_events(segment.items, segment.times, segment.weights, rows)


def successors(segment: Segment, rows: _Rows) -> None:
    """The items that came after the anchor in a sequence."""
    _read_successors(segment.by_previous, segment.items, segment.times, segment.weights, rows)


def predecessors(segment: Segment, rows: _Rows) -> None:
    """The items that came before the anchor in a sequence."""
    _read_predecessors(segment.by_item, segment.previous, segment.times, rows)


def _horizon(half_life: float) -> int:
    return int(min(HALF_LIVES_READ * half_life, 2**61))


@kernel
def _faded(age: int, rate: float) -> np.float32:
    return np.exp(np.float32(-rate * max(age, 0)))


@kernel
def _read_events(items: np.ndarray, times: np.ndarray, weights: np.ndarray, rows: _Rows) -> None:
    for row in range(len(rows.sizes)):
        size = rows.sizes[row]
        stop = rows.stops[row]
        start = max(rows.starts[row], stop - (rows.items.shape[1] - size))
        for event in range(stop - 1, start - 1, -1):
            rows.items[row, size] = items[event]
            rows.weights[row, size] = weights[event] * _faded(rows.now[row] - times[event], rows.rate)
            size += 1
        rows.sizes[row] = size


@kernel
def _read_successors(index: np.ndarray, items: np.ndarray, times: np.ndarray, weights: np.ndarray, rows: _Rows) -> None:
    by_distance = PAIR_DECAY ** np.arange(REACH)
    for row in range(len(rows.sizes)):
        size = rows.sizes[row]
        key = np.int64(rows.anchors[row]) << 32
        stop = np.searchsorted(index, key | REACH * rows.stops[row])
        start = max(np.searchsorted(index, key | REACH * rows.starts[row]), stop - (rows.items.shape[1] - size))
        for entry in range(stop - 1, start - 1, -1):
            event, distance = divmod(index[entry] & PLACE_MASK, REACH)
            fading = _faded(rows.now[row] - times[event], rows.rate)
            rows.items[row, size] = items[event]
            rows.weights[row, size] = weights[event] * by_distance[distance] * fading
            size += 1
        rows.sizes[row] = size


@kernel
def _read_predecessors(index: np.ndarray, previous: np.ndarray, times: np.ndarray, rows: _Rows) -> None:
    for row in range(len(rows.sizes)):
        size = rows.sizes[row]
        key = np.int64(rows.anchors[row]) << 32
        start = np.searchsorted(index, key | rows.starts[row])
        entry = np.searchsorted(index, key | rows.stops[row]) - 1
        while entry >= start and size + REACH <= rows.items.shape[1]:
            event = index[entry] & PLACE_MASK
            weight = _faded(rows.now[row] - times[event], rows.rate)
            for distance in range(REACH):
                if previous[event, distance] >= 0:
                    rows.items[row, size] = previous[event, distance]
                    rows.weights[row, size] = weight
                    size += 1
                weight *= np.float32(PAIR_DECAY)
            entry -= 1
        rows.sizes[row] = size


@kernel
def _totals(weights: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(sizes), np.float32)
    for row in range(len(sizes)):
        totals[row] = weights[row, : sizes[row]].sum()
    return totals
