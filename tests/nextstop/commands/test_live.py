"""A server that is sent events: its lists, its journal, and the score that `fit` promised for it."""

import os
import re
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager

import httpx
import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import nextstop
from datamodules import vocabulary
from nextstop.commands.serve import create_app
from nextstop.serving import feed
from nextstop.specs import dump_spec, load_spec
from tests.support import CLI, baskets, command, news, shrunk, wait_for

NEWS = news()
CUT = int(NEWS["timestamp"].quantile(0.9))
NAMES = {
    "session_id": "sequence",
    "user_id": "sequence",
    "item_id": "item",
    "timestamp": "time",
    "event": "type",
    "quantity": "weight",
}


def as_events(frame):
    return {"events": frame.rename(columns=NAMES).to_dict("records")}


def client_of(run, journal, token=None):
    return TestClient(create_app(run, feed.Feed(run, journal), token))


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    out = tmp_path_factory.mktemp("counting") / "run"
    return nextstop.fit("recent_pairs", NEWS[NEWS["timestamp"] < CUT], out=out, split="none", quiet=True)


@contextmanager
def server(run, journal):
    words = [*CLI, "serve", "--run", run.path, "--port", "0", "--events", journal]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        address = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
        with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
            try:
                yield client
            finally:
                process.kill()


@pytest.mark.parametrize("log", ["news", "baskets"])
def test_a_replay_through_the_server_gives_the_lists_that_fit_scored(log, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "FIRST_ROOM", 2)
    frame, flags = (NEWS, {}) if log == "news" else (baskets(), {"target": ["event=purchase"], "weight": "quantity"})
    frame = frame.sort_values("timestamp", kind="stable")
    cut = int(frame["timestamp"].quantile(0.9))
    spec = tmp_path / "spec.yaml"
    spec.write_text(dump_spec(shrunk(load_spec("auto", ["fallback=false", "sources.xlnet=null"]).config), {}))
    scored = nextstop.fit(spec, frame, cut=str(cut), quiet=True, **flags)
    served = nextstop.fit(spec, frame[frame["timestamp"] < cut], split="none", quiet=True, **flags)

    queries, ranking = scored.held_out()
    times = cut + queries["age"].round().astype(int)
    client = client_of(served, tmp_path / "journal")
    sent_until, agreements = cut, []
    for row in times.sort_values().index:
        client.post("/events", json=as_events(frame[frame["timestamp"].between(sent_until, times[row], "left")]))
        sent_until = times[row]
        answer = client.post("/recommend", json={"sequence": queries["sequence_id"][row], "k": 5}).json()
        agreements.append(answer["items"] == scored.vocabulary.ids[ranking.items[row, :5]].tolist())
    assert np.mean(agreements) > 0.97
    if log == "news":
        assert scored.metrics["ndcg@10"] > 2 * scored.metrics["frozen"]["ndcg@10"]
        assert scored.metrics["new_ndcg@10"] > 0.3


def test_the_frozen_score_is_that_of_recommend(counting):
    scored = nextstop.fit("recent_pairs", NEWS, cut=str(CUT), quiet=True)
    queries, _ = scored.held_out()
    asked = NEWS.merge(queries.rename(columns={"sequence_id": "session_id"}))
    histories = asked[asked["timestamp"] < CUT + asked["age"].round()][NEWS.columns]
    lists = counting.recommend(histories, tell=lambda _: None)
    truth = pd.DataFrame({"sequence_id": queries["sequence_id"], "item_id": scored.vocabulary.ids[queries["target"]]})
    assert scored.metrics["frozen"]["hr@10"] == pytest.approx(len(lists.merge(truth)) / len(truth))


