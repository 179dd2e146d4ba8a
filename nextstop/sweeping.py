"""`sweep`: choose a spec's settings on an inner fold, then score the winner once on the outer one."""

import json
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from datamodules.errors import UsageError
from datamodules.events import Fold, fingerprint
from datamodules.formulas import as_csv
from datamodules.log import Log
from datamodules.outputs import write_text
from datamodules.tables import Source
from nextstop import plugins as plugin_files
from nextstop.context import FitContext
from nextstop.fitting import folds_for, prepare, read_for_training, run_settings
from nextstop.leaderboard import Leaderboard
from nextstop.machine import using_threads
from nextstop.monitor import Monitor
from nextstop.plan import trip_rules
from nextstop.record import FORMAT, SWEEP_RESULTS, label_of, read_versioned
from nextstop.settings import Resources
from nextstop.specs import Overrides, dump_spec, with_overrides
from nextstop.tracking import tracking
from nextstop.trials import STORAGE_VARIABLE, Plan, run_trials, run_workers
from sweeps.space import extremes, space_of
from sweeps.storage import Storage
from sweeps.study import Study
from zoo.config import ModelConfig
from zoo.metrics import FEWEST_SCORED

MARK = "study.json"
TRIALS_SHARE = 0.7
MOST_TRIALS, MOST_WORKERS = 100_000, 256


def sweep(
    model: str | Path,
    data: Source | None = None,
    *,
    trials: int,
    out: str | Path,
    workers: int = 1,
    storage: str | None = None,
    prune: bool = True,
    items: Source | None = None,
    overrides: Overrides = (),
    epochs: int | None = None,
    plugins: Iterable[str | Path] = (),
    quiet: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """Brings the study in `out` up to `trials` trials, writes `best.yaml` there, and returns the results."""
    started, folder = time.time(), Path(out).resolve()
    spec, settings = prepare(model, overrides, epochs, plugins, flags, items)
    if not (1 <= trials <= MOST_TRIALS and 1 <= workers <= MOST_WORKERS):
        raise UsageError(f"--trials must be from 1 to {MOST_TRIALS:,}, and --workers from 1 to {MOST_WORKERS}.")
    if settings.split == "none":
        raise UsageError("A sweep scores its winner on held-out queries, so it cannot take --split none.")
    for key, distribution in space_of(spec.config).items():
        for value in extremes(distribution):
            with_overrides(spec.config, {key: value})
    log, rules = read_for_training(data, items, spec, settings)
    seconds = 60 * (settings.time_limit or math.inf)
    outer = folds_for(log.events, rules, settings.folds)[0]  # trials see the other folds' targets, so only one counts
    if len(outer.held_out) < FEWEST_SCORED:
        raise UsageError(
            f"Too little data: a score takes {FEWEST_SCORED} held-out queries, and there are {len(outer.held_out)}."
        )
    identity = {
        "data set": fingerprint({}, log.events.fingerprint, *log.vocabulary.ids),
        "spec": spec.config.fingerprint(),
        "search space": json.dumps(spec.config.model_dump(mode="json")["search"], sort_keys=True),
        "protocol": f"{rules.model_dump_json(exclude={'time_limit'})} {settings.folds}",
    }
    plan = Plan(
        name=_claim(folder),
        folder=folder,
        config=spec.config,
        rules=rules,
        resources=settings.part(Resources),
        identity=identity,
        trials=trials,
        prune=prune,
        deadline=started + TRIALS_SHARE * seconds if settings.time_limit else None,
        plugins=list(plugin_files.loaded),
        quiet=quiet,
    )
    url, monitor = storage or os.environ.get(STORAGE_VARIABLE), Monitor(folder / "logs", quiet=quiet)
    store, context = Storage(folder, url), plan.job(monitor).context(started + 0.95 * seconds)
    with using_threads(settings.threads), store.explained(), monitor.running():
        study, inner = Study(store, plan.name, identity, prune), context.inner_fold(outer.visible)
        for line in [*log.notes, *trip_rules(spec.config, log.events)]:
            monitor.say(line)
        monitor.say(
            f"Plan: {trials} trials of {spec.name} on {log.name}, by {rules.metric} on an inner fold; in {store}"
        )
        searching = time.time()
        if workers == 1:
            run_trials(plan, study, inner)
        else:
            run_workers(plan, inner, workers, url)
        searched, best = time.time() - searching, study.best()
        configs = {"best": with_overrides(spec.config, best.params), "defaults": spec.config}
        results = _score_outer(configs, context, log, outer) | {
            "format": FORMAT,
            "model": f"best of {len(study.trials)} trials of {spec.name}",
            "data": log.name,
            "label": label_of(spec.config, rules.split),
            **rules.as_settings(),
            "best": {"trial": best.number, "inner_score": best.value, "values": best.params},
            "importances": study.importances(),
            "facts": {},
            "fallbacks": ["The time limit cut the training short."] if context.job.cut_short else [],
            "seconds": {"trials": searched, "total": time.time() - started},
        }
        write_text(folder / "best.yaml", dump_spec(configs["best"], run_settings(rules, settings, log)))
        write_text(folder / "trials.csv", as_csv(study.table()))
        write_text(folder / SWEEP_RESULTS, json.dumps(results, indent=1))
        if study.is_idle:  # the same command on another machine may still be using the trials' stages
            context.job.store.keep_only(set(context.job.used))
    with tracking(settings.wandb, plan.name, folder) as tracker:
        if tracker:
            tracker.start("winner", configs["best"].essence().model_dump(mode="json"))
            tracker.summarise(results)
    return results


def _claim(folder: Path) -> str:
    """The study's name: that of its folder when it began."""
    if not (folder / MARK).exists():
        if folder.exists() and (not folder.is_dir() or any(path.name != MARK for path in folder.iterdir())):
            raise UsageError(f"{folder} exists and is not a sweep. Choose another --out.")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARK).write_text(json.dumps({"format": FORMAT, "name": folder.name}))
        return folder.name
    return read_versioned(folder / MARK)["name"]


def _score_outer(configs: dict[str, ModelConfig], context: FitContext, log: Log, outer: Fold) -> dict[str, Any]:
    best = context.fit("best", configs["best"], outer.visible, share=0.5, refit=True)
    board = Leaderboard("best", context.metric, len(log.vocabulary))
    defaults = context.fit("defaults", configs["defaults"], outer.visible, refit=True)
    board.score_fold(log, outer, best, {"defaults": defaults})
    return board.finish(context.job.folder)
