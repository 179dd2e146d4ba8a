"""Several runs on the same queries, and the score on items launched after the cut."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import cli
import nextstop
from nextstop.output import text
from tests.support import baskets, clicks

FRAME = clicks()
LATER = clicks(80, n_items=66, seed=1).assign(session_id=lambda frame: "later-" + frame["session_id"])
ITEMS = pd.DataFrame({"item_id": [f"i{number}" for number in range(90)], "brand": ["x", "y", "z"] * 30})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {
        "plain": nextstop.fit("transitions", FRAME, out=folder / "plain", quiet=True),
        "described": nextstop.fit("transitions", FRAME, items=ITEMS, out=folder / "described", quiet=True),
        "popular": nextstop.fit("popularity", FRAME, repeats="allow", out=folder / "popular", quiet=True),
    }


def test_each_row_is_what_the_run_scores_alone_whatever_its_vocabulary(runs, tmp_path, capsys):
    LATER.to_csv(tmp_path / "later.csv", index=False)
    words = ["evaluate", "--data", f"{tmp_path}/later.csv", *(f"--run={run.path}" for run in runs.values())]
    cli.execute(cli.parse([*words, "--out", f"{tmp_path}/scores.json"]))
    rows = json.loads((tmp_path / "scores.json").read_text())["leaderboard"]
    for name, run in runs.items():
        assert rows[name]["scores"]["ndcg@10"] == run.evaluate(LATER)["ndcg@10"]
    low, high = rows["popular"]["lead_interval"]
    assert 0 < low < rows["plain"]["scores"]["ndcg@10"] - rows["popular"]["scores"]["ndcg@10"] < high
    assert np.ptp(rows["described"]["lead_interval"]) < np.ptp(rows["described"]["interval"]) / 3

    cli.execute(cli.parse(words))
    printed = capsys.readouterr().out
    assert re.search(rf"^popular .* {re.escape(f'{low:+.4f} to {high:+.4f}')}$", printed, re.MULTILINE)
    assert "Unlike the first run, popular allows repeats." in printed


def test_a_target_that_any_run_trained_on_is_refused_or_left_out_for_all(runs):
    is_sent = LATER["session_id"].str.endswith("0")
    updated = runs["plain"].update(LATER[is_sent], quiet=True)
    with pytest.raises(nextstop.UsageError, match=rf"^{re.escape(str(updated.path))} trained on 8 of these 80 "):
        nextstop.compare([runs["plain"], updated], LATER)
    results = nextstop.compare([runs["plain"], updated], LATER, skip_trained=True)
    assert results["queries"] == 72 and list(results["leaderboard"]) == ["plain-1", "plain-2"]
    for run, row in zip([runs["plain"], updated], results["leaderboard"].values(), strict=True):
        assert row["scores"]["ndcg@10"] == run.evaluate(LATER[~is_sent])["ndcg@10"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"predict": "1h"}, "predict different things.*next event, and all items of the next 1h"),
        ({"where": "item_id!=i3"}, "read different events"),
        ({"item": "shelf"}, "read different events"),
    ],
)
def test_runs_that_answer_other_questions_are_not_compared(runs, flags, message):
    frame, later = (frame.assign(shelf=frame["item_id"] + "s") for frame in (FRAME, LATER))
    other = nextstop.fit("popularity", frame, split="none", quiet=True, **flags)
    with pytest.raises(nextstop.UsageError, match=message):
        nextstop.compare([runs["plain"], other], later)


def test_baskets_with_unknown_items_are_compared_too():
    pair = [nextstop.fit("buy_again", baskets(), items=items, split="none", quiet=True) for items in (None, ITEMS)]
    later = baskets(40, n_items=70, seed=1)
    rows = nextstop.compare(pair, later, metric="recall@5")["leaderboard"].values()
    assert [row["scores"]["recall@5"] for row in rows] == [run.evaluate(later, "recall@5")["recall@5"] for run in pair]


def test_the_report_pairs_runs_that_differ_only_in_their_item_table(runs, tmp_path):
    renamed = nextstop.fit("transitions", FRAME.assign(item_id=FRAME["item_id"] + "x"), quiet=True)
    nextstop.report([runs["plain"], runs["described"], renamed], tmp_path / "report.html")
    comparison = (tmp_path / "report.html").read_text("utf-8").split("<main>")[1].split("</table>")[0]
    is_paired = [bool(re.search(r"[-+]0\.\d+ to [-+]0\.", row)) for row in comparison.split("<tr><td>")[1:]]
    assert is_paired == [False, True, False]


def test_the_time_split_scores_items_launched_after_the_cut_apart(runs, tmp_path):
    assert "new_" not in json.dumps(runs["plain"].metrics) + text.leaderboard(runs["plain"].metrics)
    cut = 1_700_800_000
    frame = FRAME.copy()
    is_launched = (frame["timestamp"] >= cut) & frame["item_id"].str.endswith(("1", "2"))
    frame.loc[is_launched, "item_id"] = "i70"
    items = ITEMS[:71].assign(available_from=1_700_000_000)
    run, other = (
        nextstop.fit(model, frame, items=items, cut=cut, metric="hr@65", repeats="allow", quiet=True)
        for model in ("transitions", "popularity")
    )
    queries, ranking = run.held_out()
    code = run.vocabulary.encode(["i70"])[0]
    is_new = (queries["target"] == code).to_numpy()
    assert 0 < run.metrics["new_targets"] == is_new.mean() < 1
    assert run.metrics["new_hr@65"] == (ranking.items[is_new, :65] == code).any(axis=1).mean() != run.metrics["hr@65"]
    assert nextstop.blend([run, other], tmp_path / "blend").metrics["new_targets"] == is_new.mean()

    nextstop.report([run], tmp_path / "report.html")
    for shown in (text.leaderboard(run.metrics), (tmp_path / "report.html").read_text("utf-8")):
        assert shown.count("new_hr@65") == 2 and f"after the cut, which are {is_new.mean():.2%}" in shown

    frame.loc[frame.index[-1], "item_id"] = "once"
    by_last = nextstop.fit("popularity", frame, split="last", quiet=True).metrics
    assert by_last["unseen_targets"] > 0 and "new_" not in json.dumps(by_last)
