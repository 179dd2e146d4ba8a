"""What `features.py` times: each feature as a command and as a Python call, and the floor that it stands beside.

A call or a floor is a function that makes ready, untimed, and returns the work, which may return its own time.
As a script, this file times one of them on each of some logs: JOB WAY MODEL FOLDER...
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from pyarrow import csv

import nextstop

K, TRIALS, REQUESTS = 100, 3, 200
WIDTH = 64
"""Of `sasrec`."""
FitTask = Callable[[], object]


class Case:
    """A folder of `logs.write_logs`, and a model."""

    def __init__(self, folder: Path, model: str) -> None:
        self.folder, self.model = folder, model
        self.log = folder / "log.csv"
        self.queries = folder / "queries.csv"
        self.truth = folder / "truth.csv"
        self.lists = folder / "lists.csv"
        self.run = folder / model
        self.pair = [self.run, folder / "item_cf"]
        self.out = folder / "out"

    def histories(self) -> list[list[str]]:
        table = csv.read_csv(self.queries).to_pandas().astype(str)
        return np.resize(table.groupby("user_id")["item_id"].agg(list).to_numpy(), REQUESTS).tolist()


def reading(case: Case) -> FitTask:
    from datamodules.reading import read_log

    return partial(read_log, case.log)


def inspecting(case: Case) -> FitTask:
    from datamodules.reading import read_log
    from nextstop.commands.inspect import audit

    return lambda: audit(read_log(case.log))


def scoring_files(case: Case) -> FitTask:
    from nextstop.commands.evaluate import evaluate_files

    return partial(evaluate_files, case.lists, case.truth)


def asking(case: Case) -> FitTask:
    run, histories = nextstop.load(case.run), case.histories()
    return lambda: [run.recommend(history) for history in histories]


def log_read(case: Case) -> FitTask:
    """Arrow reads the log"""
    return partial(csv.read_csv, case.log)


def lists_read(case: Case) -> FitTask:
    """Arrow reads the lists"""
    return partial(csv.read_csv, case.lists)


def run_read(case: Case) -> FitTask:
    """The run's bytes are read"""
    return lambda: [len(path.read_bytes()) for path in case.run.rglob("*") if path.is_file()]


def held_out_read(case: Case) -> FitTask:
    """The held-out lists' bytes are read"""
    return lambda: [len(path.read_bytes()) for path in case.run.glob("held_out*")]


def queries_read(case: Case) -> FitTask:
    """Arrow reads the queries and writes the lists"""
    lists = csv.read_csv(case.lists)
    return lambda: (csv.read_csv(case.queries), csv.write_csv(lists, case.out / "lists.csv"))


def scores_alone(case: Case) -> FitTask:
    """The fp32 product of queries and items"""
    run, queries = nextstop.Run(case.run), len(csv.read_csv(case.truth))
    left, right = np.ones((queries, WIDTH), "f4"), np.ones((len(run.vocabulary), WIDTH), "f4")
    blocks = np.array_split(right, len(right) // 1024 + 1)
    return lambda: [(left @ block.T).size for block in blocks]


def top_k_alone(case: Case) -> FitTask:
    """The model's `top_k` alone"""
    from datamodules.events import Events, Queries

    run = nextstop.load(case.run)
    queries = [
        Queries(Events.from_lists([run.vocabulary.encode(ids)], len(run.vocabulary))) for ids in case.histories()
    ]
    return lambda: [run.model.top_k(query, 10) for query in queries]


def trials_alone(case: Case) -> FitTask:
    """Each trial's fit and scoring, in memory"""
    from datamodules.layout import splitter_of
    from datamodules.reading import read_log
    from datamodules.validation.metrics import MAX_VALIDATION_QUERIES
    from datamodules.validation.samples import sample
    from nextstop.specs import load_spec
    from zoo.contract import build

    (fold,), config = splitter_of(read_log(case.log).events).folds("time"), load_spec(case.model).config

    def trial() -> object:
        model = build(config)
        model.fit(fold.visible, SimpleNamespace(repeats=False))
        return model.top_k(sample(fold.held_out, MAX_VALIDATION_QUERIES).queries, 10)

    return lambda: [trial() for _ in range(TRIALS)]


def products_alone(case: Case) -> FitTask:
    """The fit's matrix products alone"""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Stopwatch(TorchDispatchMode):
        seconds = 0.0

        def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **options or {})
            if any(word in function.name() for word in ("mm", "linear", "dot_product")):
                self.seconds += time.perf_counter() - started
            return result

    def work() -> float:
        with Stopwatch() as watch:
            JOBS["fit"].call(case)()
        return watch.seconds

    return work


class Job(NamedTuple):
    command: Callable[[Case], list] | None
    call: Callable[[Case], FitTask]
    floor: Callable[[Case], FitTask]
    network_floor: Callable[[Case], FitTask] | None = None


JOBS = {
    "read": Job(None, reading, log_read),
    "inspect": Job(lambda c: ["inspect", "--data", c.log], inspecting, log_read),
    "fit": Job(
        lambda c: [
            "fit",
            "--model",
            c.model,
            "--data",
            c.log,
            "--epochs",
            1,
            "--split",
            "none",
            "--out",
            c.out / "run",
        ],
        lambda c: partial(nextstop.fit, c.model, c.log, epochs=1, split="none"),
        log_read,
        products_alone,
    ),
    "validate": Job(
        lambda c: ["fit", "--model", c.model, "--data", c.log, "--out", c.out / "run"],
        lambda c: partial(nextstop.fit, c.model, c.log),
        log_read,
    ),
    "load": Job(
        lambda c: ["recommend", "--run", c.run, "--history", "1,2,3"],
        lambda c: lambda: nextstop.load(c.run).recommend(["1", "2", "3"]),
        run_read,
    ),
    "recommend": Job(
        lambda c: ["recommend", "--run", c.run, "--data", c.queries, "--k", K, "--out", c.out / "lists.csv"],
        lambda c: partial(nextstop.load(c.run).recommend, c.queries, K),
        queries_read,
        scores_alone,
    ),
    "evaluate": Job(
        lambda c: ["evaluate", "--run", c.run, "--data", c.queries],
        lambda c: partial(nextstop.load(c.run).evaluate, c.queries),
        queries_read,
        scores_alone,
    ),
    "evaluate-files": Job(
        lambda c: ["evaluate", "--recommendations", c.lists, "--truth", c.truth], scoring_files, lists_read
    ),
    "blend": Job(
        lambda c: ["blend", "--runs", *c.pair, "--out", c.out / "blend"],
        lambda c: partial(nextstop.blend, c.pair, c.out / "blend"),
        run_read,
    ),
    "sweep": Job(
        lambda c: ["sweep", "--model", c.model, "--data", c.log, "--trials", TRIALS, "--out", c.out / "study"],
        lambda c: partial(nextstop.sweep, c.model, c.log, trials=TRIALS, out=c.out / "study"),
        trials_alone,
    ),
    "report": Job(
        lambda c: ["report", "--runs", c.run, "--out", c.out / "report.html"],
        lambda c: partial(nextstop.report, [c.run], c.out / "report.html"),
        held_out_read,
    ),
    "serve": Job(None, asking, top_k_alone),  # its command is timed from a client
}

if __name__ == "__main__":
    job, way, model, *folders = sys.argv[1:]
    for folder in folders:
        work = getattr(JOBS[job], way)(Case(Path(folder), model))
        started = time.perf_counter()
        result = work()
        print(result if isinstance(result, float) else time.perf_counter() - started)
        del work, result
