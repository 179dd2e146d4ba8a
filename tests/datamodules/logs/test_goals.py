"""Which goal a log gets, and that the order of the rows within a step leaves no trace."""

import numpy as np
import pandas as pd
import pytest

from datamodules.clock import DAY
from datamodules.errors import UsageError
from datamodules.goal import Goal
from datamodules.logs import build
from datamodules.logs.from_lists import queries_from_lists
from datamodules.options import TIME, Column, DataOptions
from datamodules.reading import read_log
from datamodules.steps import step_starts
from datamodules.validation.metrics import Metric
from datamodules.validation.splits import split_last
from datamodules.vocabulary import NO_ITEM
from tests.datamodules.plain import as_lists
from tests.support import clicks

EVERY_FLAG = list(DataOptions.model_fields)
KNOWN_TIME = {TIME: Column(kind="time", known=True)}


def baskets(size=900, seed=0):
    """With lines that are alike, and lines that differ only in one column."""
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "customer_id": random.integers(30, size=size),
            "item_id": random.choice(list("abcdefgh"), size),
            "date": pd.Timestamp("2024-05-01") + pd.to_timedelta(random.integers(5, size=size), "D"),
            "event": random.choice(["view", "buy", ""], size),
            "quantity": random.integers(1, 3, size),
            "till": random.integers(2, size=size),
            "shelf": random.integers(2, size=size),
        }
    )


def read(frame, columns=None, **flags):
    return read_log(frame, DataOptions(**flags), columns or {})


def read_as_queries(frame, log):
    return read_log(frame, log.options, vocabulary=log.vocabulary, remembered=EVERY_FLAG)


def orders_of(frame):
    return [frame.sample(frac=1, random_state=0), frame.sort_values("item_id"), frame[::-1]]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"type": "none"},
        {"weight": "quantity", "target": ["event=buy"]},
        {"predict": "2d"},
        {"time": "date,till"},
        {"time": "date,till,shelf"},
        {"sequence": "customer_id", "user": "till", "type": "none"},
        {"session_gap": "1d"},
        {"columns": {"quantity": Column(kind="numeric"), "till": Column(kind="categorical")}},
    ],
    ids=str,
)
def test_the_order_within_a_step_leaves_no_trace(flags, request):
    frame = baskets()
    events = read(frame, **flags).events
    assert events.goal.steps
    assert {read(other, **flags).events.fingerprint for other in orders_of(frame)} == {events.fingerprint}
    request.getfixturevalue("small_pieces")
    assert read(frame, **flags).events.fingerprint == events.fingerprint


def test_nor_does_it_among_rows_without_an_item():
    frame = baskets().assign(item_id=lambda frame: frame["item_id"].mask(frame.index % 9 == 0))
    columns = KNOWN_TIME | {"quantity": Column(kind="numeric", known=True)}

    def seen(source):
        log = read(source, columns)
        coming = {name: values.tolist() for name, values in log.queries.coming.items()}
        return log.events.fingerprint, log.queries.history.fingerprint, coming

    assert all(seen(other) == seen(frame) for other in orders_of(frame))


def test_nor_does_it_where_a_sequence_is_cut_short(monkeypatch):
    monkeypatch.setattr(build, "MAX_SEQUENCE_LENGTH", 11)
    logs = [read(frame).events for frame in orders_of(baskets())]
    assert len({events.fingerprint for events in logs}) == 1 and logs[0].lengths.max() == 11


def test_nor_does_it_where_many_lone_events_are_logged_twice():
    lone = baskets(100).assign(customer_id=100 + np.arange(100))
    frame = pd.concat([baskets(), lone]).rename(columns={"customer_id": "session_id"})
    fingerprints = {read(doubled).events.fingerprint for doubled in orders_of(pd.concat([frame, frame]))}
    assert fingerprints == {read(frame).events.fingerprint}


