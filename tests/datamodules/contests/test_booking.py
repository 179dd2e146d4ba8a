"""The Booking.com layout, on synthetic trips."""

import numpy as np
import pandas as pd
import pytest

from datamodules.errors import UsageError
from datamodules.layout import splitter_of
from datamodules.options import TIME, USER
from datamodules.reading import read_log
from datamodules.synthetic import CONTEST_TRIPS, make_trips, write_synthetic
from datamodules.utils.hashing import keys_of
from nextstop.commands.inspect import successor_hits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trips")
    write_synthetic(folder, 400, seed=1)
    return folder


@pytest.fixture(scope="module")
def frames(folder):
    return [pd.read_csv(folder / f"{part}_set.csv") for part in ("train", "test")]


def test_hidden_stops_become_queries(folder, frames):
    log, (train, test) = read_log(folder), frames
    hidden = test[test["city_id"] == 0].set_index("utrip_id").loc[log.query_ids]
    trips = test.groupby("utrip_id")
    days = pd.to_datetime(hidden["checkout"]) - pd.to_datetime(trips["checkin"].first()[log.query_ids])
    coming = log.queries.coming
    assert "synthetic" in log.name
    assert "0" not in log.vocabulary.ids
    assert len(log.events) == len(train) + len(test) - len(hidden)
    assert coming[TIME].tolist() == [pd.Timestamp(day).value for day in hidden["checkin"]]
    assert coming["affiliate_id"].tolist() == keys_of(hidden["affiliate_id"].astype(str)).tolist()
    assert coming["trip_length"].tolist() == trips.size()[log.query_ids].tolist()
    assert coming["trip_days"].tolist() == days.dt.days.tolist()
    assert "hotel_country" not in coming
    assert log.queries.history.traits[USER].tolist() == keys_of(hidden["user_id"].astype(str)).tolist()
    assert set(log.sequence_ids[splitter_of(log.events).finished]) == set(train["utrip_id"])


def test_the_contests_first_layout_reads_the_same(folder, frames, tmp_path):
    train, test = frames
    train.sample(frac=1, random_state=0).to_csv(tmp_path / "booking_train_set.csv")
    test.assign(row_num=1, total_rows=4).to_csv(tmp_path / "booking_test_set.csv", index=False)
    log = read_log(tmp_path)
    assert log.events.fingerprint == read_log(folder).events.fingerprint
    assert "synthetic" not in log.name


def test_one_file_alone(folder, frames, tmp_path):
    frames[0].to_csv(tmp_path / "train_set.csv", index=False)
    assert read_log(tmp_path).events.fingerprint == read_log(folder / "train_set.csv").events.fingerprint
    whole = read_log(folder)
    alone = read_log(folder / "test_set.csv", whole.options, whole.events.schema.columns, vocabulary=whole.vocabulary)
    assert alone.queries.history.fingerprint == whole.queries.history.fingerprint
    assert "0" not in read_log(frames[1].drop(columns="device_class")).vocabulary.ids


def test_faults_name_their_file(frames, tmp_path):
    train, test = frames
    train.to_csv(tmp_path / "train_set.csv", index=False)
    faults = {
        "line 5 of test_set.csv": test.assign(checkin=test["checkin"].mask(test.index == 3, "soon")),
        "test_set.csv: There is no column 'checkout'": test.drop(columns="checkout"),
        "in both the train and the test file": train,
    }
    for message, frame in faults.items():
        frame.to_csv(tmp_path / "test_set.csv", index=False)
        with pytest.raises(UsageError, match=message):
            read_log(tmp_path)


def test_synthetic_trips_follow_their_seed():
    assert make_trips(200, 1).train.equals(make_trips(200, 1).train)
    assert not make_trips(200, 1).train.equals(make_trips(200, 2).train)
    assert "synthetic" in read_log(None).name


def test_synthetic_trips_have_the_contests_statistics():
    trips = make_trips(CONTEST_TRIPS)
    events = read_log(pd.concat([trips.train, trips.test])).events
    fold = splitter_of(events).folds("folds")[0]
    assert len(trips.train) + len(trips.test) == pytest.approx(1_545_502, rel=0.01)
    assert events.n_items == pytest.approx(39_901, rel=0.03)
    assert np.mean(events.counts <= 9) == pytest.approx(0.72, abs=0.03)
    assert np.isin(fold.held_out.targets.values, np.argsort(-fold.visible.counts)[:4]).mean() == pytest.approx(
        0.05, abs=0.01
    )
    assert successor_hits(fold, 4).mean() == pytest.approx(0.44, abs=0.02)
