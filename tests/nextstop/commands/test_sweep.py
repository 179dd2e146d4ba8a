import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pandas as pd
import pytest

import nextstop
from tests.support import CLI, clicks, command, wait_for

FRAME = clicks()
PASSWORD = "s3cret-word"


def test_a_sweep_writes_a_spec_that_fit_takes_and_never_looks_at_the_outer_targets(tmp_path):
    settings = {"trials": 4, "split": "last", "quiet": True}
    results = nextstop.sweep("transitions", FRAME, out=tmp_path / "study", **settings)
    run = nextstop.fit(tmp_path / "study" / "best.yaml", FRAME, quiet=True)
    assert run.metrics["ndcg@10"] == results["ndcg@10"] and list(results["leaderboard"]) == ["best", "defaults"]
    assert 1 <= len(list(tmp_path.glob("study/stages/*"))) <= 2  # the winner and the defaults, and no trial's
    poisoned = FRAME.assign(item_id=FRAME["item_id"].where(FRAME["session_id"].duplicated(keep="last"), "i0"))
    assert nextstop.sweep("transitions", poisoned, out=tmp_path / "other", **settings)["best"] == results["best"]
    for data, overrides, cause in ((poisoned, [], "data set"), (FRAME, ["search.window=null"], "search space")):
        with pytest.raises(nextstop.UsageError, match=cause):
            nextstop.sweep("transitions", data, out=tmp_path / "study", overrides=overrides, **settings)


def test_a_diverging_trial_fails_alone(tmp_path):
    space = {"search": {"train.learning_rate": {"choices": [0.004, 1e30]}}, "width": 16}
    nextstop.sweep("sasrec", FRAME, trials=5, out=tmp_path, epochs=2, overrides=space, wandb="offline", quiet=True)
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert (trials["state"] == "fail").tolist() == (trials["train.learning_rate"] > 1).tolist()
    assert set(trials["state"]) == {"complete", "fail"} and trials["epochs"][0] == 2
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 5 + 1  # the trials and the winner


def test_workers_share_a_journal(tmp_path):
    done = command("sweep", "--model", "transitions", "--trials", 6, "--workers", 2, "--out", tmp_path / "study")
    assert "won" in done.stdout and "synthetic" in done.stdout
    assert pd.read_csv(tmp_path / "study" / "trials.csv")["state"].tolist() == ["complete"] * 6


@pytest.fixture
def postgres():
    programs = next(iter(sorted(Path("/usr/lib/postgresql").glob("*/bin"))), None)
    if not programs or not (programs / "initdb").exists():
        pytest.skip("PostgreSQL is not installed")
    owner = {"user": "postgres"} if os.geteuid() == 0 else {}  # the server refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if owner:
            shutil.chown(folder, "postgres")

        def run(program, *words):
            subprocess.run([programs / program, "-D", "data", *words], check=True, cwd=folder, **owner)

        run("initdb", "-U", "tuner", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        run("pg_ctl", "-o", f"-p {port} -k {folder} -h 127.0.0.1 -F", "-l", "log", "-w", "start")
        yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"
        run("pg_ctl", "-m", "immediate", "stop")


def test_two_commands_share_a_study_in_postgresql_and_it_survives_a_kill(postgres, tmp_path):
    FRAME.to_csv(tmp_path / "clicks.csv", index=False)
    sweep = ["sweep", "--model", "sasrec", "--data", tmp_path / "clicks.csv", "--trials", "4", "--epochs", "12"]
    first, second = (tmp_path / machine / "study" for machine in ("first", "second"))
    doomed = subprocess.Popen([*CLI, *sweep, "--storage", postgres, "--out", first])
    curves = first / "logs" / "curves.csv"
    wait_for(lambda: curves.exists() and "trial-1," in curves.read_text())
    doomed.send_signal(19)  # frozen in mid-trial until the other command has joined
    survivor = subprocess.Popen(
        [*CLI, *sweep, "--storage", postgres, "--out", second], stderr=subprocess.PIPE, text=True
    )
    wait_for(lambda: (second / "logs" / "curves.csv").exists())
    doomed.kill()
    said = survivor.communicate(timeout=600)[1]
    assert doomed.wait() and survivor.returncode == 0, said
    assert pd.read_csv(second / "trials.csv")["trial"].tolist() == [0, 2, 3, 4]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]
    wrong = command(*sweep, "--storage", postgres.replace(PASSWORD, "not-it"), "--out", second, status=2).stderr
    assert "authentication failed" in wrong and "not-it" not in wrong and PASSWORD not in said
