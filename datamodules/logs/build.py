"""Rows to a log: cleaned, cut into trips, coded, and parted from their coming events."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.clock import plausible_dates, usual_dates
from datamodules.events import Events, Queries, Schema
from datamodules.logs.ids import GrowingTexts
from datamodules.logs.log import MAX_SEQUENCE_LENGTH, Log, SequenceIds
from datamodules.logs.rows import LogRows
from datamodules.options import ITEM_KEY, USER
from datamodules.tables.time_scales import read_duration
from datamodules.utils import disk
from datamodules.utils.arrays import spans
from datamodules.utils.hashing import keys_of
from datamodules.vocabulary import NO_ITEM, Vocabulary

COMING = -2
"""The item code of a coming event, until `finish` takes it out."""


def without_strays(rows: LogRows, are_queries: bool, notes: list[str]) -> LogRows:
    """Drops the rows whose date lies far from all the others.

    An old history still wants an answer, so queries lose only placeholder dates, and never all their rows.
    """
    if rows.times.clock != "date":
        return rows
    times = rows.times.values
    # A coming event may lie as far ahead as the user likes.
    past = (times[piece][rows.items[piece] >= 0] for piece in disk.pieces(len(rows)))
    oldest, newest = (plausible_dates if are_queries else usual_dates)(past)

    def strays_in(piece: slice, offsets: np.ndarray) -> np.ndarray:
        happened = rows.items[piece] >= 0
        strays = happened & ((times[piece] < oldest) | (times[piece] > newest))
        if are_queries and strays.any():
            keeps_some = np.logical_or.reduceat(happened & ~strays, offsets[:-1])
            strays &= np.repeat(keeps_some, np.diff(offsets))
        return strays

    strays = disk.joined(strays_in(piece, offsets) for piece, offsets in rows.pieces())
    return rows.drop(strays, "with a stray time, far from all the others", notes)


def cut_into_trips(rows: LogRows, gap: str) -> LogRows:
    """Starts a new sequence after each pause longer than `gap`. The trips of `u` get the ids `u_1`, `u_2` and so on."""
    longest_pause = read_duration("--session-gap", gap, rows.times)
    trip_ids = GrowingTexts()
    keys = disk.GrowingArray()
    sequences = disk.GrowingArray()
    for piece, offsets in rows.pieces():
        starts_trip = np.append(True, np.diff(rows.times.values[piece]) > longest_pause)
        starts_trip[offsets[:-1]] = True
        trips_each = np.add.reduceat(starts_trip, offsets[:-1])
        users = rows.sequence_ids.take(rows.sequences[piece][starts_trip])
        numbers = pa.array(spans(np.ones_like(trips_each), trips_each)).cast(users.type)
        ids = pc.binary_join_element_wise(users, numbers, pa.scalar("_", users.type))
        trips = np.cumsum(starts_trip) - 1
        keys.append(keys_of(ids.to_numpy(zero_copy_only=False))[trips])
        sequences.append(len(trip_ids) + trips)
        trip_ids.append(ids)
    return replace(rows, keys=keys.finish(), sequences=sequences.finish(), sequence_ids=trip_ids.finish()).in_order()


def without_gaps(rows: LogRows, notes: list[str]) -> LogRows:
    """Drops the rows without an item, unless they end their sequence."""

    def gaps_in(piece: slice, offsets: np.ndarray) -> np.ndarray:
        gaps = rows.items[piece] < 0
        gaps[offsets[1:] - 1] = False
        return gaps

    return rows.drop(disk.joined(gaps_in(*piece) for piece in rows.pieces()), "without an item", notes)


def _items_with_rows(rows: LogRows) -> np.ndarray:
    """Those of `item_ids` that still have a row, as indices. They go by their keys, as in a vocabulary."""
    has_row = np.zeros(len(rows.item_ids) + 1, bool)  # the last place takes the index -1
    for piece in disk.pieces(len(rows)):
        has_row[rows.items[piece]] = True
    by_key = np.argsort(rows.item_keys)
    return by_key[has_row[by_key]]


def coded_items(rows: LogRows, vocabulary: Vocabulary | None, extend: bool) -> tuple[Vocabulary, np.ndarray]:
    """A run's vocabulary, extended if asked, or else that of the rows' items; and the code of each of `item_ids`."""
    if vocabulary is None:
        kept = _items_with_rows(rows)
        codes = np.full(len(rows.item_ids), NO_ITEM, np.int32)
        codes[kept] = np.arange(len(kept))
        return Vocabulary(rows.item_ids[kept]), codes
    if extend:
        vocabulary = vocabulary.extended(rows.item_ids[_items_with_rows(rows)])
    return vocabulary, vocabulary.encode(rows.item_ids)


def to_events(rows: LogRows, codes: np.ndarray, schema: Schema) -> Events:
    """Sorted rows as events, given the `codes` of their item ids. A row without an item gets the code COMING."""
    item_codes = np.append(codes, np.int32(COMING))  # a missing item's index is -1
    items = disk.taken(item_codes, rows.items)
    first_rows = rows.offsets[:-1]
    columns = dict(rows.columns)
    if schema.goal.has_sets and disk.piecewise(lambda own: own == NO_ITEM, items).any():
        columns[ITEM_KEY] = disk.taken(rows.item_keys, rows.items)
    return Events(
        schema,
        items=items,
        times=rows.times.values,
        offsets=rows.offsets,
        keys=disk.taken(rows.keys, first_rows),
        columns=columns,
        traits={} if rows.users is None else {USER: disk.taken(rows.users, first_rows)},
    )


def finish(log: Log) -> Log:
    """Takes the coming events out of a log that still holds them, and cuts overlong sequences."""
    events = log.events
    ids = log.sequence_ids
    notes = list(log.notes)
    happened = disk.piecewise(lambda items: items != COMING, events.items)
    coming_rows = disk.rows_where(disk.piecewise(np.logical_not, happened))
    asking = np.searchsorted(events.offsets, coming_rows, "right") - 1
    coming = events.known_of(coming_rows)
    events = events.where(happened)
    events = _cut_overlong(events, ids, notes)
    if not events.timed:
        events = replace(events, times=events.positions)
    if not len(asking):
        return replace(log, events=events, queries=Queries(events), notes=notes)
    filled = np.flatnonzero(events.lengths)
    log = replace(log, queries=Queries(events.take(asking), coming), query_ids=ids[asking], notes=notes)
    return replace(log, events=events.take(filled), sequence_ids=ids[filled])


def _cut_overlong(events: Events, ids: SequenceIds, notes: list[str]) -> Events:
    """Keeps each sequence's newest MAX_SEQUENCE_LENGTH events, and adds a note if that loses any."""
    lengths = events.lengths
    excess = lengths[lengths > MAX_SEQUENCE_LENGTH] - MAX_SEQUENCE_LENGTH
    n_cut = len(excess)
    if not n_cut:
        return events
    noun = "sequences" if n_cut > 1 else "sequence"
    notes.append(
        f"Cut {n_cut:,} {noun} to the newest {MAX_SEQUENCE_LENGTH:,} events, "
        f"leaving out {excess.sum():,}; the longest is {ids[lengths.argmax()]!r}."
    )
    return events.newest(MAX_SEQUENCE_LENGTH)
