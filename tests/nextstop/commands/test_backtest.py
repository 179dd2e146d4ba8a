"""`backtest`: each period is scored as a user would score it, and knows nothing of later ones."""

import json

import numpy as np
import pandas as pd
import pytest

import cli
import nextstop
from tests.support import baskets, clicks

DAY = 86_400
CUT = 1_700_000_000 + 8 * DAY
CLICKS = clicks()
ORDERS = baskets()[["user_id", "item_id", "timestamp"]]


def backtest(models, data, **options):
    return nextstop.backtest(models, data, quiet=True, **{"every": "1d", "cut": str(CUT)} | options)


def launching(frame, item, start):
    """From `start` on, a new item takes the place of this one."""
    return frame.assign(
        item_id=frame["item_id"].mask((frame["item_id"] == item) & (frame["timestamp"] >= start), "new")
    )


def ndcg(lists, truth):
    """Of each user in `truth`."""
    hits = truth.merge(lists, left_on=["user_id", "item_id"], right_on=["sequence_id", "item_id"])
    gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits["user_id"]).sum()
    ideals = truth.groupby("user_id").size().map(lambda n: (1 / np.log2(np.arange(min(n, 10)) + 2)).sum())
    return (gains / ideals).fillna(0)


@pytest.mark.parametrize("name", ["buy_again", "transitions"])
def test_each_period_scores_what_a_fit_before_it_recommends(name):
    frame = launching(ORDERS, "i7", CUT + DAY)
    results = backtest(name, frame, every="10d")
    assert len(results["periods"]) > 2
    gains, new_gains, first_run = [], [], None
    for number, period in enumerate(results["periods"]):
        start = CUT + number * 10 * DAY
        past = frame[frame["timestamp"] < start]
        during = frame[frame["timestamp"].between(start, start + 10 * DAY, "left")]
        during = during[during["user_id"].isin(past["user_id"])]
        truth = during[during["timestamp"] == during.groupby("user_id")["timestamp"].transform("min")]
        run = nextstop.fit(name, past, split="none", repeats="allow", quiet=True)
        first_run = first_run or run
        lists = run.recommend(past)
        gains.append(ndcg(lists, truth))
        new_gains.extend(ndcg(lists, truth[~truth["item_id"].isin(first_run.vocabulary.ids)]))
        assert pd.Timestamp(period["start"]).timestamp() == start and period["queries"] == len(gains[-1])
        assert period["scores"][name] == pytest.approx(gains[-1].mean())
        stale = ndcg(first_run.recommend(past), truth).mean()
        assert period["scores"][f"{name} (never updated)"] == pytest.approx(stale)
    assert results["ndcg@10"] == pytest.approx(pd.concat(gains).mean())
    assert 0 < results["new_ndcg@10"] == pytest.approx(np.mean(new_gains))


@pytest.mark.parametrize(("frame", "days"), [(CLICKS, 1), (ORDERS, 5)], ids=["clicks", "baskets"])
def test_events_after_a_period_change_nothing_in_it(frame, days):
    is_later = frame["timestamp"] >= CUT + 2 * days * DAY
    others = np.random.default_rng(0).integers(50, 80, len(frame))
    changed = frame.assign(item_id=frame["item_id"].mask(is_later, [f"i{number}" for number in others]))
    changed = changed[~is_later | (changed.index % 3 > 0)]
    ours, theirs = (backtest("item_cf", own, every=f"{days}d")["periods"] for own in (frame, changed))
    assert ours[:2] == theirs[:2] and ours[2]["scores"] != theirs[2]["scores"]


def test_a_network_is_updated_and_learns_a_new_item():
    cut = CUT - 4 * DAY
    options = {"every": "2d", "epochs": 10, "overrides": {"width": 16, "train.learning_rate": 0.01}}
    results = backtest("sasrec", launching(clicks(600, 20), "i7", cut), cut=str(cut), **options)
    first = results["periods"][0]["scores"]
    assert first["sasrec"] == first["sasrec (never updated)"]
    rows = results["leaderboard"]
    assert rows["sasrec"]["scores"]["new_hr@10"] > 0.7 and rows["sasrec (never updated)"]["scores"]["new_hr@10"] == 0


def test_the_command_writes_one_leaderboard_and_a_report_and_replaces_only_those(tmp_path, capsys):
    CLICKS.to_csv(tmp_path / "clicks.csv", index=False)
    out = tmp_path / "out"
    words = ["backtest", "--data", f"{tmp_path}/clicks.csv", "--every", "6h", "--out", str(out), "--model", "item_cf"]
    cli.execute(cli.parse(words))
    cli.execute(cli.parse([*words, "--model", "popularity"]))
    results = json.loads((out / "backtest.json").read_text())
    rows = results["leaderboard"]
    assert [name for name in rows if rows[name]["role"] == "model"] == ["item_cf", "popularity"]
    assert rows["transitions"]["role"] == "baseline"
    low, high = rows["popularity"]["lead_interval"]
    assert 0 < low < results["ndcg@10"] - rows["popularity"]["scores"]["ndcg@10"] < high
    page = (out / "report.html").read_text("utf-8")
    assert "Accuracy by period" in page
    assert all(f"{low:+.4f} to {high:+.4f}" in shown for shown in (page, capsys.readouterr().out))
    for name, own in pd.read_csv(out / "periods.csv").groupby("model"):
        assert np.average(own["ndcg@10"], weights=own["queries"]) == pytest.approx(rows[name]["scores"]["ndcg@10"])

    (out / "notes.txt").write_text("mine")
    with pytest.raises(nextstop.UsageError, match=r"holds notes\.txt"):
        cli.execute(cli.parse(words))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": []}, "at least one model"),
        ({"models": "debias_contest"}, "cannot be backtested"),
        ({"models": ["sasrec", "transitions"], "overrides": ["width=16"]}, "^transitions: Unknown key 'width'"),
        ({"data": None}, "Pass --data"),
        ({"data": CLICKS.drop(columns="timestamp")}, "needs times"),
        ({"every": "often"}, "--every often"),
        ({"every": "0d"}, "longer than 0"),
        ({"every": "1M"}, "months or minutes"),
        ({"every": "1s"}, "the limit is 1,000"),
        ({"cut": "2030-01-01"}, "outside the log"),
        ({"cut": str(CLICKS["timestamp"].max())}, "Too little data"),
        ({"split": "last"}, "always splits by time"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(changes, message, tmp_path):
    with pytest.raises(nextstop.UsageError, match=message):
        backtest(**{"models": "popularity", "data": CLICKS, "out": tmp_path / "out"} | changes)
    assert not list(tmp_path.iterdir())


def test_times_that_are_plain_numbers_stay_numbers():
    frame = CLICKS.assign(timestamp=(CLICKS["timestamp"] - 1_700_000_000) // 100)
    periods = backtest("popularity", frame, every=1000, cut="8000")["periods"]
    assert [period["start"] for period in periods] == ["8000", "9000", "10000"]
