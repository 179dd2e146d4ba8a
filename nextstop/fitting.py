"""`fit`: read, validate, refit on everything, and write the run."""

import math
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import Events, Fold, fingerprint
from datamodules.log import Log
from datamodules.options import DataOptions
from datamodules.reading import read_log
from datamodules.splits import allows_repeats, default_split, split
from datamodules.tables import Source
from nextstop import folder as run_folder
from nextstop.cluster import Cluster, launched_place
from nextstop.context import FitContext, Job, Rules, better_finished, progress_of
from nextstop.leaderboard import Leaderboard, within_time
from nextstop.machine import using_threads
from nextstop.monitor import Monitor
from nextstop.plugins import load_plugins
from nextstop.processes import Team
from nextstop.record import Record, label_of, write_run
from nextstop.run import Run
from nextstop.settings import Settings, parse_flags
from nextstop.specs import Overrides, Spec, dump_spec, load_spec
from nextstop.tracking import Tracker, check_login, tracking
from nextstop.trained import marks_of
from ranking.blend import mean_of
from zoo.contract import Model
from zoo.metrics import Metric
from zoo.store import Store

CONTEST_METRICS = {"booking": "hr@4", "kdd": "ndcg@50"}
BASELINES = ("transitions", "last_stop", "popularity")
VALIDATION_SHARE = 0.6
SCORING_SHARE = 0.3
SAVING_SHARE = 0.08


def fit(
    model: str | Path,
    data: Source | None = None,
    *,
    items: Source | None = None,
    out: str | Path | None = None,
    overrides: Overrides = (),
    epochs: int | None = None,
    plugins: Iterable[str | Path] = (),
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **flags: Any,
) -> Run:
    """Fits a named model or a spec file on a DataFrame, a file or a folder; without data, on synthetic trips.

    `flags` are the command line's: `split`, `metric`, `devices`, `sequence`, `item`, `time` and so on.
    Without `out`, the run lives in a temporary folder until `Run.save` copies it.
    """
    started = time.time()
    spec, settings = prepare(model, overrides, epochs, plugins, flags)
    with ExitStack() as stack:
        team = Team(settings.devices)
        if place := launched_place():
            team = cluster = Cluster(place)
            if place.rank:
                raise SystemExit(cluster.follow())
            stack.enter_context(cluster.leading())
        temporary = None if out else tempfile.TemporaryDirectory(prefix="nextstop-")
        path = Path(temporary.name, spec.name) if temporary else Path(str(out))
        stack.enter_context(using_threads(settings.threads))
        folder = stack.enter_context(run_folder.writing(path, resume, overwrite))
        log = read_log(data, settings.part(DataOptions), spec.config.columns(), items=items)
        rules = rules_for(log.events, settings)
        tracker = stack.enter_context(tracking(settings.wandb, f"{path.name}-{time.strftime('%Y%m%d-%H%M%S')}", folder))
        monitor = Monitor(folder / "logs", tracker, quiet)
        stack.enter_context(monitor.running())
        job = Job(folder, rules, monitor, Store(folder / "stages", earlier=path / "stages"), team)
        deadline = started + 60 * (settings.time_limit or math.inf) * (1 - SAVING_SHARE)
        fitted = _fit_and_write(spec, log, settings, job.context(deadline), tracker, started)
    run = Run(path)
    run.model, run.keeps_alive = fitted, temporary
    return run


def prepare(
    model: str | Path, overrides: Overrides, epochs: int | None, plugins: Iterable[str | Path], flags: dict[str, Any]
) -> tuple[Spec, Settings]:
    """All that can be checked before the data is read."""
    load_plugins(plugins)
    spec = load_spec(model, overrides)
    if epochs is not None:
        if epochs < 1:
            raise UsageError("--epochs must be at least 1.")
        spec = spec._replace(config=spec.config.with_epochs(epochs))
    settings = parse_flags(Settings, spec.run, flags)
    if settings.metric:
        Metric.parse(settings.metric)
    check_login(settings.wandb)
    return spec, settings


def rules_for(events: Events, settings: Settings) -> Rules:
    name = settings.split or default_split(events)
    if name == "time" and not events.timed:
        raise UsageError("--split time needs a time column. Name it with --time, or use --split last.")
    if events.lengths.max(initial=0) < 2:
        raise UsageError("Too little data: no sequence has two events. Is --sequence the right column?")
    return Rules(
        split=name,
        metric=Metric.parse(settings.metric or CONTEST_METRICS.get(events.schema.layout, "ndcg@10")),
        repeats=allows_repeats(events, name) if settings.repeats == "auto" else settings.repeats == "allow",
        seed=settings.seed,
        time_limit=settings.time_limit,
    )


def folds_for(events: Events, rules: Rules, n_folds: int) -> list[Fold]:
    folds = split(events, rules.split, rules.seed, n_folds)
    if not all(len(fold.held_out) and len(fold.visible) for fold in folds):
        raise UsageError(
            f"Too little data for --split {rules.split}: {len(events):,} events in {events.n_sequences:,} sequences "
            "leave nothing to learn from or to predict. Try another --split."
        )
    return folds


def run_settings(rules: Rules, settings: Settings) -> dict[str, Any]:
    """The `run` section of a resolved spec. Columns that were recognised are left to be recognised again."""
    return (
        rules.as_settings() | {"folds": settings.folds} | settings.part(DataOptions).model_dump(exclude_defaults=True)
    )


