"""`fit`: read, validate, refit on everything, and write the run."""

import math
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.booking import DERIVED, without_trip_columns
from datamodules.errors import OutOfTime, UsageError
from datamodules.events import Events, Fold, fingerprint
from datamodules.log import Log
from datamodules.options import DataOptions
from datamodules.reading import read_log
from datamodules.splits import allows_repeats, default_split, split
from datamodules.tables import Source
from nextstop import folder as run_folder
from nextstop.cluster import Cluster, launched_place
from nextstop.context import FitContext, Job, Rules
from nextstop.leaderboard import Leaderboard, within_time
from nextstop.machine import using_threads
from nextstop.monitor import Monitor
from nextstop.plan import plan_of
from nextstop.plugins import load_plugins
from nextstop.plugins import loaded as loaded_plugins
from nextstop.processes import Team
from nextstop.record import Record, label_of, write_run
from nextstop.run import Run
from nextstop.settings import Settings, parse_flags
from nextstop.specs import Overrides, Spec, dump_spec, load_spec
from nextstop.tracking import Tracker, check_login, tracking
from nextstop.trained import marks_of
from ranking.blend import mean_of
from zoo.config import ModelConfig
from zoo.contract import Model
from zoo.metrics import FEWEST_SCORED, Metric
from zoo.store import Store

CONTEST_METRICS = {"booking": "hr@4", "kdd": "ndcg@50"}
BASELINES = ("transitions", "last_stop", "popularity")
STAND_IN = "transitions"
"""It answers for a model that has no time to train."""
VALIDATION_SHARE = 0.55
REFIT_SHARE = 0.35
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
    spec, settings = prepare(model, overrides, epochs, plugins, flags, items)
    with ExitStack() as stack:
        team = Team(settings.devices)
        if place := launched_place():
            team = cluster = Cluster(place)
            if place.rank:
                raise SystemExit(cluster.follow())
            stack.enter_context(cluster.leading())
        temporary = None if out else tempfile.TemporaryDirectory(prefix="nextstop-")
        path = Path(temporary.name, spec.name) if temporary else Path(str(out))
        run_folder.check_outside(path, [data, items, *loaded_plugins, *_spec_files(model)])
        stack.enter_context(using_threads(settings.threads))
        folder = stack.enter_context(run_folder.writing(path, resume, overwrite))
        log, rules = read_for_training(data, items, spec, settings)
        tracker = stack.enter_context(tracking(settings.wandb, f"{path.name}-{time.strftime('%Y%m%d-%H%M%S')}", folder))
        monitor = Monitor(folder / "logs", tracker, quiet)
        stack.enter_context(monitor.running())
        job = Job(folder, rules, monitor, Store(folder / "stages", earlier=path / "stages"), team)
        deadline = started + 60 * (settings.time_limit or math.inf) * (1 - SAVING_SHARE)
        fitted = _fit_and_write(spec, log, settings, job.context(deadline), tracker, started)
    run = Run(path)
    run.model, run.keeps_alive = fitted, temporary
    return run


def _spec_files(model: str | Path) -> list[Path]:
    """The user's own spec. A run's config.yaml is none, since the new run writes it again."""
    path = Path(model)
    return [path] if path.is_file() and path.name != "config.yaml" else []


def prepare(
    model: str | Path,
    overrides: Overrides,
    epochs: int | None,
    plugins: Iterable[str | Path],
    flags: dict[str, Any],
    items: Source | None,
) -> tuple[Spec, Settings]:
    """All that can be checked before the data is read."""
    load_plugins(plugins)
    spec = load_spec(model, overrides)
    if spec.had_items and items is None:
        raise UsageError(f'{model} was fitted with an item table. Pass --items again, or --items "" to do without.')
    if epochs is not None:
        if epochs < 1:
            raise UsageError("--epochs must be at least 1.")
        spec = spec._replace(config=spec.config.with_epochs(epochs))
    settings = parse_flags(Settings, spec.run, flags)
    if settings.metric:
        Metric.parse(settings.metric)
    check_login(settings.wandb)
    return spec, settings


def read_for_training(data: Source | None, items: Source | None, spec: Spec, settings: Settings) -> tuple[Log, Rules]:
    taken_back = isinstance(items, str) and not items
    log = read_log(data, settings.part(DataOptions), spec.config.columns(), items=None if taken_back else items)
    rules = rules_for(log.events, settings)
    if rules.split == "time" and log.events.schema.layout == "booking":
        if wanted := sorted(DERIVED.keys() & spec.config.columns().keys()):
            raise UsageError(f"{wanted[0]} tells of a trip's future, so --split time cannot use it. Take it out.")
        log = replace(log, events=without_trip_columns(log.events))
    return log, rules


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


def run_settings(rules: Rules, settings: Settings, log: Log) -> dict[str, Any]:
    """The `run` section of a resolved spec. Columns that were recognised are left to be recognised again."""
    column_flags = settings.part(DataOptions).model_dump(exclude_defaults=True)
    items = {"items": True} if log.has_item_table else {}
    return rules.as_settings() | {"folds": settings.folds} | column_flags | items


def _fit_and_write(
    spec: Spec, log: Log, settings: Settings, context: FitContext, tracker: Tracker | None, started: float
) -> Model:
    job, rules, events = context.job, context.job.rules, log.events
    folds = folds_for(events, rules, settings.folds)
    notes = list(log.notes)
    if 0 < (n_queries := sum(len(fold.held_out) for fold in folds)) < FEWEST_SCORED:
        notes.append(f"No score is given: it takes {FEWEST_SCORED} held-out queries, and this split has {n_queries}.")
        folds = []
    for line in [*notes, *plan_of(spec, log, rules, folds)]:
        context.say(line)
    run = run_settings(rules, settings, log)
    refit_seconds = REFIT_SHARE * (context.deadline - time.time())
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
            models.append(_fit_or_stand_in(context, stage, spec.config, fold.visible, 0.9 * share))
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
        final = context.with_at_least(refit_seconds).fit("refit", models[0].settled(), events, refit=True)
    else:
        final = _fit_or_stand_in(context, "fit", spec.config, events)
    if job.cut_short:
        context.give_notice("The time limit cut the training short.")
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
        stages={name: key for key, name in job.used.items() if key in job.store},
    )
    metrics |= {
        "model": spec.name,
        "data": log.name,
        "label": label_of(spec.config, rules.split if folds else "none"),
        **rules.as_settings(),
        "facts": facts_of(models[0] if models else final),
        "fallbacks": [*job.notices, *_fallbacks(models or [final])],
        "seconds": _seconds(job) | {"total": time.time() - started},
    }
    if tracker:
        overall = {f"overall/{name}": value for name, value in metrics.items() if isinstance(value, float)}
        tracker.summarise(overall, every_run=True)
    titles = log.titles if len(log.titles) else ""
    items = pd.DataFrame({"item_id": log.vocabulary.ids, "events": events.counts, "title": titles})
    if events.available_from is not None:
        items["exists"] = events.existing(undated=True)
    write_run(job.folder, record, dump_spec(spec.config, run), metrics, items, marks_of(events))
    return final


def _fit_or_stand_in(context: FitContext, stage: str, config: ModelConfig, events: Events, share: float = 1) -> Model:
    try:
        return context.fit(stage, config, events, share=share)
    except OutOfTime:
        context.give_notice(f"In {stage}, {STAND_IN} answers in place of the model, which had no time to train.")
        return context.fit(stage, load_spec(STAND_IN).config, events)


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
