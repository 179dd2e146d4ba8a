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
    """Sequences by key, events by time, ties by row. Sequence codes then run from 0 upwards."""
    by_key = np.argsort(keys_of(rows.sequences.texts), kind="stable")
    ranks = np.empty_like(by_key)
    ranks[by_key] = np.arange(len(by_key))
    rows = replace(rows, sequences=Labels(ranks[rows.sequences.codes], rows.sequences.texts[by_key]))
    by_time = np.lexsort([*reversed(rows.ties), rows.times.values])
    return rows.take(by_time[stable_order(rows.sequences.codes[by_time])])


def cut_into_trips(rows: LogRows, gap: str) -> LogRows:
    rows = in_order(rows)
    owners = rows.sequences.codes
    starts = np.append(True, (np.diff(owners) != 0) | (np.diff(rows.times.values) > read_gap(gap, rows.times)))
    counts = np.bincount(owners[starts])
    numbers = pd.Series(spans(np.ones_like(counts), counts)).astype(str).to_numpy(dtype=object)
    return replace(rows, sequences=Labels(np.cumsum(starts) - 1, rows.sequences.texts[owners[starts]] + "_" + numbers))


def arrange(rows: LogRows, notes: list[str]) -> LogRows:
    """In order, and without an item only at the end of a sequence."""
    rows = in_order(rows)
    inner = np.append(np.diff(rows.sequences.codes) == 0, False)
    rows = rows.drop(inner & (rows.items.codes < 0), "without an item", notes)
    if not len(rows.items.texts):
        raise UsageError("No row has an item.")
    return rows


def to_events(rows: LogRows, vocabulary: Vocabulary, columns: Mapping[str, Column], trips: bool) -> Events:
    offsets = offsets_of(np.bincount(rows.sequences.codes))
    return Events(
        Schema(n_items=len(vocabulary), clock=rows.times.clock, trips=trips, columns=dict(columns)),
        np.append(vocabulary.encode(rows.items.texts), np.int32(COMING))[rows.items.codes],
        rows.times.values,
        offsets,
        keys_of(rows.sequences.texts),
        rows.columns,
        {} if rows.users is None else {USER: rows.users[offsets[:-1]]},
    )


def finish(log: Log) -> Log:
    """Takes the coming events out of a log that still holds them, and cuts overlong sequences."""
    events, ids, notes = log.events, log.sequence_ids, list(log.notes)
    ends = events.last_rows
    asking = np.flatnonzero(events.items[ends] == COMING)
    coming = events.known_of(ends[asking])
    events = events.where(events.items != COMING)
    excess = np.maximum(events.lengths - MAX_SEQUENCE_LENGTH, 0)
    if cut := int(np.count_nonzero(excess)):
        notes.append(
            f"Cut {cut:,} sequence{'s' * (cut > 1)} to the newest {MAX_SEQUENCE_LENGTH:,} events, "
            f"leaving out {excess.sum():,}; the longest is {ids[excess.argmax()]!r}."
        )
        events = events.newest(MAX_SEQUENCE_LENGTH)
    if not events.timed:
        events = replace(events, times=events.positions)
    if not len(asking):
        return replace(log, events=events, queries=Queries(events), notes=notes)
    filled = np.flatnonzero(events.lengths)
    log = replace(log, queries=Queries(events.take(asking), coming), query_ids=ids[asking], notes=notes)
    return replace(log, events=events.take(filled), sequence_ids=ids[filled])
