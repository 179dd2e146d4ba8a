"""`fit`: read, validate, refit on everything, and write the run."""

import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from datamodules.errors import OutOfTime
from datamodules.events import Events
from datamodules.results.id_types import name_of
from datamodules.tables.sources import DataSource
from datamodules.utils.hashing import fingerprint
from datamodules.utils.threads import using_threads
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import MIN_SCORED
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.leaderboard import Leaderboard, baselines_for, sample_within_budget
from nextstop.engine.preparation import Problem, check_request, read_problem
from nextstop.output.plan import plan_of
from nextstop.output.progress import Monitor
from nextstop.output.wandb_runs import Tracker, tracking
from nextstop.parallel.cluster import workers_for
from nextstop.plugins import loaded_plugins
from nextstop.runs.folder import check_outside, writing
from nextstop.runs.record import Record, facts_of, fingerprint_of, items_of, label_of, write_log, write_run
from nextstop.runs.run import Run
from nextstop.specs import Overrides, dump_spec, load_spec
from ranking.blends.models import mean_of
from zoo.budget import Budget, Shares
from zoo.contract import Model
from zoo.devices import using_accelerator
from zoo.store import Store

QUICK_MODEL = "transitions"
"""The model that replaces one that has no time to train."""


def fit(
    model: str | Path,
    data: DataSource | None = None,
    *,
    items: DataSource | None = None,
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
    spec, settings = check_request(model, overrides, epochs, plugins, flags, items)
    with ExitStack() as stack:
        workers = workers_for(settings.devices, stack)
        temporary = None if out else tempfile.TemporaryDirectory(prefix="nextstop-")
        path = Path(temporary.name, spec.name) if temporary else Path(str(out))
        check_outside(path, [data, items, *loaded_plugins, *_spec_files(model)])
        stack.enter_context(using_threads(settings.threads))
        stack.enter_context(using_accelerator(settings.accelerator))
        folder = stack.enter_context(writing(path, resume, overwrite))

        problem = read_problem(spec, settings, data, items)
        group = f"{path.name}-{time.strftime('%Y%m%d-%H%M%S')}"
        tracker = stack.enter_context(tracking(settings.wandb, group, folder))
        monitor = Monitor(folder / "logs", tracker, quiet)
        stack.enter_context(monitor.running())

        job = Job(folder, problem.protocol, monitor, Store(folder / "stages", earlier=path / "stages"), workers)
        context = FitContext.of(job, Budget.of_command(settings.time_limit, started))
        fitted = _Fit(problem, context, tracker, started).run()
    run = Run(path)
    run.model = fitted
    run.temporary_folder = temporary
    return run


def _spec_files(model: str | Path) -> list[Path]:
    """The user's spec file, if `model` is one. A run's config.yaml does not count: the new run rewrites it."""
    path = Path(model)
    return [path] if path.is_file() and path.name != "config.yaml" else []


class _Fit:
    """The steps of one `fit`, once its log is read and its folder is ready."""

    def __init__(self, problem: Problem, context: FitContext, tracker: Tracker | None, started: float) -> None:
        self.problem = problem
        self.context = context
        self.tracker = tracker
        self.started = started
        self.leaderboard = Leaderboard(
            problem.spec.name, context.metric, len(problem.log.vocabulary), problem.protocol.split
        )
        self.scored: list[Fold] = []
        """Each fold, with the queries that there was time to score."""
        self.validated: list[Model] = []
        """The model of each fold."""

    def run(self) -> Model:
        """Writes the run's files, and returns the model that answers."""
        folds = self._plan()
        refit_seconds = Shares.REFIT * self.context.budget.seconds
        for index, fold in enumerate(folds):
            if len(folds) > 1:
                self._validate(f"fold-{index + 1}", fold, share=1 / (len(folds) - index))
            else:
                self._validate("validation", fold, Shares.VALIDATION)
        scores = self.leaderboard.finish(self.context.job.folder) if folds else {}
        final = self._final_model(refit_seconds)
        self._write(final, scores)
        return final

    def _plan(self) -> list[Fold]:
        """Makes the folds, and says what will be done."""
        problem = self.problem
        folds = problem.protocol.folds(problem.log.events, problem.settings.folds)
        notes = list(problem.log.notes)
        n_queries = sum(len(fold.held_out) for fold in folds)
        if 0 < n_queries < MIN_SCORED:
            notes.append(f"No score is given: it takes {MIN_SCORED} held-out queries, and this split has {n_queries}.")
            folds = []
        for line in [*notes, *plan_of(problem.spec, problem.log, problem.protocol, folds)]:
            self.context.say(line)
        if self._devices:
            self.context.say(f"Networks train on: {self._devices}.")
        return folds

    @property
    def _devices(self) -> str | None:
        return self.context.job.workers.description() if self.problem.spec.config.uses_networks else None

    def _validate(self, stage: str, fold: Fold, share: float) -> None:
        """Fits the model and the baselines on a fold's visible events, in `share` of the time left, and scores them."""
        context = self.context
        name = self.problem.spec.name
        self._start_tracking(name if stage == "validation" else f"{name}-{stage}")
        model = self._fit_in_time(stage, fold.visible, context.budget.part(Shares.FOLD_FIT * share))
        baselines = {
            baseline: context.fit(f"{stage}/{baseline}", load_spec(baseline).config, fold.visible)
            for baseline in baselines_for(fold.visible, context.repeats)
            if baseline != name
        }
        scored = sample_within_budget(
            fold, [model, *baselines.values()], context.budget.part(Shares.FOLD_SCORING * share)
        )
        if len(scored.held_out) < len(fold.held_out):
            context.say(f"The time limit leaves room to score a sample of {len(scored.held_out):,} queries.")
        scores = self.leaderboard.score_fold(self.problem.log, scored, model, baselines)
        context.say(f"{stage}: {context.metric} {scores[str(context.metric)]:.4f}")
        if self.tracker:
            self.tracker.summarise(scores | {"facts": facts_of(model)})
        self.scored.append(scored)
        self.validated.append(model)

    def _final_model(self, refit_seconds: float) -> Model:
        """The mean of several fold models, the refit of a single one, or else a plain fit."""
        events = self.problem.log.events
        if len(self.validated) > 1:
            return mean_of(self.validated, self.scored, events.counts)
        if self.validated:
            budget = self.context.budget.at_least(refit_seconds)
            return self.context.fit("refit", self.validated[0].refit_config(), events, budget=budget, refit=True)
        self._start_tracking(self.problem.spec.name)
        return self._fit_in_time("fit", events, self.context.budget)

    def _fit_in_time(self, stage: str, events: Events, budget: Budget) -> Model:
        try:
            return self.context.fit(stage, self.problem.spec.config, events, budget=budget)
        except OutOfTime:
            notice = f"In {stage}, {QUICK_MODEL} answers in place of the model, which had no time to train."
            self.context.job.give_notice(notice)
            return self.context.fit(stage, load_spec(QUICK_MODEL).config, events)

    def _start_tracking(self, name: str) -> None:
        if self.tracker:
            config = self.problem.spec.config.without_metadata().model_dump(mode="json")
            self.tracker.start(name, config | {"run": self.problem.run_section(), "data": self.problem.log.name})

    def _write(self, final: Model, scores: dict[str, Any]) -> None:
        job = self.context.job
        log = self.problem.log
        job.tell_if_cut_short()
        job.store.save(final)
        metrics = scores | self._description(final)
        job.store.keep_only({final.key, *job.worth_keeping})

        if self.tracker:
            overall = {f"overall/{name}": value for name, value in metrics.items() if isinstance(value, float)}
            self.tracker.summarise(overall, every_run=True)

        spec = dump_spec(self.problem.spec.config, self.problem.run_section())
        write_log(job.folder, log)
        write_run(job.folder, self._record(final), spec, metrics, items_of(log))

    def _description(self, final: Model) -> dict[str, Any]:
        """The part of `metrics.json` other than the scores."""
        problem = self.problem
        models = self.validated or [final]
        fallbacks = [
            f"Fold {number}: {model.state.fallback_reason}" if len(models) > 1 else model.state.fallback_reason
            for number, model in enumerate(models, 1)
            if model.state.fallback_reason
        ]
        return {
            "model": problem.spec.name,
            "data": problem.log.name,
            "label": label_of(problem.spec.config, problem.protocol.split if self.validated else "none"),
            **problem.description(self.scored),
            "facts": facts_of(models[0]),
            "devices": self._devices,
            "fallbacks": [*self.context.job.notices, *fallbacks],
            "seconds": self.context.job.seconds() | {"total": time.time() - self.started},
        }

    def _record(self, final: Model) -> Record:
        job = self.context.job
        log = self.problem.log
        events = log.events
        histories = [fold.held_out.queries.history for fold in self.scored]
        return Record(
            name=self.problem.spec.name,
            model=final.key,
            events=events.schema,
            options=log.options,
            item_type=name_of(log.item_type),
            columns=self.problem.spec.config.columns(),
            arrays={name: (str(values.dtype), list(values.shape[1:])) for name, values in events.columns.items()},
            needs=sorted(final.needs()),
            data=fingerprint_of(log),
            folds=[fingerprint({"keys": history.keys, "ends": history.offsets}) for history in histories],
            stages={name: key for key, name in job.used.items() if key in job.store},
        )
