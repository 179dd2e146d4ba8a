"""A sweep's workers. They fit trials on the inner fold, and are given no other data.

A worker process runs as `python -m nextstop.engine.trials FOLDER`, from the files that `run_workers` writes there.
"""

import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from optuna import TrialPruned

from datamodules.errors import OutOfTime, UsageError
from datamodules.events import Events
from datamodules.utils.terminal import say
from datamodules.utils.threads import thread_count
from datamodules.validation.folds import Fold, HeldOut
from datamodules.validation.metrics import MAX_VALIDATION_QUERIES
from datamodules.validation.samples import sample
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.protocol import RunProtocol
from nextstop.output.progress import Monitor
from nextstop.output.wandb_runs import tracking
from nextstop.parallel.children import ChildTask, become_child, child_process
from nextstop.parallel.launch import WorkerPool
from nextstop.parallel.memory import is_out_of_memory
from nextstop.settings import Resources
from nextstop.specs import with_overrides
from sweeps.space import defaults_of, space_of
from sweeps.storage import Storage
from sweeps.study import Report, Study, TrialCutShort, TrialFailed
from zoo.budget import Budget
from zoo.config import ModelConfig, Part
from zoo.devices import gpu_count
from zoo.store import Store

STORAGE_VARIABLE = "NEXTSTOP_STORAGE"
"""The URL may hold a password, so it reaches workers through the environment and never through a file."""


class SweepPlan(ChildTask):
    """All that a worker needs to run trials, besides the inner fold."""

    name: str
    folder: Path
    config: Part
    protocol: RunProtocol
    resources: Resources
    identity: dict[str, str]
    trials: int
    prune: bool
    budget: Budget
    quiet: bool

    def job(self, monitor: Monitor) -> Job:
        store = Store(self.folder / "stages")
        return Job(self.folder, self.protocol, monitor, store, WorkerPool(self.resources.devices))


class _TrialMonitor(Monitor):
    """Passes the current trial's scores to the pruner, but not those of the models inside it."""

    trial_stage: str
    report_to_pruner: Report

    def report(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        super().report(stage, step, values)
        if stage == self.trial_stage and "score" in values:
            self.report_to_pruner(step, values["score"])


class _Objective:
    """The function that a study maximises: it fits one trial's config and scores it on the inner fold."""

    def __init__(self, plan: SweepPlan, inner: Fold) -> None:
        self.plan = plan
        self.inner = inner
        self.scored = sample(inner.held_out, MAX_VALIDATION_QUERIES, plan.protocol.seed)
        self.monitor = _TrialMonitor(plan.folder / "logs", quiet=True)
        self.job = replace(plan.job(self.monitor), scores_every_epoch=plan.config.distributed)

    def __call__(self, number: int, values: Mapping[str, Any], report: Report) -> float:
        plan = self.plan
        stage = f"trial-{number}"
        self.monitor.trial_stage = stage
        self.monitor.report_to_pruner = report
        with tracking(plan.resources.wandb, plan.name, plan.folder, (TrialPruned, TrialCutShort)) as tracker:
            self.monitor.tracker = tracker
            try:
                score = self._fit_and_score(stage, with_overrides(plan.config, values))
            except OutOfTime:
                raise TrialCutShort from None
            except Exception as error:
                if isinstance(error, UsageError | ChildProcessError) or is_out_of_memory(error):
                    raise TrialFailed(str(error) or "Out of memory.") from error
                raise
            finally:
                self.job.discard(stage)
            if tracker:
                tracker.summarise({str(plan.protocol.metric): score})
            return score

    def _fit_and_score(self, stage: str, config: ModelConfig) -> float:
        if self.monitor.tracker:
            self.monitor.tracker.start(stage, config.without_metadata().model_dump(mode="json"))
        context = FitContext.of(self.job, self.plan.budget)
        model = context.fit(stage, config, self.inner.visible, validation=self.inner.held_out)
        if context.shortfalls:
            raise OutOfTime
        ranking = model.top_k(self.scored.queries, context.metric.k)
        return context.metric.of(ranking.items, self.scored.targets)


def run_trials(plan: SweepPlan, study: Study, inner: Fold) -> None:
    """Runs trials in this process until the study has enough, or the time is up."""
    space = space_of(plan.config)
    defaults = defaults_of(plan.config, space)
    objective = _Objective(plan, inner)
    for trial in study.work(objective, space, defaults, plan.trials, plan.protocol.seed, plan.budget):
        outcome = trial.user_attrs.get("failure") or f"{plan.protocol.metric} {trial.value:.4f}"
        if not plan.quiet:
            say(f"Trial {trial.number}: {trial.state.name.lower()}, {outcome}")


def run_workers(plan: SweepPlan, inner: Fold, count: int, url: str | None) -> None:
    """Runs trials in `count` child processes. Unless DDP was asked for, the GPUs are dealt out, one to a worker."""
    uses_ddp = (plan.resources.devices or 1) > 1
    gpus = _gpus() if plan.config.uses_networks and not uses_ddp else []
    threads = max(1, thread_count() // count)
    with tempfile.TemporaryDirectory(prefix="nextstop-") as scratch, ExitStack() as stack:
        folder = Path(scratch)
        plan.save(folder)
        inner.visible.save(folder / "visible.safetensors")
        inner.held_out.save(folder / "held_out.safetensors")
        processes = []
        for index in range(count):
            variables = {"OMP_NUM_THREADS": str(threads), STORAGE_VARIABLE: url or ""}
            if gpus:
                variables["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
            processes.append(stack.enter_context(child_process(__name__, folder, variables)))
        statuses = [process.wait() for process in processes]
    if all(status != 0 for status in statuses):
        raise ChildProcessError("Every worker of the sweep failed. Repeat the command to go on.")


def _gpus() -> list[str]:
    """The visible GPUs, as CUDA_VISIBLE_DEVICES names them."""
    count = gpu_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return visible.split(",")[:count]
    return [str(index) for index in range(count)]


def main() -> None:
    """The entry point of a worker process."""
    become_child()
    folder = Path(sys.argv[1])
    plan = SweepPlan.load(folder)
    inner = Fold(Events.load(folder / "visible.safetensors"), HeldOut.load(folder / "held_out.safetensors"))
    storage = Storage(plan.folder, os.environ.get(STORAGE_VARIABLE))
    with storage.explaining_errors():
        run_trials(plan, Study(storage, plan.name, plan.identity, plan.prune), inner)


if __name__ == "__main__":
    main()
