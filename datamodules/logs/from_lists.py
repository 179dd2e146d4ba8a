"""Queries from lists of raw ids, as Python callers and the server give them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from datamodules.errors import UsageError, unknown
from datamodules.events import Events, Queries, Schema
from datamodules.layout import layouts
from datamodules.logs.goals import EVENT
from datamodules.logs.log import MAX_SEQUENCE_LENGTH
from datamodules.logs.marks import marks_of_lists
from datamodules.logs.scan import side_column
from datamodules.options import TIME, USER, DataOptions
from datamodules.steps import neutral_order, opens_step
from datamodules.tables.text import about
from datamodules.tables.time_scales import NO_TIME
from datamodules.tables.times import read_times
from datamodules.tables.values import is_list, labels, text_of
from datamodules.utils.arrays import offsets_of, spans
from datamodules.utils.hashing import keys_of
from datamodules.vocabulary import Vocabulary

PerEvent = Sequence[Sequence[Any]]


@about("Histories")
def queries_from_lists(
    histories: PerEvent,
    vocabulary: Vocabulary,
    schema: Schema,
    times: PerEvent | None = None,
    fields: Mapping[str, PerEvent] | None = None,
    coming: Mapping[str, Sequence[Any]] | None = None,
    users: Sequence[Any] | None = None,
    ids: Sequence[Any] | None = None,
    options: DataOptions = DataOptions(),  # noqa: B008
    marks: Mapping[str, PerEvent] | None = None,
) -> Queries:
    """One query for each history, in the order given. The result's schema lists only what was given.

    `times` and each of `fields` and `marks` (types, weights, targets) have a value for every event; `users`, the
    sequences' `ids` and each of `coming` have one for every history. `schema` and `options` are the run's.
    """
    if not _is_sequence(histories) or not all(map(_is_flat_sequence, histories)):
        raise UsageError("Each must be a list of item ids, such as [['a', 'b'], ['c']].")
    lengths = np.array([len(history) for history in histories], dtype=np.int64)
    item_ids = [text_of(item) for history in histories for item in history]
    items = vocabulary.encode(item_ids)
    fields = fields or {}
    coming = coming or {}
    _check_names(fields, coming, schema)

    positions = spans(np.zeros_like(lengths), lengths)
    event_times = positions if times is None else times_of(_per_event("times", times, lengths), schema, options)
    columns = {
        name: side_column(_per_event(name, values, lengths), schema.columns[name], options, event_times)
        for name, values in fields.items()
    }
    given_marks = {name: _per_event(name, values, lengths) for name, values in (marks or {}).items()}
    columns |= marks_of_lists(given_marks, schema, options)
    coming_columns = _coming_columns(coming, lengths, schema, options)
    for name in layouts()[schema.layout].sequence_columns:
        if name in coming_columns and name not in columns:
            columns[name] = np.repeat(coming_columns[name], lengths)
    traits = {} if users is None else {USER: labels(_per_query("users", users, lengths)).keys()}
    given = {name: column for name, column in schema.columns.items() if name in columns or name in coming_columns}
    clock = "none" if times is None else schema.clock
    query_schema = schema.model_copy(update={"clock": clock, "columns": given})
    keys = np.arange(len(lengths)) if ids is None else keys_of([text_of(name) for name in ids])
    events = Events(query_schema, items, event_times, offsets_of(lengths), keys, columns, traits)
    if times is not None:
        events = _in_order(events, keys_of(item_ids), ties_are_steps=options.predict != EVENT)
    events = events.newest(MAX_SEQUENCE_LENGTH)
    if not events.timed and events.times is not positions:
        events = replace(events, times=events.positions)
    return Queries(events, coming_columns)


def _in_order(events: Events, item_keys: np.ndarray, ties_are_steps: bool) -> Events:
    """Each history by time. Its ties may be steps, as in a table, although the run's own log had none."""
    by_time = np.lexsort((events.times, events.owners))
    events = events.gather(slice(None), by_time, events.lengths)
    starts = opens_step(events.offsets, [events.times])
    if starts.all() or not ties_are_steps:
        return events
    within_steps = neutral_order(starts, item_keys[by_time], events.times, events.columns)
    events = events.gather(slice(None), within_steps, events.lengths)
    return events.with_goal(steps=True)


def _check_names(fields: Iterable[str], coming: Iterable[str], schema: Schema) -> None:
    """Refuses a field that the run does not have."""
    for name in fields:
        if name == TIME or name not in schema.columns:
            raise unknown("field", name, set(schema.columns) - {TIME} or ["none: this run has no fields"])
    known = _known_names(schema)
    for name in coming:
        is_time = name == TIME and schema.clock != "none"
        if name not in known and not is_time:
            raise unknown("field of the coming event", name, known or ["none: this run has no such fields"])


def _known_names(schema: Schema) -> list[str]:
    return [name for name, column in schema.columns.items() if column.known]


def _coming_columns(
    coming: Mapping[str, Sequence[Any]], lengths: np.ndarray, schema: Schema, options: DataOptions
) -> dict[str, np.ndarray]:
    """The fields of the coming events as arrays, with one value for each history."""
    given = {name: _per_query(name, values, lengths) for name, values in coming.items()}
    times = times_of(given[TIME], schema, options) if TIME in given else np.zeros_like(lengths)
    known = _known_names(schema)
    return {
        name: times if name == TIME else side_column(values, schema.columns[name], options, times)
        for name, values in given.items()
        if name in known  # a run that did not learn from the coming event's time goes by its own newest event
    }


def _is_flat_sequence(values: Any) -> bool:
    return _is_sequence(values) and not any(map(is_list, values))


def _is_sequence(values: object) -> bool:
    return isinstance(values, list | tuple | np.ndarray | pd.Series)


def _per_event(name: str, values: PerEvent, lengths: np.ndarray) -> pd.Series:
    """One list for each history, flattened into a column."""
    if not _is_sequence(values) or [len(own) if _is_sequence(own) else -1 for own in values] != lengths.tolist():
        raise UsageError(f"{name} needs a list for each history, with one value for each of its items.")
    return pd.Series(list(chain.from_iterable(values)), dtype=object, name=name)


def _per_query(name: str, values: Sequence[Any], lengths: np.ndarray) -> pd.Series:
    if not _is_sequence(values) or len(values) != len(lengths):
        raise UsageError(f"{name} needs one value for each history.")
    return pd.Series(list(values), dtype=object, name=name)


def times_of(values: pd.Series, schema: Schema, options: DataOptions) -> np.ndarray:
    """Reads times, none of which may be missing or of another kind than the run's."""
    times = read_times(values, options)
    if (times.values == NO_TIME).any():
        raise UsageError(f"{values.name} has a missing value. Give every time, or none.")
    if len(values) and schema.clock not in ("none", times.clock):
        expected = "dates or Unix times" if schema.clock == "date" else "plain numbers"
        raise UsageError(f"This run's times are {expected}, and {values.iloc[0]!r} in {values.name} is not.")
    return times.values
