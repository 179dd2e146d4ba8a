"""Stray times, duplicates, bots and misleading names: a dirty log reads as its clean self."""

import numpy as np
import pandas as pd
import pytest

from datamodules.clock import DAY, credible_range, usual_dates
from datamodules.errors import UsageError
from datamodules.layout import splitter_of
from datamodules.options import Column, DataOptions
from datamodules.reading import read_log
from datamodules.validation.time_split import split_by_time
from tests.support import clicks

FRAME = clicks()
DATES = pd.to_datetime(FRAME["timestamp"], unit="s")
WRITTEN = {
    "seconds": FRAME["timestamp"],
    "milliseconds": FRAME["timestamp"] * 1000,
    "text": DATES.astype(str),
    "compact": DATES.dt.strftime("%Y%m%d%H%M%S"),
    "dates": DATES,
    "spreadsheet": 25569 + FRAME["timestamp"] / 86_400,
}


def with_strays(frame, time, count):
    return pd.concat(
        [frame, frame.head(count).assign(item_id=[f"stray {n}" for n in range(count)], timestamp=time)],
        ignore_index=True,
    )


@pytest.mark.parametrize(
    ("form", "time", "count"),
    [
        ("seconds", 4_070_908_800, 1),
        ("seconds", 9_999_999_999, 2),
        ("seconds", 1_732_000_000, 3),  # a year late
        ("seconds", 1_732_000_000, 70),
        ("seconds", 2**31 - 1, 200),
        ("seconds", 0, 2000),
        ("seconds", -1, 5),
        ("milliseconds", 0, 1),
        ("text", "2099-01-01 00:00:00", 300),
        ("text", "9999-12-31 00:00:00", 1),
        ("text", "0001-01-01 00:00:00", 1),
        ("text", "1900-01-01 00:00:00", 1),
        ("text", "0000-00-00 00:00:00", 1),
        ("text", "-1", 1),
        ("compact", "0", 1),
        ("spreadsheet", 72_700.5, 1),
        ("spreadsheet", 2_958_465, 1),
        ("dates", pd.Timestamp(0), 7),
    ],
)
def test_stray_times_are_dropped_and_counted(form, time, count):
    clean = FRAME.assign(timestamp=WRITTEN[form])
    dirty = with_strays(clean, time, count)
    log = read_log(dirty)
    assert log.events.fingerprint == read_log(clean).events.fingerprint
    assert any(note.startswith(f"Dropped {count:,} row") and "stray time" in note for note in log.notes)


def test_a_log_whose_times_are_mostly_zero_keeps_its_dates():
    dirty = pd.concat([FRAME, *(FRAME.assign(item_id=name, timestamp=0, row=FRAME.index) for name in "ab")])
    assert read_log(dirty).events.fingerprint == read_log(FRAME).events.fingerprint


def test_zero_is_an_ordinary_step_of_a_counter():
    counted = FRAME.assign(timestamp=FRAME.groupby("session_id").cumcount() - 1)
    assert len(read_log(counted).events) == len(FRAME)


@pytest.mark.parametrize("seed", range(20))
def test_no_time_of_an_ordinary_log_is_stray(seed):
    random = np.random.default_rng(seed)
    days = random.choice([2, 30, 4000]) * random.power(random.choice([1, 5]), random.choice([30, 3000]))
    open_hours = days[days % 1 > 0.4] if seed % 2 else days
    times = (19_000 * DAY + open_hours * DAY).astype(np.int64)
    assert usual_dates([times]) == (times.min(), times.max())
    assert credible_range(times)[1] == times.max()


@pytest.mark.parametrize("late", [0.5, 3, 25])
def test_a_time_that_is_only_somewhat_late_is_kept_but_is_not_now(late):
    times = np.random.default_rng(0).integers(19_000 * DAY, 19_030 * DAY, 5000)
    dirty = np.append(times, [times.max() + int(late * DAY), times.min() - int(late * DAY)])
    assert usual_dates([dirty]) == (dirty.min(), dirty.max())
    assert credible_range(dirty) == (times.min(), times.max())


@pytest.mark.parametrize("numbering", [None, "event_id", "Unnamed: 0", "row_number"])
def test_an_event_that_is_logged_twice_counts_once(numbering):
    doubled = pd.concat([FRAME, FRAME.sample(200, random_state=0)], ignore_index=True)
    log = read_log(doubled.assign(**{numbering: doubled.index}) if numbering else doubled)
    assert log.events.fingerprint == read_log(FRAME).events.fingerprint
    assert "Dropped 200 rows logged twice, the first on row" in log.notes[-1]


def test_a_return_within_a_session_that_has_only_a_date_is_no_duplicate():
    visits = pd.DataFrame({"session_id": np.arange(50).repeat(5), "item_id": list("abaca") * 50, "date": "2024-05-01"})
    for dirty in (visits, pd.concat([visits, visits]), visits.loc[visits.index.repeat(1 + visits.index % 2)]):
        assert read_log(dirty).events.fingerprint == read_log(visits).events.fingerprint
    assert len(read_log(visits).events) == len(visits)


