"""Every benchmark script runs, as a process, on a tiny synthetic input. No test looks at a timing."""

import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import nextstop
from tests.generated import write_kdd_folder
from tests.support import ROOT, baskets, clicks, news

BENCHMARKS = ROOT / "benchmarks"
HELPERS = {"harness", "logs"}
"""Modules that are only imported."""


def launch(*words):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, BENCHMARKS]))}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)


def printed_by(script, *words):
    done = launch(BENCHMARKS / f"{script}.py", *words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def figure_after(label, text):
    return float(re.search(rf"{re.escape(label)} ([-+]?[\d.]+)", text)[1])


def write_lines(path, sequences):
    path.write_text("".join(f"{name} {' '.join(items)}\n" for name, items in sequences.items()))
    return path


def without_last(sequences):
    return {name: items[:-1] for name, items in sequences.items()}


@pytest.fixture(scope="module")
def sequences():
    return clicks(100, 100).groupby("session_id")["item_id"].agg(list).to_dict()


@pytest.fixture(scope="module")
def lines(sequences, tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("lines") / "lines.txt", sequences)


@pytest.fixture(scope="module")
def blend(sequences, tmp_path_factory):
    """A run with members, fitted without the last items."""
    folder = tmp_path_factory.mktemp("blend")
    spec = folder / "both.yaml"
    spec.write_text("kind: blend\nmembers: {transitions: {extends: transitions}, popularity: {extends: popularity}}")
    training = write_lines(folder / "training.txt", without_last(sequences))
    return nextstop.fit(spec, training, out=folder / "run", quiet=True)


@pytest.fixture(scope="module")
def kdd(tmp_path_factory):
    """The folder, and its number of queries."""
    folder = tmp_path_factory.mktemp("kdd")
    _, asked = write_kdd_folder(folder, phases=(7, 8, 9), n_users=220, n_items=150)
    return folder, len(asked)


def test_every_script_has_a_case():
    scripts = {path.stem for path in BENCHMARKS.glob("*.py")} - HELPERS
    assert [script for script in scripts if not any(name.startswith(f"test_{script}_") for name in globals())] == []


def test_accuracy_fits_each_seed(lines):
    output = printed_by("accuracy", lines, "--model", "transitions", "--seeds", 0, 1)
    assert output.count("fit took") == 2
    assert figure_after("| transitions |", output) > 0.3
    assert "| without the refit |" in output


def test_accuracy_strikes_rare_items_from_lists_and_targets(sequences, lines, blend):
    least, histories = 7, without_last(sequences)
    items, counts = np.unique(np.concatenate(list(histories.values())), return_counts=True)
    common = set(items[counts >= least])
    whole_lists = blend.recommend(histories, k=len(items))
    lists = whole_lists[whole_lists["item_id"].isin(common)].groupby("sequence_id")["item_id"].agg(list)
    ranks = np.array([lists[name].index(own[-1]) + 1 for name, own in sequences.items() if own[-1] in common])
    assert 10 < len(ranks) < len(sequences)

    output = printed_by("accuracy", lines, "--run", blend.path, "--least-events", least)
    usual, cut = output.split(f"{len(ranks)} of {len(sequences)} queries are left")
    assert "fit took" not in output
    assert figure_after("| both |", usual) == pytest.approx(blend.evaluate(lines)["ndcg@10"], abs=1e-4)
    assert figure_after("| both |", cut) == pytest.approx(np.mean((ranks <= 10) / np.log2(ranks + 1)), abs=1e-4)
    for table in (usual, cut):
        lead = 100 * (figure_after("| both |", table) / figure_after("| transitions |", table) - 1)
        assert figure_after("best member, transitions, in ndcg@10:", table) == pytest.approx(lead, abs=0.1)


def test_accuracy_refuses_a_run_that_saw_the_targets(sequences, blend, tmp_path):
    seen = write_lines(tmp_path / "seen.txt", without_last(sequences))
    done = launch(BENCHMARKS / "accuracy.py", seen, "--run", blend.path)
    assert done.returncode == 1 and "was not fitted on" in done.stderr


def test_ablations_compare_each_part(tmp_path):
    clicks(30, 12, longest=6).to_csv(tmp_path / "clicks.csv", index=False)
    output = printed_by("ablations", tmp_path / "clicks.csv")
    parts = re.findall(r"^(.+) \(\w+\): [\d.]+ with, [\d.]+ without", output, re.MULTILINE)
    assert parts == ["reversal", "tied head", "multi-stage head"]


def test_debiasing_arrives_at_the_score_of_its_run(kdd, tmp_path):
    small = {"boosters.catboost.trees": 4, "boosters.lightgbm.trees": 4, "sampling.samples": 2}
    run = nextstop.fit("debias_contest", kdd[0], out=tmp_path / "run", overrides=small, epochs=1, quiet=True)
    output = printed_by("debiasing", run.path, kdd[0])
    scores = dict(re.findall(r"^(.+?) +full ([\d.]+)", output, re.MULTILINE))
    assert scores["ranker, factor and boost 3"] == f"{run.metrics['kdd_ndcg@50_full']:.4f}"
    assert {"Item CF", "their product", "without phase counts", "without later clicks"} <= scores.keys()


def test_features_print_every_table():
    choices = ["--jobs", "read", "recommend", "--logs", "small", "--models", "transitions"]
    done = launch(BENCHMARKS / "features.py", *choices, "--scale", 0.05, "--rounds", 1)
    assert "This took" in done.stdout, done.stderr  # not the exit status, which a slow machine can turn
    rows = ["| `--help` |", "| No torch | holds |", "| read |  | small |", "| recommend | `transitions` | small |"]
    assert [row for row in [*rows, "| `transitions` | 150,000 | 1,500 |"] if row not in done.stdout] == []


def test_jobs_all_have_a_command_a_call_and_a_floor_that_work():
    """In one process, since `features.py` would start three for each."""
    script = """
import cli
from features import JOBS, WARM_UP, command_of, prepared
for name, job in JOBS.items():
    if words := command_of(name, prepared(WARM_UP, name, "transitions")):
        assert not cli.main(words), name
    for way in (job.call, job.floor):
        way(prepared(WARM_UP, name, "transitions"))()
    print("worked:", name)
"""
    done = launch("-c", script)
    assert done.returncode == 0, done.stderr
    assert {"read", "blend", "sweep", "serve"} <= set(re.findall(r"worked: (\S+)", done.stdout))


def test_large_logs_prints_a_row_for_each_job(tmp_path):
    log = clicks(100).assign(session_id=lambda log: log["session_id"].factorize()[0])
    log.astype({"timestamp": "datetime64[s]"}).to_parquet(tmp_path / "log.parquet")
    output = printed_by("large_logs", tmp_path / "log.parquet", "--events", 2000)
    jobs = ["DuckDB scans and sorts", "`read_log`", "`fit --model transitions`", "`recommend`"]
    assert re.findall(r"\| 2,000 \| (.*?) \| .* GB \|", output) == jobs


def test_item_cf_writes_as_many_lines_both_ways(kdd):
    folder, n_queries = kdd
    output = printed_by("item_cf", folder, "--rounds", 1, "--no-peer")
    commands, python = re.findall(r"([\d,]+) lines", output)
    assert commands == python
    assert int(python.replace(",", "")) > 100 * n_queries


def test_node2vec_scores_its_vectors(kdd):
    output = printed_by("node2vec", kdd[0], "--walks", 1, "--no-peer")
    assert "1 walks a node" in output
    assert 0 < figure_after("ndcg@50", output) < figure_after("hr@50", output)


def test_sasrec_scores_its_run(lines):
    assert 0 < figure_after("nextstop: NDCG@10", printed_by("sasrec", lines, "--no-peer")) <= 1


def test_serving_gives_the_same_answers_under_load(blend, lines):
    output = printed_by("serving", blend.path, lines, 1)
    assert "One at a time: median" in output
    assert " answers, 0 differ" in output


@pytest.mark.parametrize(
    ("flags", "printed"),
    [([], "the best window"), (["--every", "1D"], "1 updates"), (["--load", 1], "events a second")],
)
def test_live_scores_a_fresh_run_beside_the_rule(flags, printed, tmp_path):
    frame = news(300)
    frame = frame.assign(timestamp=pd.to_datetime(frame["timestamp"], unit="s"))
    frame.to_parquet(tmp_path / "news.parquet")
    cut = frame["timestamp"].max() - pd.Timedelta("40h")
    words = [tmp_path / "news.parquet", "--cut", cut, "--out", tmp_path, "--model", "recent_pairs", *flags]
    assert printed in printed_by("live", *words)


def test_steps_stand_beside_their_products(lines):
    assert re.match(r"sasrec: \d+ steps an epoch of .* products alone", printed_by("steps", lines, "sasrec"))


@pytest.mark.parametrize("log", ["retail", "tafeng", "deskdrop"])
def test_baskets_scores_a_model_beside_the_rules(log, tmp_path):
    frame = baskets()
    users = frame["user_id"].factorize()[0]
    items = frame["item_id"].factorize()[0]
    seconds = frame["timestamp"] - frame["timestamp"].median()
    dates = pd.to_datetime(seconds, unit="s", origin="2011-10-01")
    types = frame["event"].str.upper()
    tables = {
        "retail": {"CustomerID": users, "StockCode": items, "InvoiceDate": dates, "Quantity": 1},
        "tafeng": {"user_id": users, "item_id": items, "basket": seconds.groupby(users).rank(method="dense")},
        "deskdrop": {"personId": users, "contentId": items, "timestamp": frame["timestamp"], "eventType": types},
    }
    table = pd.DataFrame(tables[log])
    (table.to_parquet if log == "tafeng" else table.to_csv)(tmp_path / "log", index=False)
    pd.DataFrame({"fold": [0, 0, 0, 1, 1, 1], "user_id": [1, 2, 3] * 2}).to_csv(tmp_path / "users.csv")
    flags = ["--out", tmp_path, "--test-users", tmp_path / "users.csv", "--model", "buy_again"]
    output = printed_by("baskets", log, tmp_path / "log", *flags)
    assert 0 < figure_after("precision@10", output) < 1 and "lead in" in output


def test_updates_of_counts_score_as_a_new_fit(tmp_path):
    clicks(1000).to_csv(tmp_path / "clicks.csv", index=False)
    output = printed_by("updates", tmp_path / "clicks.csv", "--out", tmp_path, "--updates", 2, "--model", "transitions")
    scores = dict(re.findall(r"^(updated|new fit|not updated) .*?ndcg@10 ([\d.]+)", output, re.MULTILINE))
    assert scores["updated"] == scores["new fit"] != scores["not updated"]
