"""Real processes over gloo; stopping and resuming."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

import nextstop
from tests.support import CLI, ROOT, clicks, command, wait_for

FRAME = clicks(301)  # an odd number of queries, so that the shards are uneven


@pytest.fixture
def log(tmp_path):
    FRAME.to_csv(tmp_path / "clicks.csv", index=False)
    return tmp_path / "clicks.csv"


def weights_of(folder):
    return load_file(folder / "stages" / nextstop.load(folder).record.model / "weights.safetensors")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_two_processes_get_the_loss_gradients_and_metric_of_one(tmp_path):
    program = """
        import sys, torch, torch.distributed as group
        from pytorch_lightning import Callback, Trainer
        from datamodules.reading import read_log
        from datamodules.sequences import SequenceDataModule
        from datamodules.validation.splits import split_last
        from nextstop.specs import load_spec
        from pathlib import Path
        from tests.support import clicks, context_in
        from datamodules.validation.metrics import Metric
        from zoo.networks.model import build_network

        fold, compared = split_last(read_log(clicks(301)).events), []

        class Compare(Callback):
            def on_before_backward(self, trainer, module, loss):
                self.loss = trainer.strategy.reduce(loss.detach().clone())

            def on_before_optimizer_step(self, trainer, module, optimiser):
                alone = build_network(module.config, module.shape)
                alone.load_state_dict(module.state_dict())
                loss = alone.training_step(trainer.datamodule.step(0, trainer.global_step))
                loss.backward()
                torch.testing.assert_close(self.loss, loss)
                torch.testing.assert_close([p.grad for p in module.parameters()], [p.grad for p in alone.parameters()])
                compared.append(trainer.world_size)

        for name, *more in (["sasrec"], ["sasrec", "loss=sampled", "negatives=20"], ["xlnet_smf", "block_dropout=0"]):
            config = load_spec(name, ["dropout=0", "width=16", "train.epochs=1", *more]).config
            data = SequenceDataModule(fold.visible, config)
            trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=3, callbacks=[Compare()],
                              use_distributed_sampler=False, logger=False, enable_checkpointing=False)
            trainer.fit(build_network(config, data.shape), data)
        assert compared == [2] * 9

        from nextstop.engine import trainer as training
        training._placement = lambda device, rank: {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
        model = context_in(Path(sys.argv[1], str(group.get_rank()))).fit("model", config, fold.visible)
        metric = Metric("ndcg", 60)
        alone = metric.of(model.top_k(fold.held_out.queries, 60).items, fold.held_out.targets)
        (together,) = model._measure(fold.held_out, [metric], trainer)
        assert alone > 0 and abs(together - alone) < 1e-9
    """
    (tmp_path / "compare.py").write_text(textwrap.dedent(program))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [*torchrun, tmp_path / "compare.py", tmp_path], check=True, env=environment, cwd=tmp_path, timeout=600
    )


def test_every_network_trains_and_saves_on_two_devices(log, tmp_path):
    small = "width: 16, train: {max_epochs: 2}"
    members = [f"  {name}: {{extends: {name}, {small}}}" for name in ("sasrec", "xlnet_smf", "mlp_smf", "gru_ms_smf")]
    graphs = ["  node2vec: {extends: node2vec}", "weights: null"]
    (tmp_path / "all.yaml").write_text("\n".join(["kind: blend", "members:", *members, *graphs]))
    (tmp_path / "datamodules").mkdir()  # the user's own, which a worker must not import
    (tmp_path / "datamodules" / "__init__.py").write_text("raise ImportError")
    program = (
        "import sys, pathlib, nextstop.specs as specs, tests.support as support, datamodules.reading as reading;"
        "context = support.context_in(pathlib.Path('job'), 'folds', devices=2);"
        "blend = context.fit('all', specs.load_spec('all.yaml').config, reading.read_log(sys.argv[1]).events);"
        "print(*blend.parts)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-P", "-c", program, log], cwd=tmp_path, env=environment, capture_output=True
    )
    assert done.stdout.split() == [b"sasrec", b"xlnet_smf", b"mlp_smf", b"gru_ms_smf", b"node2vec"], (
        done.stderr.decode()
    )
    assert "all/gru_ms_smf,2,score" in (tmp_path / "job" / "logs" / "curves.csv").read_text()


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_two_nodes_on_loopback_end_as_one_device_does(launcher, log, tmp_path):
    fit = ["fit", "--model", "sasrec", "--data", log, "--split", "none", "--epochs", "2", "dropout=0", "--out"]
    port, nodes = free_port(), []
    for rank in range(2):
        place = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        start = [sys.executable, "-m", "torch.distributed.run", *place, CLI[1]] if launcher == "torchrun" else CLI
        slurm = {"PROCID": rank, "LOCALID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "NODELIST": "127.0.0.1"}
        variables = {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {"MASTER_PORT": str(port)}
        environment = os.environ | (variables if launcher == "srun" else {})
        nodes.append(subprocess.Popen([*start, *fit, tmp_path / "two"], env=environment))
    assert [node.wait(600) for node in nodes] == [0, 0]
    alone = nextstop.fit("sasrec", log, split="none", epochs=2, overrides=["dropout=0"], quiet=True)
    together = nextstop.load(tmp_path / "two").model.item_vectors
    assert (alone.model.item_vectors * together).sum(axis=1).min() > 0.98  # not equal: bf16 rounds sums differently


def test_a_fit_that_is_stopped_and_resumed_ends_with_the_same_weights(log, tmp_path):
    overrides = ["width=16", "train.max_epochs=40", "train.patience=40", "loss=sampled", "negatives=20"]
    fit = [
        "fit",
        "--model",
        "sasrec",
        "--data",
        str(log),
        "--split",
        "none",
        *overrides,
        "--out",
        str(tmp_path / "run"),
    ]
    curves = tmp_path / "run.partial" / "logs" / "curves.csv"
    for stop, mark in ((signal.SIGINT, "search,3,"), (signal.SIGTERM, "search,20,"), (signal.SIGKILL, "\nfit,3,")):
        # A shell starts a background job, as these tests may be, with Ctrl-C ignored, and children inherit that.
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen([*CLI, *fit, "--resume"], preexec_fn=heed_ctrl_c)
        wait_for(lambda mark=mark: curves.exists() and mark in curves.read_text())
        process.send_signal(stop)
        assert process.wait() in (128 + stop, -signal.SIGKILL) and not (tmp_path / "run").exists()
    assert "unfinished" in command("recommend", "--run", tmp_path / "run", "--history", "i1", status=2).stderr
    assert "--resume" in command(*fit, status=2).stderr
    nextstop.fit("sasrec", log, split="none", overrides=overrides, out=tmp_path / "run", resume=True, quiet=True)
    nextstop.fit("sasrec", log, split="none", overrides=overrides, out=tmp_path / "whole", quiet=True)
    np.testing.assert_equal(weights_of(tmp_path / "run"), weights_of(tmp_path / "whole"))
    logged = Path(tmp_path, "run", "logs", "curves.csv").read_text()
    assert logged.count("search,1,loss") == logged.count("\nfit,1,loss") == 1


def test_no_worker_outlives_a_killed_command(log, tmp_path):
    fit = ["fit", "--model", "sasrec", "--data", log, "--epochs", "9999", "--devices", "2", "--out", tmp_path / "run"]
    process = subprocess.Popen([*CLI, *fit])
    wait_for(lambda: list(tmp_path.glob("run.partial/scratch/*/last.ckpt")))
    workers = psutil.Process(process.pid).children()
    process.kill()
    assert len(workers) == 2 and process.wait()

    def is_running(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(lambda: not any(map(is_running, workers)))