def test_an_item_that_was_dropped_leaves_no_trace():
    frame = baskets()
    stray = frame[:1].assign(item_id="stray", date=pd.Timestamp("2099-01-01"))
    assert read(pd.concat([frame, stray])).events.fingerprint == read(frame).events.fingerprint


@pytest.mark.parametrize("times", [["date"], ["date", "till"], ["date", "till", "shelf"]])
def test_a_step_is_the_events_that_agree_in_every_time_column(times):
    frame = baskets()
    events = read(frame, time=",".join(times)).events
    assert len(events) == len(frame.drop_duplicates())
    assert step_starts(events).sum() == frame.groupby(["customer_id", *times]).ngroups


def single_timed(name, n_single):
    """A hundred sequences of two pairs, of which some have both on one day."""
    rows = [
        (sequence, f"i{(sequence + line) % 50}", f"2024-05-0{1 + (line > 1 and sequence >= n_single)}")
        for sequence in range(100)
        for line in range(4)
    ]
    return pd.DataFrame(rows, columns=[name, "item_id", "date"])


@pytest.mark.parametrize(
    ("frame", "predict", "goal", "reason", "remembered"),
    [
        (clicks(30), None, Goal(), "no two events", "basket"),
        (clicks(30), "basket", Goal(), "no two events", "basket"),
        (clicks(30), "2d", Goal(window=2 * DAY), "no two events", "2d"),
        (clicks(30).drop(columns="timestamp"), None, Goal(), "no times", None),
        (single_timed("session_id", 50), None, Goal(steps=True), "150 steps of 2.67", "basket"),
        (single_timed("session_id", 51), None, Goal(), "a single time", "event"),
        (single_timed("customer_id", 95), None, Goal(steps=True), "one step", "basket"),
        (single_timed("customer_id", 96), None, Goal(), "a single time", "event"),
        (single_timed("session_id", 99), "basket", Goal(steps=True), "one step", "basket"),
        (single_timed("session_id", 99), "1 day", Goal(steps=True, window=DAY), "one step", "1 day"),
        (single_timed("customer_id", 0), "event", Goal(), "--predict event", "event"),
    ],
)
def test_the_choice_and_its_reason(frame, predict, goal, reason, remembered):
    log = read(frame, predict=predict)
    assert (log.events.goal, log.options.predict) == (goal, remembered) and reason in log.goal_reason
    assert read_log(frame, log.options).events.fingerprint == log.events.fingerprint


def test_a_row_without_an_item_is_no_tie():
    frame = clicks(30)
    dirty = pd.concat([frame[:1].assign(item_id=None), frame])
    assert read(dirty, KNOWN_TIME).events.fingerprint == read(frame, KNOWN_TIME).events.fingerprint


def test_predict_event_keeps_the_order_of_the_rows():
    log = read(pd.DataFrame({"user": 1, "item": list("dcbaef"), "step": [1, 1, 1, 1, 2, 2]}), predict="event")
    assert "".join(log.vocabulary.ids[log.events.items]) == "dcbaef"


def test_the_contests_keep_their_own_rule():
    assert read_log(None).events.goal == Goal() and read_log(None).options.predict == "event"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"predict": "baskets"}, "takes event, basket or a length"),
        ({"predict": "-3d"}, "takes event, basket or a length"),
        ({"predict": "3 weeks"}, "not a length of time"),
        ({"predict": "3M"}, "months.*90d"),
        ({"predict": "30"}, "needs a unit"),
        ({"predict": "0d"}, "longer than 0"),
        ({"predict": "99999999999999999999d"}, "no longer than 30 years"),
        ({"predict": "9" * 400 + "d"}, "not a length of time"),
        ({"predict": "basket", "time": "none"}, "needs times"),
        ({"predict": "30d", "time": "none"}, "needs times"),
        ({"predict": "30d", "time": "till"}, "plain numbers"),
    ],
)
def test_a_goal_that_cannot_be_met_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        read(baskets(), **flags)


