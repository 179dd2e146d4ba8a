"""A column of dates, epochs or counters, to int64."""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from datamodules.clock import EDGE_SHARE, SECOND
from datamodules.errors import UsageError, unknown
from datamodules.options import DataOptions
from datamodules.tables.values import bad_cell, not_a_number, present, try_numbers

NO_TIME = np.iinfo(np.int64).min
DURATIONS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": 86400 * SECOND}
SCALES = DURATIONS | {"count": SECOND, "fraction": 10**18}
"""What one unit of a numeric time is stored as."""
FIRST_EPOCH = 10**17
"""March 1973. Numbers that would fall before it are counters."""
PLACEHOLDERS = (0, -1)
"""What programs write for a date that they do not know. Among dates they are read as 1970, and so as strays."""
_WRITTEN_PLACEHOLDERS = r"0|-1|0000-00-00(?:[ T]00:00:00)?"
_DATE_LIMITS = pd.Timestamp("1678-01-01", tz="UTC"), pd.Timestamp("2261-12-31 23:59:59", tz="UTC")

_UNIT_WORDS = {
    "ns": "ns|nanos|nanoseconds?", "us": "us|micros|microseconds?", "ms": "ms|millis|milliseconds?",
    "s": "s|secs?|seconds?", "m": "m|mins?|minutes?", "h": "h|hrs?|hours?", "d": "d|days?",
}  # fmt: skip
_ORDERS = {"day-first": (2, 1, 0), "month-first": (2, 0, 1), "year-first": (0, 1, 2)}
_SHORT_DATE = r"^\d{1,2}[./-] ?\d{1,2}[./-] ?(?:\d{4}|\d{2})\b"
_COMPACT_DATES = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_TIME_OF_DAY = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[AaPp][Mm])?"
_CLOCK = rf"{_TIME_OF_DAY} ?(?:[+-]\d\d:?\d\d)?"
_PLAIN_DAY = (
    r"\d{4}\W\d\d?\W\d\d?|(?:[a-z]+\W+){1,2}\d\d?(?:st|nd|rd|th)?\W+\d{4}|(?:[a-z]+\W+)?\d\d?\W*[a-z]+\W*\d{2,4}"
)
"""A day that starts with its year or spells its month, and so cannot be mistaken."""
_DATE_NAME = re.compile("date|stamp|check", re.IGNORECASE)
_SERIALS, _SERIAL_OF_1970 = (36526, 54789), 25569
"""The years 2000 to 2049 as the day numbers that a spreadsheet leaves of its dates."""


class Times(NamedTuple):
    values: np.ndarray
    """int64, with NO_TIME for a missing one."""
    clock: Literal["none", "counter", "date"]
    unit: str | None = None
    """What the numbers counted, if they were numbers."""
    format: str | None = None
    """The order of day and month, where the dates had to settle it."""


def read_times(column: pd.Series, options: DataOptions) -> Times:
    if options.time_unit is not None and unit_named(options.time_unit) not in SCALES:
        raise unknown("--time-unit", options.time_unit, SCALES)
    if options.time_format is not None and options.time_format not in _ORDERS and "%" not in options.time_format:
        raise unknown("--time-format", options.time_format, _ORDERS)
    if column.dtype.kind == "M":
        return Times(_nanoseconds(column, pd.to_datetime(column, utc=True)), "date")
    if column.dtype.kind == "m":
        return Times(column.astype("timedelta64[ns]").to_numpy().view(np.int64), "counter", "s")
    patterned = "%" in (options.time_format or "")
    if not patterned and (counted := try_numbers(column, options.decimal)) is not None:
        read = partial(_from_numbers, unit=options.time_unit and unit_named(options.time_unit))
        return _with_placeholders(read, counted, counted.isin(PLACEHOLDERS).to_numpy(bool))
    codes, distinct = present(column).factorize()
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    written = pd.Series(distinct, column.index[firsts], name=column.name)
    read = partial(_from_text, form=options.time_format)
    times = _with_placeholders(read, written, written.str.fullmatch(_WRITTEN_PLACEHOLDERS).to_numpy(bool))
    return times._replace(values=np.append(times.values, NO_TIME)[codes])


def is_time_of_day(column: pd.Series) -> bool:
    written = present(column.dropna().head(100)).dropna()
    return len(written) > 0 and bool(written.str.fullmatch(_TIME_OF_DAY).all())


