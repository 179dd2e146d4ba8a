"""`update`: add events and items to a run, without fitting it anew."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.errors import UsageError
from datamodules.items.table import with_more_items
from datamodules.layout import Layout
from datamodules.logs.journal import is_journal, read_journals
from datamodules.logs.log import Log
from datamodules.logs.merge import merge
from datamodules.tables.sources import DataSource, paths_of
from datamodules.utils.threads import using_threads
from datamodules.validation.metrics import Metric
from nextstop import __version__
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.protocol import RunProtocol
from nextstop.output.progress import Monitor
from nextstop.output.wandb_runs import check_login, tracking
from nextstop.parallel.cluster import workers_for
from nextstop.runs.folder import check_outside, writing
from nextstop.runs.record import FORMAT, Record, facts_of, fingerprint_of, items_of, label_of, write_log, write_run
from nextstop.runs.requests import check_keywords
from nextstop.runs.run import Run
from nextstop.serving.feed import check_can_take_events
from nextstop.settings import Resources, parse_flags
from nextstop.specs import load_spec
from zoo.budget import Budget
from zoo.contract import Model
from zoo.devices import using_accelerator
from zoo.store import Store

KEPT_METRICS = ("model", "data", "split", "metric", "repeats", "seed", "several_targets")


def update(
    run: str | Path,
    data: DataSource | None = None,
    *,
    items: DataSource | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **flags: Any,
) -> Run:
    """A new run that also knows the events in `data` and the items in `items`. `out` may be the run itself.

    `flags` are the column flags, where the new file differs from the old, and resources such as `devices`.
    """
    started = time.time()
    resources = parse_flags(Resources, {name: flags.pop(name, None) for name in Resources.model_fields})
    check_keywords(flags, "items", "out", "overwrite", "quiet", *Resources.model_fields)
    check_login(resources.wandb)
    if data is None and items is None:
        raise UsageError("There is nothing to add. Pass --data, --items or both.")
    with ExitStack() as stack:
        workers = workers_for(resources.devices, stack)
        temporary = None if out else tempfile.TemporaryDirectory(prefix="nextstop-")
        path = Path(temporary.name, Path(run).name) if temporary else Path(str(out))
        is_in_place = path.resolve() == Path(run).resolve()
        check_outside(path, [data, items, None if is_in_place else run])
        stack.enter_context(using_threads(resources.threads))
        stack.enter_context(using_accelerator(resources.accelerator))
        folder = stack.enter_context(writing(path, overwrite=overwrite))
        earlier = Run(Path(run))  # only now that the folder is locked, as another update may just have replaced it

        tracker = stack.enter_context(tracking(resources.wandb, f"{path.name}-update", folder))
        if tracker:
            tracker.start("update", {"run": earlier.record.name})
        monitor = Monitor(folder / "logs", tracker, quiet)
        stack.enter_context(monitor.running())
        log, is_new = _grown_log(earlier, data, items, flags, monitor)

        job = Job(folder, _protocol_of(earlier), monitor, Store(folder / "stages"), workers)
        context = FitContext.of(job, Budget.of_command(resources.time_limit, started))
        model = context.update("update", earlier.model, log.events, is_new)
        job.tell_if_cut_short()
        job.store.keep_only({model.key})
        metrics = _metrics(earlier, log, model, job) | {"seconds": job.seconds() | {"total": time.time() - started}}
        write_log(folder, log)
        spec = (earlier.path / "config.yaml").read_text("utf-8")
        write_run(folder, _record(earlier.record, log, model), spec, metrics, items_of(log))
    updated = Run(path)
    updated.model = model
    updated.temporary_folder = temporary
    return updated


def _grown_log(
    run: Run, data: DataSource | None, items: DataSource | None, flags: dict[str, Any], monitor: Monitor
) -> tuple[Log, np.ndarray]:
    """The run's log with the new events and items, and the mask of those events."""
    if run.record.events.layout != Layout.name:
        raise UsageError(f"{run.path} was fitted on a contest's data, which has no later events. Use fit.")
    stored = run.stored_log()
    if items is None and stored.item_table is None and load_spec(run.path / "config.yaml").had_items:
        raise UsageError(f"{run.path} was fitted with an item table, and does not keep it. Pass all of --items once.")
    log = stored
    is_new = np.zeros(len(stored.events), bool)
    if data is not None:
        paths = paths_of(data)
        if any(map(is_journal, paths)):
            if not all(map(is_journal, paths)):
                raise UsageError("--data takes journals or other files, but not both. Update twice.")
            check_can_take_events(run)
            sent = read_journals(paths, stored)
        else:
            sent = run.read(data, flags, monitor.say, is_update=True)
        events, is_new, notes = merge(stored.events, sent)
        log = replace(stored, events=events, vocabulary=sent.vocabulary, notes=notes)
    log = with_more_items(log, items)
    for note in log.notes:
        monitor.say(note)
    n_new_items = len(log.vocabulary) - len(run.vocabulary)
    monitor.say(f"New events: {is_new.sum():,}, which makes {len(log.events):,}. New items: {n_new_items:,}.")
    return log, is_new


def _protocol_of(run: Run) -> RunProtocol:
    """That of the run's fit. It decides how a ranker is taught, if it must be again."""
    metrics = run.metrics
    repeats = metrics["repeats"] == "allow"
    return RunProtocol(
        split=metrics["split"], metric=Metric.parse(metrics["metric"]), repeats=repeats, seed=metrics["seed"]
    )


def _metrics(earlier: Run, log: Log, model: Model, job: Job) -> dict[str, Any]:
    """The earlier scores are of another model, so they stand apart, under `at_fit`."""
    before = earlier.metrics
    metric = before["metric"]
    return {name: before[name] for name in KEPT_METRICS if name in before} | {
        "goal": log.goal_text,
        "label": label_of(model.config, "none"),
        "updates": before.get("updates", 0) + 1,
        "at_fit": {metric: before[metric]} if metric in before else before.get("at_fit", {}),
        "facts": facts_of(model),
        "fallbacks": [*job.notices, *filter(None, [model.state.fallback_reason])],
    }


def _record(earlier: Record, log: Log, model: Model) -> Record:
    changes = {
        "format": FORMAT,
        "version": __version__,
        "model": model.key,
        "events": log.events.schema,
        "needs": sorted(model.needs()),
        "data": fingerprint_of(log),
        "folds": [],
        "stages": {"update": model.key},
    }
    return earlier.model_copy(update=changes)
