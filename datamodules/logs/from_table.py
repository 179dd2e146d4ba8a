"""A table to a log: choose the columns, read the rows, order them and code them."""

from dataclasses import replace

import pandas as pd
import pyarrow as pa

from datamodules.events import Queries
from datamodules.logs.build import arrange, cut_into_trips, to_events
from datamodules.logs.log import Log
from datamodules.logs.request import LogRequest
from datamodules.logs.rows import LogRows, check_place_is_item, read_rows, select, shared_sequences, without_strays
from datamodules.options import DataOptions
from datamodules.tables.column_roles import CITIES, PLACES, Roles, normalised
from datamodules.tables.headers import LINES
from datamodules.tables.text import about
from datamodules.vocabulary import Vocabulary


def log_from_table(table: pd.DataFrame, request: LogRequest) -> Log:
    """The log with its coming events still in it, for `finish` to take out."""
    form = table.attrs["form"]
    notes = list(table.attrs.get("notes", []))
    for name in table.columns[table.dtypes == pd.ArrowDtype(pa.uuid())]:
        table[name] = pd.Series(pa.array(table[name]).to_pylist(), table.index, object)
    with about(request.label):
        options, passed_over = request.options_for(list(table.columns))
        if form != LINES:
            notes += passed_over
        roles = Roles.of(list(table.columns), options)
        if not options.item and request.vocabulary is None:
            notes += _check_guess(table, roles)
        notes += shared_sequences(table, roles)
        rows = read_rows(select(table, options.where), roles, options, request.columns, notes)
        types = [_type_of(table[name], form) for name in (roles.sequence, roles.item)]
        del table
        rows = without_strays(rows, are_queries=request.vocabulary is not None, notes=notes)
        gap = options.session_gap if roles.times or "session_gap" not in request.remembered else None
        if gap:
            rows = cut_into_trips(rows, gap)
        rows = arrange(rows, notes)
        vocabulary = Vocabulary.of(rows.items.texts) if request.vocabulary is None else request.vocabulary
        events = to_events(rows, vocabulary, request.columns, trips=bool(gap) or roles.are_trips)
    ids = rows.sequences.texts
    options = options if form == LINES else _options_to_remember(options, roles, rows)
    log = Log(events, vocabulary, ids, Queries(events), ids, options, request.name, notes, form)
    return replace(log, sequence_type=None if gap else types[0], item_type=types[1])


def _type_of(column: pd.Series, form: str) -> pa.DataType | None:
    if "Parquet" not in form and "DataFrame" not in form:
        return None
    try:
        return pa.array(column.dropna().head(1000)).type
    except (pa.ArrowException, OverflowError):
        return None


def _check_guess(table: pd.DataFrame, roles: Roles) -> list[str]:
    """Refuses an unlikely item column. Where there was a choice of columns, a note says which were taken."""
    if normalised(roles.item) in (*PLACES, *CITIES) and not roles.are_trips:
        check_place_is_item(table, roles)
    if len(table.columns) <= 2 + len(roles.times):
        return []
    order = " and ".join(map(repr, roles.times)) or "the rows"
    return [f"Taking {roles.sequence!r} as the sequence and {roles.item!r} as the item, in the order of {order}."]


def _options_to_remember(options: DataOptions, roles: Roles, rows: LogRows) -> DataOptions:
    """The flags, plus what was guessed from the file. A Unix time's unit is left open, as its size tells it."""
    decided = {
        "sequence": None if options.session_gap else roles.sequence,
        "item": roles.item,
        "user": roles.user,
        "time": ",".join(roles.times) or options.time,
        "time_format": rows.times.format or options.time_format,
        "time_unit": rows.times.unit if rows.times.clock == "counter" else options.time_unit,
    }
    return options.model_copy(update=decided)
