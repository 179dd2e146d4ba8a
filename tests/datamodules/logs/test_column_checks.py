"""Columns are chosen by their contents too, and every flag that a message names works."""

import numpy as np
import pandas as pd
import pytest

from datamodules.errors import UsageError
from datamodules.options import DataOptions
from datamodules.reading import read_log
from tests.support import clicks

FRAME = clicks(200).rename(columns={"session_id": "user_id"})
CLEAN = read_log(FRAME).events.fingerprint
ROWS = np.arange(len(FRAME))
DATES = pd.to_datetime(FRAME["timestamp"], unit="s")


def reads_clean(frame, **options):
    return read_log(frame, DataOptions(**options)).events.fingerprint == CLEAN


def notes(frame, **options):
    return " ".join(read_log(frame, DataOptions(**options)).notes)


@pytest.mark.parametrize("nothing", [None, "(not set)", "NULL"])
def test_a_mostly_empty_id_gives_way(nothing):
    frame = FRAME.assign(user_pseudo_id=FRAME["user_id"], user_id=FRAME["user_id"].where(ROWS % 5 == 0, nothing))
    assert reads_clean(frame) and "Passed over 'user_id', which is mostly empty" in notes(frame)
    frame = frame.rename(columns={"user_pseudo_id": "device_id"})
    with pytest.raises(UsageError, match=r"'user_id' is empty in 80% of the rows. Pass --sequence 'device_id'"):
        read_log(frame)
    assert reads_clean(frame, sequence="device_id")
    assert read_log(frame, DataOptions(sequence="user_id")).options.sequence == "user_id"


@pytest.mark.parametrize(
    ("rival", "remark"),
    [
        ({"sku": FRAME["item_id"] + (ROWS % 2).astype(str)}, "'sku' has more values than 'item_id'"),
        ({"product_id": FRAME["item_id"].str[:2]}, "'product_id' has fewer values than 'item_id'"),
        ({"user_session": FRAME["user_id"] + (ROWS % 2).astype(str)}, "pass --sequence 'user_session'"),
    ],
)
def test_a_rival_id_is_named(rival, remark):
    assert reads_clean(FRAME.assign(**rival)) and remark in notes(FRAME.assign(**rival))
    assert "instead" not in notes(FRAME.assign(sku="x" + FRAME["item_id"]))


def test_a_label_with_a_bare_name_does_not_beat_an_id():
    frame = FRAME.rename(columns={"item_id": "sku"}).assign(product=FRAME["item_id"].str[:2])
    with pytest.raises(UsageError, match="--item 'sku'"):
        read_log(frame)
    assert reads_clean(frame, item="sku")


@pytest.mark.parametrize(
    "dates", [DATES, DATES.astype(str), DATES.dt.strftime("%d %b %Y %H:%M:%S"), FRAME["timestamp"] * 1000]
)
def test_dates_under_any_name_are_asked_about(dates):
    frame = FRAME.drop(columns="timestamp").assign(wann=dates)
    with pytest.raises(UsageError, match="Pass --time 'wann'"):
        read_log(frame)
    with pytest.raises(UsageError, match=r"'wann' holds dates.* --time 'wann,step'"):
        read_log(frame.assign(step=1))
    with pytest.raises(UsageError, match="'wann' has finer dates than 'date'"):
        read_log(frame.assign(date=DATES.dt.date))
    assert reads_clean(frame, time="wann")
    assert not read_log(frame, DataOptions(time="none")).events.timed
    assert "The dates in 'wann' are not used" in notes(FRAME.assign(wann=dates))


@pytest.mark.parametrize(("name", "no", "yes"), [("label", 0, 1), ("is_click", False, True), ("rating", -1.0, 1.0)])
def test_a_label_stops_the_command_until_a_flag_settles_it(small_pieces, name, no, yes):
    frame = pd.concat([FRAME.assign(**{name: yes}), FRAME[:9].assign(**{name: no}, item_id="disliked")])
    with pytest.raises(UsageError, match=f"its 9 rows .* --where {name}=(1|True),"):
        read_log(frame)
    assert reads_clean(frame, where=[f"{name}=1"])
    assert len(read_log(frame, DataOptions(where=[f"{name}~*"])).events) == len(frame)
    assert reads_clean(FRAME.assign(**{name: yes}))


def test_unused_ratings_and_types_are_named():
    frame = FRAME.assign(rating=ROWS % 5 + 1, event_type=np.where(ROWS < 7, "remove", "view"))
    assert "'rating' is not used" in notes(frame) and f"view ({len(FRAME) - 7:,}), remove (7)" in notes(frame)
    assert "is not used" not in notes(frame, where=["rating>0", "event_type=view"])


def test_a_placeholder_is_no_id():
    dirty = pd.concat([FRAME, FRAME[:5].assign(item_id="(not set)"), FRAME[:4].assign(user_id="undefined")])
    assert reads_clean(dirty) and "Dropped 9 rows without a value" in notes(dirty)
    doubtful = pd.concat([FRAME, FRAME[:5].assign(item_id="null")])
    assert "pass --where 'item_id!=null'" in notes(doubtful) and reads_clean(doubtful, where=["item_id!=null"])


@pytest.mark.parametrize("flags", [{}, {"sequence": "session"}, {"sequence": "user_id,session"}, {"user": "user_id"}])
@pytest.mark.parametrize("n_users", [2, 200])
def test_sessions_that_are_numbered_for_each_user_stay_apart(flags, n_users):
    frame = FRAME[FRAME["user_id"].isin(FRAME["user_id"].unique()[:n_users])]
    frame = frame.assign(session=frame.groupby("user_id").cumcount() // 2 + 1)
    joined = frame["user_id"] + "_" + frame["session"].astype(str)
    log = read_log(frame, DataOptions(**flags))
    assert dict(zip(log.sequence_ids, log.events.lengths, strict=True)) == joined.value_counts().to_dict()
    later = read_log(frame[:1], log.options, vocabulary=log.vocabulary, remembered=DataOptions.model_fields)
    assert list(later.query_ids) == [joined.iloc[0]]


def test_sessions_that_many_users_share_are_asked_about():
    frame = FRAME.assign(session=np.where(ROWS % 2, "morning", "evening"))
    with pytest.raises(UsageError, match="--sequence 'user_id,session' to keep them apart"):
        read_log(frame)
    assert sorted(read_log(frame, DataOptions(sequence="session")).sequence_ids) == ["evening", "morning"]


def test_a_visitor_who_logs_in_keeps_one_session():
    frame = pd.DataFrame({"user": list("uuvvww"), "session": [1, 2, 1, 3, 4, 5], "item": "a"})
    assert sorted(read_log(frame).sequence_ids) == list("12345")


def test_a_later_file_keeps_the_runs_own_ids_and_is_told_of_shared_sessions():
    log = read_log(FRAME.rename(columns={"user_id": "session_id"}))
    later = read_log(FRAME.assign(session_id=1), log.options, vocabulary=log.vocabulary)
    assert list(later.query_ids) == ["1"] and "--sequence 'user_id,session_id'" in later.notes[0]


def test_a_dislike_is_kept_by_its_zeros_and_one_label_settles_the_others():
    frame = FRAME.assign(skipped=ROWS % 2, liked=ROWS % 3 == 0)
    with pytest.raises(UsageError, match="--where skipped=0,"):
        read_log(frame)
    assert "'liked' is not used" in notes(frame, where=["skipped=0"])