def test_servers_share_a_journal_that_outlives_a_kill_and_feeds_an_update(counting, tmp_path):
    journal = tmp_path / "events.db"
    later = NEWS[NEWS["timestamp"] >= CUT]
    request = {"sequence": later["session_id"].iloc[-1]}
    with server(counting, journal) as first, server(counting, journal) as second:
        stale = second.post("/recommend", json=request).json()
        assert first.post("/events", json=as_events(later)).json() == {"added": len(later), "repeated": 0}
        fresh = first.post("/recommend", json=request).json()
        wait_for(lambda: second.post("/recommend", json=request).json() == fresh, seconds=10)
        assert second.post("/events", json=as_events(later.tail(5))).json() == {"added": 0, "repeated": 5}
    assert fresh["items"][0] not in counting.vocabulary.ids and fresh != stale
    assert client_of(counting, journal).post("/recommend", json=request).json() == fresh

    command("update", "--run", counting.path, "--data", journal, "--out", tmp_path / "updated")
    updated = nextstop.load(tmp_path / "updated")
    from_frame = counting.update(later, quiet=True)
    assert updated.stored_log().events.fingerprint == from_frame.stored_log().events.fingerprint
    # The run now has the journal's events, and must not count them twice.
    assert not feed.Feed(updated, journal).view.segments


GOOD = {"sequence": "new", "item": "fresh", "time": CUT + 5}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"time": int(time.time()) + 10 * 86_400}, "events.1.time lies far in the future"),
        ({"time": "1975-01-01"}, "events.1.time lies far in the past"),
        ({"time": 10**30}, "time"),
        ({"time": 5}, "are dates or Unix times"),
        ({"time": "soon"}, "'soon' in 'time' on event 1"),
        ({"time": ""}, "missing"),
        ({"item": " "}, "events.1.item is missing"),
        ({"item": "undefined"}, "events.1.item is missing"),
        ({"item": None}, "events.1.item"),
        ({"item": "x" * 2000}, "events.1.item"),
        ({"sequence": ["a"]}, "events.1.sequence"),
        ({"colour": "red"}, "events.1.colour"),
    ],
)
def test_a_bad_event_is_named_and_harms_nothing(counting, tmp_path, changes, cause):
    client = client_of(counting, tmp_path / "journal")
    before = client.post("/recommend", json={"sequence": "new"}).json()
    refusal = client.post("/events", json={"events": [GOOD, GOOD | changes]})
    assert refusal.status_code == 422 and cause in refusal.json()["detail"]
    assert client.post("/recommend", json={"sequence": "new"}).json() == before
    assert client.post("/events", json={"events": [GOOD]}).json()["added"] == 1


def test_a_few_wrong_clocks_do_not_fade_the_other_events(counting, tmp_path):
    client = client_of(counting, tmp_path / "journal")
    client.post("/events", json=as_events(NEWS[NEWS["timestamp"] >= CUT]))
    before = client.post("/recommend", json={"history": [], "k": 3}).json()["items"]
    client.post("/events", json={"events": [GOOD | {"time": CUT + 10**7}]})
    assert client.post("/recommend", json={"history": [], "k": 3}).json()["items"] == before


def test_the_order_and_the_batches_in_which_events_come_change_no_count(counting, tmp_path):
    later = NEWS[NEWS["timestamp"] >= CUT]
    in_order, by_session = (client_of(counting, tmp_path / name) for name in ("in-order", "by-session"))
    in_order.post("/events", json=as_events(later))
    shuffled = later.sort_values("session_id", kind="stable")
    for start in range(0, len(later), 50):
        by_session.post("/events", json=as_events(shuffled[start : start + 50]))
    request = {"sequence": later["session_id"].iloc[-1], "k": 5}
    first, second = (client.post("/recommend", json=request).json() for client in (in_order, by_session))
    assert first["items"] == second["items"] and first["scores"] == pytest.approx(second["scores"], rel=1e-4)


def test_an_event_that_comes_with_a_late_one_is_paired_with_its_own_predecessor(counting, tmp_path):
    client = client_of(counting, tmp_path / "journal")
    for batch in ({"A": 10, "B": 20}, {"late": 5, "C": 30}):
        client.post("/events", json={"events": [GOOD | {"item": item, "time": CUT + at} for item, at in batch.items()]})
    assert client.post("/recommend", json={"history": ["B"], "k": 1}).json()["items"] == ["C"]


