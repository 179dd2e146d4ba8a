"""Times that are written as numbers: Unix times, counters, 20240131, or a spreadsheet's days."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.clock import EDGE_SHARE, SECOND, STRAY_SHARE
from datamodules.tables.time_scales import (
    DURATIONS,
    EARLIEST_DATE,
    LATEST_DATE,
    NO_TIME,
    SCALES,
    Times,
    nanoseconds,
    unit_named,
)
from datamodules.tables.values import bad_cell, present

FIRST_EPOCH = 10**17
"""March 1973. Numbers that would fall before it are counters."""
_COMPACT_DATES = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_DATE_NAME = re.compile("date|stamp|check|available", re.IGNORECASE)
# The day numbers that a spreadsheet leaves of its dates.
_SERIAL_OF_1970 = 25569
_SERIAL_OF_2000 = 36526
_SERIAL_OF_2050 = 54789


class _Numbers(NamedTuple):
    """A numeric time column, with what is needed to guess its meaning."""

    column: pd.Series
    floats: np.ndarray
    """Its values, which may have lost their last digits."""
    valid: np.ndarray
    """Mask of the finite ones."""
    finite: np.ndarray
    median: float
    are_whole: bool


def from_numbers(column: pd.Series, unit: str | None) -> Times:
    """Numbers in `unit`. Without one they may be dates such as 20240131, a spreadsheet's days, epochs or counters."""
    floats = column.to_numpy(np.float64, na_value=np.nan)
    valid = np.isfinite(floats)
    finite = floats[valid]
    if not len(finite):
        return Times(np.full(len(column), NO_TIME), "counter", unit)
    are_whole = bool((finite == np.floor(finite)).all())
    numbers = _Numbers(column, floats, valid, finite, float(np.median(finite)), are_whole)
    if unit is not None:
        return _in_unit(numbers, unit)
    return _compact_dates(numbers) or _spreadsheet_dates(numbers) or _in_unit(numbers, _guess_unit(numbers))


def _compact_dates(numbers: _Numbers) -> Times | None:
    """The dates, if every number is one written like 20240131 or 202401311405."""
    digits = str(int(numbers.median))
    if not numbers.are_whole or len(digits) not in _COMPACT_DATES or not digits.startswith(("19", "20")):
        return None
    dates = pd.to_datetime(present(numbers.column), format=_COMPACT_DATES[len(digits)], errors="coerce", utc=True)
    if dates.count() != len(numbers.finite):
        return None
    return Times(nanoseconds(numbers.column, dates), "date")


def _spreadsheet_dates(numbers: _Numbers) -> Times | None:
    """The dates, if the column is named like a date and mostly holds a spreadsheet's day numbers of 2000 to 2049."""
    if not _DATE_NAME.search(str(numbers.column.name)):
        return None
    is_usual = (numbers.finite >= _SERIAL_OF_2000) & (numbers.finite < _SERIAL_OF_2050)
    if is_usual.mean() < 1 - STRAY_SHARE:
        return None
    days = np.where(numbers.valid, numbers.floats, 0) - _SERIAL_OF_1970
    seconds = np.rint(days * 86400).clip(EARLIEST_DATE.timestamp(), LATEST_DATE.timestamp()).astype(np.int64)
    return Times(np.where(numbers.valid, seconds * SECOND, NO_TIME), "date")


def _guess_unit(numbers: _Numbers) -> str:
    """The unit that makes the numbers Unix times, or else the one that ends the column's name, or else a counter's."""
    for unit in ("ns", "us", "ms", "s"):
        if numbers.median * SCALES[unit] >= FIRST_EPOCH:
            _check_one_unit(numbers, unit)
            return unit
    last_word = re.split(r"[\W_]+", str(numbers.column.name).strip(" )]"))[-1]
    if unit_named(last_word) in DURATIONS:
        return unit_named(last_word)
    if not numbers.are_whole and np.abs(numbers.finite).max() <= 1:
        return "fraction"
    return "count"


def _check_one_unit(numbers: _Numbers, unit: str) -> None:
    """Refuses Unix times of which some are in a coarser unit, such as seconds among milliseconds."""
    too_early = numbers.floats * SCALES[unit] < FIRST_EPOCH / 10
    coarser = too_early & (numbers.floats >= FIRST_EPOCH / SECOND)
    if coarser.any():
        raise bad_cell(
            numbers.column, coarser, f"is not in {unit!r} like the other times. Use one unit, or --time-unit."
        )


def _in_unit(numbers: _Numbers, unit: str) -> Times:
    """Scales the numbers to stored ticks. They are dates if that puts their median after FIRST_EPOCH."""
    column = numbers.column
    scale = SCALES[unit]
    dated = unit in DURATIONS and numbers.median * scale >= FIRST_EPOCH
    beyond = numbers.valid & (np.abs(numbers.floats) * scale > 9.2e18)  # too large for an int64
    if beyond.mean() > (EDGE_SHARE if dated else 0):
        raise bad_cell(column, beyond, f"is out of range for times in {unit!r}. Use one unit, or pass --time-unit.")
    if pd.api.types.is_integer_dtype(column.dtype):
        values = column.to_numpy(np.int64, na_value=0) * scale
    else:
        fractions, wholes = np.modf(np.where(numbers.valid & ~beyond, numbers.floats, 0))
        grain = 1000 if dated and scale >= 1000 else 1  # a float holds an epoch to the microsecond
        values = wholes.astype(np.int64) * scale
        values += np.rint(fractions * (scale // grain)).astype(np.int64) * grain
    values[beyond] = LATEST_DATE.value  # strays, such as 9999999999
    return Times(np.where(numbers.valid, values, NO_TIME), "date" if dated else "counter", unit)
