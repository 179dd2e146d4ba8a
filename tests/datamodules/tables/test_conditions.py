"""`--where`."""

import operator

import numpy as np
import pandas as pd
import pytest

from datamodules.errors import UsageError
from datamodules.options import DataOptions
from datamodules.reading import read_log

FRAME = pd.DataFrame(
    {
        "user": 1,
        "item": list("abcd"),
        "time": pd.to_datetime(["2024-01-13 00:00", "2024-01-14 09:30", "2024-02-01 00:00", "2024-03-01 00:00"]),
        "stars": np.array([4.0, 4.1, 10, np.nan], np.float32),
        "kind": ["view", "cart [new]", "View", None],
        "shop_id": ["007", "7", "7.0", "10"],
        "size": ["4.0", "XL", "4", "5"],
        "gift": [True, False, True, False],
    }
)


@pytest.fixture(scope="module", params=["frame", "comma", "European", "Parquet"])
def source(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "log"
    match request.param:
        case "frame":
            return FRAME
        case "comma":
            FRAME.to_csv(path, index=False)
        case "European":
            FRAME.to_csv(path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
        case "Parquet":
            FRAME.to_parquet(path)
    return path


def kept(source, *where, **request):
    log = read_log(source, DataOptions(where=list(where)), **request)
    return "".join(log.vocabulary.ids[log.events.items])


@pytest.mark.parametrize(
    ("where", "items"),
    [
        (["stars=4"], "a"),
        (["stars=4.1"], "b"),
        (["stars>=4.1"], "bc"),
        (["stars > 4", "Stars<10"], "b"),
        (["stars<=4"], "a"),
        (["stars!=4"], "bcd"),
        (["stars="], "d"),
        (["stars!="], "abc"),
        (["kind==view"], "a"),
        (["kind=view", "kind=View"], "ac"),
        (["kind!=view", "kind!=View"], "bd"),
        (["kind=cart [new]"], "b"),
        (["kind~[vV]*"], "ac"),
        (["kind!~?iew"], "bd"),
        (["kind~c*", "kind=view", "stars>4"], "b"),
        (["shop_id=7"], "b"),
        (["shop_id!=007"], "bcd"),
        (["size=4"], "ac"),
        (["size=XL"], "b"),
        (["gift=true"], "ac"),
        (["gift=0"], "bd"),
        (["time>=2024-01-14", "time<2024-03-01"], "bc"),
        (["time>2024-01-14T09:30"], "cd"),
    ],
)
def test_conditions(source, where, items):
    assert kept(source, *where) == items


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (["kind=click"], "No row has kind=click. The values are 'view', 'cart"),
        (["kind=view", "kind=veiw"], "No row has kind=veiw"),
        (["stars>10"], "No row has stars>10"),
        (["kind=view", "stars>4"], "No row meets all of"),
        (["stars"], "is not a column, then one of"),
        (["colour=red"], "no column 'colour'"),
        (["shop_id<9"], "would order it as text"),
        (["stars>high"], "holds numbers"),
        (["size>4"], "'XL' in 'size' on .* is not a number"),
        (["time>soon"], "must compare dates with a date"),
    ],
)
def test_mistakes(source, where, message):
    with pytest.raises(UsageError, match=message):
        kept(source, *where)


def test_a_later_file_may_lack_a_value_that_the_run_remembers():
    assert kept(FRAME, "kind=view", "kind=buy", remembered=["where"]) == "a"


@pytest.mark.parametrize("sign", ["=", "!=", "<", "<=", ">", ">="])
def test_numbers_in_pieces_compare_as_pandas_does(tmp_path, small_pieces, sign):
    compare = dict(zip(["=", "!=", "<", "<=", ">", ">="], ["eq", "ne", "lt", "le", "gt", "ge"], strict=True))[sign]
    prices = np.random.default_rng(0).integers(-20, 40, 500) / 2
    frame = pd.DataFrame({"user": 1, "item": [chr(0x4E00 + row) for row in range(500)], "price": prices})
    frame.to_csv(tmp_path / "log", index=False)
    assert kept(tmp_path / "log", f"price{sign}9.5") == "".join(frame["item"][getattr(operator, compare)(prices, 9.5)])


def test_dates_in_a_pattern_compare_as_times():
    frame = FRAME.assign(time=FRAME["time"].dt.strftime("%d%b%Y:%H:%M"))
    assert len(read_log(frame, DataOptions(where=["time<2024-02-01"], time_format="%d%b%Y:%H:%M")).events) == 2
