"""The layout of the Booking.com WSDM WebTour 2021 files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd

from datamodules.cells import labels
from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.headers import is_numbered, no_header
from datamodules.names import find, fold, listed, need
from datamodules.options import TIME, Column, DataOptions
from datamodules.splits import TRIP_LENGTH
from datamodules.tables import read_table
from datamodules.text import about
from datamodules.times import DURATIONS

Value = TypeVar("Value")

TRIP_DAYS = "trip_days"
SYNTHETIC_MARKER = "SYNTHETIC.txt"
FLAGS = {"sequence": "utrip_id", "item": "city_id", "time": "checkin", "user": "user_id"}
COLUMNS = {
    TIME: Column(kind="time", known=True),
    "checkout": Column(kind="time", known=True),
    "device_class": Column(kind="categorical", known=True),
    "affiliate_id": Column(kind="categorical", known=True),
    "booker_country": Column(kind="categorical", known=True),
    "hotel_country": Column(kind="categorical"),
}
DERIVED = {TRIP_LENGTH: Column(kind="numeric", known=True), TRIP_DAYS: Column(kind="numeric", known=True)}
NAMES = [*FLAGS.values(), *(name for name in COLUMNS if name != TIME)]


def booking_files(folder: Path) -> list[Path]:
    """The train and the test file, as far as the folder has them."""
    found = [sorted(folder.glob(f"*{part}_set.*"), key=lambda path: len(path.name)) for part in ("train", "test")]
    return [paths[0] for paths in found if paths]


def agrees(options: DataOptions) -> bool:
    """Whether the flags leave the layout's own columns in their parts."""
    flags = options.model_dump()
    return not options.session_gap and all(fold(flags[flag] or name) == fold(name) for flag, name in FLAGS.items())


def is_booking(table: pd.DataFrame) -> bool:
    return all(find(table.columns, name) for name in NAMES)


def read_files(paths: list[Path]) -> pd.DataFrame:
    tables = {}
    for path in paths:
        with about(path.name):
            table = read_table(path, NAMES)
            if is_numbered(table):
                raise no_header(table, f"The Booking.com layout has the columns {listed(NAMES)}.")
            names = {need(table.columns, name, "the Booking.com layout has it"): name for name in NAMES}
            tables[path.name] = table.rename(columns=names)
    return join(tables)


def join(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The train trips, then the test trips."""
    if len(tables) == 2:
        train, test = (pd.Index(labels(table[FLAGS["sequence"]]).texts, dtype=object) for table in tables.values())
        if len(both := train.intersection(test)):
            raise UsageError(f"The trip {both[0]!r} is in both the train and the test file.")
    table = pd.concat(tables, join="inner")
    table.attrs = {"form": " and ".join(tables)}
    return table


def hide_last_stops(table: pd.DataFrame) -> pd.DataFrame:
    """City 0 stands for the stop to predict, in any table that has the layout's names for trips and cities."""
    name = find(table.columns, FLAGS["sequence"]) and find(table.columns, FLAGS["item"])
    if not name:
        return table
    cities = labels(table[name])
    written = pd.Categorical.from_codes(cities.codes, cities.texts)
    return table.assign(**{name: written.remove_categories([text for text in ("0", "0.0") if text in cities.texts])})


def without_trip_columns(events: Events) -> Events:
    """The events without what the contest tells of a whole trip, which a live system learns only at its end."""
    schema = events.schema.model_copy(update={"columns": _not_derived(events.schema.columns)})
    return replace(events, schema=schema, columns=_not_derived(events.columns))


def _not_derived(columns: Mapping[str, Value]) -> dict[str, Value]:
    return {name: column for name, column in columns.items() if name not in DERIVED}


def with_trip_columns(events: Events) -> Events:
    """Adds what the contest tells of a whole trip. `events` still holds the hidden stops."""
    days = (events.columns["checkout"][events.offsets[1:] - 1] - events.times[events.offsets[:-1]]) / DURATIONS["d"]
    whole = {TRIP_LENGTH: events.lengths, TRIP_DAYS: days}
    columns = {name: np.repeat(values.astype(np.float32), events.lengths) for name, values in whole.items()}
    schema = events.schema.model_copy(update={"layout": "booking", "columns": events.schema.columns | DERIVED})
    return replace(events, schema=schema, columns={**events.columns, **columns})
