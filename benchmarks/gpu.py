"""A training step on a GPU, with and without CUDA graphs: its time, and the share of it in which a kernel runs.

python benchmarks/gpu.py DATA MODEL [MODEL ...] [KEY=VALUE ...]

DATA may be a number of synthetic trips.
"""

import sys
import tempfile
import time
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch.profiler import ProfilerActivity, profile

from datamodules.events import Events
from datamodules.reading import read_log
from datamodules.sequences import SequenceDataModule
from datamodules.synthetic import write_synthetic
from nextstop.parallel.memory import tune_process
from nextstop.specs import load_spec
from zoo.networks.config import NetworkConfig
from zoo.networks.model import build_network

WARM_UP = {False: 20, True: 300}
"""Steps, by whether graphs must be captured first."""
TIMED, PROFILED = 100, 20
QUIET: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Clock(Callback):
    """Times some steps after the warm-up, and then profiles a few more, since the profiler slows the host."""

    def __init__(self, warm_up: int) -> None:
        self.warm_up = warm_up
        self.readings: list[float] = []
        self.profiler = profile(activities=[ProfilerActivity.CUDA])

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        step = trainer.global_step - self.warm_up
        if step in (0, TIMED, TIMED + PROFILED):
            torch.cuda.synchronize()
            self.readings.append(time.perf_counter())
        if step == TIMED:
            self.profiler.start()
        if step == TIMED + PROFILED:
            self.profiler.stop()

    def __str__(self) -> str:
        step_ms = (self.readings[1] - self.readings[0]) / TIMED * 1e3
        kernels = [event for event in self.profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        busy_ms = sum(event.device_time for event in kernels) / PROFILED / 1e3
        return f"{step_ms:.2f} ms, {busy_ms / step_ms:.0%} busy with {len(kernels) / PROFILED:.0f} kernels"


def measure(events: Events, name: str, overrides: list[str]) -> None:
    config = load_spec(name, overrides).config
    if not isinstance(config, NetworkConfig):
        raise SystemExit(f"{name} is not a single network.")
    data = SequenceDataModule(events, config, repeats=events.schema.trips)
    clocks = []
    for replayable, warm_up in WARM_UP.items():
        network = build_network(config, data.shape)
        type(network).replayable = replayable
        clocks.append(Clock(warm_up))
        steps = warm_up + TIMED + PROFILED
        Trainer(devices=1, precision="bf16-mixed", max_steps=steps, callbacks=[clocks[-1]], **QUIET).fit(network, data)
    print(f"{name}, {data.n_steps:,} steps an epoch. Plain: {clocks[0]}. Replayed: {clocks[1]}.", flush=True)


def read(source: str) -> Events:
    if not source.isdigit():
        return read_log(source).events
    with tempfile.TemporaryDirectory() as scratch:
        write_synthetic(scratch, int(source))
        return read_log(scratch).events


if __name__ == "__main__":
    tune_process()
    source, *words = sys.argv[1:]
    events = read(source)
    for model in (word for word in words if "=" not in word):
        measure(events, model, [word for word in words if "=" in word])