def test_an_item_is_not_offered_again_before_its_launch(tmp_path):
    table = pd.DataFrame({"item_id": ["soon", "out", "a9"], "available_from": [CUT + 10**7, CUT, CUT - 10**7]})
    run = nextstop.fit("buy_again", NEWS, items=table, split="none", repeats="allow", quiet=True)
    items = client_of(run, tmp_path / "journal").post("/recommend", json={"history": ["soon", "out"]}).json()["items"]
    assert "out" in items and "soon" not in items


def test_an_update_counts_once_what_two_journals_hold(counting, tmp_path):
    later = NEWS[NEWS["timestamp"] >= CUT]
    journals = [tmp_path / "one", tmp_path / "two"]
    for journal in journals:
        client_of(counting, journal).post("/events", json=as_events(later))
    assert counting.update(journals, quiet=True).items["events"].sum() == len(NEWS)
    later.to_csv(tmp_path / "later.csv")
    with pytest.raises(nextstop.UsageError, match="not both"):
        counting.update([journals[0], tmp_path / "later.csv"])


def test_a_blend_of_runs_says_that_its_score_is_live(tmp_path):
    runs = [nextstop.fit(name, NEWS, out=tmp_path / name, quiet=True).path for name in ("recent_pairs", "item_cf")]
    printed = command("blend", "--runs", *runs, "--out", tmp_path / "blend").stdout
    assert "live from" in printed and "not measured" in printed


def test_ids_stay_text_and_filters_know_new_items(counting, tmp_path):
    client = client_of(counting, tmp_path / "journal")
    odd = "'); DROP TABLE events; --"
    client.post("/events", json={"events": [GOOD | {"sequence": odd, "item": odd}]})
    assert client.post("/recommend", json={"history": [], "allowed": [odd]}).json()["items"] == [odd]
    client.post("/events", json={"events": [GOOD | {"sequence": odd, "time": CUT + 9}]})
    by_id, by_items = (
        client.post("/recommend", json=body) for body in ({"sequence": odd}, {"history": [odd, "fresh"]})
    )
    assert by_id.json() == by_items.json() and "fresh" in by_id.json()["items"]


def test_old_events_leave_the_counts(counting, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "EVENTS_COUNTED", 100)
    monkeypatch.setattr(feed, "LARGEST_SEGMENT", 40)
    own = feed.Feed(counting, tmp_path / "journal")
    client = TestClient(create_app(counting, own))
    later = NEWS[NEWS["timestamp"] >= CUT]
    for start in range(0, len(later), 10):
        client.post("/events", json=as_events(later[start : start + 10]))
    times = np.concatenate([segment.times for segment in own.view.segments]) // 10**9
    assert 100 <= len(times) < 140 and times.tolist() == later["timestamp"].tail(len(times)).tolist()


def test_events_need_a_token_off_loopback(counting, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "NEXTSTOP_TOKEN"}
    words = ["serve", "--run", counting.path, "--events", tmp_path / "journal", "--host", "0.0.0.0", "--port", "0"]
    assert "NEXTSTOP_TOKEN" in command(*words, status=2, env=environment).stderr
    client = client_of(counting, tmp_path / "journal", token="secret")
    statuses = [
        client.post("/events", json={"events": [GOOD]}, headers=headers).status_code
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer secret"})
    ]
    assert statuses == [401, 401, 200]


def test_what_cannot_take_events_says_why(counting, tmp_path):
    plain = TestClient(create_app(counting))
    assert "--events" in plain.post("/events", json={"events": [GOOD]}).json()["detail"]
    assert "--events" in plain.post("/recommend", json={"sequence": "s1"}).json()["detail"]
    untimed = nextstop.fit("popularity", NEWS.drop(columns="timestamp"), split="none", quiet=True)
    with pytest.raises(nextstop.UsageError, match="no times"):
        feed.Feed(untimed, tmp_path / "journal")
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE orders (id)")
    with pytest.raises(nextstop.UsageError, match="no journal"):
        feed.Feed(counting, tmp_path / "other.db")
    (tmp_path / "notes.txt").write_text("keep me" * 100)
    with pytest.raises(OSError, match="not a database"):
        feed.Feed(counting, tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "keep me" * 100
