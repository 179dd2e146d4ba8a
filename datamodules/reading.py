"""`read_log`: whatever a user brings, to a log."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from datamodules import booking
from datamodules.assembly import arrange, cut_into_trips, finish, to_events
from datamodules.log import Log
from datamodules.names import USUAL, Roles, find, flagged, time_names
from datamodules.options import Column, DataOptions
from datamodules.rows import Rows, read_rows, select
from datamodules.synthetic import demo_trips
from datamodules.tables import Source, is_numbered, no_header, read_table
from datamodules.text import about
from datamodules.vocabulary import Vocabulary


def read_log(
    source: Source | None,
    options: DataOptions = DataOptions(),  # noqa: B008
    columns: Mapping[str, Column] = {},
    *,
    items: Source | None = None,
    vocabulary: Vocabulary | None = None,
) -> Log:
    """Reads a table, a file of lines, a contest's folder or, for None, the built-in synthetic trips.

    `columns` are the side columns to keep. With a fitted run's `vocabulary`, items that it lacks are UNKNOWN, and
    `options` are defaults: one that names a column which is not there is passed over.
    """
    notes: list[str] = []
    name = _name_of(source)
    with about(source if isinstance(source, str | Path) else name):
        table = _open(source, options, notes)
        if vocabulary is not None:
            options = _applicable(options, list(table.columns), notes)
        contest = booking.is_booking(table) and booking.agrees(options)
        if contest:
            table = booking.hide_last_stops(table)
            columns = {key: column for key, column in columns.items() if key not in booking.DERIVED} | booking.COLUMNS
        roles = Roles.of(list(table.columns), options.model_copy(update=booking.FLAGS) if contest else options)
        rows = read_rows(select(table, options.where), roles, options, columns, notes)
        del table
        rows = arrange(cut_into_trips(rows, options.session_gap) if options.session_gap else rows, notes)
    if vocabulary is None:
        vocabulary = Vocabulary.of(rows.items.texts)
    events = to_events(rows, vocabulary, columns, trips=contest or bool(options.session_gap))
    if contest:
        events = booking.with_trip_columns(events)
    return finish(events, rows.sequences.texts, vocabulary, _remembered(options, roles, rows), name, notes)


def _name_of(source: Source | None) -> str:
    if source is None:
        return "built-in synthetic trips"
    if isinstance(source, pd.DataFrame):
        return "DataFrame"
    path = Path(source).resolve()
    synthetic = ((path if path.is_dir() else path.parent) / booking.SYNTHETIC_MARKER).exists()
    return f"{path.name} (synthetic)" if synthetic else path.name


def _open(source: Source | None, options: DataOptions, notes: list[str]) -> pd.DataFrame:
    if source is None:
        return booking.join(list(demo_trips()[:2]))
    if not isinstance(source, pd.DataFrame) and (files := booking.booking_files(Path(source))):
        if len(files) == 1:
            notes.append(f"Of the train and the test file, only {files[0].name} is there.")
        return booking.read_files(files)
    names = flagged(options)
    by_number = bool(names) and all(name.isdecimal() for name in names)
    table = read_table(source, [] if by_number else [*USUAL, *names], lines=True)
    if is_numbered(table) and not by_number:
        raise no_header(table, "Name the columns with --sequence, --item and --time, by number if there is no header.")
    return table


def _applicable(options: DataOptions, columns: list[str], notes: list[str]) -> DataOptions:
    """A run's flags, less those that this file has no column for."""
    named = {flag: [getattr(options, flag)] for flag in ("sequence", "item", "user") if getattr(options, flag)}
    named["time"] = time_names(columns, options)
    absent = [flag for flag, names in named.items() if not all(find(columns, name) for name in names)]
    where = [condition for condition in options.where if find(columns, condition.partition("=")[0])]
    update = dict.fromkeys(absent) | {"where": where}
    if "user" in absent or "time" in absent:
        update["session_gap"] = None
    return options.model_copy(update=update)


def _remembered(options: DataOptions, roles: Roles, rows: Rows) -> DataOptions:
    """The flags, with what the file settled. An epoch's unit is left open, since its size always tells it."""
    settled = {
        "sequence": None if options.session_gap else roles.sequence,
        "item": roles.item,
        "user": roles.user,
        "time": ",".join(roles.times) or options.time,
        "time_format": rows.times.format or options.time_format,
        "time_unit": rows.times.unit if rows.times.clock == "counter" else options.time_unit,
    }
    return options.model_copy(update=settled)
