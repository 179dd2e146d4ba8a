"""`read_log`: whatever a user brings, to a log."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa

from datamodules import booking
from datamodules.assembly import arrange, cut_into_trips, finish, to_events
from datamodules.errors import UsageError
from datamodules.events import Queries
from datamodules.headers import LINES, is_numbered, no_header
from datamodules.items import with_items
from datamodules.kdd import is_kdd_folder, read_kdd
from datamodules.log import Log
from datamodules.names import CITIES, PLACES, USERS, USUAL, Roles, find, flagged, fold, listed, time_names
from datamodules.options import Column, DataOptions
from datamodules.rows import Rows, check_place_is_item, read_rows, select, shared_sequences, without_strays
from datamodules.synthetic import demo_trips
from datamodules.tables import Source, read_table
from datamodules.text import about
from datamodules.vocabulary import Vocabulary


def read_log(
    source: Source | None,
    options: DataOptions = DataOptions(),  # noqa: B008
    columns: Mapping[str, Column] = {},
    *,
    items: Source | None = None,
    vocabulary: Vocabulary | None = None,
    remembered: Collection[str] = (),
) -> Log:
    """Reads a table, a file of lines, a contest's folder or, for None, the built-in synthetic trips.

    `columns` are the side columns to keep. With a fitted run's `vocabulary`, items that it lacks are UNKNOWN.
    `remembered` names the options that come from that run: one whose column is not there is passed over.
    `items` are for a new run.
    """
    for name, given in (("data", source), ("items", items)):
        if not isinstance(given, str | Path | pd.DataFrame | None):
            raise UsageError(f"The {name} must be a path or a pandas DataFrame, not a {type(given).__name__}.")
    if isinstance(source, str | Path) and is_kdd_folder(Path(source)):
        log = _read_kdd(Path(source), _without(options, remembered), columns, vocabulary)
    else:
        with about(source if isinstance(source, str | Path) else _name_of(source)):
            log = _read_rows(source, options, columns, vocabulary, remembered)
    pa.default_memory_pool().release_unused()  # NumPy could not reuse what Arrow keeps
    return log if items is None else with_items(log, items)


def _read_kdd(folder: Path, options: DataOptions, columns: Mapping[str, Column], vocabulary: Vocabulary | None) -> Log:
    if flagged(options) or options.session_gap or options.where:
        raise UsageError(
            f"{folder} is in the KDD Cup layout, which takes no column flags. Drop them, or name one file."
        )
    log = read_kdd(folder, vocabulary)
    if missing := [name for name in columns if name not in log.events.schema.columns]:
        raise UsageError(f"The model uses {listed(missing)}, which the KDD Cup layout does not have.")
    return replace(log, options=DataOptions(text_model=options.text_model), form="KDD Cup layout")


def _read_rows(
    source: Source | None,
    options: DataOptions,
    columns: Mapping[str, Column],
    vocabulary: Vocabulary | None,
    remembered: Collection[str],
) -> Log:
    table = _open(source, options, lenient=vocabulary is not None)
    form, notes = table.attrs["form"], list(table.attrs.get("notes", []))
    options = _applicable(options, remembered, list(table.columns), [] if form == LINES else notes)
    table = booking.hide_last_stops(table)
    if contest := booking.is_booking(table) and booking.agrees(options):
        form = f"Booking.com layout, {form}"
        options = options.model_copy(update=booking.FLAGS)
        columns = {name: column for name, column in columns.items() if name not in booking.DERIVED} | booking.COLUMNS
    roles = Roles.of(list(table.columns), options)
    if not (contest or options.item or vocabulary is not None) and len(table.columns) > 2 + len(roles.times):
        order = " and ".join(map(repr, roles.times)) or "the rows"
        notes.append(
            f"Taking {roles.sequence!r} as the sequence and {roles.item!r} as the item, in the order of {order}."
        )
    if not options.item and fold(roles.item) in (*PLACES, *CITIES) and not roles.are_trips and vocabulary is None:
        check_place_is_item(table, roles)
    notes += shared_sequences(table, roles)
    rows = read_rows(select(table, options.where), roles, options, columns, notes)
    del table
    rows = without_strays(rows, vocabulary is not None, notes)
    gap = options.session_gap if roles.times or "session_gap" not in remembered else None
    rows = arrange(cut_into_trips(rows, gap) if gap else rows, notes)
    vocabulary = Vocabulary.of(rows.items.texts) if vocabulary is None else vocabulary
    events = to_events(rows, vocabulary, columns, trips=contest or bool(gap) or roles.are_trips)
    events = booking.with_trip_columns(events) if contest else events
    ids, options = rows.sequences.texts, options if form == LINES else _remembered(options, roles, rows)
    return finish(Log(events, vocabulary, ids, Queries(events), ids, options, _name_of(source), notes, form))


def _name_of(source: Source | None) -> str:
    if source is None:
        return "built-in synthetic trips"
    if isinstance(source, pd.DataFrame):
        return "DataFrame"
    path = Path(source).resolve()
    synthetic = ((path if path.is_dir() else path.parent) / booking.SYNTHETIC_MARKER).exists()
    return f"{path.name} (synthetic)" if synthetic else path.name


def _open(source: Source | None, options: DataOptions, lenient: bool) -> pd.DataFrame:
    if source is None:
        trips = demo_trips()
        return booking.join({"train trips": trips.train, "test trips": trips.test})
    if not isinstance(source, pd.DataFrame) and (files := booking.booking_files(Path(source))):
        return booking.read_files(files)
    names = flagged(options)
    by_number = bool(names) and all(name.isdecimal() for name in names)
    table = read_table(source, [*USUAL, *([] if by_number else names)], lines=lenient or not by_number)
    if by_number and not is_numbered(table) and len(USUAL.intersection(map(fold, table.columns))) == 1:
        return read_table(source)  # a lone usual word, such as the event type `order`, is a value and no header
    if is_numbered(table) and not by_number:
        raise no_header(table, "Name the columns with --sequence, --item and --time, by number if there is no header.")
    return table


def _without(options: DataOptions, names: Collection[str]) -> DataOptions:
    return DataOptions(**options.model_dump(exclude=set(names)))


def _applicable(options: DataOptions, remembered: Collection[str], columns: list[str], notes: list[str]) -> DataOptions:
    """The flags, less the remembered ones that this file has no column for."""
    named = {flag: [name] for flag in ("sequence", "item", "user") if (name := getattr(options, flag))}
    named["time"] = time_names(columns, options)
    absent = [flag for flag, names in named.items() if flag in remembered and not all(find(columns, n) for n in names)]
    where = options.where
    if "where" in remembered:
        where = [condition for condition in where if find(columns, condition.partition("=")[0])]
    passed = [f"--{flag} {getattr(options, flag)}" for flag in absent]
    if passed := passed + [f"--where {condition}" for condition in options.where if condition not in where]:
        notes.append(f"Passed over {', '.join(passed)}: there is no such column.")
    cut = "session_gap" not in remembered or "user" not in absent or find(columns, *USERS)
    gap = options.session_gap if cut else None
    return options.model_copy(update=dict.fromkeys(absent) | {"where": where, "session_gap": gap})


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
