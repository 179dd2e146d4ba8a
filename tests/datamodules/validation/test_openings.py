"""Every goal under every split, against plain Python. No query may see its answer."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from datamodules.clock import DAY, SECOND
from datamodules.events import Events
from datamodules.goal import Goal
from datamodules.options import IS_TARGET, TIME, DataOptions
from datamodules.reading import read_log
from datamodules.validation.folds import HeldOut
from datamodules.validation.openings import Openings, hold_out
from datamodules.validation.splits import Splitter, last_targets
from datamodules.validation.time_split import last_window_start, split_by_time
from tests.datamodules.plain import (
    GOALS,
    ROW,
    as_lists,
    asked_rows,
    openings_of,
    random_log,
    split_rows,
    steps_of,
    targets_among,
)

SPLITS = ["time", "last", "folds"]
every_goal = pytest.mark.parametrize("goal", GOALS.values(), ids=GOALS)


def check_queries(events, held_out, since=None):
    """Asserts that each history is all that precedes its query and each answer all that follows. Returns those rows."""
    steps = steps_of(events)
    history = held_out.queries.history
    sequences = events.keys.searchsorted(history.keys)
    histories = split_rows(history.columns[ROW], history.offsets)
    asked = []
    for sequence, past, targets, time in zip(
        sequences, histories, as_lists(held_out.targets), held_out.queries.coming[TIME], strict=True
    ):
        first = events.offsets[sequence]
        start = first + len(past)
        assert past and past == events.columns[ROW][first:start].tolist()
        assert time == (events.times[start] if since is None else since)
        rows = asked_rows(events, steps[sequence], start, since)
        assert targets and sorted(targets) == targets_among(events, rows)
        asked += range(start, events.offsets[sequence + 1])
    return events.columns[ROW][asked]


def check_fold(events, fold):
    since = fold.cut if fold.asks_at_cut and events.goal.window else None
    assert len(fold.held_out)
    assert not np.isin(check_queries(events, fold.held_out, since), fold.visible.columns[ROW]).any()
    visible = set(fold.visible.columns[ROW])
    for steps in steps_of(events):
        for step in steps:
            assert len({row in visible for row in events.columns[ROW][step]}) == 1, "a step is torn"


@every_goal
@pytest.mark.parametrize("seed", range(2))
def test_every_opening_and_its_targets(goal, seed, small_pieces):
    events = random_log(goal, seed)
    openings, plain = Openings(events), openings_of(events)
    assert openings.counts.tolist() == [len(own) for own in plain]
    middles = events.first_rows + events.lengths // 2
    before = [sum(row < middle for row in own) for own, middle in zip(plain, middles, strict=True)]
    assert openings.count_before(events.lengths // 2).tolist() == before

    sequences, numbers = np.array([(index, n) for index, own in enumerate(plain) for n in range(len(own))]).T
    positions = openings.positions(sequences, numbers)
    assert (events.first_rows[sequences] + positions).tolist() == [row for own in plain for row in own]
    check_queries(events, hold_out(events, sequences, positions))


@every_goal
@pytest.mark.parametrize("seed", range(2))
def test_the_last_query_is_the_earliest_that_reaches_the_last_target(goal, seed, small_pieces):
    events = random_log(goal, seed)
    expected = {}
    for sequence, (steps, own) in enumerate(zip(steps_of(events), openings_of(events), strict=True)):
        if own:
            expected[sequence] = next(start for start in own if own[-1] in asked_rows(events, steps, start))
    sequences, positions = last_targets(events)
    assert dict(zip(sequences, events.first_rows[sequences] + positions, strict=True)) == expected


@every_goal
@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("seed", range(2))
def test_no_fold_leaks(goal, name, seed):
    events = random_log(goal, seed, n_sequences=100, most_steps=25)
    outer = Splitter(events, seed).folds(name, n_folds=2)
    for fold in outer:
        check_fold(events, fold)
    visible = outer[0].visible
    inner = [Splitter(visible, seed).inner_fold(name), Splitter(visible, seed).ranker_fold(name)]
    for fold in inner:
        check_fold(visible, fold)
    if name == "time":
        for whole, fold in zip([events, visible, visible], [*outer, *inner], strict=True):
            assert (
                fold.visible.times.max()
                < np.delete(whole.times, whole.columns[ROW].searchsorted(fold.visible.columns[ROW])).min()
            )


@every_goal
@pytest.mark.parametrize("name", SPLITS)
def test_folds_are_the_same_in_pieces(goal, name, request):
    events = random_log(goal, 1, most_steps=25)

    def fingerprints():
        splitter = Splitter(replace(events), limit=40)
        folds = [*splitter.folds(name, n_folds=2), splitter.inner_fold(name), splitter.ranker_fold(name)]
        return [(fold.visible.fingerprint, fold.held_out.fingerprint) for fold in folds], splitter.allows_repeats(name)

    whole = fingerprints()
    request.getfixturevalue("small_pieces")
    assert fingerprints() == whole


@every_goal
@pytest.mark.parametrize("name", SPLITS)
def test_a_log_with_nothing_to_ask_gives_no_queries(goal, name, tmp_path):
    events = random_log(goal, 0)
    logs = [events.take(slice(None), np.minimum(events.lengths, 1))]
    if goal.target:
        logs.append(replace(events, columns={**events.columns, IS_TARGET: np.zeros(len(events), bool)}))
    for log in logs:
        splitter = Splitter(log)
        for fold in [*splitter.folds(name), splitter.inner_fold(name), splitter.ranker_fold(name)]:
            assert len(fold.held_out) == len(fold.held_out.queries) == 0
        assert not splitter.allows_repeats(name)


def test_a_window_that_is_longer_than_the_log_leaves_nothing():
    splitter = Splitter(random_log(Goal(steps=True, window=100 * SECOND), 0))
    (fold,) = splitter.folds("time")
    assert len(fold.visible) == len(fold.held_out) == 0 and not splitter.allows_repeats("time")


def test_saved_queries_keep_their_sets(tmp_path):
    held_out = Splitter(random_log(GOALS["steps+target"], 1)).folds("last")[0].held_out
    held_out.save(tmp_path / "queries")
    loaded = HeldOut.load(tmp_path / "queries")
    assert loaded.fingerprint == held_out.fingerprint and as_lists(loaded.targets) == as_lists(held_out.targets)


def test_an_item_twice_in_a_basket_is_no_repeat():
    events = Events.from_lists([[0, 0, 1, 1]] * 9, 2)
    schema = events.schema.model_copy(update={"clock": "counter", "goal": Goal(steps=True)})
    assert not Splitter(replace(events, schema=schema, times=events.times // 2)).allows_repeats("none")
    assert Splitter(events).allows_repeats("none")


def shop(seed=0):
    random = np.random.default_rng(seed)
    size = 3000
    customers = random.integers(150, size=size)
    days = (customers * 7 + random.integers(6, size=size) * (5 + customers % 23)) % 120
    return pd.DataFrame(
        {
            "customer_id": customers.astype(str),
            "item_id": random.integers(40, size=size).astype(str),
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "event": random.choice(["view", "buy"], size, p=[0.8, 0.2]),
        }
    ).drop_duplicates()


@pytest.mark.parametrize("predict", [None, "20d"])
@pytest.mark.parametrize("target", [[], ["event=buy"]])
def test_the_queries_at_the_cut_are_those_of_a_shops_own_script(predict, target, small_pieces):
    frame, cut = shop(), pd.Timestamp("2024-03-15")
    past, future = frame[frame["date"] < cut], frame[frame["date"] >= cut]
    wanted = future[future["customer_id"].isin(past["customer_id"]) & ((future["event"] == "buy") | (not target))]
    if predict:
        wanted = wanted[wanted["date"] < cut + pd.Timedelta(days=20)].assign(date=cut)
    wanted = wanted[wanted["date"] == wanted.groupby("customer_id")["date"].transform("min")]
    known = frame[frame["date"] < frame["customer_id"].map(wanted.groupby("customer_id")["date"].min())]

    log = read_log(frame, DataOptions(predict=predict, target=target))
    fold = split_by_time(log.events, cut=cut.value)
    history, targets = fold.held_out.queries.history, fold.held_out.targets
    customers = log.sequence_ids[log.events.keys.searchsorted(history.keys)]

    def by_customer(items, offsets):
        return dict(zip(customers, map(sorted, split_rows(log.vocabulary.ids[items], offsets)), strict=True))

    assert fold.asks_at_cut and len(fold.visible) == len(past)
    answers = wanted.drop_duplicates(["customer_id", "item_id"]).groupby("customer_id")["item_id"]
    assert by_customer(targets.values, targets.offsets) == answers.agg(sorted).to_dict()
    assert by_customer(history.items, history.offsets) == known.groupby("customer_id")["item_id"].agg(sorted).to_dict()


def test_the_last_window_ends_with_the_last_day():
    frame = shop()
    end = (frame["date"].max() + pd.Timedelta(days=1)).value
    for hours in (0, 9):
        events = read_log(
            frame.assign(date=frame["date"] + pd.Timedelta(hours=hours)), DataOptions(predict="30d")
        ).events
        assert last_window_start(events) == split_by_time(events).cut == end - 30 * DAY


def test_sessions_that_begin_after_the_cut_are_asked_as_long_as_their_window_lies_within_the_log():
    rows = [(f"s{start}", f"i{step}", start + step) for start in range(100) for step in range(2)]
    log = read_log(pd.DataFrame(rows, columns=["session_id", "item_id", "step"]), DataOptions(predict="3"))
    fold = split_by_time(log.events, cut=80 * SECOND)
    asked = log.sequence_ids[log.events.keys.searchsorted(fold.held_out.queries.history.keys)]
    # The log ends with the step 100, so the last whole window holds 98, 99 and 100.
    assert not fold.asks_at_cut and set(asked) == {f"s{start}" for start in range(79, 98)}
