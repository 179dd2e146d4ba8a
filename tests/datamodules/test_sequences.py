"""Packing, batches, reversal and the trip features."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules.batches import make_batch
from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.layout import splitter_of
from datamodules.network_inputs import shards
from datamodules.network_inputs.options import InputOptions
from datamodules.network_inputs.packing import PADDING, Packing, Windows
from datamodules.network_inputs.recipes import recipes
from datamodules.network_inputs.trip_features import TripView
from datamodules.network_inputs.trip_statistics import COUNTING_FOLDS, TripStatistics
from datamodules.reading import read_log
from datamodules.sequences import SequenceDataModule, reversed_copies
from datamodules.utils.hashing import hash64
from tests.support import clicks

TRIPS = read_log(None).events
OPTIONS = InputOptions(trip_features=True, reverse=None)


def with_city(events, rows, like):
    """These stops moved to the city and country of another."""
    items, countries = events.items.copy(), events.columns["hotel_country"].copy()
    items[rows], countries[rows] = items[like], countries[like]
    return replace(events, items=items, columns={**events.columns, "hotel_country": countries})


@pytest.mark.parametrize("seed", range(5))
def test_packing_places_every_event_once_with_little_padding(seed):
    offsets = np.cumsum([0, *np.random.default_rng(seed).geometric(0.1, 2000)])
    windows = Windows.tiling(offsets[:-1], offsets[1:], 30)
    rows = Packing.of(windows.lengths).fill(windows)
    assert sorted(rows.events[rows.events != PADDING]) == list(range(offsets[-1]))
    assert (rows.events == PADDING).mean() < 0.02
    assert (rows.positions[np.isin(rows.events, offsets)] == 0).all()
    assert (np.diff(rows.events)[rows.positions[:, 1:] > 0] == 1).all()


@pytest.mark.parametrize("objective", ["causal", "masked"])
def test_devices_share_one_global_batch(objective):
    data = SequenceDataModule(TRIPS, OPTIONS.model_copy(update={"objective": objective}))
    whole, shares = data.step(1, 2), [data.step(1, 2, rank, 64) for rank in range(64)]
    assert not len(shares[-1].targets)
    assert torch.equal(torch.cat([share.targets for share in shares]).sort().values, whole.targets.sort().values)
    assert not torch.equal(data.step(2, 2).batch.tokens, whole.batch.tokens)


def test_inputs_made_in_pieces_equal_those_made_whole(request):
    def inputs():
        data = SequenceDataModule(TRIPS.take(slice(600)), OPTIONS.model_copy(update={"user_embedding": True}))
        return [data.shape, data.encoder.arrays, data.encoded, data.step(1, 2).batch.tokens.numpy()]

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
    assert data.n_steps == 1 and data.step(0, 0).targets.tolist() == [2]
    with pytest.raises(UsageError, match="no sequence has two events"):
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
        batch = make_batch(data.encoder, data.encoded, rows, rows.events == row)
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
