"""Runs and a study of each format, on synthetic data. They are never made again: a later format needs a migration."""

import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import nextstop
from datamodules.event_files import read_events
from nextstop.runs.trained_events import sorted_hashes
from tests.support import ROOT


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    for path in (ROOT / "tests" / "frozen").glob("format-*.zip"):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
    return folder


@pytest.mark.parametrize(("name", "data"), [("clicks", "clicks.csv"), ("trips", "booking")])
def test_a_run_recommends_what_it_did(frozen, name, data):
    expected = pd.read_csv(frozen / f"{name}-expected.csv", dtype={"sequence_id": str, "item_id": str})
    found = nextstop.load(frozen / name).recommend(frozen / data, k=3)
    found = found[found["sequence_id"].isin(expected["sequence_id"])].reset_index(drop=True)
    pd.testing.assert_frame_equal(found.drop(columns="score"), expected.drop(columns="score"))
    np.testing.assert_allclose(found["score"], expected["score"], rtol=2e-2)


def test_it_still_knows_its_training_events_and_gives_a_report(frozen, tmp_path):
    with pytest.raises(nextstop.UsageError, match="trained on"):
        nextstop.load(frozen / "clicks").evaluate(frozen / "clicks.csv")
    nextstop.report([frozen / "clicks", frozen / "trips", frozen / "study"], tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8").count("<h2>Leaderboard") == 3


@pytest.mark.parametrize("members", [("old", "new"), ("new", "old"), ("old", "old")])
def test_it_blends_with_a_new_run_and_the_blend_knows_the_training_events(frozen, tmp_path, members):
    log = frozen / "clicks.csv"
    runs = {"old": frozen / "clicks", "new": nextstop.fit("item_cf", log, split="last", quiet=True)}
    blend = nextstop.blend([runs[name] for name in members], tmp_path / "blend")
    assert blend.record.format == 2 and blend.keeps_log == ("new" in members)
    assert len(blend.held_out()[0]) == len(runs["new"].held_out()[0])
    with pytest.raises(nextstop.UsageError, match=r"trained on (\d+) of these \1 "):
        blend.evaluate(log)


def test_the_log_of_a_new_run_gives_the_hashes_that_an_old_one_kept(frozen):
    new = nextstop.fit("popularity", frozen / "clicks.csv", quiet=True)
    kept = load_file(frozen / "clicks" / "trained.safetensors")["marks"]
    np.testing.assert_array_equal(sorted_hashes(read_events(new.path / "events")), kept)


def test_a_study_goes_on(frozen, tmp_path):
    study = shutil.copytree(frozen / "study", tmp_path / "study")
    before = pd.read_csv(study / "trials.csv")
    nextstop.sweep(frozen / "swept.yaml", frozen / "clicks.csv", trials=4, out=study, quiet=True)
    after = pd.read_csv(study / "trials.csv")
    assert len(after) == 4 and after["score"][:3].tolist() == before["score"].tolist()


def test_a_ranker_of_format_2_answers_in_its_own_type_and_knows_its_log(frozen):
    run = nextstop.load(frozen / "numbers")
    found = run.recommend(frozen / "numbers.parquet", k=3)
    pd.testing.assert_frame_equal(
        found, pd.read_csv(frozen / "numbers-expected.csv", dtype={"score": "float32"}), rtol=2e-2
    )
    assert len(run.held_out()[0]) == run.metrics["queries"]
    with pytest.raises(nextstop.UsageError, match="trained on"):
        run.evaluate(frozen / "numbers.parquet")


def test_a_run_with_a_log_is_updated_and_one_without_says_so(frozen):
    run = nextstop.load(frozen / "numbers")
    log = pd.read_parquet(frozen / "numbers.parquet")
    options = run.record.options
    new = log.tail(5).assign(**{options.item: 999_999, options.sequence: 999_999})
    updated = run.update(pd.concat([log, new]), quiet=True)
    assert updated.items["events"].tolist() == [*run.items["events"], 5]
    assert updated.metrics["facts"]["importances"] == run.model.state.importances
    with pytest.raises(nextstop.UsageError, match="before runs kept their log"):
        nextstop.load(frozen / "clicks").update(frozen / "clicks.csv")
