"""The KDD Cup's features, which count by phase. On any other log, ten equal stretches of time stand for the phases."""

from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from datamodules.clock import END_OF_TIME
from datamodules.contests.kdd.phases import PHASES, phase_copies
from datamodules.events import Arrays, Events
from datamodules.layout import NO_GROUP
from datamodules.utils import disk
from ranking.features.archive import Archive, Period, Timeline
from ranking.features.registry import Batch, feature

TIME_BUCKETS = 10
PROFILE = ("rank", "own_rank", "peak", "lowest", "over_min", "over_mean", "phases", "next", "degree", "to_come", "kept")


class Phases(NamedTuple):
    """A contest's phases, or else equal stretches of the log's time."""

    counts: np.ndarray
    """A row an item, a column a phase."""
    timeline: Timeline
    """By the key `item * number of phases + phase`."""
    starts: np.ndarray
    stops: np.ndarray

    def keys(self, items: np.ndarray, phases: np.ndarray) -> np.ndarray:
        """The timeline's key for each item of a row, in the row's phase."""
        return items * np.int64(len(self.starts)) + phases[:, None]


@feature(times=True)
def phase_popularity(batch: Batch) -> Arrays:
    """Counts in the query's phase or time bucket, and in the one before, up to the horizon."""
    phases = batch.archive.derive(_phases)
    query_phases = _phase_of_queries(batch)
    keys = phases.keys(batch.items, query_phases)
    count = phases.timeline.before(keys, batch.horizon)
    previous = np.where(query_phases[:, None] > 0, phases.timeline.before(keys - 1, batch.horizon), np.nan)
    start = phases.starts[query_phases]
    stop = phases.stops[query_phases]
    return {
        "count": count,
        "previous": previous,
        "rise": count - previous,
        "elapsed": (batch.now - start) / (stop - start + 1),
    }


@feature(times=True, contest=True)
def phase_profile(batch: Batch) -> Arrays:
    """The candidate's count in the query's whole phase, against other items and against its other phases."""
    phases = batch.archive.derive(_phases)
    query_phases = _phase_of_queries(batch)
    profiles = batch.archive.derive(_profiles)[batch.items, query_phases[:, None]]
    columns = dict(zip(PROFILE, np.moveaxis(profiles, -1, 0), strict=True))
    keys = phases.keys(batch.items.clip(min=0), query_phases)
    last_places = phases.counts.ravel()[keys] - 1
    columns["last_event"] = phases.timeline.nth(keys, last_places, batch.now)

    # Phases overlap. Those that span the query's time are the ones that its target was taken out of.
    spanning = (phases.starts <= batch.now[:, None]) & (batch.now[:, None] <= phases.stops)
    fewest = np.full((2, *batch.items.shape), np.nan, np.float32)
    for phase, counts in enumerate(batch.archive.derive(_counts_where_present)):
        for side, rows in enumerate((spanning[:, phase], ~spanning[:, phase])):
            fewest[side, rows] = np.fmin(fewest[side, rows], counts[batch.items[rows]])
    return columns | {"fewest_now": fewest[0], "fewest_otherwise": fewest[1]}


def _phases(archive: Archive) -> Phases:
    """The contest's phases where the log has them, or else TIME_BUCKETS equal stretches of its time."""
    events = archive.events
    period = archive.period
    copies = phase_copies(events) if PHASES in events.columns else _time_buckets(events, period)
    keys = disk.GrowingArray()
    times = disk.GrowingArray()
    starts = np.full(len(copies), END_OF_TIME)
    stops = np.full(len(copies), period.start)
    for phase, rows in enumerate(copies):
        for piece in disk.pieces(len(rows)):
            own_times = events.times[rows[piece]]
            keys.append(events.items[rows[piece]] * np.int64(len(copies)) + phase)
            times.append(own_times)
            credible_times = own_times.clip(period.start, period.end)
            starts[phase] = credible_times.min(initial=starts[phase])
            stops[phase] = credible_times.max(initial=stops[phase])
    timeline = Timeline.of(keys.finish(), times.finish(), events.n_items * len(copies))
    counts = np.diff(timeline.starts).reshape(events.n_items, len(copies))
    return Phases(counts, timeline, starts, stops)


def _time_buckets(events: Events, period: Period) -> list[np.ndarray]:
    """The rows in each of TIME_BUCKETS equal stretches of the period."""
    bucket_length = (period.end - period.start) // TIME_BUCKETS + 1
    rows = [disk.GrowingArray() for _ in range(TIME_BUCKETS)]
    for piece in disk.pieces(len(events)):
        buckets = (events.times[piece].clip(period.start, period.end) - period.start) // bucket_length
        for bucket, own_rows in enumerate(rows):
            own_rows.append(piece.start + np.flatnonzero(buckets == bucket))
    return [own_rows.finish() for own_rows in rows]


def _phase_of_queries(batch: Batch) -> np.ndarray:
    """Each query's phase in the contest, or else the last phase or time bucket to begin before it."""
    starts = batch.archive.derive(_phases).starts
    last_begun = np.where(starts < batch.now[:, None], np.arange(len(starts)), 0).max(axis=1)
    named = batch.archive.groups.of(batch.queries)
    return np.where(named == NO_GROUP, last_begun, named)


def _counts_where_present(archive: Archive) -> np.ndarray:
    """A row a phase, NaN for the items that it lacks."""
    counts = archive.derive(_phases).counts.T
    return np.ascontiguousarray(np.where(counts > 0, counts, np.nan), np.float32)


def _profiles(archive: Archive) -> np.ndarray:
    """The values of `phase_profile` that do not depend on the query, by item, phase and name in PROFILE."""
    phases = archive.derive(_phases)
    present = archive.derive(_counts_where_present).T
    counts = phases.counts
    items = np.arange(len(phases.counts))[None]
    degrees = counts.cumsum(axis=1)
    lowest_count = np.fmin.reduce(present, axis=1, keepdims=True)
    total = degrees[:, -1:]
    # Each item's events, of any phase, within each phase's stretch of time.
    during = []
    for start, stop in zip(phases.starts, phases.stops, strict=True):
        up_to_stop = archive.timeline.before(items, stop[None] + 1)
        during.append(up_to_stop - archive.timeline.before(items, start[None]))
    columns = {
        "rank": rankdata(counts, "dense", axis=0),
        "own_rank": sum(present > present[:, [phase]] for phase in range(counts.shape[1])),
        "peak": counts == counts.max(axis=1, keepdims=True),
        "lowest": present == lowest_count,
        "over_min": present - lowest_count,
        "over_mean": counts - (counts**2).sum(axis=1, keepdims=True) / total.clip(min=1),
        "phases": (counts > 0).sum(axis=1, keepdims=True),
        "next": np.pad(counts[:, 1:].astype(np.float32), ((0, 0), (0, 1)), constant_values=np.nan),
        "degree": degrees,
        "to_come": total - degrees,
        "kept": counts - np.vstack(during).T,
    }
    return np.stack([np.broadcast_to(columns[name], counts.shape) for name in PROFILE], axis=-1, dtype=np.float32)
