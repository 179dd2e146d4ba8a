"""The KDD Cup's features, which count by phase. On any other log, ten equal stretches of time stand for the phases."""

from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from datamodules.contests.kdd.phases import PHASES, phase_copies, phase_counts
from datamodules.events import Arrays
from datamodules.layout import NO_GROUP
from ranking.features.archive import END_OF_TIME, Archive, Timeline
from ranking.features.registry import Batch, feature

PROFILE = ("rank", "own_rank", "peak", "lowest", "over_min", "over_mean", "phases", "next", "degree", "to_come", "kept")


class Phases(NamedTuple):
    """A contest's phases, or else equal stretches of the log's time."""

    counts: np.ndarray
    """A row an item, a column a phase."""
    timeline: Timeline
    """By the key `item * number of phases + phase`."""
    starts: np.ndarray
    stops: np.ndarray


TIME_BUCKETS = 10


@feature(times=True)
def phase_popularity(batch: Batch) -> Arrays:
    """Counts in the query's phase or time bucket, and in the one before, up to the horizon."""
    phases = batch.archive.derive(_phases)
    own_phases = _phase_of_queries(batch)
    keys = batch.items * np.int64(len(phases.starts)) + own_phases[:, None]
    own = phases.timeline.before(keys, batch.horizon)
    previous = np.where(own_phases[:, None] > 0, phases.timeline.before(keys - 1, batch.horizon), np.nan)
    start, stop = phases.starts[own_phases], phases.stops[own_phases]
    return {
        "count": own,
        "previous": previous,
        "rise": own - previous,
        "elapsed": (batch.now - start) / (stop - start + 1),
    }


@feature(times=True, contest=True)
def phase_profile(batch: Batch) -> Arrays:
    """The candidate's count in the query's whole phase, against other items and against its other phases."""
    phases = batch.archive.derive(_phases)
    own_phases = _phase_of_queries(batch)
    profiles = batch.archive.derive(_profiles)[batch.items, own_phases[:, None]]
    columns = dict(zip(PROFILE, np.moveaxis(profiles, -1, 0), strict=True))
    keys = batch.items.clip(min=0) * np.int64(len(phases.starts)) + own_phases[:, None]
    columns["last_event"] = phases.timeline.nth(keys, phases.counts.ravel()[keys] - 1, batch.now)

    # Phases overlap. Those that span the query's time are the ones that its target was taken out of.
    spanning = (phases.starts <= batch.now[:, None]) & (batch.now[:, None] <= phases.stops)
    fewest = np.full((2, *batch.items.shape), np.nan, np.float32)
    for phase, counts in enumerate(batch.archive.derive(_counts_where_present)):
        for side, rows in enumerate((spanning[:, phase], ~spanning[:, phase])):
            fewest[side, rows] = np.fmin(fewest[side, rows], counts[batch.items[rows]])
    return columns | {"fewest_now": fewest[0], "fewest_otherwise": fewest[1]}


def _phases(archive: Archive) -> Phases:
    events = archive.events
    start = archive.period.start
    end = archive.period.end
    credible_times = events.times.clip(start, end)
    if PHASES in events.columns:
        copies = phase_copies(events)
    else:
        buckets = (credible_times - start) // ((end - start) // TIME_BUCKETS + 1)
        copies = [np.flatnonzero(buckets == bucket) for bucket in range(TIME_BUCKETS)]
    counts = phase_counts(events, copies)
    keys = np.concatenate([events.items[rows] * np.int64(len(copies)) + phase for phase, rows in enumerate(copies)])
    timeline = Timeline.of(keys, events.times[np.concatenate(copies)], counts.size)
    starts = np.array([credible_times[rows].min(initial=END_OF_TIME) for rows in copies])
    stops = np.array([credible_times[rows].max(initial=start) for rows in copies])
    return Phases(counts, timeline, starts, stops)


def _phase_of_queries(batch: Batch) -> np.ndarray:
    """Each query's phase in the contest, or else the last phase or time bucket to begin before it."""
    starts = batch.archive.derive(_phases).starts
    begun = np.where(starts < batch.now[:, None], np.arange(len(starts)), 0).max(axis=1)
    named = batch.archive.groups.of(batch.queries)
    return np.where(named == NO_GROUP, begun, named)


def _counts_where_present(archive: Archive) -> np.ndarray:
    """A row a phase, NaN for the items that it lacks."""
    counts = archive.derive(_phases).counts.T
    return np.ascontiguousarray(np.where(counts > 0, counts, np.nan), np.float32)


def _profiles(archive: Archive) -> np.ndarray:
    """By item, phase and name in PROFILE."""
    phases, present = archive.derive(_phases), archive.derive(_counts_where_present).T
    counts, items = phases.counts, np.arange(len(phases.counts))[None]
    degrees, least = counts.cumsum(axis=1), np.fmin.reduce(present, axis=1, keepdims=True)
    total = degrees[:, -1:]
    during = [
        archive.timeline.before(items, stop[None] + 1) - archive.timeline.before(items, start[None])
        for start, stop in zip(phases.starts, phases.stops, strict=True)
    ]
    columns = {
        "rank": rankdata(counts, "dense", axis=0),
        "own_rank": sum(present > present[:, [phase]] for phase in range(counts.shape[1])),
        "peak": counts == counts.max(axis=1, keepdims=True),
        "lowest": present == least,
        "over_min": present - least,
        "over_mean": counts - (counts**2).sum(axis=1, keepdims=True) / total.clip(min=1),
        "phases": (counts > 0).sum(axis=1, keepdims=True),
        "next": np.pad(counts[:, 1:].astype(np.float32), ((0, 0), (0, 1)), constant_values=np.nan),
        "degree": degrees,
        "to_come": total - degrees,
        "kept": counts - np.vstack(during).T,
    }
    return np.stack([np.broadcast_to(columns[name], counts.shape) for name in PROFILE], axis=-1, dtype=np.float32)
