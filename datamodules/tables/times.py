"""A column of dates, epochs or counters, to int64."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError, unknown
from datamodules.options import DataOptions
from datamodules.tables.numeric_times import from_numbers
from datamodules.tables.part import as_array, as_column
from datamodules.tables.time_scales import (
    NO_TIME,
    SCALES,
    Times,
    nanoseconds,
    unit_named,
)
from datamodules.tables.values import NO_VALUE, bad_cell, not_a_number, present, text_of, try_numbers

PLACEHOLDERS = (0, -1)
"""What programs write for a date that they do not know. Among dates they are read as 1970, and so as strays."""
_WRITTEN_PLACEHOLDERS = r"0|-1|0000-00-00(?:[ T]00:00:00)?"
_ORDERS = {"day-first": (2, 1, 0), "month-first": (2, 0, 1), "year-first": (0, 1, 2)}
"""Which of a date's three numbers are its year, its month and its day."""
_SHORT_DATE = r"^\d{1,2}[./-] ?\d{1,2}[./-] ?(?:\d{4}|\d{2})\b"
_TIME_OF_DAY = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[AaPp][Mm])?"
_CLOCK = rf"{_TIME_OF_DAY} ?(?:[+-]\d\d:?\d\d)?"
_PLAIN_DAY = (
    r"\d{4}\W\d\d?\W\d\d?|(?:[a-z]+\W+){1,2}\d\d?(?:st|nd|rd|th)?\W+\d{4}|(?:[a-z]+\W+)?\d\d?\W*[a-z]+\W*\d{2,4}"
)
"""A day that starts with its year or spells its month, and so cannot be mistaken."""
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_LIKE = "|".join(
    [
        r"^(?:19|20)\d\d[./-]\d\d?[./-]\d\d?(?:$|[ T])",
        rf"{_SHORT_DATE}(?:$|[ ,T])",
        rf"^(?:[a-z]+,? )?(?:\d\d?\W+{_MONTH}\W+\d\d|{_MONTH}\W+\d\d?\b.*\d{{4}})",
        r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{4}|\d{6})?$",
        r"^(?:[89]\d{8}|1\d{9}|20\d{8})(?:\d{3}){0,3}(?:[.,]\d+)?$",
    ]
)


def read_times(column: pd.Series, options: DataOptions) -> Times:
    """Reads a column of dates, Unix times or counters, whether it is typed or text."""
    if options.time_unit is not None and unit_named(options.time_unit) not in SCALES:
        raise unknown("--time-unit", options.time_unit, SCALES)
    if options.time_format is not None and options.time_format not in _ORDERS and "%" not in options.time_format:
        raise unknown("--time-format", options.time_format, _ORDERS)
    if column.dtype.kind == "M":
        return Times(nanoseconds(column, column), "date")
    if column.dtype.kind == "m":
        return Times(column.astype("timedelta64[ns]").to_numpy().view(np.int64), "counter", "s")
    has_pattern = "%" in (options.time_format or "")
    iso_dates = None if has_pattern else _plain_iso(column)
    if iso_dates is not None:
        return Times(nanoseconds(column, iso_dates), "date", format=options.time_format)
    numbers = None if has_pattern else try_numbers(column, options.decimal)
    if numbers is not None:
        read = partial(from_numbers, unit=options.time_unit and unit_named(options.time_unit))
        return _with_placeholders(read, numbers, numbers.isin(PLACEHOLDERS).to_numpy(bool))
    # Each distinct text is parsed once, and keeps the line of its first row for error messages.
    codes, distinct = present(column).factorize()
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))  # codes rise by first appearance
    written = pd.Series(distinct, column.index[first_rows], name=column.name)
    read = partial(_from_text, form=options.time_format)
    times = _with_placeholders(read, written, written.str.fullmatch(_WRITTEN_PLACEHOLDERS).to_numpy(bool))
    return times._replace(values=np.append(times.values, NO_TIME)[codes])


def day_order(pieces: Iterable[pd.Series]) -> str | None:
    """The order of day and month in dates such as 01/02/2024, from the first piece of a column that settles it."""
    for piece in pieces:
        if not pd.api.types.is_string_dtype(piece.dtype):
            return None
        if piece.notna().any() and not _share_like(piece, _SHORT_DATE):
            return None
        written = present(piece.drop_duplicates()).dropna()
        with suppress(UsageError):  # `read_times` reports it, unless a later piece settles the order
            _, order = _year_first(written, None)
            if order:
                return order
    return None


def holds_dates(column: pd.Series) -> bool:
    """Whether the column's first values are dates, or numbers that would be Unix times of 1995 to 2036."""
    return column.dtype.kind == "M" or _share_like(column, _DATE_LIKE) > 0.9


def is_time_of_day(column: pd.Series) -> bool:
    """Whether the column's first values are all times without a date, such as 14:05."""
    return _share_like(column, f"{_TIME_OF_DAY}$") == 1


def _share_like(column: pd.Series, pattern: str) -> float:
    """The share of the column's first values that start like the pattern."""
    first = column.dropna().head(100).tolist()
    written = [text for text in map(text_of, first) if text.lower() not in NO_VALUE]
    return sum(bool(re.match(pattern, text, re.IGNORECASE)) for text in written) / max(len(written), 1)


def times_of_day(column: pd.Series) -> np.ndarray:
    """Nanoseconds since midnight."""
    return read_times("1970-01-01 " + present(column), DataOptions()).values


