"""Packing, batches, reversal and the trip features."""

from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules.batches import QueryBatches, make_batch
from datamodules.clock import DAY
from datamodules.errors import UsageError
from datamodules.events import Events, Queries
from datamodules.layout import splitter_of
from datamodules.network_inputs import shards
from datamodules.network_inputs.options import InputOptions
from datamodules.network_inputs.packing import PADDING, Packing, Windows
from datamodules.network_inputs.recipes import recipes
from datamodules.network_inputs.step_sets import MAX_IMPORTANCE, MAX_TARGETS, TargetSets
from datamodules.network_inputs.trip_features import TripView
from datamodules.network_inputs.trip_statistics import COUNTING_FOLDS, TripStatistics
from datamodules.options import IS_TARGET, TYPE, WEIGHT, Column
from datamodules.reading import read_log
from datamodules.sequences import SequenceDataModule, reversed_copies
from datamodules.steps import MAX_EVENTS_IN_REACH, step_starts
from datamodules.utils.hashing import hash64
from tests.support import PURCHASES, baskets, clicks

TRIPS = read_log(None).events
OPTIONS = InputOptions(trip_features=True, reverse=None)
PRICE = {"price": Column(kind="numeric")}
BASKETS = read_log(baskets(40).assign(price=lambda frame: frame.index % 7), PURCHASES, PRICE).events


def with_city(events, rows, like):
    """These stops moved to the city and country of another."""
    items, countries = events.items.copy(), events.columns["hotel_country"].copy()
    items[rows], countries[rows] = items[like], countries[like]
    return replace(events, items=items, columns={**events.columns, "hotel_country": countries})


def with_goal(events, **changes):
    return replace(events, schema=events.schema.model_copy(update={"goal": events.goal.model_copy(update=changes)}))


def steps_of(events):
    """The rows of each step."""
    bounds = [*np.flatnonzero(step_starts(events)), len(events)]
    return [list(range(start, stop)) for start, stop in pairwise(bounds)]


@pytest.mark.parametrize("seed", range(5))
def test_packing_places_every_event_once_with_little_padding(seed):
    offsets = np.cumsum([0, *np.random.default_rng(seed).geometric(0.1, 2000)])
    windows = Windows.tiling(offsets[:-1], offsets[1:], 30)
    rows = Packing.of(windows.lengths).fill(windows)
    assert sorted(rows.steps[rows.steps != PADDING]) == list(range(offsets[-1]))
    assert (rows.steps == PADDING).mean() < 0.02
    assert (rows.positions[np.isin(rows.steps, offsets)] == 0).all()
    assert (np.diff(rows.steps)[rows.positions[:, 1:] > 0] == 1).all()


@pytest.mark.parametrize("objective", ["causal", "masked"])
def test_devices_share_one_global_batch(objective):
    data = SequenceDataModule(TRIPS, OPTIONS.model_copy(update={"objective": objective}))
    whole, shares = data.step(1, 2), [data.step(1, 2, rank, 64) for rank in range(64)]
    assert not len(shares[-1].targets)
    targets = torch.cat([share.targets for share in shares])
    assert torch.equal(targets.sort(dim=0).values, whole.targets.sort(dim=0).values)
    assert not torch.equal(data.step(2, 2).batch.tokens, whole.batch.tokens)


@pytest.mark.parametrize("in_sets", [False, True])
def test_inputs_made_in_pieces_equal_those_made_whole(in_sets, request):
    events = with_goal(BASKETS, window=8 * DAY) if in_sets else TRIPS.take(slice(600))
    options = {"features": PRICE, "reverse": True, "batch_size": 64} if in_sets else {}

    def inputs():
        data = SequenceDataModule(events, OPTIONS.model_copy(update={"user_embedding": True, **options}))
        step = data.step(1, 2)
        tensors = [step.batch.event_tokens, step.targets, step.shares]
        return [data.shape, data.encoder.arrays, data.encoded, *(tensor.numpy() for tensor in tensors)]

    whole = inputs()
    request.getfixturevalue("small_pieces")
    np.testing.assert_equal(inputs(), whole)


