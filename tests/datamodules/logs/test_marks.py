"""Types, weights and targets, from every shape of table."""

import numpy as np
import pandas as pd
import pytest

from datamodules.errors import UsageError
from datamodules.logs.from_lists import queries_from_lists
from datamodules.options import IS_TARGET, TIME, TYPE, WEIGHT, Column, DataOptions
from datamodules.reading import read_log
from datamodules.utils.hashing import keys_of
from tests.support import clicks

BARE = clicks(60)
FRAME = BARE.assign(event=np.where(BARE.index % 3, "view", "buy"), quantity=BARE.index % 5)
LISTS = FRAME.groupby("session_id").agg(list).reset_index()
FLAGS = {"type": "event", "weight": "quantity", "target": ["event=buy"]}
EVERY_FLAG = list(DataOptions.model_fields)


def read(source, **flags):
    return read_log(source, DataOptions(**flags))


def marks(log):
    return {name: values.tolist() for name, values in log.events.columns.items()}


def test_each_event_keeps_its_marks(small_pieces):
    log = read(FRAME.sample(frac=1, random_state=0), **FLAGS)
    rows = FRAME.set_index("session_id").loc[list(log.sequence_ids)]
    assert marks(log) == {
        TYPE: keys_of(rows["event"]).tolist(),
        WEIGHT: rows["quantity"].tolist(),
        IS_TARGET: (rows["event"] == "buy").tolist(),
    }
    assert log.events.schema.types == ("buy", "view") and log.goal_text == "the next event with event=buy"
    assert any(note.startswith(f"The targets are {(rows['event'] == 'buy').sum()} of") for note in log.notes)


def test_the_likeliest_usual_name_is_the_type():
    log = read(FRAME.rename(columns={"event": "Event Type"}).assign(type=FRAME["quantity"]))
    assert log.options.type == "Event Type" and log.events.is_target.all()
    assert any("All are predicted" in note for note in log.notes)


@pytest.mark.parametrize(
    ("event", "flags"),
    [
        ("view", {}),
        ("", {}),
        (FRAME.index % 33, {}),
        ([["a", "b"]] * len(FRAME), {}),
        (FRAME["event"], {"type": "none"}),
    ],
    ids=["one", "empty", "many", "lists", "none"],
)
def test_a_column_that_gives_no_types_leaves_no_trace(event, flags, small_pieces):
    frame = FRAME.assign(event=event)
    log = read(frame, **flags)
    assert log.events.fingerprint == read(BARE).events.fingerprint
    assert read_log(frame, log.options).events.fingerprint == log.events.fingerprint


@pytest.mark.parametrize("empty", [None, "", " "])
def test_an_empty_cell_is_of_no_type_and_so_differs_from_the_only_one(empty):
    log = read(FRAME.assign(event=FRAME["event"].where(FRAME["event"] == "buy", empty)), target=["event=buy"])
    assert log.events.schema.types == ("buy",)
    np.testing.assert_array_equal(log.events.columns[TYPE] == keys_of(["buy"]), log.events.is_target)


def test_a_coming_event_needs_no_weight_and_adds_no_type():
    coming = FRAME.groupby("session_id").tail(1).assign(item_id=None, event="next", quantity=None)
    frame = pd.concat([FRAME, coming.assign(timestamp=coming["timestamp"] + 1)])
    log = read_log(frame, DataOptions(**FLAGS), {TIME: Column(kind="time", known=True)})
    assert marks(log) == marks(read(FRAME, **FLAGS)) and log.events.schema.types == ("buy", "view")


def test_a_usual_name_that_some_files_lack_is_no_type(tmp_path):
    FRAME[:200].to_csv(tmp_path / "a.csv", index=False)
    BARE[200:].to_csv(tmp_path / "b.csv", index=False)
    assert read(tmp_path).events.fingerprint == read(BARE).events.fingerprint
    with pytest.raises(UsageError, match="has no column 'event'"):
        read(tmp_path, type="event")


def test_columns_by_number(tmp_path):
    FRAME.to_csv(tmp_path / "log", header=False, index=False)
    roles = {"sequence": "1", "item": "2", "time": "3"}
    log = read(tmp_path / "log", **roles, type="4", weight="5", target=["4=buy"])
    assert marks(log) == marks(read(FRAME, **FLAGS))
    BARE.to_csv(tmp_path / "bare", header=False, index=False)
    assert not read_log(tmp_path / "bare", log.options, vocabulary=log.vocabulary, remembered=EVERY_FLAG).events.columns
    for flags in ({"type": "6"}, {"weight": "6"}, {"target": ["event=buy"]}):
        with pytest.raises(UsageError, match="There is no column"):
            read(tmp_path / "log", **roles, **flags)
    with pytest.raises(UsageError, match="There is no column"):
        read(tmp_path / "log", **roles, type="event")


def test_marks_in_lists_and_nested_records(tmp_path):
    expected = marks(read(FRAME, **FLAGS))
    assert marks(read(LISTS, **FLAGS)) == expected

    def as_json(records):
        pd.DataFrame(records).to_json(tmp_path / "log", orient="records", lines=True)
        return tmp_path / "log"

    sessions = [
        {"session_id": name, "log": own.iloc[:, 1:].to_dict("records")} for name, own in FRAME.groupby("session_id")
    ]
    assert marks(read(as_json(sessions), **FLAGS)) == expected
    assert marks(read(as_json(sessions), type="log.event", weight="log.quantity", target=["log.event=buy"])) == expected
    assert marks(read(as_json(sessions), type="none", target=["log.event=buy"])) == {IS_TARGET: expected[IS_TARGET]}
    nested = BARE.assign(about=FRAME[["event", "quantity"]].to_dict("records"))
    assert (
        marks(read(as_json(nested), type="about.event", weight="about.quantity", target=["about.event=buy"]))
        == expected
    )


