"""Goals from end to end, on synthetic baskets."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import nextstop
from datamodules.reading import read_log
from nextstop.commands.evaluate import evaluate_files
from nextstop.commands.inspect import audit
from nextstop.commands.serve import create_app
from nextstop.specs import dump_spec, load_spec
from tests.support import baskets, command, shrunk

FRAME = baskets()
CUT = int(FRAME["timestamp"].quantile(0.7, interpolation="lower"))
BEFORE = FRAME[FRAME["timestamp"] < CUT]
WEEK = 7 * 86_400


def fit(model, data=FRAME, **flags):
    return nextstop.fit(model, data, quiet=True, **flags)


def random_baskets(seed=0):
    """Four baskets a user, each of five of 200 items drawn evenly."""
    random = np.random.default_rng(seed)
    days = [(user, day) for user in range(1500) for day in np.sort(random.choice(200, 4, replace=False))]
    rows = [(user, item, day) for user, day in days for item in random.choice(200, 5, replace=False) + 100]
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "date"])
    return frame.assign(date=pd.to_datetime(frame["date"] + 19_000, unit="D"))


@pytest.fixture(scope="module")
def small_auto(tmp_path_factory):
    spec = tmp_path_factory.mktemp("auto") / "small.yaml"
    spec.write_text(dump_spec(shrunk(load_spec("auto", {"fallback": False}).config), {}))
    return spec


@pytest.fixture(scope="module")
def purchases(small_auto):
    return fit(small_auto, target="event=purchase", weight="quantity")


@pytest.mark.parametrize("predict", [None, "7d"])
def test_the_printed_score_is_that_of_a_backtest(predict, tmp_path):
    printed = fit("buy_again", cut=CUT, predict=predict, repeats="allow").metrics
    later = FRAME[(FRAME["timestamp"] >= CUT) & FRAME["user_id"].isin(BEFORE["user_id"])]
    ends = CUT + WEEK - 1 if predict else later.groupby("user_id")["timestamp"].transform("min")
    truth = later[later["timestamp"] <= ends].rename(columns={"user_id": "sequence_id"})
    lists = fit("buy_again", BEFORE, split="none", predict=predict, repeats="allow").recommend(BEFORE)
    hits = lists.merge(truth[["sequence_id", "item_id"]].drop_duplicates())
    assert printed["queries"] == truth["sequence_id"].nunique()
    assert printed["precision@10"] == pytest.approx(len(hits) / 10 / printed["queries"])

    lists.to_csv(tmp_path / "lists.csv", index=False)
    truth.sample(frac=1, random_state=0)[["sequence_id", "item_id"]].to_csv(tmp_path / "truth.csv", index=False)
    from_files = evaluate_files(tmp_path / "lists.csv", tmp_path / "truth.csv")
    for name in ("queries", "precision@10", "recall@10", "map@10", "ndcg@10", "mrr@10", "hr@10"):
        assert from_files[name] == pytest.approx(printed[name])


def test_the_order_of_rows_changes_nothing(purchases, small_auto):
    by_item = FRAME.sort_values("item_id")
    again = fit(small_auto, by_item, target="event=purchase", weight="quantity")
    assert again.metrics["leaderboard"] == purchases.metrics["leaderboard"]
    pd.testing.assert_frame_equal(again.recommend(FRAME.sample(frac=1, random_state=0)), purchases.recommend(FRAME))


def test_what_follows_the_cut_teaches_nothing(small_auto):
    items = FRAME["item_id"].where(FRAME["timestamp"] < CUT, FRAME["item_id"].to_numpy()[::-1])
    runs = [fit(small_auto, frame, cut=CUT) for frame in (FRAME, FRAME.assign(item_id=items))]
    facts = [{name: run.metrics["facts"][name] for name in ("importances", "checks", "recall")} for run in runs]
    assert facts[0] == facts[1]
    assert runs[0].metrics["frozen"]["coverage@10"] == runs[1].metrics["frozen"]["coverage@10"]
    assert runs[0].metrics["ndcg@10"] > 1.5 * runs[1].metrics["ndcg@10"]


def test_random_baskets_score_at_chance_even_if_sorted():
    by_item = random_baskets().sort_values(["user_id", "date", "item_id"])
    rows = fit("transitions", by_item, split="last", repeats="allow").metrics["leaderboard"]
    assert {"buy_again", "most_bought", "trending"} <= rows.keys()
    for row in rows.values():
        assert row["scores"]["recall@10"] == pytest.approx(10 / 200, abs=0.008)
    assert fit("transitions", by_item, split="last", predict="event").metrics["recall@10"] > 0.09
    assert audit(read_log(by_item))["order"].startswith("shows no clear signal")


def test_the_server_takes_baskets_with_types_and_weights():
    purchases = fit("sasrec", split="none", epochs=2, target="event=purchase", weight="quantity")
    client = TestClient(create_app(purchases))
    own = FRAME[FRAME["user_id"] == FRAME["user_id"].iloc[0]]
    keys = {"history": "item_id", "times": "timestamp", "types": "event", "weights": "quantity"}
    body = {key: own[column].tolist()[::-1] for key, column in keys.items()} | {"sequence": own["user_id"].tolist()[0]}
    answer = client.post("/recommend", json=body).json()
    expected = purchases.recommend(own)
    assert answer["items"] == expected["item_id"].astype(str).tolist()
    assert answer["scores"] == pytest.approx(expected["score"], abs=1e-5)
    as_views = client.post("/recommend", json=body | {"types": ["view"] * len(own)}).json()
    assert as_views["scores"] != answer["scores"]
    assert client.post("/recommend", json={"history": body["history"]}).status_code == 200
    assert client.post("/recommend", json=body | {"types": ["view"]}).status_code == 422


def test_evaluate_asks_for_the_runs_goal():
    run = fit("buy_again", BEFORE, split="none", target="event=purchase")
    with pytest.raises(nextstop.UsageError, match="trained on"):
        run.evaluate(BEFORE)
    bought = FRAME[FRAME["event"] == "purchase"]
    truth = bought[bought["timestamp"] == bought.groupby("user_id")["timestamp"].transform("max")]
    history = FRAME[FRAME["timestamp"] < FRAME["user_id"].map(truth.groupby("user_id")["timestamp"].first())]
    truth = truth[(truth["timestamp"] >= CUT) & truth["user_id"].isin(history["user_id"])]
    lists = run.recommend(history).rename(columns={"sequence_id": "user_id"})
    hits = lists.merge(truth[["user_id", "item_id"]].drop_duplicates())
    scores = run.evaluate(FRAME, skip_trained=True)
    assert scores["precision@10"] == pytest.approx(len(hits) / 10 / truth["user_id"].nunique())


def test_blends_sweeps_and_reports_take_sets(purchases, tmp_path):
    runs = [fit(name, split="folds", folds=2) for name in ("buy_again", "similar_users")]
    blend = nextstop.blend(runs, tmp_path / "blend")
    assert blend.metrics["ndcg@10"] > min(run.metrics["ndcg@10"] for run in runs)
    with pytest.raises(nextstop.UsageError, match="predict different things"):
        nextstop.blend([runs[0], fit("buy_again", split="folds", folds=2, predict="7d")], tmp_path / "mixed")
    results = nextstop.sweep("buy_again", FRAME, trials=3, out=tmp_path / "study", metric="map@5", cut=CUT, quiet=True)
    assert results["several_targets"] and 0 < results["map@5"] < results["hr@5"]
    assert fit(tmp_path / "study" / "best.yaml").metrics["cut"] == results["cut"]
    nextstop.report([purchases, blend, tmp_path / "study"], tmp_path / "report.html")
    assert "with event=purchase" in (tmp_path / "report.html").read_text("utf-8")


def test_runs_blend_if_they_read_the_same_types(tmp_path):
    without_column = fit("buy_again", FRAME.drop(columns="event"))
    told_to_ignore_it = fit("trending", type="none")
    assert nextstop.blend([without_column, told_to_ignore_it], tmp_path / "blend").metrics["ndcg@10"] > 0
    with pytest.raises(nextstop.UsageError, match="differ in --type"):
        nextstop.blend([fit("buy_again"), told_to_ignore_it], tmp_path / "mixed")


def test_what_was_stored_without_a_goal_keeps_the_order_of_its_rows(tmp_path):
    flags = {"predict": "event", "type": "none"}
    nextstop.sweep("transitions", FRAME, trials=1, out=tmp_path / "study", quiet=True, **flags)
    (tmp_path / "study" / "study.json").write_text(json.dumps({"format": 1, "name": "study"}))
    assert not nextstop.sweep("transitions", FRAME, trials=2, out=tmp_path / "study", quiet=True)["several_targets"]

    run = fit("last_stop", **flags)
    old = shutil.copytree(run.path, tmp_path / "old")
    record = json.loads((old / "run.json").read_text())
    record["options"] = {name: record["options"][name] for name in ("sequence", "item", "time")}
    (old / "run.json").write_text(json.dumps(record))
    (old / "checksums.json").unlink()
    pd.testing.assert_frame_equal(nextstop.load(old).recommend(FRAME), run.recommend(FRAME))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"cut": "1999-01-01"}, "outside the log"),
        ({"cut": pd.Timestamp("2031-01-01")}, "outside the log"),
        ({"cut": "soon"}, "^--cut soon is not like the log's times, which are dates"),
        ({"cut": "2023-13-45"}, "^--cut 2023-13-45 is not like"),
        ({"cut": "12"}, "not like the log's times"),
        ({"cut": CUT, "split": "last"}, "for the time split"),
        ({"cut": int(FRAME["timestamp"].max()), "predict": "7d"}, "no whole window"),
        ({"predict": "3000d"}, "--predict 3000d is too long for a log from 2023"),
    ],
)
def test_a_goal_that_cannot_be_scored_is_refused(flags, message):
    with pytest.raises(nextstop.UsageError, match=message):
        fit("popularity", **flags)


def test_the_command_line_says_what_it_predicts(tmp_path):
    FRAME.to_csv(tmp_path / "orders.csv", index=False)
    done = command("fit", "--model", "trending", "--data", "orders.csv", "--target", "event=purchase", cwd=tmp_path)
    assert "Goal: the items of the next step with event=purchase; events that share a time are one step" in done.stderr
    assert "live from" in done.stdout and "trending, frozen" in done.stdout and "precision@10" in done.stdout
    assert "--predict event goes by the rows" in command("inspect", "--data", "orders.csv", cwd=tmp_path).stdout