@pytest.mark.parametrize("reverse", [False, True])
def test_an_epoch_in_shards_shows_every_event_once_and_its_steps_can_be_made_in_any_order(reverse, monkeypatch):
    monkeypatch.setattr(shards, "EVENTS_PER_SHARD", 500)
    events = Events.from_lists(np.arange(3000).reshape(-1, 5), 3000)  # each event has an item of its own
    data = SequenceDataModule(events, InputOptions(batch_size=64, reverse=reverse))

    def tokens(epoch, indices):
        return {index: data.step(epoch, index).batch.tokens.flatten().tolist() for index in indices}

    first, second = tokens(0, range(data.n_steps)), tokens(1, range(data.n_steps))
    shown = [item for item in range(3000) if item % 5 != 4] + [item for item in range(3000) if reverse and item % 5]
    assert sorted(chain(*first.values())) == sorted(chain(*second.values())) == sorted(shown)
    assert data.n_steps == 6 * data.steps_per_shard
    assert [step[0] // 500 for step in first.values()] != [step[0] // 500 for step in second.values()]
    assert tokens(0, reversed(range(data.n_steps))) == first


def test_shards_with_nothing_to_predict_are_left_out(monkeypatch):
    monkeypatch.setattr(shards, "EVENTS_PER_SHARD", 4)
    singles = [[item] for item in range(20)]
    data = SequenceDataModule(Events.from_lists([*singles, [], [1, 2]], 20), InputOptions())
    assert data.n_steps == 1 and data.step(0, 0).targets.tolist() == [[2]]
    with pytest.raises(UsageError, match="no sequence has two steps"):
        SequenceDataModule(Events.from_lists(singles, 20), InputOptions())


def test_reversal_is_for_trips_and_stays_in_its_fold():
    assert not len(reversed_copies(read_log(clicks(9)).events, OPTIONS))
    for fold in splitter_of(TRIPS).folds("folds"):
        copies, visible = reversed_copies(fold.visible, OPTIONS), fold.visible
        assert set(copies.keys) == set(visible.keys[splitter_of(visible).finished & (visible.lengths > 1)])
        assert not set(copies.keys) & set(fold.held_out.queries.history.keys)
    copy, original = copies.take(slice(1)), visible.take(np.flatnonzero(visible.keys == copies.keys[0]))
    for name in ("items", "times", "columns.checkout"):
        np.testing.assert_array_equal(copy.arrays()[name], original.arrays()[name][::-1])


def test_every_trip_feature_is_on_for_booking_and_none_that_needs_more_than_items_elsewhere():
    assert {feature.name for feature in SequenceDataModule(TRIPS, OPTIONS).shape.features} >= set(recipes())
    plain = SequenceDataModule(read_log(clicks(9)).events, OPTIONS)
    assert [feature.name for feature in plain.shape.features] == ["position", "first_item"]
    assert not plain.encoder.needs()


def test_a_poisoned_held_out_city_changes_no_feature_or_count():
    held = np.isin(TRIPS.keys, splitter_of(TRIPS).folds("folds")[0].held_out.queries.history.keys)
    made = []
    for events in (TRIPS, with_city(TRIPS, TRIPS.offsets[1:][held] - 1, like=0)):
        fold = splitter_of(events).folds("folds")[0]
        data = SequenceDataModule(fold.visible, OPTIONS)
        made.append([data.encoder.arrays, data.encoded, data.encoder.encode(fold.held_out.queries)[0]])
    np.testing.assert_equal(*made)


@pytest.mark.parametrize("objective", ["masked", "causal"])
@pytest.mark.parametrize("stop", [0, 1, 3])
def test_a_hidden_stops_city_changes_no_input(objective, stop):
    """Masked: at any position of its trip. Causal: up to the slot that predicts it."""
    options = OPTIONS.model_copy(update={"objective": objective})
    trip = np.flatnonzero(TRIPS.lengths >= 5)[0]
    start, causal = TRIPS.offsets[trip], objective == "causal"
    row = start + stop + causal
    elsewhere = np.flatnonzero(TRIPS.columns["hotel_country"] != TRIPS.columns["hotel_country"][row])[0]
    window = Windows(np.array([start + causal]), np.array([stop + 1 if causal else TRIPS.lengths[trip]]))
    rows, batches = Packing.of(window.lengths).fill(window), []
    for events in (TRIPS, with_city(TRIPS, row, elsewhere)):
        data = SequenceDataModule(events, options)
        batch = make_batch(data.encoder, data.encoded, rows, rows.steps == row)
        # Numbers are standardised over the whole log, which one stop moves by a hair.
        batches.append({"tokens": batch.tokens, **batch.features})
    torch.testing.assert_close(*batches, atol=2e-3, rtol=0)


def test_the_features_equal_their_plain_definitions():
    trips, events = TripView(TRIPS, OPTIONS), TRIPS
    frame = pd.DataFrame({"trip": events.owners, "city": events.items, "country": trips.region})
    frame["in"], frame["out"] = pd.to_datetime(events.times), pd.to_datetime(events.columns["checkout"])
    frame["user"], by_trip = events.traits["user"][events.owners], frame.groupby("trip")
    expected = {
        "weekday": frame["in"].dt.day_of_week,
        "week": frame["in"].dt.isocalendar().week - 1,
        "month": frame["in"].dt.month - 1,
        "season": frame["in"].dt.quarter - 1,
        "weekend": frame["in"].dt.day_of_week >= 5,
        "nights": (frame["out"] - frame["in"]).dt.days,
        "gap": (frame["in"] - by_trip["out"].shift()).dt.days.fillna(-1),
        "first_item": by_trip["city"].transform("first").where(by_trip.cumcount() > 0, -1),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(recipes()[name].compute(trips), values.to_numpy(int), name)

    statistics = TripStatistics.of(trips, list(recipes()))
    found = {name: statistics.look_up(trips, name, True) for name, recipe in recipes().items() if not recipe.compute}
    frame["fold"], frame["month"] = hash64(events.keys)[events.owners] % COUNTING_FOLDS, expected["month"]
    frame["start"], frame["end"] = by_trip["in"].transform("min"), by_trip["in"].transform("max")
    for row in [*np.flatnonzero(found["past_trips"])[::50], *range(0, len(frame), 2000)]:
        own = frame.iloc[row]
        past = frame[(frame["user"] == own["user"]) & (frame["end"] < own["start"])]
        totals = [len(past), *(past[column].nunique() for column in ("trip", "city", "country"))]
        assert [found[f"past_{name}"][row] for name in ("events", "trips", "items", "regions")] == totals
        alike = frame[
            (frame["fold"] != own["fold"]) & (frame[["month", "country"]] == own[["month", "country"]]).all(axis=1)
        ]
        chance = ((alike["city"] == own["city"]).sum() + 0.1) / (len(alike) + 10)
        assert found["p_month_region"][row] == pytest.approx(-np.log(chance))
    assert found["past_trips"].any()


@pytest.mark.parametrize("steps", [True, False])
@pytest.mark.parametrize("window", [None, 8 * DAY])
def test_target_sets_equal_their_plain_definition(window, steps):
    """Forwards and backwards. A step without targets is asked for its own events."""
    events = with_goal(BASKETS, window=window, steps=steps)
    parts = [events, reversed_copies(events, InputOptions(reverse=True))]
    sets = SequenceDataModule(events, InputOptions(reverse=True)).encoded.sets
    drawn = TargetSets(parts, sets, window).draw(np.arange(len(sets.bounds) - 1), np.random.default_rng(0))
    expected = []
    for shift, part in zip([0, len(events)], parts, strict=True):
        owners = part.owners
        for own in steps_of(part):
            rest = range(own[0], part.offsets[owners[own[0]] + 1])
            asked = [row for row in rest if abs(part.times[row] - part.times[own[0]]) < window] if window else own
            targets = [row for row in asked if part.is_target[row]]
            expected.append(({shift + row: part.weights[row] for row in targets or own}, bool(targets)))
    n_goals = sum(is_goal for _, is_goal in expected)
    assert len(expected) == len(drawn.rows) > n_goals
    for (weights, is_goal), (rows, own_weights, found, importance) in zip(
        expected, zip(*drawn, strict=True), strict=True
    ):
        assert sorted(zip(rows[own_weights > 0], own_weights[own_weights > 0], strict=True)) == list(weights.items())
        assert found == is_goal
        assert importance == pytest.approx(np.mean(list(weights.values())) / events.weights.mean(), rel=1e-5)


def test_rare_targets_and_heavy_events_count_more_but_not_without_bound():
    frame = baskets(40).assign(quantity=1.0, event="view")
    frame.loc[[20, 300], "event"], frame.loc[300, "quantity"] = "purchase", 1e9
    events = read_log(frame, PURCHASES).events
    sets = SequenceDataModule(events, InputOptions()).encoded.sets
    drawn = TargetSets([events], sets, None).draw(np.arange(len(sets.bounds) - 1), np.random.default_rng(0))
    light, heavy = np.sort(drawn.importances[drawn.is_goal])
    assert heavy == MAX_IMPORTANCE**2
    np.testing.assert_allclose(light / drawn.importances[~drawn.is_goal], MAX_IMPORTANCE, rtol=1e-5)


def test_a_huge_step_is_sampled_evenly_and_shown_in_part():
    size = MAX_EVENTS_IN_REACH + 44
    frame = pd.DataFrame({"user_id": "u", "item_id": range(size + 2), "timestamp": [1, *[2] * size, 3]})
    data = SequenceDataModule(read_log(frame).events, InputOptions())
    drawn = TargetSets([data.events], data.encoded.sets, None).draw(np.full(3000, 1), np.random.default_rng(0))
    assert drawn.rows.shape[1] == MAX_TARGETS and (np.diff(np.sort(drawn.rows)) > 0).all()
    np.testing.assert_allclose(np.bincount(drawn.rows.ravel())[1:] / 3000, MAX_TARGETS / size, rtol=0.25)
    assert data.step(0, 0).batch.members.bounds.tolist() == [0, 1, 1 + MAX_EVENTS_IN_REACH]


def test_the_first_target_is_drawn_by_weight_and_is_never_rare_or_weightless():
    rows = [("first", 1, 1), ("heavy", 2, 3), ("light", 2, 1), ("void", 2, 0), ("rare", 2, 9), ("void", 3, 0)]
    frame = pd.DataFrame(
        [(user, f"rare{user}" if item == "rare" else item, *rest) for user in range(1024) for item, *rest in rows],
        columns=["user_id", "item_id", "timestamp", "quantity"],
    )
    log = read_log(frame, PURCHASES.model_copy(update={"target": []}))
    data = SequenceDataModule(log.events, InputOptions(rare=1, batch_size=4096))
    step = data.step(0, 0)
    names = log.vocabulary.ids[data.encoder.classes[step.targets.numpy()]]
    assert len(names) == 1024 and set(names.ravel()) == {"heavy", "light"}
    assert (names[:, 0] == "heavy").mean() == pytest.approx(0.75, abs=0.04)
    np.testing.assert_allclose((step.shares.numpy() * (names == "heavy")).sum(axis=1), 0.75)


@pytest.mark.parametrize("objective", ["masked", "causal"])
def test_a_hidden_steps_events_change_no_input(objective):
    """Masked: at any position of its sequence. Causal: up to the slot that predicts it."""
    options, causal = OPTIONS.model_copy(update={"objective": objective, "features": PRICE}), objective == "causal"
    steps = steps_of(BASKETS)
    hidden, columns = steps[1], {name: values.copy() for name, values in BASKETS.columns.items()}
    items = BASKETS.items.copy()
    items[hidden] = (items[hidden] + 7) % BASKETS.n_items
    columns[TYPE][hidden], columns[IS_TARGET][hidden] = 0, ~columns[IS_TARGET][hidden]
    columns[WEIGHT][hidden], columns["price"][hidden] = 50, 50
    window = Windows(np.array([int(causal)]), np.array([1 if causal else 3]))
    rows, batches = Packing.of(window.lengths).fill(window), []
    for events in (BASKETS, replace(BASKETS, items=items, columns=columns)):
        data = SequenceDataModule(events, options)
        batch = make_batch(data.encoder, data.encoded, rows, rows.steps == 1)
        batches.append({"tokens": batch.tokens, "members": batch.members._asdict(), **batch.features})
    assert batch.members.tokens.tolist() == BASKETS.items[steps[0] + ([] if causal else steps[2])].tolist()
    torch.testing.assert_close(*batches, atol=0.05, rtol=0.05)  # numbers are standardised over the whole log


@pytest.mark.parametrize("objective", ["masked", "causal"])
def test_a_step_to_predict_looks_in_training_as_it_does_to_a_query(objective):
    """So nothing tells how large it is."""
    data = SequenceDataModule(BASKETS, OPTIONS.model_copy(update={"objective": objective, "features": PRICE}))
    steps, causal = steps_of(BASKETS), objective == "causal"
    assert len(steps[2]) > 1 and "position" in data.encoded.features
    window = Windows(np.array([int(causal)]), np.array([3 - causal]))
    rows = Packing.of(window.lengths).fill(window)
    trained = make_batch(data.encoder, data.encoded, rows, rows.steps == 2)
    _, asked = QueryBatches(data.encoder, Queries(BASKETS.take(slice(1), np.array(steps[2][:1]))), 100)[0]
    torch.testing.assert_close(trained.members[:4], asked.members[:4])
    torch.testing.assert_close(trained.features, {name: own[:, : 3 - causal] for name, own in asked.features.items()})
