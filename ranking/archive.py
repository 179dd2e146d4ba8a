"""The events that a ranker may look things up in, with the indexes that its features share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from datamodules.events import Events, Queries, offsets_of, spans
from datamodules.gaps import time_scale
from datamodules.kdd_split import NO_PHASE, PHASE, PHASES, phase_copies, phase_counts
from datamodules.kernels import kernel
from datamodules.vocabulary import UNKNOWN, positions_in
from ranking.occurrences import Occurrences

Derived = TypeVar("Derived")

TIME_BUCKETS = 10


class Timeline(NamedTuple):
    """The times at which each key occurs, in order."""

    starts: np.ndarray
    times: np.ndarray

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
    def __init__(self, events: Events) -> None:
        self.events = events
        self.start, self.end = int(events.times.min()), int(events.times.max())
        self._derived: dict[Callable[[Archive], Any], Any] = {}

    def derive(self, compute: Callable[["Archive"], Derived]) -> Derived:
        """`compute(self)`, computed once. A feature keeps its tables here."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return self._derived[compute]

    @cached_property
    def median_gap(self) -> float:
        return time_scale(self.events, None, 1)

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
        if PHASES in events.columns:
            copies = phase_copies(events)
        else:
            buckets = (events.times - self.start) // ((self.end - self.start) // TIME_BUCKETS + 1)
            copies = [np.flatnonzero(buckets == bucket) for bucket in range(TIME_BUCKETS)]
        counts, times = phase_counts(events, copies), [events.times[rows] for rows in copies]
        keys = np.concatenate([events.items[rows] * np.int64(len(copies)) + at for at, rows in enumerate(copies)])
        joined = np.concatenate(times)
        timeline = Timeline(offsets_of(counts.ravel()), joined[np.lexsort((joined, keys))])
        starts = np.array([own.min(initial=np.iinfo(np.int64).max) for own in times])
        return Phases(counts, timeline, starts, np.array([own.max(initial=self.start) for own in times]))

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
        items[moved], times[moved] = later.items, later.times - (self.end - self.start)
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