@pytest.mark.parametrize("flags", [{"weight": "quantity"}, {"target": ["event=buy"]}], ids=str)
def test_a_list_of_marks_needs_one_for_each_item(flags):
    uneven = LISTS.assign(event=[*LISTS["event"][:-1], ["buy"]], quantity=[*LISTS["quantity"][:-1], [1]])
    with pytest.raises(UsageError, match=f"row {len(LISTS)} does not have one value for each item"):
        read(uneven, **flags)


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({}, {"type": "kind"}, r"no column 'kind' \(--type\)"),
        ({}, {"type": "timestamp"}, "up to 32 values"),
        ({"event": [["a"]] * len(FRAME)}, {"type": "event"}, "is a list"),
        ({}, {"weight": "amount"}, r"no column 'amount' \(--weight\)"),
        ({}, {"weight": "event"}, "'buy' in 'event' on row 1 is not a number"),
        ({"quantity": FRAME["quantity"] - 1}, {"weight": "quantity"}, "is no weight.*--where 'quantity>0'"),
        ({"quantity": None}, {"weight": "quantity"}, "'' in 'quantity' on row 1 is no weight"),
        ({"quantity": np.inf}, {"weight": "quantity"}, "is no weight"),
        ({"quantity": 0}, {"weight": "quantity"}, "Every weight in 'quantity' is 0"),
        ({"quantity": [[1, 2]] * len(FRAME)}, {"weight": "quantity"}, "not a number"),
        ({"quantity": pd.Timestamp("2024-05-01")}, {"weight": "quantity"}, "not a number"),
        ({}, {"target": ["buy"]}, "--target buy is not a column"),
        ({}, {"target": ["kind=buy"]}, r"no column 'kind' \(--target\)"),
        ({}, {"target": ["event=purchase"]}, "No row has event=purchase. The values are 'buy', 'view'"),
        ({}, {"target": ["event=buy"], "where": ["event=view"]}, "No row has event=buy"),
        ({}, {"target": ["quantity>3", "quantity<1"]}, "No row meets all"),
        ({"event": [["a"]] * len(FRAME)}, {"target": ["event=a"]}, "is a list"),
    ],
)
def test_bad_flags_are_refused(columns, flags, message):
    with pytest.raises(UsageError, match=message):
        read(FRAME.assign(**columns), **flags)


def test_a_run_remembers_its_flags_and_passes_over_what_queries_lack(tmp_path):
    log = read(FRAME, weight="quantity", target=["event=buy"])

    def later(source, remembered=EVERY_FLAG):
        return read_log(source, log.options, vocabulary=log.vocabulary, remembered=remembered)

    assert later(FRAME).events.fingerprint == log.events.fingerprint
    views = later(FRAME[FRAME["event"] == "view"].assign(quantity=0)).events
    assert TYPE in views.columns and not views.is_target.any()
    bare = later(BARE)
    assert bare.events.fingerprint == read(BARE).events.fingerprint
    assert bare.notes == ["Passed over --weight quantity, --type event, --target event=buy: there is no such column."]
    (tmp_path / "lines").write_text("s1 i1 i2\ns2 i3\n")
    assert not later(tmp_path / "lines").events.columns
    for flag in FLAGS:
        with pytest.raises(UsageError, match=f"--{flag}"):
            later(BARE, set(EVERY_FLAG) - {flag})


def test_queries_get_no_type_that_the_run_did_not_have():
    log = read(BARE)
    assert not read_log(FRAME, log.options, vocabulary=log.vocabulary, remembered=EVERY_FLAG).events.columns


def listed(flags, **given):
    log = read(FRAME, **flags)
    lists = {name: [values] for name, values in given.items()}
    return queries_from_lists(
        [["i1", "i2"]], log.vocabulary, log.events.schema, options=log.options, marks=lists
    ).history


def test_the_marks_of_lists():
    assert listed(FLAGS, types=["buy", None]).is_target.tolist() == [True, False]
    assert listed(FLAGS, types=["buy", "new"], targets=[False, 1]).is_target.tolist() == [False, True]
    assert listed(FLAGS, weights=[2, "0.5"]).weights.tolist() == [2, 0.5]
    assert IS_TARGET not in listed({"target": ["quantity>1"]}, types=["buy", "view"]).columns
    assert not listed({"type": "none"}, types=["buy", "view"], weights=[1, 2], targets=[True, False]).columns


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"types": ["buy"]}, "one value for each"),
        ({"types": ["buy", ["view"]]}, "is a list"),
        ({"weights": [1, -1]}, r"is no weight, which is a number from 0 to 1e\+12\.$"),
        ({"weights": [1, "many"]}, "not a number"),
        ({"targets": [True, None]}, "neither true nor false"),
        ({"targets": [True, "no"]}, "neither true nor false"),
        ({"kinds": ["buy", "view"]}, "Unknown"),
    ],
)
def test_bad_marks_of_lists_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        listed(FLAGS, **given)
