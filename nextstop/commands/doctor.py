"""`doctor`: shows what is installed, trains each network on each device, and checks the GPUs against the CPU."""

import platform
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import pynvml
import torch

from datamodules.errors import DeviceFault
from datamodules.synthetic import write_synthetic
from datamodules.utils.terminal import show
from datamodules.utils.threads import thread_count
from nextstop import __version__
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.preparation import Problem, check_request, read_problem
from nextstop.output.text import table
from nextstop.parallel.launch import WorkerPool
from zoo.devices import describe, gpu_count, gpu_fault, using_accelerator
from zoo.store import Store

NETWORKS = {
    "sasrec": ["loss=sampled", "negatives=1024"],  # the others check the exact loss
    "xlnet_smf": [],
    "mlp_smf": [],
    "gru_ms_smf": [],
}
LIBRARIES = ("torch", "pytorch-lightning", "transformers", "numpy", "pandas", "numba", "duckdb")
EPOCHS_ON_CPU = 2
EPOCHS_ON_GPU = 12
"""Enough for the driver to sample how busy the GPU is."""
N_QUERIES = 500
LOSS_TOLERANCE = 0.02
"""Dropout's draws and rounding differ between devices."""
SCORE_TOLERANCE = 1e-4
ROW = "{:<12}{:<10}{:>12}{:>7}{:>9}  {}"


class Trial(NamedTuple):
    """What one short fit showed."""

    events_per_second: float
    busy: float | None
    """The share of the time in which the GPUs ran a kernel."""
    loss: float
    """In the CPU's last epoch."""
    score_error: float
    """The largest gap between a probability here and that which the CPU gets from the same weights."""


class _Stopwatch:
    """A `Listener` that times the epochs, and samples the GPUs' load, once the first epoch has warmed them up."""

    def __init__(self, gpus: list[int]) -> None:
        self.gpus = gpus
        self.ends: list[float] = []
        self.losses: list[float] = []
        self.loads: list[float] = []

    def report(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        self.ends.append(time.perf_counter())
        self.losses.append(values["loss"])

    def progress(self, stage: str, done: int, total: int) -> None:
        if len(self.ends) >= EPOCHS_ON_CPU:
            with suppress(pynvml.NVMLError):  # a slice of a GPU does not tell
                self.loads += [torch.cuda.utilization(index) / 100 for index in self.gpus]

    def say(self, message: str) -> None:
        pass


def examine(n_trips: int = 20_000) -> None:
    """Prints the findings as they come. Raises `DeviceFault` if a GPU is unusable, or disagrees with the CPU."""
    show(table([*_versions(), *_devices()]))
    show(f"\nTraining on {n_trips:,} synthetic trips.\n")
    show(ROW.format("network", "device", "events/s", "busy", "loss", "against the CPU"))
    faults = [gpu_fault()]
    with tempfile.TemporaryDirectory(prefix="nextstop-") as scratch:
        write_synthetic(scratch, n_trips)
        for name, overrides in NETWORKS.items():
            spec, settings = check_request(name, overrides, None, (), {}, None)
            faults += _compare_devices(read_problem(spec, settings, scratch, None))
    if any(faults):
        raise DeviceFault("\n".join(filter(None, faults)))


def _versions() -> Iterator[tuple[str, str]]:
    yield "nextstop", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for name in LIBRARIES:
        yield name, version(name)
    yield "CUDA", torch.version.cuda or "none in this build of torch"


def _devices() -> Iterator[tuple[str, str]]:
    instructions = torch.backends.cpu.get_cpu_capability()
    yield "cpu", f"{describe(torch.device('cpu'))}, {instructions}, threads: {thread_count()}"
    for index in range(gpu_count()):
        gigabytes = torch.cuda.get_device_properties(index).total_memory / 2**30
        yield f"gpu {index}", f"{describe(torch.device('cuda', index))}, {gigabytes:.0f} GB"
    with suppress(pynvml.NVMLError):  # there is no driver
        pynvml.nvmlInit()
        yield "NVIDIA driver", f"{pynvml.nvmlSystemGetDriverVersion()}, GPUs: {pynvml.nvmlDeviceGetCount()}"


def _compare_devices(problem: Problem) -> list[str]:
    """Prints a row for the CPU, for each GPU and for all of them together. Returns the disagreements."""
    name = problem.spec.name
    reference = _train(problem, [])
    _show_row(name, "cpu", reference, "")
    gpus = list(range(gpu_count()))
    placements = {f"gpu {index}": [index] for index in gpus} | ({"all gpus": gpus} if len(gpus) > 1 else {})
    faults = []
    for label, chosen in placements.items():
        with torch.cuda.device(chosen[0]):
            trial = _train(problem, chosen)
        disagreement = disagreement_of(trial, reference)
        _show_row(name, label, trial, disagreement or "agrees")
        if disagreement:
            faults.append(f"{name} on {label}: {disagreement}.")
    return faults


def disagreement_of(trial: Trial, reference: Trial) -> str | None:
    """How a GPU's numbers are further from the CPU's than rounding and chance explain, if they are."""
    if not abs(trial.loss / reference.loss - 1) <= LOSS_TOLERANCE:
        return f"the loss is {trial.loss:.3f}, and the CPU's {reference.loss:.3f}"
    if not trial.score_error <= SCORE_TOLERANCE:
        return f"probabilities are off by up to {trial.score_error:.1e}"
    return None


def _train(problem: Problem, gpus: list[int]) -> Trial:
    """Fits the problem's network as `fit` would, on these GPUs or else on the CPU."""
    events = problem.log.events
    config = problem.spec.config.with_epochs(EPOCHS_ON_GPU if gpus else EPOCHS_ON_CPU)
    queries = problem.protocol.inner_fold(events).held_out.take(slice(N_QUERIES)).queries
    stopwatch = _Stopwatch(gpus)
    with tempfile.TemporaryDirectory(prefix="nextstop-") as scratch:
        store = Store(Path(scratch, "stages"))
        job = Job(Path(scratch), problem.protocol, stopwatch, store, WorkerPool(len(gpus) or 1))
        with using_accelerator("gpu" if gpus else "cpu"):
            model = FitContext.of(job).fit(problem.spec.name, config, events)
        ranking = model.top_k(queries, 10)
        with using_accelerator("cpu"):
            cpu_scores = Store(store.folder).load(model.key).score(queries, ranking.items)
    return Trial(
        events_per_second=len(events) / float(np.median(np.diff(stopwatch.ends))),
        busy=mean(stopwatch.loads) if stopwatch.loads else None,
        loss=stopwatch.losses[EPOCHS_ON_CPU - 1],
        score_error=float(np.abs(ranking.scores - cpu_scores).max()),
    )


def _show_row(name: str, device: str, trial: Trial, verdict: str) -> None:
    busy = "" if trial.busy is None else f"{trial.busy:.0%}"
    show(ROW.format(name, device, f"{trial.events_per_second:,.0f}", busy, f"{trial.loss:.3f}", verdict).rstrip())
