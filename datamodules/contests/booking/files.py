"""The contest's files and columns."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.logs.ids import PLACEHOLDERS
from datamodules.options import TIME, Column, DataOptions
from datamodules.tables.column_roles import find, listed, need, normalised
from datamodules.tables.part import Part
from datamodules.tables.table import Table, about_file
from datamodules.tables.time_scales import DURATIONS
from datamodules.tables.values import labels

TRIP_LENGTH = "trip_length"
"""A trip's full number of stops, hidden ones included."""
TRIP_DAYS = "trip_days"
FLAGS = {"sequence": "utrip_id", "item": "city_id", "time": "checkin", "user": "user_id"}
RULES = {"predict": "event"}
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
NO_CITY = PLACEHOLDERS | {"0", "0.0"}
"""City 0 stands for the stop to predict."""


def booking_files(folder: Path) -> list[Path]:
    """The train and the test file, as far as the folder has them."""
    found = [sorted(folder.glob(f"*{part}_set.*"), key=lambda path: len(path.name)) for part in ("train", "test")]
    return [paths[0] for paths in found if paths]


def agrees(options: DataOptions) -> bool:
    """Whether the flags give every role to the column that has it in the contest and keep its goal, or are silent."""
    flags = options.model_dump()
    if options.session_gap or options.target:
        return False
    return all(normalised(flags[flag] or name) == normalised(name) for flag, name in (FLAGS | RULES).items())


def is_booking(table: Table) -> bool:
    """Whether the table has every column of the contest."""
    return all(find(table.columns, name) for name in NAMES)


def check_files(table: Table) -> None:
    """Refuses a folder's files unless each has the contest's columns, and no trip is in both."""
    for part in table.parts:
        with about_file(part.name):
            if part.numbered:
                raise Table([part]).no_header(f"The Booking.com layout has the columns {listed(NAMES)}.")
            for name in NAMES:
                need(part.names, name, "the Booking.com layout has it")
    if len(table.parts) == 2:
        train, test = map(_trip_ids, table.parts)
        both = train.intersection(test)
        if len(both):
            raise UsageError(f"The trip {both[0]!r} is in both the train and the test file.")


def _trip_ids(part: Part) -> pd.Index:
    name = need(part.names, FLAGS["sequence"], "the Booking.com layout has it")
    return pd.Index(labels(Table([part]).frame([name])[name]).texts, dtype=object)


def with_trip_columns(events: Events) -> Events:
    """Adds each trip's number of stops and of days. `events` must still hold the hidden stops."""
    starts = events.times[events.first_rows]
    ends = events.columns["checkout"][events.last_rows]
    days = (ends - starts) / DURATIONS["d"]
    whole = {TRIP_LENGTH: events.lengths, TRIP_DAYS: days}
    columns = {name: np.repeat(values.astype(np.float32), events.lengths) for name, values in whole.items()}
    schema = events.schema.model_copy(update={"columns": events.schema.columns | DERIVED})
    return replace(events, schema=schema, columns={**events.columns, **columns})