def test_queries_lose_their_placeholders_but_no_sequence():
    lapsed = pd.DataFrame(
        {"session_id": ["old", "old", "zero", "s1"], "item_id": "i1", "timestamp": [1.69e9, 1.7e9, 0, 0]}
    )
    log = read_log(pd.concat([FRAME, lapsed]), vocabulary=read_log(FRAME).vocabulary)
    assert len(log.events) == len(FRAME) + 3 and {"old", "zero"} <= set(log.query_ids)


def test_rows_that_differ_or_have_no_time_are_no_duplicates():
    twice = pd.concat([FRAME.assign(event="view"), FRAME.assign(event="cart")])
    assert len(read_log(twice).events) == len(twice)
    assert len(read_log(twice.iloc[:, :2]).events) == len(twice)


@pytest.fixture(scope="module")
def with_bot():
    times = FRAME["timestamp"].max() + np.arange(900)
    return pd.concat([FRAME, pd.DataFrame({"session_id": "bot", "item_id": "i1", "timestamp": times})])


@pytest.mark.parametrize("split", ["last", "folds", "none"])
def test_one_sequence_does_not_decide_on_repeats(with_bot, split):
    assert not splitter_of(read_log(with_bot).events).allows_repeats(split)
    assert splitter_of(read_log(clicks(n_items=8)).events).allows_repeats(split)


def test_one_sequence_does_not_move_the_cut(with_bot):
    clean, dirty = (split_by_time(read_log(frame).events) for frame in (FRAME, with_bot))
    assert dirty.visible.fingerprint == clean.visible.fingerprint


@pytest.mark.parametrize("name", ["stripe_customer_id", "strip_id", "tripadvisor_user", "triplet", "trajan"])
def test_a_word_that_contains_trip_is_no_trip(name):
    assert not read_log(FRAME.rename(columns={"session_id": name}), DataOptions(sequence=name)).events.schema.trips


@pytest.mark.parametrize("name", ["Trip ID", "utrip_id", "tripId", "TRAJ_ID", "trajectory"])
def test_a_trip_is_one(name):
    assert read_log(FRAME.rename(columns={"session_id": name}), DataOptions(sequence=name)).events.schema.trips


def with_columns(*names):
    return FRAME.drop(columns="item_id").assign(**dict.fromkeys(names, FRAME["item_id"]))


@pytest.mark.parametrize(
    ("names", "item"),
    [
        (["city", "movie_id"], "movie_id"),
        (["city_id", "article_id"], "article_id"),
        (["city", "hotel_id"], "hotel_id"),
        (["location_id", "track_id"], "track_id"),
        (["sku", "product_id", "video_id"], "product_id"),
        (["city", "country"], "city"),
    ],
)
def test_a_place_is_the_item_only_where_nothing_else_is(names, item):
    assert read_log(with_columns(*names)).options.item == item


@pytest.mark.parametrize(
    "names",
    [
        ["hotel_id", "city_id"],
        ["track_id", "video_id"],
        ["city", "listing_id"],
        ["product", "movie_id"],
        ["location_id", "game_id"],
    ],
)
def test_two_likely_items_stop_the_command_until_the_flag_chooses(names):
    with pytest.raises(UsageError, match=f"{names[0]}.*{names[1]}.*--item"):
        read_log(with_columns(*names))
    assert read_log(with_columns(*names), DataOptions(item=names[1])).options.item == names[1]


def test_a_home_town_is_not_taken_for_the_item():
    with pytest.raises(UsageError, match=r"keep to one 'city'.*--item"):
        read_log(with_columns("film").assign(city=FRAME["session_id"].str[-1]))


@pytest.mark.parametrize("seed", range(6))
def test_a_dirty_log_reads_the_same_in_pieces(tmp_path, request, seed):
    random = np.random.default_rng(seed)
    frame = clicks(150).assign(user_id=lambda frame: frame["session_id"].str[:2], look="[1, 2]")
    frame.loc[: len(frame) // 2, "look"] = None
    if seed % 2:
        frame["timestamp"] = frame.groupby("session_id")["timestamp"].transform("min")
    frame = with_strays(pd.concat([frame, frame.sample(60, random_state=seed)]), 0, 5)
    frame = frame.mask(random.random(frame.shape) < 0.02).astype({"timestamp": "Int64"})
    frame.to_csv(tmp_path / "log", index=False)
    options = DataOptions(user="user_id", session_gap="1h" if seed % 3 == 0 else None)
    columns = {"look": Column(kind="vector", known=seed > 3)}

    def read():
        log = read_log(tmp_path / "log", options, columns)
        return log.events.fingerprint, list(log.sequence_ids), list(log.query_ids), log.notes

    whole = read()
    request.getfixturevalue("small_pieces")
    assert read() == whole