def times_of_day(column: pd.Series) -> np.ndarray:
    """Nanoseconds since midnight."""
    return read_times("1970-01-01 " + present(column), DataOptions()).values


def unit_named(word: str) -> str:
    return next((unit for unit, words in _UNIT_WORDS.items() if re.fullmatch(words, word, re.IGNORECASE)), word)


def read_gap(gap: str, times: Times) -> int:
    """A --session-gap on the scale of the times. A bare number counts what the time column does."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-zA-Z]*)\s*", gap)
    if not found or (found[2] and unit_named(found[2]) not in DURATIONS):
        raise UsageError(f"--session-gap {gap} is not a length of time such as 90s, 30m, 6h or 2d.")
    if times.clock == "none":
        raise UsageError("--session-gap needs times. Name their column with --time.")
    if found[2] and times.clock == "counter" and times.unit not in DURATIONS:
        raise UsageError(
            f"The times are plain numbers. Say what they count with --time-unit, or drop the {found[2]!r}."
        )
    unit = unit_named(found[2]) or times.unit
    if unit is None:
        raise UsageError(f"--session-gap {gap} needs a unit, as in {gap}s, {gap}m, {gap}h or {gap}d.")
    return round(float(found[1]) * SCALES[unit])


def _with_placeholders(read: Callable[[pd.Series], Times], column: pd.Series, placeholders: np.ndarray) -> Times:
    """The other values decide how the column is read. Unless they are dates, 0 and -1 are numbers like any."""
    if placeholders.any() and not placeholders.all() and (times := read(column[~placeholders])).clock == "date":
        values = np.zeros(len(column), np.int64)
        values[~placeholders] = times.values
        return times._replace(values=values)
    return read(column)


def _from_numbers(column: pd.Series, unit: str | None) -> Times:
    rough = column.to_numpy(np.float64, na_value=np.nan)
    valid = np.isfinite(rough)
    seen = rough[valid]
    if not len(seen):
        return Times(np.full(len(column), NO_TIME), "counter", unit)
    middle, whole = float(np.median(seen)), bool((seen == np.floor(seen)).all())
    digits = len(str(int(middle)))
    if unit is None and whole and digits in _COMPACT_DATES and str(int(middle))[:2] in ("19", "20"):
        dates = pd.to_datetime(present(column), format=_COMPACT_DATES[digits], errors="coerce", utc=True)
        if dates.count() == len(seen):
            return Times(_nanoseconds(column, dates), "date")
    if unit is None and _DATE_NAME.search(str(column.name)) and _SERIALS[0] <= seen.min() <= seen.max() < _SERIALS[1]:
        seconds = np.rint((np.where(valid, rough, 0) - _SERIAL_OF_1970) * 86400).astype(np.int64)
        return Times(np.where(valid, seconds * SECOND, NO_TIME), "date")
    if unit is None:
        unit = next((name for name in ("ns", "us", "ms", "s") if middle * SCALES[name] >= FIRST_EPOCH), None)
        if unit and (coarser := (rough * SCALES[unit] < FIRST_EPOCH / 10) & (rough >= FIRST_EPOCH / SECOND)).any():
            raise bad_cell(column, coarser, f"is not in {unit!r} like the other times. Use one unit, or --time-unit.")
        last_word = unit_named(re.split(r"[\W_]+", str(column.name).strip(" )]"))[-1])
        unit = unit or (last_word if last_word in DURATIONS else None)
        unit = unit or ("fraction" if not whole and np.abs(seen).max() <= 1 else "count")
    scale = SCALES[unit]
    dated = unit in DURATIONS and middle * scale >= FIRST_EPOCH
    beyond = valid & (np.abs(rough) * scale > 9.2e18)
    if beyond.mean() > (EDGE_SHARE if dated else 0):
        raise bad_cell(column, beyond, f"is out of range for times in {unit!r}. Use one unit, or pass --time-unit.")
    if pd.api.types.is_integer_dtype(column.dtype):
        values = column.to_numpy(np.int64, na_value=0) * scale
    else:
        fractions, wholes = np.modf(np.where(valid & ~beyond, rough, 0))
        grain = 1000 if dated and scale >= 1000 else 1  # a float holds an epoch to the microsecond
        values = wholes.astype(np.int64) * scale + np.rint(fractions * (scale // grain)).astype(np.int64) * grain
    values[beyond] = _DATE_LIMITS[1].value  # strays, such as 9999999999
    return Times(np.where(valid, values, NO_TIME), "date" if dated else "counter", unit)


def _from_text(written: pd.Series, form: str | None) -> Times:
    """`written` holds distinct texts, none of them missing."""
    if form and form not in _ORDERS:
        try:
            dates = _parse(written, form)
        except ValueError as error:
            raise UsageError(f"--time-format {form} is not a pattern: {error}.") from None
        dates = dates if dates.notna().any() else _parse(written, "ISO8601")
        if dates.isna().any():
            raise bad_cell(written, dates.isna(), f"does not fit --time-format {form}.")
        return Times(_nanoseconds(written, dates), "date", format=form)
    if is_time_of_day(written):
        return Times(times_of_day(written), "counter", "s")
    if written.head(100).str.fullmatch(r"[+-]?[\d,]*\.?[\d,]*").mean() > 0.5:
        raise not_a_number(written)
    text, form = _year_first(written, form)
    text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True).str.replace(" ?(UTC|GMT)", "", regex=True)
    values = _nanoseconds(written, _parse(text, "ISO8601"))
    if (left := values == NO_TIME).any():
        values[left] = _nanoseconds(written[left], _parse_freely(text[left]))
    if (values == NO_TIME).any():
        raise bad_cell(written, values == NO_TIME, "is not a date or a number. Mend it, or pass --time-format.")
    return Times(values, "date", format=form)


def _year_first(written: pd.Series, form: str | None) -> tuple[pd.Series, str | None]:
    """Rewrites dates such as 31/01/2024, in the one order that fits the whole column."""
    short = written.str.contains(_SHORT_DATE).to_numpy()
    if not short.any():
        return written, form
    codes, days = written[short].str.replace(f"({_SHORT_DATE}).*", r"\1", regex=True).factorize()
    parts = [re.findall(r"\d+", day) for day in days]
    readings = {order: np.array([_iso(day, order) for day in parts]) for order in ([form] if form else _ORDERS)}
    fitting = [order for order, reading in readings.items() if all(reading)]
    if not fitting:
        order = max(readings, key=lambda order: np.count_nonzero(readings[order]))
        raise bad_cell(written[short], readings[order][codes] == "", f"is not a {order} date, as the others are.")
    if (differ := readings[fitting[0]] != readings[fitting[-1]]).any():
        flags = " or ".join(f"--time-format {order}" for order in fitting)
        raise bad_cell(written[short], differ[codes], f"can be read as more than one date. Pass {flags}.")
    rest = written[short].str.replace(_SHORT_DATE + ",?", "", regex=True)
    text = written.copy()
    text[short] = (pd.Series(readings[fitting[0]][codes], rest.index, str) + rest).array
    return text, fitting[0] if len(fitting) == 1 else None


def _iso(parts: list[str], order: str) -> str:
    year, month, day = (int(parts[place]) for place in _ORDERS[order])
    year += 0 if year > 99 else 2000 if year < 69 else 1900
    try:
        return pd.Timestamp(year, month, day).date().isoformat()
    except ValueError:
        return ""


def _parse_freely(text: pd.Series) -> pd.Series:
    """The free parser is slow, so it sees each distinct day and each distinct time of day once."""
    days = text.str.replace(rf"(?:T| at )?{_CLOCK}", " ", regex=True).str.strip(" ,")
    days = days.where(days.str.fullmatch(_PLAIN_DAY, case=False), "")
    clocks = "1970-01-01 " + text.str.extract(f"({_CLOCK})", expand=False).fillna("0:00")
    day, clock = (
        _parse(pd.Series(distinct), "mixed").array[codes] for codes, distinct in (days.factorize(), clocks.factorize())
    )
    return pd.Series(day + (clock - pd.Timestamp(0, tz="UTC")))


def _parse(text: pd.Series, pattern: str) -> pd.Series:
    return pd.to_datetime(text, format=pattern, errors="coerce", utc=True, cache=False)


def _nanoseconds(column: pd.Series, dates: pd.Series) -> np.ndarray:
    """A few dates such as 9999-12-31 become the nearest that can be stored, and stay strays."""
    beyond = ((dates.dt.year < 1678) | (dates.dt.year > 2261)).fillna(False)
    if beyond.mean() >= 0.5:
        raise bad_cell(column, beyond, "is not between the years 1678 and 2261.")
    if beyond.any():
        dates = dates.clip(*_DATE_LIMITS)
    return dates.astype("datetime64[ns, UTC]").dt.tz_localize(None).to_numpy(copy=True).view(np.int64)
