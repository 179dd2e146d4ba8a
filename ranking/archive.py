"""The events that a ranker may look things up in, with the indexes that its features share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from datamodules.events import Events, Queries, offsets_of, spans
from datamodules.gaps import time_scale
from datamodules.kdd_split import NO_PHASE, PHASE, PHASES, phase_copies, phase_counts
from datamodules.kernels import kernel
from datamodules.options import TIME
from datamodules.vocabulary import UNKNOWN, positions_in
from ranking.occurrences import Occurrences

Derived = TypeVar("Derived")

TIME_BUCKETS = 10
END_OF_TIME = np.iinfo(np.int64).max


class Period(NamedTuple):
    """The times that features go by. A ranker saves them, so that it is served with the windows that it learned."""

    start: int
    end: int
    span: int
    """The length of which windows are shares."""
    rate: float
    """One over the median gap between a sequence's events, or 0 without times."""

    @classmethod
    def of(cls, events: Events) -> Self:
        start, end = events.time_range
        return cls(start, end, end - start, 1 / time_scale(events, None, 1))

    def moved_to(self, events: Events) -> Self:
        """The same scales, for a longer or shorter log."""
        start, end = events.time_range
        return self._replace(start=start, end=end)


class Timeline(NamedTuple):
    """The times at which each key occurs, in order."""

    starts: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, times: np.ndarray, n_keys: int) -> Self:
        return cls(offsets_of(np.bincount(keys, minlength=n_keys)), times[np.lexsort((times, keys))])

    def before(self, keys: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """How often each key of a row occurs before the row's moment."""
        counts = np.zeros(keys.shape, np.int32)
        _count_before(self, keys, moments, counts)
        return counts

    def nth(self, keys: np.ndarray, places: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """The time from each row's moment to each key's occurrence at this place. NaN where there is none."""
        entries = self.starts[keys] + places
        gaps = (self.times.take(entries, mode="clip") - moments[:, None]).astype(np.float32)
        return np.where((places >= 0) & (entries < self.starts[keys + 1]), gaps, np.float32(np.nan))


class Phases(NamedTuple):
    """A contest's phases, or else equal stretches of the log's time."""

    counts: np.ndarray
    """A row an item, a column a phase."""
    timeline: Timeline
    """By the key `item * number of phases + phase`."""
    starts: np.ndarray
    stops: np.ndarray


class Archive:
    def __init__(self, events: Events, period: Period, as_in_0_2: bool = False) -> None:
        """Boosters need the features that they learned from, so those of release 0.2 get them `as_in_0_2`.

        Counts then cover the whole log, and a query's own sequence is known by its beginning alone.
        """
        self.as_in_0_2 = as_in_0_2
        self.events = events
        self.period = period
        self._newest = int(events.times.max())
        self._extent = self._newest - int(events.times.min())
        self._derived: dict[Callable[[Archive], Any], Any] = {}

    def derive(self, compute: Callable[["Archive"], Derived]) -> Derived:
        """`compute(self)`, computed once. A feature keeps its tables here."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return self._derived[compute]

    def now(self, queries: Queries) -> np.ndarray:
        """The time of each query's coming event where it is known, but no later than just after the log's end."""
        present = np.full(len(queries), self.period.end + 1)
        return np.minimum(queries.coming[TIME], present) if self._are_dated(queries) else present

    def counts_as_of(self, queries: Queries, contest: bool) -> bool:
        """Whether counts must stop at each query's own time."""
        return self._are_dated(queries) and not (contest or self.as_in_0_2)

    def counted_until(self, queries: Queries, contest: bool) -> np.ndarray:
        return self.now(queries) if self.counts_as_of(queries, contest) else np.full(len(queries), END_OF_TIME)

    def counts_before(self, items: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """The events of each item of a row before the row's moment."""
        if moments.min(initial=END_OF_TIME) > self._newest:
            return self.events.counts[items]
        return self.timeline.before(items, moments)

    def _are_dated(self, queries: Queries) -> bool:
        return self.events.timed and queries.history.timed and TIME in queries.coming

    @cached_property
    def occurrences(self) -> Occurrences:
        """Oldest first."""
        order = np.argsort(self.events.times, kind="stable") if self.events.timed else None
        return Occurrences.of(self.events, order)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.occurrences.starts, self.events.times[self.occurrences.rows])

    @cached_property
    def phases(self) -> Phases:
        events = self.events
        start, end = self.period.start, self.period.end
        if PHASES in events.columns:
            copies = phase_copies(events)
        else:
            buckets = (events.times.clip(start, end) - start) // ((end - start) // TIME_BUCKETS + 1)
            copies = [np.flatnonzero(buckets == bucket) for bucket in range(TIME_BUCKETS)]
        counts = phase_counts(events, copies)
        keys = np.concatenate([events.items[rows] * np.int64(len(copies)) + at for at, rows in enumerate(copies)])
        timeline = Timeline.of(keys, events.times[np.concatenate(copies)], counts.size)
        credible = [events.times[rows].clip(start, end) for rows in copies]
        starts = np.array([times.min(initial=END_OF_TIME) for times in credible])
        stops = np.array([times.max(initial=start) for times in credible])
        return Phases(counts, timeline, starts, stops)

    def contest_phases(self, queries: Queries) -> np.ndarray:
        """Each query's phase in the contest, or NO_PHASE if it names none that is here."""
        if PHASES not in self.events.columns or PHASE not in queries.coming:
            return np.full(len(queries), NO_PHASE)
        return np.where(queries.coming[PHASE] < len(self.phases.starts), queries.coming[PHASE], NO_PHASE)

    @cached_property
    def degrees(self) -> np.ndarray:
        """A row an item: its official degree in each phase of a contest, and last, at NO_PHASE, its count."""
        official = [self.phases.counts.cumsum(axis=1)] if PHASES in self.events.columns else []
        return np.hstack([*official, self.events.counts[:, None]]).astype(np.float32)

    def later(self, history: Events) -> Events:
        """What each history's sequence goes on with in here, farthest first."""
        events, found = self.events, positions_in(self.events.keys, history.keys)
        whole = events.take(found, np.where((found != UNKNOWN) & history.timed, events.lengths[found], 0))
        after = whole.where(whole.times > history.times[history.offsets[1:] - 1][whole.owners])
        rows = np.repeat(after.offsets[1:] - 1, after.lengths) - after.positions
        return replace(after.gather(slice(None), rows, after.lengths), keys=history.keys)

    def shifted(self, history: Events) -> Events:
        """Each history behind its later events, which are moved back by the span of the log."""
        later = self.later(history)
        lengths = later.lengths + history.lengths
        offsets = offsets_of(lengths)
        items, times = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.int64)
        moved = np.repeat(offsets[:-1] + later.lengths - 1, later.lengths) - later.positions
        kept = spans(offsets[:-1] + later.lengths, history.lengths)
        items[moved], times[moved] = later.items, later.times - self._extent
        items[kept], times[kept] = history.items, history.times
        return replace(history, items=items, times=times, offsets=offsets, columns={})


@kernel
def _count_before(timeline: Timeline, keys: np.ndarray, moments: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(keys)):
        for column in range(keys.shape[1]):
            key = keys[row, column]
            if key >= 0:
                low, size = timeline.starts[key], timeline.starts[key + 1] - timeline.starts[key]
                while size:
                    half = size >> 1
                    earlier = timeline.times[low + half] < moments[row]
                    low, size = (low + half + 1, size - half - 1) if earlier else (low, half)
                counts[row, column] = low - timeline.starts[key]