def test_queries_are_read_with_the_runs_goal_as_far_as_they_can_be():
    log = read(baskets(), predict="2d")
    one_basket = baskets().assign(date="2024-05-01")
    assert read_as_queries(one_basket, read(baskets())).events.goal == Goal(steps=True)
    assert read_as_queries(one_basket, log).events.goal == log.events.goal
    assert read_as_queries(one_basket.drop(columns="date"), log).events.goal == Goal()
    assert read_as_queries(baskets(), read(baskets(), predict="event")).events.goal == Goal()


def test_each_unknown_item_is_a_target_of_its_own():
    log = read(baskets())
    later = pd.DataFrame({"customer_id": 1, "item_id": list("abxxy"), "date": ["2024-06-01"] + ["2024-06-02"] * 4})
    targets = split_last(read_as_queries(later.assign(till=[0, 0, 0, 1, 0]), log).events).held_out.targets
    known = log.vocabulary.encode(["b"])
    assert sorted(*as_lists(targets)) == [NO_ITEM, NO_ITEM, *known]
    assert Metric("recall", 2).of(np.array([[*known, NO_ITEM]]), targets) == pytest.approx(1 / 3)


@pytest.mark.parametrize("predict", [None, "event"])
def test_lists_give_the_histories_that_a_table_does(predict):
    frame = baskets().drop(columns=["till", "shelf"]).drop_duplicates()
    log = read(frame, predict=predict, weight="quantity", target=["event=buy"])
    lists = frame.groupby("customer_id").agg(list).loc[list(map(int, log.sequence_ids))]
    marks = {"types": lists["event"], "weights": lists["quantity"]}
    queries = queries_from_lists(
        lists["item_id"],
        log.vocabulary,
        log.events.schema,
        lists["date"],
        ids=lists.index,
        options=log.options,
        marks=marks,
    )
    assert queries.history.fingerprint == log.events.fingerprint


@pytest.mark.parametrize("predict", [None, "basket", "2d", "event"])
@pytest.mark.parametrize("days", [[1, 1, 1, 2, 2], [1, 1, 1, 1, 1]])
def test_tied_queries_are_read_alike_where_the_log_had_no_ties(predict, days):
    log = read(clicks(30), predict=predict)
    items = list(log.vocabulary.ids[:5])
    times = [1_700_000_000 + day * 86_400 for day in days]
    table = read_as_queries(pd.DataFrame({"session_id": "s", "item_id": items, "timestamp": times}), log).events
    lists = queries_from_lists([items], log.vocabulary, log.events.schema, [times], options=log.options).history
    assert lists.items.tolist() == table.items.tolist()
    assert step_starts(lists).sum() == step_starts(table).sum() == (5 if predict == "event" else len(set(days)))


def test_a_return_within_a_trip_of_one_date_is_no_copy():
    frame = pd.DataFrame({"user": 1, "item": list("abacdc"), "date": ["2024-05-01"] * 3 + ["2024-05-09"] * 3})
    log = read(frame, session_gap="1d")
    assert log.events.goal == Goal() and log.events.lengths.tolist() == [3, 3]


def test_a_list_without_times_is_in_order():
    log = read(baskets())
    history = queries_from_lists([list("dcba")], log.vocabulary, log.events.schema).history
    assert "".join(log.vocabulary.ids[history.items]) == "dcba" and step_starts(history).all()


@pytest.mark.parametrize("histories", [[], [[]], [[], []]])
def test_empty_lists(histories):
    log = read(baskets(), weight="quantity", target=["event=buy"])
    marks = dict.fromkeys(["types", "weights", "targets"], histories)
    queries = queries_from_lists(
        histories, log.vocabulary, log.events.schema, histories, options=log.options, marks=marks
    )
    assert len(queries) == len(histories) and queries.history.columns.keys() == log.events.columns.keys()
