"""`sweep`: choose a spec's settings on an inner fold, then score the winner once on the outer one."""

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from datamodules.errors import UsageError
from datamodules.results.output_files import write_text
from datamodules.tables.formulas import as_csv
from datamodules.tables.sources import DataSource
from datamodules.utils.hashing import fingerprint
from datamodules.utils.threads import using_threads
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import MIN_SCORED
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.leaderboard import Leaderboard
from nextstop.engine.preparation import Problem, check_request, read_problem
from nextstop.engine.trials import STORAGE_VARIABLE, SweepPlan, run_trials, run_workers
from nextstop.output.plan import goal_of, trip_rules
from nextstop.output.progress import Monitor
from nextstop.output.wandb_runs import tracking
from nextstop.plugins import loaded_plugins
from nextstop.runs.record import FORMAT, SWEEP_RESULTS, label_of, read_versioned
from nextstop.settings import Resources, Settings
from nextstop.specs import Overrides, dump_spec, with_overrides
from sweeps.space import extremes, space_of
from sweeps.storage import Storage
from sweeps.study import Study
from zoo.budget import Budget, Shares
from zoo.config import ModelConfig
from zoo.devices import using_accelerator

STUDY_FILE = "study.json"
MAX_TRIALS = 100_000
MAX_WORKERS = 256


