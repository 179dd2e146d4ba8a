"""fit, load, recommend and evaluate, from Python and from the command line."""

import io
import json
import resource
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import nextstop
from datamodules.synthetic import write_synthetic
from nextstop import UsageError
from nextstop.runs.folder import writing
from tests.support import CLI, ROOT, clicks, command

FRAME = clicks()


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "clicks.csv"
    FRAME.set_axis(["visit", "product code", "timestamp"], axis=1).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def saved(log):
    flags = ["--sequence", "visit", "--item", "product code", "--out", log.parent / "run"]
    output = command("fit", "--model", "last_stop", "--data", log, *flags).stdout
    for words in ("split time (time-safe)", "repeats excluded", "transitions", "popularity", "unseen"):
        assert words in output
    return log.parent / "run"


def test_recommend_remembers_the_column_flags_and_equals_python(saved, log):
    printed = pd.read_csv(io.StringIO(command("recommend", "--run", saved, "--data", log, "--k", 3).stdout))
    assert list(printed) == ["sequence_id", "rank", "item_id", "score"] and len(printed) == 900
    pd.testing.assert_frame_equal(printed, nextstop.load(saved).recommend(FRAME, k=3), check_dtype=False)


def test_unknown_items_are_skipped_and_counted(saved):
    done = command("recommend", "--run", saved, "--history", "i3, i4,nothing", "--k", 1)
    assert done.stdout.splitlines()[1].startswith("0,1,i5,") and "Skipped 1 of 3" in done.stderr
    commonest = FRAME["item_id"].value_counts()
    assert commonest[nextstop.load(saved).recommend([], k=1)["item_id"][0]] == commonest.max()


def test_allowed_and_excluded_items(saved, capsys):
    found = nextstop.load(saved).recommend({"a": ["i4"]}, allowed=["i5", "i6", "i9", "?"], excluded=["i5"])
    assert found["item_id"].tolist() == ["i6", "i9"] and set(found["sequence_id"]) == {"a"}
    assert "1 of 4 allowed ids, such as '?'" in capsys.readouterr().err


def test_evaluate_refuses_the_training_targets_and_scores_new_ones(saved, log, tmp_path):
    assert "metrics.json" in command("evaluate", "--run", saved, "--data", log, status=2).stderr
    run, new = nextstop.load(saved), clicks(seed=1)
    for trained in (FRAME.groupby("session_id").head(3), FRAME.groupby("session_id").tail(2), FRAME.iloc[:, :2]):
        with pytest.raises(UsageError, match="trained on 300"):
            run.evaluate(trained)
    mixed = pd.concat([new.assign(session_id="new" + new["session_id"]), FRAME])
    with pytest.raises(UsageError, match="--skip-trained"):
        run.evaluate(mixed)
    scores = run.evaluate(new)
    assert scores["hr@4"] > 0.9 and run.evaluate(mixed, skip_trained=True)["ndcg@10"] == pytest.approx(
        scores["ndcg@10"]
    )

    last = ~new["session_id"].duplicated(keep="last")
    run.recommend(new[~last]).to_csv(tmp_path / "given.csv", index=False)
    new[last].iloc[:, :2].to_csv(tmp_path / "truth.csv", index=False)
    printed = command("evaluate", "--recommendations", tmp_path / "given.csv", "--truth", tmp_path / "truth.csv").stdout
    assert f"{scores['ndcg@10']:.7f}" in printed


@pytest.mark.parametrize("seed", range(3))
def test_row_order_changes_nothing_and_a_moved_run_answers_the_same(seed, tmp_path):
    frame, settings = clicks(60, seed=seed), {"epochs": 1, "overrides": {"width": 8}, "quiet": True}
    run = nextstop.fit("sasrec", frame, **settings)
    nextstop.fit("sasrec", frame.sample(frac=1, random_state=seed), **settings).save(tmp_path / "moved")
    pd.testing.assert_frame_equal(nextstop.load(tmp_path / "moved").recommend(frame), run.recommend(frame))


def test_the_saved_model_is_refitted_on_all_events_for_the_chosen_epochs(tmp_path):
    run = nextstop.fit("sasrec", FRAME, split="last", overrides=["width=8", "train.max_epochs=4"], quiet=True)
    assert run.model.catalogue.counts.sum() == len(FRAME)
    assert run.model.config.train.epochs == run.metrics["facts"]["epochs"]
    again = nextstop.fit(run.path / "config.yaml", FRAME, quiet=True)
    assert again.metrics["ndcg@10"] == run.metrics["ndcg@10"] and again.metrics["split"] == "last"


