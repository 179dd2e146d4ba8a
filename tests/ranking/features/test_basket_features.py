"""The features of repurchase, types and weights, against plain loops."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from datamodules.clock import DAY, YEAR
from datamodules.options import TIME, TYPE, WEIGHT, Column
from datamodules.reading import read_log
from datamodules.validation.splits import split_last
from ranking.features.archive import Archive, Period
from ranking.features.registry import Batch, compute, find
from ranking.ranker.candidates import Candidates
from tests.support import PURCHASES, baskets

NAMES = ["habit", "rhythm", "season", "baskets", "event_types", "weights", "repeats"]
LINES = baskets(30, 15).assign(timestamp=lambda frame: 12 * frame["timestamp"] - 11 * 1_700_000_000)  # over years
LINES["quantity"] -= 1
FOLD = split_last(read_log(LINES, PURCHASES, {TIME: Column(kind="time", known=True)}).events)
EVENTS, QUERIES = FOLD.visible, FOLD.held_out.queries
PERIOD = Period.of(EVENTS)


def columns_of(queries, names=NAMES):
    items = np.tile(np.arange(EVENTS.n_items, dtype=np.int32), (len(queries), 1))
    batch = Batch(queries, Candidates(items, items, {}), Archive(EVENTS, PERIOD), {}, False)
    return {name: np.broadcast_to(values, items.shape) for name, values in compute(find(names, False), batch).items()}


def frame_of(events):
    frame = pd.DataFrame({"owner": events.owners, "item": events.items, "time": events.times, "weight": events.weights})
    frame["is_target"] = events.is_target
    frame["age"] = frame.groupby("owner")["time"].rank("dense", ascending=False) - 1
    frame["lines"] = frame.groupby(["owner", "time"])["item"].transform("size")
    frame["interval"] = frame.groupby(["owner", "item"])["time"].diff()
    return frame


def ratio(numerator, denominator):
    return numerator / denominator if denominator > 0 else np.nan


def plain_columns(history, everyone, item, asked_at):
    now = min(asked_at, PERIOD.end + 1)
    own, past = history[history["item"] == item], everyone[(everyone["item"] == item) & (everyone["time"] < now)]
    n_steps, last, then = history["time"].nunique(), history["time"].max(), now - YEAR
    usual, own_interval = np.exp(np.log(past["interval"]).mean()), own["interval"].mean()
    since, pace = asked_at - own["time"].max(), ratio(last - history["time"].min(), n_steps - 1)
    before, after = (past["time"].between(start, start + 30 * DAY, "left").sum() for start in (then - 30 * DAY, then))
    company = np.log(past["lines"]).mean()
    columns = {
        "repeats.count": len(own),
        "repeats.recent": (0.8 ** own["age"]).sum(),
        "repeats.age": own["age"].min(),
        "repeats.habit": history["item"].duplicated().mean(),
        "habit.steps": n_steps,
        "habit.share": len(own) / n_steps,
        "habit.share_since_first": len(own) / (own["age"].max() + 1),
        "habit.rebought": past["interval"].notna().mean(),
        "rhythm.item_interval": usual,
        "rhythm.own_interval": own_interval,
        "rhythm.gap": last - own["time"].max(),
        "rhythm.since": since,
        "rhythm.item_due": since / usual,
        "rhythm.own_due": since / own_interval,
        "rhythm.pace": pace,
        "rhythm.overdue": (asked_at - last) / pace,
        "season.count": after,
        "season.rise": (after + 1) / (before + 1),
        "season.own": own["time"].between(then - 30 * DAY, then + 60 * DAY, "left").sum(),
        "baskets.mean_size": len(history) / n_steps,
        "baskets.last_size": (history["age"] == 0).sum(),
        "baskets.company": company,
        "baskets.fit": company - np.log(len(history) / n_steps),
        "baskets.prominence": (1 / own["lines"]).sum() / n_steps,
        "weights.mean": past["weight"].mean(),
        "weights.total": past["weight"].mean() * len(past),
        "weights.own": own["weight"].sum(),
        "weights.own_share": own["weight"].sum() / max(history["weight"].sum(), 1e-12),
        "weights.own_mean": history["weight"].mean(),
    }
    for decay in (0.5, 0.85, 0.97):
        columns[f"habit.share_{decay}"] = (decay ** own["age"]).sum() / (decay ** np.arange(n_steps)).sum()
    for half_life in (2, 10):
        columns[f"rhythm.lately_{half_life}"] = (0.5 ** ((last - own["time"]) * PERIOD.rate / half_life)).sum()
    for name, value in {"type_view": False, "type_purchase": True, "target": True}.items():
        share = (past["is_target"] == value).mean()
        columns |= {
            f"event_types.{name}_share": share,
            f"event_types.{name}_total": share * len(past),
            f"event_types.{name}_count": (own["is_target"] == value).sum(),
            f"event_types.{name}_age": own["age"][own["is_target"] == value].min(),
            f"event_types.{name}_habit": (history["is_target"] == value).mean(),
        }
    return columns


def test_the_features_equal_their_plain_definitions():
    found, histories, everyone = columns_of(QUERIES), frame_of(QUERIES.history), frame_of(EVENTS)
    n_steps = found["habit.steps"][:, 0]
    for query in {n_steps.argmin(), n_steps.argmax(), QUERIES.coming[TIME].argmax(), 0, 1}:
        for item in range(EVENTS.n_items):
            history = histories[histories["owner"] == query]
            expected = plain_columns(history, everyone, item, QUERIES.coming[TIME][query])
            values = {name: found[name][query, item] for name in found.keys() - {"event_types.last"}}
            assert values == pytest.approx(expected, rel=1e-4, abs=1e-6, nan_ok=True)
    assert found["season.count"].any() and found["season.own"].any()


def test_pairs_within_a_step_count_as_together_and_in_no_direction():
    query = QUERIES.take([0])
    query = replace(query, history=query.history.newest(1))
    found, everyone = columns_of(query, ["co_occurrence"]), frame_of(EVENTS)
    others = everyone[(everyone["time"] < query.coming[TIME][0]) & (EVENTS.keys[EVENTS.owners] != query.history.keys)]
    others = others.assign(weight=1 / np.log1p(others.groupby("owner")["item"].transform("size")))
    pairs = others[others["item"] == query.history.items[0]].merge(others, on="owner", suffixes=("_of_anchor", ""))
    ahead = pairs["age_of_anchor"] - pairs["age"]
    near = pairs["weight"] * 0.8 ** (ahead.abs() - 1).clip(lower=0)
    together = (ahead == 0) & (pairs["item"] != pairs["item_of_anchor"])
    for name, mask in {"together": together, "forward": ahead > 0, "backward": ahead < 0}.items():
        assert mask.any()
        expected = np.bincount(pairs["item"], near * mask, EVENTS.n_items)
        np.testing.assert_allclose(found[f"co_occurrence.{name}"][0], expected, rtol=1e-4, err_msg=name)


def test_odd_histories_give_no_infinity_and_no_warning(recwarn):
    history = QUERIES.history
    odd = history.columns | {TYPE: np.full(len(history), 12345), WEIGHT: np.zeros(len(history), np.float32)}
    one_step = replace(history, times=np.full(len(history), PERIOD.start))
    for changed in (replace(history, columns=odd), one_step, history.newest(1), QUERIES.bare().history):
        for name, values in columns_of(replace(QUERIES, history=changed)).items():
            assert not np.isinf(values).any(), name
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_features_from_indexes_built_in_pieces_equal_those_built_whole(request):
    names = [*NAMES, "popularity", "co_occurrence"]
    whole = columns_of(QUERIES, names)
    request.getfixturevalue("small_pieces")
    np.testing.assert_equal(columns_of(QUERIES, names), whole)
