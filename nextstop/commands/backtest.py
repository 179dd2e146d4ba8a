"""`backtest`: how several models would have done, had they been updated at the end of every period."""

import json
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.errors import UsageError
from datamodules.layout import Layout
from datamodules.results.output_files import write_text
from datamodules.tables.formulas import as_csv
from datamodules.tables.sources import DataSource
from datamodules.utils.threads import using_threads
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.leaderboard import distinct_names
from nextstop.engine.periods import Periods
from nextstop.engine.preparation import Problem, check_request, read_training_log
from nextstop.engine.protocol import RunProtocol
from nextstop.engine.replay import Replay
from nextstop.output.plan import backtest_plan
from nextstop.output.progress import Monitor
from nextstop.output.wandb_runs import tracking
from nextstop.parallel.cluster import workers_for
from nextstop.plugins import loaded_plugins
from nextstop.reports.page import report
from nextstop.runs.folder import check_outside, replacing
from nextstop.runs.record import BACKTEST_FILES, BACKTEST_REPORT, BACKTEST_RESULTS, FORMAT, items_of
from nextstop.settings import NOT_FOR_BACKTESTS, Settings
from nextstop.specs import Overrides, Spec
from zoo.budget import Budget
from zoo.devices import using_accelerator
from zoo.store import Store


def backtest(
    models: str | Path | Sequence[str | Path],
    data: DataSource,
    *,
    every: str | float,
    items: DataSource | None = None,
    out: str | Path | None = None,
    overrides: Overrides = (),
    epochs: int | None = None,
    plugins: Iterable[str | Path] = (),
    quiet: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """Fits the models before the cut, then answers each period's queries and updates the models with its events.

    `flags` are those of `fit`, but for `split` and `folds`. `out` gets the results and a report.
    """
    started = time.time()
    models = [models] if isinstance(models, str | Path) else list(models)
    specs, settings = _check_request(models, overrides, epochs, list(plugins), flags, items)
    if data is None:
        raise UsageError("A backtest replays a log of yours. Pass --data PATH.")
    with ExitStack() as stack:
        workers = workers_for(settings.devices, stack)
        path = Path(out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nextstop-")), "backtest"))
        spec_files = [model for model in models if Path(model).is_file()]
        check_outside(path, [data, items, *loaded_plugins, *spec_files])
        stack.enter_context(using_threads(settings.threads))
        stack.enter_context(using_accelerator(settings.accelerator))
        folder = stack.enter_context(replacing(path, "a backtest", BACKTEST_RESULTS, BACKTEST_FILES))

        problem = _read_problem(specs, settings, data, items)
        periods = Periods.of(problem.log, problem.protocol, str(every))
        configs = dict(zip(distinct_names([spec.name for spec in specs]), (spec.config for spec in specs), strict=True))
        tracker = stack.enter_context(tracking(settings.wandb, f"{path.name}-{time.strftime('%Y%m%d-%H%M%S')}", folder))
        if tracker:
            tracker.start("backtest", {"models": list(configs), "every": str(every), "run": problem.run_section()})
        monitor = Monitor(folder / "logs", tracker, quiet)
        stack.enter_context(monitor.running())
        for line in backtest_plan(list(configs), problem.log, problem.protocol, periods, str(every)):
            monitor.say(line)

        scratch = folder / "scratch"  # no model is kept, whether the backtest ends well or not
        job = Job(scratch, problem.protocol, monitor, Store(scratch / "stages"), workers)
        context = FitContext.of(job, Budget.of_command(settings.time_limit, started))
        replay = Replay(configs, problem.log, periods, context)
        by_period = replay.run()
        results = replay.finish(folder) | _description(problem, replay, started)
        results |= {"every": str(every), "periods": by_period}
        if tracker:
            tracker.summarise(results)
        _write(folder, problem, results)
    if out:
        report([path], path / BACKTEST_REPORT)
    return results


def _check_request(
    models: list[str | Path],
    overrides: Overrides,
    epochs: int | None,
    plugins: list[str | Path],
    flags: dict[str, Any],
    items: DataSource | None,
) -> tuple[list[Spec], Settings]:
    """Each model's spec, and the settings, whose defaults are those of the first spec."""
    if not models:
        raise UsageError("A backtest needs at least one model.")
    for name in NOT_FOR_BACKTESTS:
        if name in flags:
            raise UsageError(f"A backtest always splits by time, so it takes no `{name}`.")
    requests = []
    for model in models:
        try:
            requests.append(check_request(model, overrides, epochs, plugins, flags | {"split": "time"}, items))
        except UsageError as error:
            if requests and overrides:  # they suited the first model
                raise UsageError(f"{model}: {error} Overrides apply to every model.") from None
            raise
    for spec, _ in requests:
        if spec.config.reads_past_query:
            raise UsageError(f"{spec.name} reads events that came after a query, so it cannot be backtested.")
    _, settings = requests[0]
    return [spec for spec, _ in requests], settings


def _read_problem(specs: list[Spec], settings: Settings, data: DataSource, items: DataSource | None) -> Problem:
    """One log for all the models, with the side columns of each."""
    columns = {name: column for spec in specs for name, column in spec.config.columns().items()}
    log = read_training_log(settings, columns, data, items)
    if log.events.schema.layout != Layout.name:
        raise UsageError(f"{log.name} is a contest's data, whose models cannot be updated. Use fit.")
    if not log.events.timed:
        raise UsageError("A backtest needs times. Name their column with --time.")
    return Problem(specs[0], settings, log, RunProtocol.choose(log, settings))


def _description(problem: Problem, replay: Replay, started: float) -> dict[str, Any]:
    """The part of the results other than the scores."""
    job = replay.context.job
    cut_short = ["The time limit cut the training short."] if job.cut_short else []
    return {
        "format": FORMAT,
        "model": replay.first,
        "data": problem.log.name,
        "label": "time-safe",
        **problem.description([]),
        "cut": problem.log.time_text(replay.periods.cut),
        "at_cut": replay.periods.asks_at_cut,
        "facts": {},
        "fallbacks": [*job.notices, *replay.notices, *cut_short],
        "seconds": {**replay.seconds, "total": time.time() - started},
    }


def _write(folder: Path, problem: Problem, results: dict[str, Any]) -> None:
    write_text(folder / BACKTEST_RESULTS, json.dumps(results, indent=1))
    table = pd.DataFrame(_period_rows(results), columns=["start", "queries", "model", results["metric"]])
    write_text(folder / "periods.csv", as_csv(table))
    items_of(problem.log).to_parquet(folder / "items.parquet")


def _period_rows(results: dict[str, Any]) -> Iterator[tuple[str, int, str, float]]:
    for period in results["periods"]:
        for name, score in period["scores"].items():
            yield period["start"], period["queries"], name, score
