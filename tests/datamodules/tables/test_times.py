import datetime as dt

import numpy as np
import pandas as pd
import pytest

from datamodules.errors import UsageError
from datamodules.options import DataOptions
from datamodules.tables.time_scales import NO_TIME
from datamodules.tables.times import read_times
from datamodules.tables.values import numbers

MOMENTS = pd.to_datetime(["2024-02-01 00:05:00", "2024-02-13 15:30:09", "2023-12-31 12:00:00"]).as_unit("ns")
NANOSECONDS = MOMENTS.asi8


def read(values, name="time", **options):
    return read_times(
        pd.Series(values, pd.RangeIndex(2, len(values) + 2, name="line"), name=name), DataOptions(**options)
    )


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%Y-%m-%d %H:%M:%S,000",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y/%m/%d %H:%M:%S",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%Y %H:%M:%S",
        "%m/%d/%y %I:%M:%S %p",
        "%d %b %Y %H:%M:%S",
        "%B %d, %Y %H:%M:%S",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%d-%b-%y %I:%M:%S %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y%m%d%H%M%S",
    ],
)
def test_dates_however_they_are_written(pattern):
    times = read(MOMENTS.strftime(pattern).tolist())
    assert (times.clock, times.values.tolist()) == ("date", NANOSECONDS.tolist())


@pytest.mark.parametrize("size", [1, 10**3, 10**6, 10**9])
@pytest.mark.parametrize("kind", [int, str])
def test_epochs_in_every_unit(size, kind):
    times = read([kind(value // size) for value in NANOSECONDS])
    assert (times.clock, times.values.tolist()) == ("date", NANOSECONDS.tolist())


def test_no_digit_is_lost():
    assert read(["1700000000123456789", None, "NA"]).values.tolist() == [1700000000123456789, NO_TIME, NO_TIME]
    for written in (1396860669.277, "1396860669.277", "1396860669,277", "1,396,860,669.277"):
        assert read([written]).values.tolist() == [1396860669277000000]
    assert np.diff(read([0.984007017678998, 0.984007017679001]).values) > 0


def test_zones_are_converted_and_a_bare_time_is_utc():
    written = ["2024-03-01T12:00:00+02:00", "2024-03-01 10:00", "2024-03-01T05:00:00-0500", dt.datetime(2024, 3, 1, 10)]
    assert set(read(written).values) == {pd.Timestamp("2024-03-01 10:00").value}


def test_a_spreadsheets_day_numbers_are_dates():
    assert read([45323.5, 45324], "date").values.tolist() == [
        pd.Timestamp(day).value for day in ("2024-02-01 12:00", "2024-02-02")
    ]


def test_ambiguous_dates_are_refused_until_a_flag_settles_them():
    written = ["01/01/2024", "01/02/2024"]
    with pytest.raises(UsageError, match=r"'01/02/2024' in 'time' on line 3 .* --time-format day-first"):
        read(written)
    for form, day in (("day-first", "2024-02-01"), ("month-first", "2024-01-02"), ("%d/%m/%Y", "2024-02-01")):
        assert read(written, time_format=form).values[1] == pd.Timestamp(day).value


def test_a_counter_has_one_scale_in_every_file():
    first = read([1, 2, 3])
    assert first.clock == "counter"
    assert read([0.5, 1], time_unit=first.unit).values[1] == read([1, 2.5, 70_000]).values[0] == first.values[0]
    assert read([90], "minute").values[0] == read([1.5], time_unit="hours").values[0]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["13/01/2024", "14/01/2024", "01/13/2024"], "line 4 is not a day-first date"),
        (["13/01/24", "14/01/24"], "--time-format day-first or --time-format year-first"),
        (["2024-01-01", "2024-01-01", "soon"], "'soon' in 'time' on line 4"),
        (["May 2024"], "is not a date"),
        (["2024-01-01 10:00 EST"], "is not a date"),
        (["2024-01-01", "2024-02-30"], "'2024-02-30'"),
        (["2024-01-01", "9999-12-31"], "not between the years"),
        (["1", "2", "x"], "line 4 is not a number"),
        ([1700000000, 1700000001, 1700000002000], "line 4 is out of range"),
        ([1700000000000, 1700000001000, 1700000002], "line 4 is not in 'ms'"),
        (["1,234", "5,678"], "--decimal"),
    ],
)
def test_what_cannot_be_read_is_named(written, message):
    with pytest.raises(UsageError, match=message):
        read(written)


@pytest.mark.parametrize(
    ("written", "decimal", "expected"),
    [
        (["1,5", "1.234,5", "n/a"], None, [1.5, 1234.5, np.nan]),
        (["1,234.5", "-2e3"], None, [1234.5, -2000]),
        (["1 234,5", "0,125"], None, [1234.5, 0.125]),
        (["0,125", "0,250"], None, [0.125, 0.25]),
        (["1,234"], "comma", [1.234]),
        (["1,234"], "point", [1234]),
        (["1.234"], "comma", [1234]),
        (["TRUE", "false"], None, [1, 0]),
    ],
)
def test_numbers(written, decimal, expected):
    np.testing.assert_array_equal(numbers(pd.Series(written), decimal), expected)


@pytest.mark.parametrize("ending", ["", " 09:30", "T09:30:15.25", " 09:30:15 UTC", "T09:30:15Z", "T09:30:15-03:30"])
def test_plain_iso_dates_read_as_they_do_beside_an_odd_one(ending):
    days = pd.Timestamp("1960-01-01") + pd.to_timedelta(np.random.default_rng(0).integers(0, 40_000, 200), "D")
    written = [*(days.strftime("%Y-%m-%d") + ending), None, f"9999-12-30{ending}"]
    assert read(written).values.tolist() == read([*written, "1 May 2024"]).values[:-1].tolist()