def sweep(
    model: str | Path,
    data: DataSource | None = None,
    *,
    trials: int,
    out: str | Path,
    workers: int = 1,
    storage: str | None = None,
    prune: bool = True,
    items: DataSource | None = None,
    overrides: Overrides = (),
    epochs: int | None = None,
    plugins: Iterable[str | Path] = (),
    quiet: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """Brings the study in `out` up to `trials` trials, writes `best.yaml` there, and returns the results."""
    started = time.time()
    spec, settings = check_request(model, overrides, epochs, plugins, flags, items)
    _check_sweep(spec.config, settings, trials, workers)
    folder = Path(out).resolve()
    problem = read_problem(spec, _as_begun(settings, folder), data, items)
    protocol = problem.protocol
    outer = _outer_fold(problem)
    budget = Budget.of_command(settings.time_limit, started)
    plan = SweepPlan(
        name=_open_folder(folder),
        folder=folder,
        config=spec.config,
        protocol=protocol,
        resources=settings.part(Resources),
        identity=_identity(problem),
        trials=trials,
        prune=prune,
        budget=budget.part(Shares.TRIALS),
        plugins=list(loaded_plugins),
        quiet=quiet,
    )
    url = storage or os.environ.get(STORAGE_VARIABLE)
    study_storage = Storage(folder, url)
    monitor = Monitor(folder / "logs", quiet=quiet)
    with (
        using_threads(settings.threads),
        using_accelerator(settings.accelerator),
        study_storage.explaining_errors(),
        monitor.running(),
    ):
        study = Study(study_storage, plan.name, plan.identity, prune)
        inner = protocol.inner_fold(outer.visible)
        _announce(problem, outer, trials, study_storage, monitor)
        trials_started = time.time()
        if workers == 1:
            run_trials(plan, study, inner)
        else:
            run_workers(plan, inner, workers, url)
        trial_seconds = time.time() - trials_started

        job = plan.job(monitor)
        winner = with_overrides(spec.config, study.best().params)
        scores = _score_outer(winner, problem, outer, FitContext.of(job, budget))
        results = scores | _description(problem, outer, study, job)
        results["seconds"] = {"trials": trial_seconds, "total": time.time() - started}
        write_text(folder / "best.yaml", dump_spec(winner, problem.run_section()))
        write_text(folder / "trials.csv", as_csv(study.table()))
        write_text(folder / SWEEP_RESULTS, json.dumps(results, indent=1))
        if study.is_idle:  # the same command on another machine may still be using the trials' stages
            job.store.keep_only(job.worth_keeping)
    with tracking(settings.wandb, plan.name, folder) as tracker:
        if tracker:
            tracker.start("winner", winner.without_metadata().model_dump(mode="json"))
            tracker.summarise(results)
    return results


def _check_sweep(config: ModelConfig, settings: Settings, trials: int, workers: int) -> None:
    if not (1 <= trials <= MAX_TRIALS and 1 <= workers <= MAX_WORKERS):
        raise UsageError(f"--trials must be from 1 to {MAX_TRIALS:,}, and --workers from 1 to {MAX_WORKERS}.")
    if settings.split == "none":
        raise UsageError("A sweep scores its winner on held-out queries, so it cannot take --split none.")
    for key, distribution in space_of(config).items():
        for value in extremes(distribution):
            with_overrides(config, {key: value})  # raises if the space holds a value that the spec refuses


def _as_begun(settings: Settings, folder: Path) -> Settings:
    """A study from before there were goals goes on predicting events, without types, unless a flag says otherwise."""
    study_file = folder / STUDY_FILE
    if not study_file.is_file() or "goals" in read_versioned(study_file):
        return settings
    return settings.model_copy(update={"predict": settings.predict or "event", "type": settings.type or "none"})


def _outer_fold(problem: Problem) -> Fold:
    """The fold that scores the winner. Of several only the first is used: the trials see the others' targets."""
    outer = problem.protocol.folds(problem.log.events, problem.settings.folds)[0]
    n_queries = len(outer.held_out)
    if n_queries < MIN_SCORED:
        raise UsageError(f"Too little data: a score takes {MIN_SCORED} held-out queries, and there are {n_queries}.")
    return outer


def _identity(problem: Problem) -> dict[str, str]:
    """What must stay the same for a study's trials to be comparable."""
    config = problem.spec.config
    return {
        "data set": fingerprint({}, problem.log.events.fingerprint, *problem.log.vocabulary.ids),
        "spec": config.fingerprint(),
        "search space": json.dumps(config.model_dump(mode="json")["search"], sort_keys=True),
        "protocol": f"{problem.protocol.model_dump_json()} {problem.settings.folds}",
    }


def _open_folder(folder: Path) -> str:
    """Makes the study's folder, unless it exists. Returns the study's name, which is the folder's original name."""
    study_file = folder / STUDY_FILE
    if study_file.exists():
        return read_versioned(study_file)["name"]
    if folder.exists():
        # The same command in another process may have written the study file just now.
        is_empty = folder.is_dir() and all(path == study_file for path in folder.iterdir())
        if not is_empty:
            raise UsageError(f"{folder} exists and is not a sweep. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    study_file.write_text(json.dumps({"format": FORMAT, "name": folder.name, "goals": True}))
    return folder.name


def _announce(problem: Problem, outer: Fold, trials: int, storage: Storage, monitor: Monitor) -> None:
    """Says what will be done."""
    for line in [*problem.log.notes, goal_of(problem.log), *trip_rules(problem.spec.config, problem.log.events)]:
        monitor.say(line)
    monitor.say(
        f"Plan: {trials} trials of {problem.spec.name} on {problem.log.name}, "
        f"by {problem.protocol.metric} on an inner fold; in {storage}"
    )
    if outer.held_out.share < 1:
        monitor.say(f"The winner will be scored on a seeded sample of {len(outer.held_out):,} held-out queries.")


def _score_outer(winner: ModelConfig, problem: Problem, outer: Fold, context: FitContext) -> dict[str, Any]:
    """Scores the winner and the spec's defaults on queries that no trial has seen."""
    best = context.fit("best", winner, outer.visible, budget=context.budget.part(Shares.WINNER), refit=True)
    defaults = context.fit("defaults", problem.spec.config, outer.visible, refit=True)
    leaderboard = Leaderboard("best", context.metric, len(problem.log.vocabulary), problem.protocol.split)
    leaderboard.score_fold(problem.log, outer, best, {"defaults": defaults})
    return leaderboard.finish(context.job.folder)


def _description(problem: Problem, outer: Fold, study: Study, job: Job) -> dict[str, Any]:
    """The part of `sweep.json` other than the scores."""
    best = study.best()
    return {
        "format": FORMAT,
        "model": f"best of {len(study.trials)} trials of {problem.spec.name}",
        "data": problem.log.name,
        "label": label_of(problem.spec.config, problem.protocol.split),
        **problem.description([outer]),
        "best": {"trial": best.number, "inner_score": best.value, "values": best.params},
        "importances": study.importances(),
        "facts": {},
        "fallbacks": ["The time limit cut the training short."] if job.cut_short else [],
    }
