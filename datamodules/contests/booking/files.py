"""The contest's files and columns."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.options import TIME, Column, DataOptions
from datamodules.tables.column_roles import find, listed, need, normalised
from datamodules.tables.files import read_table
from datamodules.tables.headers import is_numbered, no_header
from datamodules.tables.text import about
from datamodules.tables.times import DURATIONS
from datamodules.tables.values import labels

TRIP_LENGTH = "trip_length"
"""A trip's full number of stops, hidden ones included."""
TRIP_DAYS = "trip_days"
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
    """Whether the flags give every role to the column that has it in the contest, or say nothing of it."""
    flags = options.model_dump()
    return not options.session_gap and all(
        normalised(flags[flag] or name) == normalised(name) for flag, name in FLAGS.items()
    )


def is_booking(table: pd.DataFrame) -> bool:
    """Whether the table has every column of the contest."""
    return all(find(table.columns, name) for name in NAMES)


def read_files(paths: list[Path]) -> pd.DataFrame:
    """The files as one table, with the contest's spelling of the column names."""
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
    """The train trips, then the test trips, as one table. No trip may be in both."""
    if len(tables) == 2:
        train, test = (pd.Index(labels(table[FLAGS["sequence"]]).texts, dtype=object) for table in tables.values())
        both = train.intersection(test)
        if len(both):
            raise UsageError(f"The trip {both[0]!r} is in both the train and the test file.")
    table = pd.concat(tables, join="inner")
    table.attrs = {"form": " and ".join(tables)}
    return table


def hide_last_stops(table: pd.DataFrame) -> pd.DataFrame:
    """The table with city 0, which stands for the stop to predict, as a missing value."""
    name = need(table.columns, FLAGS["item"], "the Booking.com layout has it")
    cities = labels(table[name])
    written = pd.Categorical.from_codes(cities.codes, cities.texts)
    zeros = [text for text in ("0", "0.0") if text in cities.texts]
    return table.assign(**{name: written.remove_categories(zeros)})


def with_trip_columns(events: Events) -> Events:
    """Adds each trip's number of stops and of days. `events` must still hold the hidden stops."""
    starts = events.times[events.first_rows]
    ends = events.columns["checkout"][events.last_rows]
    days = (ends - starts) / DURATIONS["d"]
    whole = {TRIP_LENGTH: events.lengths, TRIP_DAYS: days}
    columns = {name: np.repeat(values.astype(np.float32), events.lengths) for name, values in whole.items()}
    schema = events.schema.model_copy(update={"columns": events.schema.columns | DERIVED})
    return replace(events, schema=schema, columns={**events.columns, **columns})
