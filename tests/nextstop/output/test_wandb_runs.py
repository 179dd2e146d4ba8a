import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import nextstop
from nextstop.output.wandb_runs import Tracker
from tests.support import ROOT, clicks, command


class FailingWandb(BaseHTTPRequestHandler):
    """Answers 503, but lets runs begin while the server `opens_runs`."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        opens = self.server.opens_runs and b"upsertBucket" in body
        run = {"id": "1", "name": "run", "project": {"name": "nextstop", "entity": {"name": "me"}}}
        self.send_response(200 if opens else 503)
        self.end_headers()
        self.wfile.write(json.dumps({"data": {"upsertBucket": {"bucket": run}}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), FailingWandb) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def environment(server, tmp_path):
    """A login to the local server, and nothing of the user's own."""
    others = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC", "XDG"))}
    return others | {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(ROOT),
        "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
        "WANDB_API_KEY": "0" * 40,
        "WANDB_ERROR_REPORTING": "false",
    }


def python(code, folder, environment):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, timeout=60)
    return done.returncode, done.stderr.decode()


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


FIT = """
import nextstop.output.wandb_runs
from tests.support import clicks

nextstop.output.wandb_runs.UPLOAD_SECONDS = 2
nextstop.fit("popularity", clicks(40), split="folds", folds=2, wandb="online", out="run", quiet=True)
"""


def test_an_outage_at_the_end_costs_one_line_and_the_run_is_put_in_place(server, environment, tmp_path):
    server.opens_runs = True
    status, said = python(FIT, tmp_path, environment)
    assert status == 0 and len(said.splitlines()) == 1 and "did not finish. `wandb sync`" in said, said
    assert nextstop.load(tmp_path / "run").metrics["queries"] == 40
    records = [json.dumps(read_back(path)) for path in tmp_path.glob("run/wandb/run-*/*.wandb")]
    assert len(records) == 2 and all("overall/ndcg@10" in record for record in records)


def test_an_outage_from_the_start_is_waited_for_once_and_a_sweep_goes_on_offline(server, environment, tmp_path):
    server.opens_runs = False
    sweep = ["sweep", "--model", "transitions", "--trials", "2", "--wandb", "online", "--out", "study"]
    said = command(*sweep, cwd=tmp_path, env=environment | {"WANDB_INIT_TIMEOUT": "1"}).stderr
    assert said.count("recorded offline") == 1 and "`wandb sync`" in said, said
    assert len(list(tmp_path.glob("study/wandb/offline-run-*/*.wandb"))) == 3


@pytest.mark.parametrize("before", ["wandb.init(mode='offline')", "os.environ['WANDB_MODE'] = 'offline'"])
def test_a_login_is_seen_whatever_the_caller_does_with_wandb(environment, tmp_path, before):
    code = f"import os, wandb, nextstop.output.wandb_runs; {before}; nextstop.output.wandb_runs.check_login('online')"
    status, said = python(code, tmp_path, environment)
    assert status == 0, said
    del environment["WANDB_API_KEY"]
    assert "needs a login" in python(code, tmp_path, environment)[1]


def test_a_malformed_key_is_a_plain_error(environment, tmp_path):
    fit = ["fit", "--model", "popularity", "--wandb", "online"]
    assert "WANDB_API_KEY" in command(*fit, status=2, cwd=tmp_path, env=environment | {"WANDB_API_KEY": "x"}).stderr
