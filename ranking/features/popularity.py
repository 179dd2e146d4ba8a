"""How often a candidate is chosen: overall, lately and, in a contest, after the query."""

from collections.abc import Callable

import numpy as np

from datamodules.events import Arrays, Events
from datamodules.options import TIME
from datamodules.steps import step_ages, step_starts
from datamodules.utils import disk
from ranking.features.archive import Archive, Timeline
from ranking.features.registry import Batch, feature

WINDOWS = (1024, 256, 64, 16, 4)
"""A window is the log's span divided by one of these."""


@feature()
def popularity(batch: Batch) -> Arrays:
    """The candidate's count, and where in their sequences its events stand, which hints at its age without times."""
    if not batch.archive.counts_as_of(batch.queries, batch.contest):
        return {name: values[batch.items] for name, values in batch.archive.derive(_item_statistics).items()}
    # The statistics that need a sequence's whole length are left out: it lies partly after the query.
    followed = batch.archive.derive(_followed).before(batch.items, batch.now)
    sequences = batch.archive.derive(_first_in_sequence).before(batch.items, batch.now)
    return {
        "count": batch.counts,
        "ending": (batch.counts - followed) / batch.counts.clip(min=1),
        "loyalty": batch.counts / sequences.clip(min=1),
    }


@feature(times=True)
def recent_popularity(batch: Batch) -> Arrays:
    """Counts in windows that end at the query; and at its last event, if the query's own time is not known."""
    archive = batch.archive
    columns = {}
    ends = {"": batch.now}
    if batch.timed and TIME not in batch.queries.coming:
        ends["then_"] = np.minimum(batch.last_times, batch.now)
    for name, end in ends.items():
        total = archive.counts_before(batch.items, end)
        columns[f"{name}total"] = total
        for divisor in WINDOWS:
            earlier = archive.timeline.before(batch.items, end - archive.period.span // divisor)
            columns[f"{name}last_{divisor}th"] = total - earlier
        columns[f"{name}trend"] = columns[f"{name}last_16th"] / (total + np.float32(1))
    return columns


@feature(times=True, contest=True)
def later_popularity(batch: Batch) -> Arrays:
    """The candidate's events in windows that begin at the query, and how soon it and the sequence go on."""
    archive = batch.archive
    timeline = batch.archive.timeline
    seen = timeline.before(batch.items, batch.now)
    columns = {"item_wait": timeline.nth(batch.items, seen, batch.now)}
    for divisor in WINDOWS:
        window_end = batch.now + archive.period.span // divisor
        columns[f"next_{divisor}th"] = timeline.before(batch.items, window_end) - seen
    later = batch.sides.get("later_")
    if later is not None:
        next_times = np.append(later.times, 0)[later.last_rows]  # the 0 is there in case no sequence goes on
        waits = next_times - batch.now
        columns |= {"wait": np.where(later.lengths > 0, waits, np.nan), "length": later.lengths}
    return columns


def _followed(archive: Archive) -> Timeline:
    """By item, the times at which another step followed one of its own in a sequence."""

    def find(events: Events) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(step_ages(events))
        starts = step_starts(events)
        next_steps = np.cumsum(starts)[rows]
        return events.items[rows], events.times[starts][next_steps]

    return _timeline_of(archive.events, find)


def _first_in_sequence(archive: Archive) -> Timeline:
    """By item, the times at which it entered a sequence."""

    def find(events: Events) -> tuple[np.ndarray, np.ndarray]:
        pairs = events.owners * events.n_items + events.items  # of a sequence and an item
        _, rows = np.unique(pairs, return_index=True)
        return events.items[rows], events.times[rows]

    return _timeline_of(archive.events, find)


def _timeline_of(events: Events, find: Callable[[Events], tuple[np.ndarray, np.ndarray]]) -> Timeline:
    """The timeline of the items and times that `find` gives for each piece of the events."""
    items = disk.GrowingArray()
    times = disk.GrowingArray()
    for found_items, found_times in map(find, events.pieces()):
        items.append(found_items)
        times.append(found_times)
    return Timeline.of(items.finish(), times.finish(), events.n_items)


def _item_statistics(archive: Archive) -> Arrays:
    """The columns of `popularity` by item, over the whole archive."""
    events = archive.events
    sums: dict[str, np.ndarray] = {}
    for piece in events.pieces():
        for name, values in _places_in_sequence(piece).items():
            sums[name] = sums.get(name, 0) + np.bincount(piece.items, values, events.n_items)
    columns = {name: total / events.counts.clip(min=1) for name, total in sums.items()}
    columns["count"] = events.counts
    columns["loyalty"] = events.counts / archive.occurrences.sequence_counts().clip(min=1)
    return {name: values.astype(np.float32) for name, values in columns.items()}


def _places_in_sequence(events: Events) -> Arrays:
    """For each event: whether it ends its sequence, how late in it it stands, and how many steps that has."""
    following = step_ages(events)
    lengths = following[events.first_rows[events.owners]] + 1
    return {"ending": following == 0, "lateness": 1 - following / lengths, "company": np.log(lengths)}
