"""Times as they are stored, and the units that users give them in."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from datamodules.clock import DAY, SECOND
from datamodules.errors import UsageError
from datamodules.tables.part import as_array
from datamodules.tables.values import bad_cell

NO_TIME = np.iinfo(np.int64).min
DURATIONS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": DAY}
SCALES = DURATIONS | {"count": SECOND, "fraction": 10**18}
"""What one unit of a numeric time is stored as."""
EARLIEST_DATE = pd.Timestamp("1678-01-01", tz="UTC")
LATEST_DATE = pd.Timestamp("2261-12-31 23:59:59", tz="UTC")

_UNIT_WORDS = {
    "ns": "ns|nanos|nanoseconds?", "us": "us|micros|microseconds?", "ms": "ms|millis|milliseconds?",
    "s": "s|secs?|seconds?", "m": "m|mins?|minutes?", "h": "h|hrs?|hours?", "d": "d|days?",
}  # fmt: skip


class Times(NamedTuple):
    """A time column as integers, with how it was read."""

    values: np.ndarray
    """int64, with NO_TIME for a missing one."""
    clock: Literal["none", "counter", "date"]
    unit: str | None = None
    """What the numbers counted, if they were numbers."""
    format: str | None = None
    """The order of day and month, where the dates had to settle it."""


def unit_named(word: str) -> str:
    """The short name of a unit, such as `s` for `Seconds`. Any other word comes back as it is."""
    for unit, spellings in _UNIT_WORDS.items():
        if re.fullmatch(spellings, word, re.IGNORECASE):
            return unit
    return word


def read_duration(flag: str, text: str, times: Times) -> int:
    """A flag's length of time, on the scale of the times. A bare number counts what the time column does."""
    found = re.fullmatch(r"\s*(\d{1,30}(?:\.\d+)?)\s*([a-zA-Z]*)\s*", text)
    if not found or (found[2] and unit_named(found[2]) not in DURATIONS):
        raise UsageError(f"{flag} {text} is not a length of time such as 90s, 30m, 6h or 2d.")
    if times.clock == "none":
        raise UsageError(f"{flag} needs times. Name their column with --time.")
    if found[2] and times.clock == "counter" and times.unit not in DURATIONS:
        raise UsageError(
            f"The times are plain numbers. Say what they count with --time-unit, or drop the {found[2]!r}."
        )
    unit = unit_named(found[2]) or times.unit
    if unit is None:
        raise UsageError(f"{flag} {text} needs a unit, as in {text}s, {text}m, {text}h or {text}d.")
    return round(float(found[1]) * SCALES[unit])


def read_period(flag: str, text: str, times: Times) -> int:
    """Like `read_duration`, for a length that is above 0 and might be meant in months."""
    if re.fullmatch(r"[\d.\s]+M\s*", text):  # it would be read as minutes
        raise UsageError(f"{flag} {text} may mean months or minutes. Write it like 90d or 3min.")
    length = read_duration(flag, text, times)
    if not length:
        raise UsageError(f"{flag} {text} must be longer than 0.")
    return length


def nanoseconds(column: pd.Series, dates: pd.Series) -> np.ndarray:
    """Dates as nanoseconds since 1970. A few such as 9999-12-31 are clipped to what can be stored, and stay strays."""
    moments = as_array(dates).to_numpy(zero_copy_only=False)  # in UTC, and in the dates' own unit
    tick = np.ones(1, moments.dtype).astype("datetime64[ns]").item()  # in nanoseconds
    ticks = moments.view(np.int64)
    storable = ticks.clip(EARLIEST_DATE.value // tick, LATEST_DATE.value // tick)
    missing = np.isnat(moments)
    beyond = (storable != ticks) & ~missing
    if 2 * np.count_nonzero(beyond) >= len(beyond) > 0:
        raise bad_cell(column, beyond, "is not between the years 1678 and 2261.")
    return np.where(missing, NO_TIME, storable * tick)
