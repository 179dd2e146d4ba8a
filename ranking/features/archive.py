"""The events that a ranker may look things up in, with the indexes that its features share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from datamodules.clock import END_OF_TIME
from datamodules.events import Events, Queries
from datamodules.layout import QueryGroups, layout_of
from datamodules.options import TIME
from datamodules.utils import disk
from datamodules.utils.arrays import ABSENT, offsets_of, positions_in, spans
from datamodules.utils.search import first_at_least
from datamodules.utils.threads import kernel
from ranking.retrievers.occurrences import Occurrences


@dataclass(frozen=True)
class Period:
    """The log's time range and time scales. A ranker saves them, so that it serves with the windows it trained with."""

    start: int
    end: int
    span: int
    """The length of which windows are shares."""
    rate: float
    """One over the median gap between a sequence's events, or 0 without times."""

    @classmethod
    def of(cls, events: Events) -> Self:
        start, end = events.time_range
        return cls(start, end, end - start, 1 / events.time_scale(None, 1))

    def moved_to(self, events: Events) -> Self:
        """The same scales, for a longer or shorter log."""
        start, end = events.time_range
        return replace(self, start=start, end=end)


class Timeline(NamedTuple):
    """The times at which each key occurs, in order."""

    starts: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, times: np.ndarray, n_keys: int) -> Self:
        counts = np.zeros(n_keys, np.int64)
        for piece in disk.pieces(len(keys)):
            counts += np.bincount(keys[piece], minlength=n_keys)
        timeline = cls(offsets_of(counts), disk.zeros(len(times), times.dtype))
        _deal(timeline, keys, times)
        _sort_by_time(timeline)
        return timeline

    def before(self, keys: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """How often each key of a row occurs before the row's moment."""
        counts = np.zeros(keys.shape, np.int32)
        _count_before(self, keys, moments, counts)
        return counts

    def nth(self, keys: np.ndarray, places: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """The time from each row's moment to each key's occurrence at this place. NaN where there is none."""
        entries = self.starts[keys] + places
        gaps = (self.times.take(entries, mode="clip") - moments[:, None]).astype(np.float32)
        exists = (places >= 0) & (entries < self.starts[keys + 1])
        return np.where(exists, gaps, np.float32(np.nan))


class Archive:
    """The events that a pipeline's sources were fitted on. A feature reaches it as `batch.archive`."""

    def __init__(self, events: Events, period: Period, as_in_0_2: bool = False) -> None:
        """`as_in_0_2` computes features as release 0.2 did, for the boosters that were trained by it.

        Counts then cover the whole log, and a query's own sequence is recognised by its beginning alone.
        """
        self.as_in_0_2 = as_in_0_2
        self.events = events
        self.period = period
        self._newest = int(events.times.max())
        self._extent = self._newest - int(events.times.min())
        self._derived: dict[tuple[Hashable, ...], Any] = {}

    def derive[Derived](self, compute: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """`compute(self, *arguments)`, computed once. A feature keeps its tables here."""
        key = (compute, *arguments)
        if key not in self._derived:
            self._derived[key] = compute(self, *arguments)
        return self._derived[key]

    def now(self, queries: Queries) -> np.ndarray:
        """The time of each query's coming event where it is known, but no later than just after the log's end."""
        present = np.full(len(queries), self.period.end + 1)
        return np.minimum(queries.coming[TIME], present) if self._are_dated(queries) else present

    def counts_as_of(self, queries: Queries, contest: bool) -> bool:
        """Whether counts must stop at each query's own time."""
        return self._are_dated(queries) and not (contest or self.as_in_0_2)

    def counted_until(self, queries: Queries, contest: bool) -> np.ndarray:
        """For each query, the time before which events are counted."""
        return self.now(queries) if self.counts_as_of(queries, contest) else np.full(len(queries), END_OF_TIME)

    def counts_before(self, items: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """How many events each item of a row has before the row's moment."""
        if moments.min(initial=END_OF_TIME) > self._newest:
            return self.events.counts[items]
        return self.timeline.before(items, moments)

    def _are_dated(self, queries: Queries) -> bool:
        return self.events.timed and queries.history.timed and TIME in queries.coming

    @cached_property
    def occurrences(self) -> Occurrences:
        """The events by item, oldest first."""
        index = Occurrences.of(self.events)
        if self.events.timed:
            _sort_by_time(_timeline_of(index), index.rows, index.owners)
        return index

    @cached_property
    def timeline(self) -> Timeline:
        """The times of each item's events."""
        return _timeline_of(self.occurrences)

    @cached_property
    def groups(self) -> QueryGroups:
        """The groups into which the log's layout puts queries, if any."""
        return layout_of(self.events).query_groups(self.events)

    def later(self, history: Events) -> Events:
        """The archive's events that follow each history in its sequence, in reverse: the nearest comes last."""
        events = self.events
        sequences = positions_in(events.keys, history.keys)
        is_found = (sequences != ABSENT) & history.timed
        whole = events.take(sequences, np.where(is_found, events.lengths[sequences], 0))
        last_times = history.times[history.last_rows]
        after = whole.where(whole.times > last_times[whole.owners])
        return replace(after.reversed(), keys=history.keys)

    def shifted(self, history: Events) -> Events:
        """Each history with its later events put before it, their times moved back by the span of the log."""
        later = self.later(history)
        lengths = later.lengths + history.lengths
        offsets = offsets_of(lengths)
        items = np.empty(offsets[-1], np.int32)
        times = np.empty(offsets[-1], np.int64)
        history_starts = offsets[:-1] + later.lengths
        # `later` is reversed, so it is laid out backwards from the row before each history.
        later_rows = np.repeat(history_starts - 1, later.lengths) - later.positions
        history_rows = spans(history_starts, history.lengths)
        items[later_rows] = later.items
        times[later_rows] = later.times - self._extent
        items[history_rows] = history.items
        times[history_rows] = history.times
        return replace(history, items=items, times=times, offsets=offsets, columns={})


def _timeline_of(index: Occurrences) -> Timeline:
    return Timeline(index.starts, disk.taken(index.times, index.rows))


def _sort_by_time(timeline: Timeline, *companions: np.ndarray) -> None:
    """Sorts each key's times in place, and moves the entries of the `companions` with them. Ties keep their order."""
    for keys in disk.whole_sequences(timeline.starts):
        bounds = timeline.starts[keys.start : keys.stop + 1]
        entries = slice(bounds[0], bounds[-1])
        entry_keys = np.arange(len(bounds) - 1).repeat(np.diff(bounds))
        order = np.lexsort((timeline.times[entries], entry_keys))
        for values in (timeline.times, *companions):
            values[entries] = values[entries][order]


@kernel
def _deal(timeline: Timeline, keys: np.ndarray, times: np.ndarray) -> None:
    """Enters each time at the next free place of its key."""
    next_free = timeline.starts.copy()
    for row in range(len(keys)):
        timeline.times[next_free[keys[row]]] = times[row]
        next_free[keys[row]] += 1


@kernel
def _count_before(timeline: Timeline, keys: np.ndarray, moments: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(keys)):
        for column in range(keys.shape[1]):
            key = keys[row, column]
            if key >= 0:
                start = timeline.starts[key]
                stop = timeline.starts[key + 1]
                counts[row, column] = first_at_least(timeline.times, start, stop, moments[row]) - start
