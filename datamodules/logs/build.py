"""Rows to a log: put in order, cut into trips, coded, and parted from their coming events."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import Events, Queries, Schema
from datamodules.logs.log import MAX_SEQUENCE_LENGTH, Log
from datamodules.logs.rows import LogRows
from datamodules.options import USER, Column
from datamodules.tables.times import read_gap
from datamodules.tables.values import Labels
from datamodules.utils.arrays import offsets_of, spans, stable_order
from datamodules.utils.hashing import keys_of
from datamodules.vocabulary import Vocabulary

COMING = -2
"""The item code of a coming event, until `finish` takes it out."""


def in_order(rows: LogRows) -> LogRows:
    """Sorts sequences by key, events by time, and ties by row. Sequence codes then run from 0 upwards."""
    by_key = np.argsort(keys_of(rows.sequences.texts), kind="stable")
    ranks = np.empty_like(by_key)
    ranks[by_key] = np.arange(len(by_key))
    rows = replace(rows, sequences=Labels(ranks[rows.sequences.codes], rows.sequences.texts[by_key]))
    by_time = np.lexsort([*reversed(rows.ties), rows.times.values])
    return rows.take(by_time[stable_order(rows.sequences.codes[by_time])])


def cut_into_trips(rows: LogRows, gap: str) -> LogRows:
    """Starts a new sequence after each pause longer than `gap`. The trips of `u` get the ids `u_1`, `u_2` and so on."""
    rows = in_order(rows)
    users = rows.sequences.codes
    new_user = np.diff(users) != 0
    long_pause = np.diff(rows.times.values) > read_gap(gap, rows.times)
    starts_trip = np.append(True, new_user | long_pause)
    trip_users = users[starts_trip]
    trips_each = np.bincount(trip_users)
    numbers = pd.Series(spans(np.ones_like(trips_each), trips_each)).astype(str).to_numpy(dtype=object)
    trip_ids = rows.sequences.texts[trip_users] + "_" + numbers
    return replace(rows, sequences=Labels(np.cumsum(starts_trip) - 1, trip_ids))


def arrange(rows: LogRows, notes: list[str]) -> LogRows:
    """Sorts the rows, and drops those without an item unless they end their sequence."""
    rows = in_order(rows)
    not_last = np.append(np.diff(rows.sequences.codes) == 0, False)
    rows = rows.drop(not_last & (rows.items.codes < 0), "without an item", notes)
    if not len(rows.items.texts):
        raise UsageError("No row has an item.")
    return rows


def to_events(rows: LogRows, vocabulary: Vocabulary, columns: Mapping[str, Column], trips: bool) -> Events:
    """Sorted rows as events. A row without an item gets the code COMING."""
    offsets = offsets_of(np.bincount(rows.sequences.codes))
    item_codes = np.append(vocabulary.encode(rows.items.texts), np.int32(COMING))  # a missing item's label is -1
    return Events(
        Schema(n_items=len(vocabulary), clock=rows.times.clock, trips=trips, columns=dict(columns)),
        items=item_codes[rows.items.codes],
        times=rows.times.values,
        offsets=offsets,
        keys=keys_of(rows.sequences.texts),
        columns=rows.columns,
        traits={} if rows.users is None else {USER: rows.users[offsets[:-1]]},
    )


def finish(log: Log) -> Log:
    """Takes the coming events out of a log that still holds them, and cuts overlong sequences."""
    events = log.events
    ids = log.sequence_ids
    notes = list(log.notes)
    ends = events.last_rows
    asking = np.flatnonzero(events.items[ends] == COMING)
    coming = events.known_of(ends[asking])
    events = events.where(events.items != COMING)
    events = _cut_overlong(events, ids, notes)
    if not events.timed:
        events = replace(events, times=events.positions)
    if not len(asking):
        return replace(log, events=events, queries=Queries(events), notes=notes)
    filled = np.flatnonzero(events.lengths)
    log = replace(log, queries=Queries(events.take(asking), coming), query_ids=ids[asking], notes=notes)
    return replace(log, events=events.take(filled), sequence_ids=ids[filled])


def _cut_overlong(events: Events, ids: np.ndarray, notes: list[str]) -> Events:
    """Keeps each sequence's newest MAX_SEQUENCE_LENGTH events, and adds a note if that loses any."""
    excess = np.maximum(events.lengths - MAX_SEQUENCE_LENGTH, 0)
    n_cut = int(np.count_nonzero(excess))
    if not n_cut:
        return events
    noun = "sequences" if n_cut > 1 else "sequence"
    notes.append(
        f"Cut {n_cut:,} {noun} to the newest {MAX_SEQUENCE_LENGTH:,} events, "
        f"leaving out {excess.sum():,}; the longest is {ids[excess.argmax()]!r}."
    )
    return events.newest(MAX_SEQUENCE_LENGTH)
