"""Whatever the time limit, the saved model knows the whole log, and the user hears what was left out."""

import time

import pandas as pd
import pytest

import nextstop
from datamodules.network_inputs import shards
from nextstop.output.text import leaderboard
from tests.support import clicks

OLD = clicks()
NEWEST = pd.DataFrame(
    {"session_id": "late", "item_id": ["i1", "new"], "timestamp": OLD["timestamp"].max() + pd.Series([1, 2])}
)
FRAME = pd.concat([OLD, NEWEST], ignore_index=True)


@pytest.fixture(scope="module", autouse=True)
def warm():
    """Imports and compilation are not what is limited here."""
    nextstop.fit("sasrec", FRAME, epochs=1, quiet=True)


def knows_the_whole_log(run):
    offered = run.recommend(["i1"], k=100)["item_id"].tolist()
    return run.model.catalogue.counts.sum() == len(FRAME) and "new" in offered


def test_the_time_limit_is_kept():
    started = time.time()
    run = nextstop.fit("sasrec", FRAME, epochs=100_000, time_limit=0.1, quiet=True)
    assert time.time() - started < 15 and run.model.state.completed < 0.1
    assert "validation" in run.metrics["seconds"] and "validation" not in run.record.stages  # no fit could reuse it
    assert knows_the_whole_log(run) and "cut the training short" in leaderboard(run.metrics)


@pytest.mark.parametrize("split", ["time", "folds", "none"])
@pytest.mark.parametrize("model", ["transitions", "sasrec", "booking_blend", "debias_retriever", "auto"])
def test_without_any_time_networks_are_skipped_and_counts_cover_the_log(model, split, tmp_path):
    run = nextstop.fit(model, FRAME, split=split, folds=2, time_limit=1e-6, out=tmp_path / "run", quiet=True)
    assert knows_the_whole_log(nextstop.load(run.path))
    assert run.recommend(["i4"], k=3)["item_id"].isin(["i5", "i6", "i3"]).any()
    assert ("so it was skipped" in leaderboard(run.metrics)) == (model != "transitions")


def test_a_network_whose_first_epoch_would_end_too_late_gives_up_and_the_report_says_so(tmp_path):
    slow = {"batch_size": 2, "max_length": 2, "width": 256, "layers": 8}
    run = nextstop.fit("sasrec", FRAME, overrides=slow, epochs=1, split="none", time_limit=0.03, quiet=True)
    assert run.model.config.kind == "transitions"
    nextstop.report([run], tmp_path / "report.html")
    assert "no room for one epoch, so it was skipped" in (tmp_path / "report.html").read_text("utf-8")


def test_on_a_log_of_many_shards_a_network_trains_on_those_that_there_is_time_for(monkeypatch):
    monkeypatch.setattr(shards, "EVENTS_PER_SHARD", 16)
    slow = {"batch_size": 2, "max_length": 2, "width": 256, "layers": 8}
    run = nextstop.fit("sasrec", FRAME, overrides=slow, epochs=1, time_limit=0.1, quiet=True)
    assert run.model.config.kind == "sasrec" and 0 < run.model.state.completed < 1
    assert knows_the_whole_log(run) and "cut the training short" in leaderboard(run.metrics)


def test_a_sample_is_scored_where_the_time_limit_leaves_no_room_for_all():
    run = nextstop.fit("transitions", clicks(2500), split="last", time_limit=1e-6, quiet=True)
    assert run.metrics["queries"] == len(run.held_out()[0]) == 2000


def test_a_trial_that_the_deadline_cuts_does_not_count(tmp_path):
    with pytest.raises(nextstop.UsageError, match="No trial finished"):
        nextstop.sweep("sasrec", FRAME, trials=1, out=tmp_path / "study", epochs=100_000, time_limit=0.03, quiet=True)
    assert not list(tmp_path.glob("study/stages/*"))
