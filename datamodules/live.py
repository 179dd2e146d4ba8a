"""The events that a live run has been sent since its fit, and how far each query may read them.

Validation reads all that follows its cut in this form, and the server all that its journal holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from datamodules.clock import END_OF_TIME, START_OF_TIME
from datamodules.utils import disk
from datamodules.utils.arrays import Selection, pick, select
from datamodules.utils.hashing import fingerprint
from datamodules.vocabulary import NO_ITEM

if TYPE_CHECKING:
    from datamodules.events import Events

REACH = 3
"""An event is paired with so many before it in its sequence."""
EVIDENCE_WEIGHT = 0.25
WITNESSES = 32
"""A time counts as reached once so many events have it or a later one, so a few wrong clocks cannot move "now"."""
PLACE_MASK = 2**32 - 1


@dataclass(frozen=True, eq=False)
class Segment:
    """Events in the order of time. Counts add up over segments, so the server appends one for each batch."""

    items: np.ndarray
    times: np.ndarray
    weights: np.ndarray
    previous: np.ndarray
    """For each event, the REACH items before it in its sequence, nearest first and padded with NO_ITEM."""

    @classmethod
    def of(cls, events: "Events", chosen: np.ndarray) -> Self:
        """The events within a mask, of items that exist by then. The others can still be their `previous`."""
        times = events.times if events.timed else disk.zeros(len(events), np.int64)
        if (launches := events.available_from) is not None:
            chosen = disk.piecewise(
                lambda keep, item, time: keep & (time >= launches[item]), chosen, events.items, times
            )
        rows = disk.rows_where(chosen)
        rows = disk.taken(rows, _by_time(disk.taken(times, rows)))

        def weights_of(rows: np.ndarray) -> np.ndarray:
            return events.weights[rows] * np.where(events.is_target[rows], 1, EVIDENCE_WEIGHT).astype(np.float32)

        def previous_of(rows: np.ndarray) -> np.ndarray:
            first_rows = events.offsets[disk.places_in(events.offsets, rows, side="right") - 1]
            earlier = rows[:, None] - np.arange(1, REACH + 1)
            return np.where(earlier >= first_rows[:, None], events.items.take(earlier, mode="clip"), np.int32(NO_ITEM))

        weights = disk.piecewise(weights_of, rows)
        return cls(disk.taken(events.items, rows), disk.taken(times, rows), weights, disk.piecewise(previous_of, rows))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        arrays = {name: np.concatenate([part.arrays()[name] for part in parts]) for name in parts[0].arrays()}
        return cls(**pick(arrays, np.argsort(arrays["times"], kind="stable")))

    def __len__(self) -> int:
        return len(self.items)

    def arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def take(self, rows: Selection) -> "Segment":
        return Segment(**pick(self.arrays(), rows))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.arrays())

    @cached_property
    def by_item(self) -> np.ndarray:
        """`item << 32 | row` of each event, sorted. One search finds an item's events before any row."""
        return _sorted_with_places(self.items)

    @cached_property
    def by_previous(self) -> np.ndarray:
        """The same for each cell of `previous`, with its flat index."""
        return _sorted_with_places(self.previous.reshape(-1))

    def indexed(self) -> Self:
        """Builds both indexes now, so that no request has to."""
        _ = self.by_item, self.by_previous
        return self

    def places(self, items: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Where in `by_item` each item's events from its moment on begin. The two arrays broadcast."""
        return self.by_item.searchsorted(items.astype(np.int64) << 32 | self.times.searchsorted(moments))


@dataclass(frozen=True, eq=False)
class Live:
    """Segments, oldest first, as some queries see them."""

    segments: tuple[Segment, ...]
    moments: np.ndarray
    """For each query, the time from which no event may be read."""
    now: np.ndarray
    """For each query, the newest credible time of the events that it may read, or START_OF_TIME."""

    @classmethod
    def until(cls, segment: Segment, moments: np.ndarray) -> Self:
        """What queries at these moments would have seen, had the segment's events been sent as they happened."""
        rows = disk.places_in(segment.times, moments) - WITNESSES
        now = np.full(len(moments), START_OF_TIME)
        now[rows >= 0] = segment.times[rows[rows >= 0]]
        return cls((segment,), moments, now)

    @classmethod
    def whole(cls, segments: Sequence[Segment], n_queries: int) -> Self:
        """For queries that may read everything."""
        return cls(tuple(segments), np.full(n_queries, END_OF_TIME), np.full(n_queries, now_of(segments)))

    def take(self, rows: Selection) -> "Live":
        return Live(self.segments, select(self.moments, rows), select(self.now, rows))

    def after(self, past: Segment) -> "Live":
        """With a model's own events in front."""
        return replace(
            self, segments=(past, *self.segments), now=np.maximum(self.now, past.times[-1:].max(initial=START_OF_TIME))
        )

    def counts(self, items: np.ndarray, queries: np.ndarray, since: np.ndarray | int = START_OF_TIME) -> np.ndarray:
        """How many events each item has from `since` on, as the query with that number sees it. All three broadcast."""
        until = self.moments[queries]
        counts = np.zeros(np.broadcast_shapes(items.shape, np.shape(since)), np.int64)
        for segment in self.segments:
            counts += segment.places(items, until) - segment.places(items, np.asarray(since))
        return counts

    def totals(self, since: np.ndarray) -> np.ndarray:
        """How many events each query sees from its time in `since` on, which has a query a row."""
        until = self.moments[:, None]
        counts = np.zeros(since.shape, np.int64)
        for segment in self.segments:
            counts += segment.times.searchsorted(until) - segment.times.searchsorted(since)
        return counts

    def lifetimes(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The time from the first, and from the latest event of each item in a query's row to its `now`, or NaN."""
        now = self.now[:, None]
        ages = np.full(items.shape, np.nan, np.float32)
        idle_times = ages.copy()
        for segment in filter(len, self.segments):
            starts = segment.places(items, np.asarray(START_OF_TIME))
            stops = segment.places(items, self.moments[:, None])
            first, latest = segment.times[segment.by_item.take([starts, stops - 1], mode="clip") & PLACE_MASK]
            np.fmax(ages, now - first, out=ages, where=stops > starts)
            np.fmin(idle_times, now - latest, out=idle_times, where=stops > starts)
        return ages, idle_times


def now_of(segments: Sequence[Segment]) -> int:
    """The newest time that WITNESSES of these events have reached."""
    newest = [np.full(WITNESSES, START_OF_TIME), *(segment.times[-WITNESSES:] for segment in segments)]
    return int(np.sort(np.concatenate(newest))[-WITNESSES])


def _sorted_with_places(codes: np.ndarray) -> np.ndarray:
    pieces = disk.pieces(len(codes))
    packed = disk.joined(codes[at].astype(np.int64) << 32 | np.arange(at.start, at.stop) for at in pieces)
    packed.sort()
    return packed


def _by_time(times: np.ndarray) -> np.ndarray:
    """A stable argsort that holds no long array in memory."""
    ranks = disk.places_in(disk.ordered(times), times)
    return disk.piecewise(lambda packed: packed & PLACE_MASK, _sorted_with_places(ranks))
