"""A sweep's workers: they fit trials on the inner fold, which is all that they are given.

Each of several runs as `python -m nextstop.engine.trials FOLDER`, from the files that `run_workers` leaves in FOLDER.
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
from datamodules.events import Events, Fold, HeldOut
from datamodules.utils.threads import thread_count
from datamodules.validation.metrics import MAX_VALIDATION_QUERIES
from datamodules.validation.splits import sample
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.protocol import RunProtocol
from nextstop.output.progress import Monitor, say
from nextstop.output.wandb_runs import tracking
from nextstop.parallel.launch import Handover, WorkerPool, become_child, child
from nextstop.parallel.memory import is_out_of_memory
from nextstop.settings import Resources
from nextstop.specs import with_overrides
from sweeps.space import defaults_of, space_of
from sweeps.storage import Storage
from sweeps.study import Report, Study, TrialCutShort, TrialFailed
from zoo.budget import Budget
from zoo.config import Part
from zoo.store import Store

STORAGE_VARIABLE = "NEXTSTOP_STORAGE"
"""The URL may hold a password, so it reaches workers through the environment and never through a file."""


class SweepPlan(Handover):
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
        return Job(
            self.folder, self.protocol, monitor, Store(self.folder / "stages"), WorkerPool(self.resources.devices)
        )


class _TrialMonitor(Monitor):
    """Hands the trial's own scores to the pruner. Those of a pipeline's parts are not the objective."""

    trial: tuple[str, Report]

    def report(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        super().report(stage, step, values)
        if stage == self.trial[0] and "score" in values:
            self.trial[1](step, values["score"])


def run_trials(plan: SweepPlan, study: Study, inner: Fold) -> None:
    """Runs trials in this process until the study has enough, or the time is up."""
    space = space_of(plan.config)
    metric = plan.protocol.metric
    scored = sample(inner.held_out, MAX_VALIDATION_QUERIES, plan.protocol.seed)
    monitor = _TrialMonitor(plan.folder / "logs", quiet=True)
    job = replace(plan.job(monitor), scores_every_epoch=plan.config.distributed)

    def objective(number: int, values: Mapping[str, Any], report: Report) -> float:
        stage = f"trial-{number}"
        context = FitContext.of(job, plan.budget)
        monitor.trial = stage, report
        with tracking(plan.resources.wandb, plan.name, plan.folder, (TrialPruned, TrialCutShort)) as monitor.tracker:
            try:
                config = with_overrides(plan.config, values)
                if monitor.tracker:
                    monitor.tracker.start(stage, config.without_metadata().model_dump(mode="json"))
                model = context.fit(stage, config, inner.visible, validation=inner.held_out)
                if context.shortfalls:
                    raise OutOfTime
                score = metric.of(model.top_k(scored.queries, metric.k).items, scored.targets)
            except OutOfTime:
                raise TrialCutShort from None
            except Exception as error:
                if isinstance(error, UsageError | ChildProcessError) or is_out_of_memory(error):
                    raise TrialFailed(str(error) or "Out of memory.") from error
                raise
            finally:
                job.discard(stage)
            if monitor.tracker:
                monitor.tracker.summarise({str(metric): score})
            return score

    defaults = defaults_of(plan.config, space)
    for trial in study.work(objective, space, defaults, plan.trials, plan.protocol.seed, plan.budget):
        outcome = trial.user_attrs.get("failure") or f"{metric} {trial.value:.4f}"
        if not plan.quiet:
            say(f"Trial {trial.number}: {trial.state.name.lower()}, {outcome}")


def run_workers(plan: SweepPlan, inner: Fold, count: int, url: str | None) -> None:
    """Unless DDP was asked for, each worker gets one GPU, in turn."""
    gpus = _gpus() if plan.config.uses_networks and (plan.resources.devices or 1) == 1 else []
    shared = {"OMP_NUM_THREADS": str(max(1, thread_count() // count)), STORAGE_VARIABLE: url or ""}
    own = [{"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {} for index in range(count)]
    with tempfile.TemporaryDirectory(prefix="nextstop-") as scratch, ExitStack() as stack:
        handover = Path(scratch)
        plan.leave_in(handover)
        inner.visible.save(handover / "visible.safetensors")
        inner.held_out.save(handover / "held_out.safetensors")
        processes = [stack.enter_context(child(__name__, handover, shared | variables)) for variables in own]
        statuses = [process.wait() for process in processes]
    if all(statuses):
        raise ChildProcessError("Every worker of the sweep failed. Repeat the command to go on.")


def _gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def main() -> None:
    become_child()
    handover = Path(sys.argv[1])
    plan = SweepPlan.found_in(handover)
    inner = Fold(Events.load(handover / "visible.safetensors"), HeldOut.load(handover / "held_out.safetensors"))
    storage = Storage(plan.folder, os.environ.get(STORAGE_VARIABLE))
    with storage.explained():
        run_trials(plan, Study(storage, plan.name, plan.identity, plan.prune), inner)


if __name__ == "__main__":
    main()
