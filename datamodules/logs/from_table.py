"""A table to a log: choose the columns, read the rows, order them and code them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import Queries, Schema
from datamodules.logs.build import coded_items, cut_into_trips, to_events, without_gaps, without_strays
from datamodules.logs.column_checks import check_guesses, roles_by_name, with_sessions_apart
from datamodules.logs.duplicates import duplicates
from datamodules.logs.event_rows import EventRows
from datamodules.logs.feedback import Feedback
from datamodules.logs.goals import choose_goal, in_steps
from datamodules.logs.ids import PLACEHOLDERS, taken_texts
from datamodules.logs.item_lists import item_separator
from datamodules.logs.log import Log
from datamodules.logs.marks import Marks
from datamodules.logs.request import LogRequest
from datamodules.logs.rows import LogRows
from datamodules.logs.scan import Scan, SideColumn
from datamodules.options import TIME, TYPE, DataOptions
from datamodules.tables.column_roles import Roles, need
from datamodules.tables.part import as_column
from datamodules.tables.table import Table
from datamodules.tables.text import about
from datamodules.tables.times import day_order
from datamodules.tables.values import vectors
from datamodules.utils import disk


def log_from_table(table: Table, request: LogRequest, no_items: frozenset[str] = PLACEHOLDERS) -> Log:
    """The log with its coming events still in it, for `finish` to take out. `no_items` are texts that name no item."""
    with about(request.label):
        options, passed_over = request.options_for(table.columns)
        notes = [] if table.is_lines else passed_over
        events = _event_rows(table, request, options, notes)
        roles = events.roles
        marks = Marks(events, request.remembered, request.is_queries)
        rows = _scan(events, marks, request, no_items, notes).in_order()
        rows = without_strays(rows, request.is_queries, notes)
        gap = options.session_gap if roles.times or "session_gap" not in request.remembered else None
        if gap:
            rows = cut_into_trips(rows, gap)
        if roles.times:  # what counts as a copy depends on whether the times order a trip
            rows = rows.drop(duplicates(rows, events), "logged twice", notes)
        choice = choose_goal(rows, roles, options, request.remembered)
        rows = without_gaps(in_steps(rows) if choice.goal.steps else rows, notes)
        vocabulary, codes = coded_items(rows, request.vocabulary, request.is_update)
        schema = Schema(
            n_items=len(vocabulary),
            clock=rows.times.clock,
            trips=bool(gap) or roles.are_trips,
            columns=dict(request.columns),
            goal=choice.goal,
            types=marks.types,
        )
        coded = to_events(rows, codes, schema)
        options = options.model_copy(update={"predict": choice.predict, "type": marks.type_flag})
    ids = as_column(taken_texts(rows.sequence_ids, disk.taken(rows.sequences, coded.first_rows)))
    return Log(
        coded,
        vocabulary,
        sequence_ids=ids,
        queries=Queries(coded),
        query_ids=ids,
        options=options if table.is_lines else _options_to_remember(options, roles, rows),
        name=request.name,
        notes=[*table.notes, *notes],
        form=table.form,
        goal_reason=choice.reason,
        sequence_type=None if gap or len(roles.sequence) > 1 else table.type_of(roles.sequence[0]),
        item_type=table.type_of(roles.item),
    )


def _event_rows(table: Table, request: LogRequest, options: DataOptions, notes: list[str]) -> EventRows:
    """Chooses the columns. A run's queries are read as its own log was, so no guess is questioned."""
    roles, passed_over = roles_by_name(table.head, options)
    notes += passed_over
    if roles.times and not options.time_format:
        options = options.model_copy(update={"time_format": day_order(_column(table, roles.times[0]))})
    events = EventRows(table, roles, options, item_separator(table.head, roles, options, request.vocabulary))
    may_ask = not (options.sequence or request.is_queries)
    # A run knows its trained events by their sequences' ids, so its queries must get the same ones.
    may_join = not (options.sequence and request.is_queries)
    events.roles, sharing = with_sessions_apart(events.head, roles, may_join, may_ask)
    notes += sharing if request.is_queries else [*check_guesses(events), *sharing]
    table.require([*events.roles.names, *events.filtered_columns])
    if TIME in request.columns and not roles.times:
        raise UsageError("The model needs the time of each event. Name its column with --time.")
    return events


def _scan(events: EventRows, marks: Marks, request: LogRequest, no_items: frozenset[str], notes: list[str]) -> LogRows:
    sides = {name: _side_column(events, name, request) for name in request.columns if name != TIME}
    used = [*events.roles.names, *(side.name for side in sides.values()), *marks.columns]
    reads_coming_events = any(column.known for column in request.columns.values())
    scan = Scan(events.roles, events.options, sides, marks, no_items, reads_coming_events)
    filtered = [*events.filtered_columns, *marks.target.columns]
    feedback = Feedback(events.head, events.head.columns if request.is_queries else used, filtered)
    for piece in events.pieces([*used, *feedback.counts], each_must_match="where" not in request.remembered):
        scan.add(piece)
        feedback.add(piece)
    notes += [*events.notes, *feedback.conclude(), *marks.conclude()]
    rows = scan.finish(notes)
    columns = {name: values for name, values in rows.columns.items() if name != TYPE or marks.types}
    return replace(rows, columns=columns)


def _side_column(events: EventRows, name: str, request: LogRequest) -> SideColumn:
    own_name = need(events.table.columns, name, "the model uses it")
    events.table.require([own_name])
    column = request.columns[name]
    if column.kind != "vector":
        return SideColumn(own_name, column)
    widths = (vectors(piece[own_name].dropna().head(1000)).shape[1] for piece in events.pieces([own_name]))
    return SideColumn(own_name, column, next(filter(None, widths), 0))


def _column(table: Table, name: str) -> Iterator[pd.Series]:
    """A column's head, and then all of it in pieces."""
    return (piece[name] for piece in chain([table.head], table.pieces([name])))


def _options_to_remember(options: DataOptions, roles: Roles, rows: LogRows) -> DataOptions:
    """The flags, plus what was guessed from the file. A Unix time's unit is left open, as its size tells it."""
    decided = {
        "sequence": None if options.session_gap and roles.user else ",".join(roles.sequence),
        "item": roles.item,
        "user": roles.user,
        "time": ",".join(roles.times) or options.time,
        "time_format": rows.times.format or options.time_format,
        "time_unit": rows.times.unit if rows.times.clock == "counter" else options.time_unit,
    }
    return options.model_copy(update=decided)