def test_a_booking_folder_becomes_a_submission(tmp_path):
    write_synthetic(tmp_path / "trips", 1500, 0)
    data, out = ["--data", tmp_path / "trips"], tmp_path / "submission.csv"
    table = command("fit", "--model", "booking_blend", *data, "--epochs", 3, "--folds", 2, cwd=tmp_path).stdout
    assert all(word in table for word in ("synthetic", "mlp", "gru", "xlnet", "last_stop", "Correlations"))
    run = tmp_path / "runs" / "booking_blend"
    command("recommend", "--run", run, *data, "--format", "booking", "--out", out)
    assert list(pd.read_csv(out)) == ["utrip_id", "city_id_1", "city_id_2", "city_id_3", "city_id_4"]
    scores = command("evaluate", "--recommendations", out, "--truth", tmp_path / "trips" / "ground_truth.csv").stdout
    assert float(scores.splitlines()[1].split()[1]) > 0.15
    with pytest.raises(UsageError, match=r"coming\.checkout"):
        nextstop.load(run).recommend(["1", "2"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "sasrek"], "Did you mean 'sasrec'"),
        (["--model", "sasrec", "widht=3"], "Did you mean 'width'"),
        (["--model", "sasrec", "--data", "nowhere.csv"], "nowhere.csv"),
        (["--model", "sasrec", "--data", "tiny.csv", "--item", "sku"], "sku"),
        (["--model", "sasrec", "--data", "tiny.csv"], "Too little data"),
        (["--model", "sasrec", "--data", "tiny.csv", "--split", "time"], "time column"),
        (["--model", "sasrec", "--split", "lats"], "--split lats"),
        (["--model", "sasrec", "--metric", "auc"], "Unknown metric"),
        (["--model", "sasrec", "--out", "tiny.csv"], "not a run"),
        (["--model", "sasrec", "--out", "tiny.csv/run"], "Cannot write"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing_behind(words, message, tmp_path):
    (tmp_path / "tiny.csv").write_text("session,item\na,x\na,y\nb,x\nb,z\n")
    done = command("fit", *words, status=2, cwd=tmp_path)
    assert message in done.stderr.splitlines()[-1] and not done.stdout
    assert not list(tmp_path.glob("runs/*"))


def test_counting_models_never_import_torch(log, tmp_path):
    flags = f"'--data', {str(log)!r}, '--sequence', 'visit', '--item', 'product code', '--out', {str(tmp_path / 'r')!r}"
    program = (
        f"import cli, sys; assert not cli.main(['fit', '--model', 'item_cf', {flags}]); print(sorted(sys.modules))"
    )
    modules = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout
    assert "'numba'" in modules and "'torch'" not in modules


def test_a_finished_run_survives_every_fault(saved, log, tmp_path):
    out = shutil.copytree(saved, tmp_path / "run")
    before = nextstop.load(out).recommend(FRAME)
    with pytest.raises(UsageError, match="--overwrite"):
        nextstop.fit("popularity", FRAME, out=out)
    with writing(out, overwrite=True) as folder:
        fit = ["fit", "--model", "popularity", "--out", out, "--overwrite"]
        assert "Another fit" in command(*fit, status=2).stderr
        shutil.copytree(saved, folder, dirs_exist_ok=True)
    with pytest.raises(UsageError, match="loss became"):
        nextstop.fit("sasrec", FRAME, out=out, overwrite=True, epochs=3, overrides=["train.learning_rate=1e30"])

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    full = subprocess.run([*CLI, *map(str, fit)], preexec_fn=small_disk, capture_output=True, text=True)
    assert full.returncode == 2 and "too large" in full.stderr and "Traceback" not in full.stderr
    pd.testing.assert_frame_equal(nextstop.load(out).recommend(FRAME), before)


def test_overwriting_reuses_unchanged_stages(tmp_path):
    settings = {"out": tmp_path / "run", "epochs": 1, "overwrite": True, "quiet": True}
    nextstop.fit("sasrec", FRAME, **settings)
    assert (tmp_path / "run" / "logs" / "curves.csv").exists()
    nextstop.fit("sasrec", FRAME, **settings)
    assert not (tmp_path / "run" / "logs" / "curves.csv").exists()  # nothing was trained


def test_damaged_and_newer_runs_are_refused(saved, tmp_path):
    key = nextstop.load(saved).record.model
    for index, path in enumerate(["run.json", "items.parquet", *(saved / "stages" / key).iterdir()]):
        copy = shutil.copytree(saved, tmp_path / str(index))
        victim = copy / (saved / path).relative_to(saved)
        victim.write_bytes(victim.read_bytes()[:40])
        with pytest.raises(UsageError, match="damaged"):
            nextstop.load(copy)
    (copy / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UsageError, match="Upgrade"):
        nextstop.load(copy)


def test_item_vectors_are_exported(tmp_path):
    frame = FRAME.assign(item_id=FRAME["item_id"].str[1:].astype(int))
    nextstop.fit("sasrec", frame, out=tmp_path / "run", epochs=1, quiet=True)
    command("export", "--run", tmp_path / "run", "--out", tmp_path / "vectors.parquet")
    vectors = pd.read_parquet(tmp_path / "vectors.parquet")
    assert set(vectors["item_id"]) == set(frame["item_id"]) and np.stack(vectors["vector"]).shape == (60, 64)


def test_evaluate_knows_trips_that_a_later_file_numbers_anew():
    frame = FRAME.assign(session_id=FRAME["session_id"].str[-1])
    run = nextstop.fit("popularity", frame, user="session_id", session_gap="2h", quiet=True)
    with pytest.raises(UsageError, match="trained on"):
        run.evaluate(frame[frame["timestamp"] > frame["timestamp"].median()])


def test_the_config_retrains_on_a_log_with_other_columns_and_overwrites_a_damaged_run(tmp_path):
    settings = {"out": tmp_path / "run", "overwrite": True, "quiet": True}
    nextstop.fit("transitions", FRAME.assign(who="x"), user="who", **settings)
    renamed = FRAME.rename(columns={"session_id": "user_id"})
    run = nextstop.fit(tmp_path / "run" / "config.yaml", renamed, user="", **settings)
    (run.path / "stages" / run.record.model / "learned.safetensors").write_text("damaged")
    nextstop.fit("transitions", renamed, **settings)
    assert len(nextstop.load(run.path).recommend(["i1"])) == 10


def test_trips_can_be_split_by_their_last_stop_and_are_known_by_their_column():
    assert nextstop.fit("mlp_smf", split="last", overrides=["train.max_epochs=1"], quiet=True).metrics["hr@4"] > 0.2
    run = nextstop.fit("popularity", FRAME.rename(columns={"session_id": "Trip ID"}), quiet=True)
    assert run.record.events.trips
