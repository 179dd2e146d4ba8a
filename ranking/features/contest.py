"""Features that read past the query, as the KDD Cup allowed and no live system can."""

import numpy as np
from scipy.stats import rankdata

from datamodules.events import Arrays
from ranking.archive import Archive
from ranking.features.popularity import WINDOWS
from ranking.features.registry import Batch, feature

PROFILE = ("rank", "own_rank", "peak", "lowest", "over_min", "over_mean", "phases", "next", "degree", "to_come", "kept")


@feature(times=True, contest=True)
def later_popularity(batch: Batch) -> Arrays:
    """The candidate's events in windows that begin at the query, and how soon it and the sequence go on."""
    archive, timeline = batch.archive, batch.archive.timeline
    seen = timeline.before(batch.items, batch.now)
    columns = {"item_wait": timeline.nth(batch.items, seen, batch.now)}
    for part in WINDOWS:
        columns[f"next_{part}th"] = timeline.before(batch.items, batch.now + archive.period.span // part) - seen
    if (later := batch.sides.get("later_")) is not None:
        waits = np.append(later.times, 0)[later.offsets[1:] - 1] - batch.now
        columns |= {"wait": np.where(later.lengths > 0, waits, np.nan), "length": later.lengths}
    return columns


@feature(times=True, contest=True)
def phase_profile(batch: Batch) -> Arrays:
    """The candidate's count in the query's whole phase, against other items and against its other phases."""
    phases = batch.archive.phases
    profiles = batch.archive.derive(_profiles)[batch.items, batch.phases[:, None]]
    columns = dict(zip(PROFILE, np.moveaxis(profiles, -1, 0), strict=True))
    keys = batch.items.clip(min=0) * np.int64(len(phases.starts)) + batch.phases[:, None]
    columns["last_event"] = phases.timeline.nth(keys, phases.counts.ravel()[keys] - 1, batch.now)

    # Phases overlap. Those that span the query's time are the ones that its target was taken out of.
    spanning = (phases.starts <= batch.now[:, None]) & (batch.now[:, None] <= phases.stops)
    fewest = np.full((2, *batch.items.shape), np.nan, np.float32)
    for phase, counts in enumerate(batch.archive.derive(_counts_where_present)):
        for side, rows in enumerate((spanning[:, phase], ~spanning[:, phase])):
            fewest[side, rows] = np.fmin(fewest[side, rows], counts[batch.items[rows]])
    return columns | {"fewest_now": fewest[0], "fewest_otherwise": fewest[1]}


def _counts_where_present(archive: Archive) -> np.ndarray:
    """A row a phase, NaN for the items that it lacks."""
    counts = archive.phases.counts.T
    return np.ascontiguousarray(np.where(counts > 0, counts, np.nan), np.float32)


def _profiles(archive: Archive) -> np.ndarray:
    """By item, phase and name in PROFILE."""
    phases, present = archive.phases, archive.derive(_counts_where_present).T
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
