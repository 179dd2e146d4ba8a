import json
import os
import subprocess
import sys

import nextstop
from nextstop.tracking import Tracker
from tests.support import clicks, command


def read_back(path):
    inspect = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", "--summary", path]
    return json.loads(subprocess.run(inspect, check=True, capture_output=True).stdout)


def test_offline_runs_hold_the_config_curves_and_metrics_one_run_a_fold(tmp_path):
    run = nextstop.fit("sasrec", clicks(), split="folds", folds=2, epochs=2, wandb="offline", quiet=True)
    records = [read_back(path) for path in run.path.glob("wandb/offline-run-*/*.wandb")]
    print(records)
    assert len(records) == 2
    for record in records:
        text = json.dumps(record)
        assert all(word in text for word in ("learning_rate", "fit/loss", "overall/ndcg@10", "fold-"))


def test_nothing_is_tracked_without_the_flag():
    assert not (nextstop.fit("popularity", clicks(20), quiet=True).path / "wandb").exists()


def test_online_without_a_login_fails_at_once(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC"))}
    fit = ["fit", "--model", "sasrec", "--wandb", "online"]
    done = command(*fit, status=2, cwd=tmp_path, env=environment | {"HOME": str(tmp_path)})
    assert "wandb login" in done.stderr and "Data:" not in done.stderr


def test_a_failure_in_mid_run_is_only_a_warning(tmp_path, capsys):
    tracker = Tracker("offline", "group", tmp_path)
    tracker.start("run", {})
    tracker.runs[0].finish()
    for step in range(2):
        tracker.log("fit", step, {"loss": 1.0})
    tracker.finish()
    assert capsys.readouterr().err.count("W&B failed") == 1