def _fit_and_write(
    spec: Spec, log: Log, settings: Settings, context: FitContext, tracker: Tracker | None, started: float
) -> Model:
    job, rules, events = context.job, context.job.rules, log.events
    folds = folds_for(events, rules, settings.folds)
    for line in [*log.notes, *_plan(spec, log, rules, folds)]:
        context.say(line)
    run = run_settings(rules, settings)
    board = Leaderboard(spec.name, rules.metric, len(log.vocabulary))
    baselines = {name: load_spec(name).config for name in BASELINES if name != spec.name}
    models = []
    for index, fold in enumerate(folds or [None]):
        stage = f"fold-{index + 1}" if len(folds) > 1 else "validation"
        if tracker:
            config = {**spec.config.essence().model_dump(mode="json"), "run": run, "data": log.name}
            tracker.start(f"{spec.name}-{stage}" if len(folds) > 1 else spec.name, config)
        if fold:
            share = 1 / (len(folds) - index) if len(folds) > 1 else VALIDATION_SHARE
            models.append(context.fit(stage, spec.config, fold.visible, share=0.9 * share))
            simple = {name: context.fit(f"{stage}/{name}", config, fold.visible) for name, config in baselines.items()}
            seconds = SCORING_SHARE * share * (context.deadline - time.time())
            folds[index] = within_time(fold, [models[-1], *simple.values()], seconds)
            if len(folds[index].held_out) < len(fold.held_out):
                context.say(f"The time limit leaves room to score a sample of {len(folds[index].held_out):,} queries.")
            scores = board.score_fold(log, folds[index], models[-1], simple)
            context.say(f"{stage}: {rules.metric} {scores[str(rules.metric)]:.4f}")
            if tracker:
                tracker.summarise(scores | {"facts": facts_of(models[-1])})

    metrics = board.finish(job.folder) if folds else {}
    final: Model
    if len(models) > 1:
        final = mean_of(models, folds, events.counts)
    elif models:
        final = models[0]
        if time.time() < context.deadline:
            final = better_finished(context.fit("refit", final.settled(), events), final)
        if final is models[0]:
            context.say("The time limit left no room for the refit, so the validated model is the one saved.")
    else:
        final = context.fit("fit", spec.config, events)
    if progress_of(final) < 1:
        context.say("The time limit cut the training short.")
    job.store.save(final)
    job.store.keep_only({final.key, *job.used})
    histories = [fold.held_out.queries.history for fold in folds]
    record = Record(
        name=spec.name,
        model=final.key,
        events=events.schema,
        options=log.options,
        columns=spec.config.columns(),
        arrays={name: (str(values.dtype), list(values.shape[1:])) for name, values in events.columns.items()},
        needs=sorted(final.needs()),
        data=fingerprint({"items": events.items, "offsets": events.offsets}, *log.vocabulary.ids),
        folds=[fingerprint({"keys": past.keys, "ends": past.offsets}) for past in histories],
        stages={name: key for key, name in job.used.items()},
    )
    metrics |= {
        "model": spec.name,
        "data": log.name,
        "label": label_of(spec.config, rules.split),
        **rules.as_settings(),
        "facts": facts_of(models[0] if models else final),
        "fallbacks": _fallbacks(models or [final]),
        "seconds": _seconds(job) | {"total": time.time() - started},
    }
    if tracker:
        overall = {f"overall/{name}": value for name, value in metrics.items() if isinstance(value, float)}
        tracker.summarise(overall, every_run=True)
    titles = log.titles if len(log.titles) else ""
    items = pd.DataFrame({"item_id": log.vocabulary.ids, "events": events.counts, "title": titles})
    write_run(job.folder, record, dump_spec(spec.config, run), metrics, items, marks_of(events))
    return final


def facts_of(model: Model) -> dict[str, Any]:
    parts = {name: facts_of(part) for name, part in model.parts.items()}
    return model.facts | ({"parts": parts} if parts else {})


def _fallbacks(models: list[Model]) -> list[str]:
    """What each ranker that gave way to a source said of it."""
    reasons = [model.facts.get("fallback_reason") for model in models]
    return [f"Fold {n}: " * (len(models) > 1) + reason for n, reason in enumerate(reasons, 1) if reason]


def _seconds(job: Job) -> dict[str, float]:
    """Of each stage that is a model, and of the steps that it timed itself."""
    seconds = {}
    for key, stage in job.used.items():
        if facts := job.store.facts(key):
            seconds[stage] = facts.get("seconds", 0.0)
            seconds |= {f"{stage}/{step}": own for step, own in facts.get("own_seconds", {}).items()}
    return seconds


def _plan(spec: Spec, log: Log, rules: Rules, folds: list[Fold]) -> list[str]:
    events, n_queries = log.events, sum(len(fold.held_out) for fold in folds)
    steps = {
        "none": "fit on all events, with nothing held out",
        "folds": f"fit {len(folds)} folds, score {n_queries:,} held-out queries, save the mean of the fold models",
    }.get(rules.split, f"fit, score {n_queries:,} held-out queries, refit on all events")
    return [
        f"Data: {log.name}: {len(events):,} events, {events.n_sequences:,} sequences, {events.n_items:,} items",
        f"Plan: {spec.name}, split {rules.split}: {steps}. Choices go by {rules.metric} on inner folds; "
        f"repeats are {'allowed' if rules.repeats else 'excluded'}.",
    ]