def _plain_iso(column: pd.Series) -> pd.Series | None:
    """The dates, if they are all plain ISO text. Arrow parses that far quicker than the general way."""
    if not isinstance(column.dtype, pd.StringDtype) or not column[:1].str.match(r"\d{4}-").any():
        return None
    written = as_array(column.str.removesuffix(" UTC"))
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            written[:100].cast(kind)  # a cast that fails is slow, so try a few values first
            return pd.Series(as_column(written.cast(kind)))
    return None


def _with_placeholders(read: Callable[[pd.Series], Times], column: pd.Series, placeholders: np.ndarray) -> Times:
    """Reads the column without its placeholders. Among dates they become 0; otherwise they are ordinary numbers."""
    if not placeholders.any() or placeholders.all():
        return read(column)
    times = read(column[~placeholders])
    if times.clock != "date":
        return read(column)
    values = np.zeros(len(column), np.int64)
    values[~placeholders] = times.values
    return times._replace(values=values)


def _from_pattern(written: pd.Series, pattern: str) -> Times:
    """Parses dates by a strptime pattern. If it fits none of them, they may all be ISO dates instead."""
    try:
        dates = _parse(written, pattern)
    except ValueError as error:
        raise UsageError(f"--time-format {pattern} is not a pattern: {error}.") from None
    if dates.isna().all():
        dates = _parse(written, "ISO8601")
    if dates.isna().any():
        raise bad_cell(written, dates.isna(), f"does not fit --time-format {pattern}.")
    return Times(nanoseconds(written, dates), "date", format=pattern)


def _from_text(written: pd.Series, form: str | None) -> Times:
    """Parses distinct texts, none of them missing. `form` is the --time-format, if any."""
    if form and form not in _ORDERS:
        return _from_pattern(written, form)
    if is_time_of_day(written):
        return Times(times_of_day(written), "counter", "s")
    numeric_share = written.head(100).str.fullmatch(r"[+-]?[\d,]*\.?[\d,]*").mean()
    if numeric_share > 0.5:
        raise not_a_number(written)
    text, form = _year_first(written, form)
    text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)  # a decimal comma in the seconds
    text = text.str.replace(" ?(UTC|GMT)", "", regex=True)
    values = nanoseconds(written, _parse(text, "ISO8601"))
    unparsed = values == NO_TIME
    if unparsed.any():
        values[unparsed] = nanoseconds(written[unparsed], _parse_freely(text[unparsed]))
    if (values == NO_TIME).any():
        raise bad_cell(written, values == NO_TIME, "is not a date or a number. Mend it, or pass --time-format.")
    return Times(values, "date", format=form)


def _year_first(written: pd.Series, form: str | None) -> tuple[pd.Series, str | None]:
    """Rewrites dates such as 31/01/2024 as ISO dates. Also returns the order of day and month, if only one fits."""
    short = written.str.contains(_SHORT_DATE).to_numpy()
    if not short.any():
        return written, form
    codes, days = written[short].str.replace(f"({_SHORT_DATE}).*", r"\1", regex=True).factorize()
    parts = [re.findall(r"\d+", day) for day in days]
    orders = [form] if form else list(_ORDERS)
    readings = {order: np.array([_iso(day, order) for day in parts]) for order in orders}
    fitting = [order for order, reading in readings.items() if all(reading)]
    if not fitting:
        order = max(readings, key=lambda order: np.count_nonzero(readings[order]))
        raise bad_cell(written[short], readings[order][codes] == "", f"is not a {order} date, as the others are.")
    differ = readings[fitting[0]] != readings[fitting[-1]]
    if differ.any():
        flags = " or ".join(f"--time-format {order}" for order in fitting)
        raise bad_cell(written[short], differ[codes], f"can be read as more than one date. Pass {flags}.")
    rest = written[short].str.replace(_SHORT_DATE + ",?", "", regex=True)
    text = written.copy()
    text[short] = (pd.Series(readings[fitting[0]][codes], rest.index, str) + rest).array
    return text, fitting[0] if len(fitting) == 1 else None


def _iso(parts: list[str], order: str) -> str:
    """The ISO date that three numbers make in this order, or the empty text if there is no such date."""
    year, month, day = (int(parts[index]) for index in _ORDERS[order])
    if year < 69:  # two digits, read as strptime reads them
        year += 2000
    elif year < 100:
        year += 1900
    try:
        return pd.Timestamp(year, month, day).date().isoformat()
    except ValueError:
        return ""


def _parse_freely(text: pd.Series) -> pd.Series:
    """Parses dates in any spelling. That is slow, so each distinct day and time of day is parsed once."""
    days = text.str.replace(rf"(?:T| at )?{_CLOCK}", " ", regex=True).str.strip(" ,")
    days = days.where(days.str.fullmatch(_PLAIN_DAY, case=False), "")
    clocks = "1970-01-01 " + text.str.extract(f"({_CLOCK})", expand=False).fillna("0:00")
    midnights = _parse_distinct(days)
    since_midnight = _parse_distinct(clocks) - pd.Timestamp(0, tz="UTC")
    return pd.Series(midnights + since_midnight)


def _parse_distinct(text: pd.Series) -> pd.arrays.DatetimeArray:
    codes, distinct = text.factorize()
    return _parse(pd.Series(distinct), "mixed").array[codes]


def _parse(text: pd.Series, pattern: str) -> pd.Series:
    return pd.to_datetime(text, format=pattern, errors="coerce", utc=True, cache=False)
