"""`doctor`, and the choice of a device."""

import pytest
import torch

import nextstop
from nextstop.commands.doctor import NETWORKS, Trial, disagreement_of, examine
from tests.support import clicks, command


def test_it_shows_the_versions_and_trains_every_network(capsys):
    examine(n_trips=300)
    printed = capsys.readouterr().out
    assert torch.__version__.partition("+")[0] in printed
    assert "synthetic" in printed
    rows = [line.split() for line in printed.splitlines()]
    on_cpu = {row[0]: row for row in rows if row[1:2] == ["cpu"]}
    assert on_cpu.keys() == NETWORKS.keys()
    assert all(int(row[2].replace(",", "")) > 0 and float(row[3]) > 0 for row in on_cpu.values())


@pytest.mark.parametrize(
    ("loss", "score_error", "words"),
    [(8.1, 1e-6, None), (8.4, 0, "loss"), (7.6, 0, "loss"), (float("nan"), 0, "loss"), (8, 0.01, "probabilities")],
)
def test_numbers_that_are_far_from_the_cpus_are_a_fault(loss, score_error, words):
    disagreement = disagreement_of(Trial(1e6, 0.7, loss, score_error), Trial(1e4, None, 8.0, 0.0))
    assert words in disagreement if words else disagreement is None


def test_the_plan_and_the_run_say_where_networks_trained(capsys):
    run = nextstop.fit("sasrec", clicks(), epochs=1, split="none", accelerator="cpu")
    assert run.metrics["devices"] in ("CPU, bf16", "CPU, fp32")
    assert f"Networks train on: {run.metrics['devices']}." in capsys.readouterr().err
    assert nextstop.load(run.path, accelerator="cpu").model.network.device.type == "cpu"
    assert nextstop.fit("popularity", clicks(), split="none").metrics["devices"] is None


def test_insisting_on_a_gpu_that_is_not_there_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    done = command("fit", "--model", "sasrec", "--accelerator", "gpu", "--out", tmp_path / "run", status=2)
    assert "--accelerator gpu: torch sees no GPU" in done.stderr
    with pytest.raises(nextstop.UsageError, match="--accelerator tpu"):
        nextstop.fit("sasrec", accelerator="tpu")
