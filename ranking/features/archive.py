"""The events that a ranker may look things up in, with the indexes that its features share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from datamodules.events import Events, Queries
from datamodules.layout import QueryGroups, layout_of
from datamodules.options import TIME
from datamodules.utils.arrays import ABSENT, offsets_of, positions_in, spans
from datamodules.utils.search import first_at_least
from datamodules.utils.threads import kernel
from ranking.retrievers.occurrences import Occurrences

Derived = TypeVar("Derived")

END_OF_TIME = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Period:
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


class Archive:
    """The events that a pipeline's sources were fitted on. A feature reaches it as `batch.archive`."""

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
    def groups(self) -> QueryGroups:
        return layout_of(self.events).query_groups(self.events)

    def later(self, history: Events) -> Events:
        """What each history's sequence goes on with in here, farthest first."""
        events, found = self.events, positions_in(self.events.keys, history.keys)
        whole = events.take(found, np.where((found != ABSENT) & history.timed, events.lengths[found], 0))
        after = whole.where(whole.times > history.times[history.last_rows][whole.owners])
        return replace(after.reversed(), keys=history.keys)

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
                start = timeline.starts[key]
                counts[row, column] = (
                    first_at_least(timeline.times, start, timeline.starts[key + 1], moments[row]) - start
                )
