"""A large log goes through in pieces and is scored on a sample. A small one stands in for it here."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import nextstop
from datamodules.event_files import read_events
from datamodules.events import Events, Queries
from datamodules.reading import read_log
from datamodules.utils import disk
from datamodules.validation.splits import Splitter
from nextstop.commands.inspect import audit
from nextstop.specs import load_spec
from tests.support import clicks, context_in

FRAME = clicks()
LATER = pd.concat([FRAME[:500], clicks(seed=1).replace({"session_id": {"^s": "t"}}, regex=True)])


def everything_of(model, overrides, split, folder):
    run = nextstop.fit(model, FRAME, split=split, overrides=overrides, quiet=True)
    lists = run.top_lists(LATER)
    lists.write(folder / "lists.csv")
    lists.write(folder / "lists.parquet")
    assert pd.read_parquet(folder / "lists.parquet").equals(lists.frame())
    queries, ranking = run.held_out()
    return {
        "leaderboard": run.metrics["leaderboard"],
        "held out": [queries.to_json(), ranking.items.tolist(), ranking.scores.tolist()],
        "log": read_events(run.path / "events").fingerprint,
        "lists": (folder / "lists.csv").read_text(),
        "scores": run.evaluate(LATER, skip_trained=True),
        "audit": audit(read_log(FRAME)),
    }


def but_for_rounding(scores):
    """A sum of floats depends, in its last digits, on where the pieces end."""
    return json.loads(json.dumps(scores), parse_float=lambda text: pytest.approx(float(text), rel=1e-12))


@pytest.mark.parametrize(
    ("model", "overrides", "split"),
    [("transitions", {}, "time"), ("item_cf", {}, "folds"), ("popularity", {"half_life": 0.1}, "last")],
)
def test_results_are_the_same_in_pieces(model, overrides, split, request, monkeypatch, tmp_path):
    whole = everything_of(model, overrides, split, tmp_path)
    request.getfixturevalue("small_pieces")
    monkeypatch.setattr("datamodules.results.top_lists.CELLS_PER_PIECE", 500)
    in_pieces = everything_of(model, overrides, split, tmp_path)
    assert in_pieces == whole | {name: but_for_rounding(whole[name]) for name in ("leaderboard", "scores")}
    assert whole["log"] == read_log(FRAME).events.fingerprint


def test_splitting_counting_and_ranking_take_under_a_byte_an_event(monkeypatch, tmp_path):
    monkeypatch.setattr(disk, "PIECE", 2**12)
    monkeypatch.setattr(disk, "MOST_IN_MEMORY", 2**15)
    monkeypatch.setattr("zoo.contract.CELLS_PER_CHUNK", 2**16)

    def peak_bytes(n_sequences):
        events = Events.from_lists(np.random.default_rng(0).integers(50, size=(n_sequences, 10)), 50)
        tracemalloc.start()
        (fold,) = Splitter(events, limit=100).folds("time")
        model = context_in(tmp_path).fit("counts", load_spec("transitions").config, fold.visible)
        model.top_k(Queries(events), 10)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    peak_bytes(100)  # loads the kernels
    assert peak_bytes(60_000) - peak_bytes(10_000) < 500_000


def test_runs_that_were_scored_on_a_sample_say_so_and_share_it(capsys):
    items = np.random.default_rng(0).integers(5, size=200_020)
    frame = pd.DataFrame({"session_id": np.arange(len(items)) // 2, "item_id": items})
    runs = [nextstop.fit(model, frame, repeats="allow") for model in ("last_stop", "popularity")]
    assert "score a seeded sample of 100,000 of the 100,010 held-out queries" in capsys.readouterr().err
    assert runs[0].record.folds == runs[1].record.folds and runs[0].metrics["queries"] == 100_000
