"""Every feature's time and peak memory on synthetic logs, beside a floor, as Markdown; and the limits that must hold.

    python benchmarks/features.py [--only start features specs] [--jobs ...] [--logs ...] [--models ...] [--scale 1]

All of it takes about 25 minutes. The exit status is 1 if a limit is broken.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from harness import NEXTSTOP, ROOT, Timing, timed
from jobs import JOBS, REQUESTS, TRIALS, Case, K
from logs import Shape, write_logs
from serving import ask, serving

from nextstop.specs import built_in

LOGS = {
    "small": Shape(20_000, 2000, 10),
    "long": Shape(500_000, 20_000, 2000),
    "wide": Shape(1_200_000, 1_000_000, 30),
    "short": Shape(1_000_000, 50_000, 2.5),
}
WARM_UP = Shape(1500, 100, 10)
COUNTING = ("popularity", "last_stop", "transitions", "item_cf")
NETWORK_JOBS = ("fit", "load", "recommend", "serve")
NEED_RUNS = JOBS.keys() - {"read", "inspect", "fit", "validate", "sweep"}
SPEC_EVENTS = {
    **dict.fromkeys(COUNTING, 3_000_000),
    **dict.fromkeys(("node2vec", "deepwalk", "debias_retriever"), 1_000_000),
    **dict.fromkeys(("booking_gru", "booking_blend"), 30_000),
    **dict.fromkeys(("auto", "debias_ranker", "debias_contest", "booking_contest"), 10_000),
}
USUAL_EVENTS, EVENTS_PER_ITEM, MIN_ITEMS, MAX_GROWTH = 100_000, 100, 300, 12
DROP_RARE, EVENTS_PER_KEPT_ITEM = ("booking_mlp", "booking_gru", "booking_xlnet", "booking_contest"), 300
"""These skip items seen under ten times, so their catalogue is fixed only if the tenth too has that many of each."""
COLUMNS = "Command | Python | Floor | Python over floor"

SCRATCH = tempfile.TemporaryDirectory(prefix="nextstop-")
broken: list[str] = []


@cache
def folder_of(shape: Shape) -> Path:
    write_logs(shape, folder := Path(SCRATCH.name, "-".join(map(str, shape))))
    return folder


def prepared(shape: Shape, job: str, model: str) -> Case:
    """With an empty folder to write in, and the runs and the lists that the job starts from."""
    case = Case(folder_of(shape), model)
    shutil.rmtree(case.out, ignore_errors=True)
    case.out.mkdir()
    for run in [] if job not in NEED_RUNS else case.pair if job == "blend" else [case.run]:
        if not run.exists():
            flags = [] if run.name in COUNTING else ["--split", "none", "--epochs", 1]
            timed([*NEXTSTOP, "fit", "--model", run.name, "--data", case.log, "--out", run, *flags])
    if job in NEED_RUNS and not case.lists.exists():
        timed([*NEXTSTOP, "recommend", "--run", case.run, "--data", case.queries, "--k", K, "--out", case.lists])
    return case


def command_of(job: str, case: Case) -> list[str]:
    """Empty for a job that has no command."""
    command = JOBS[job].command
    return list(map(str, command(case))) if command else []


def as_command(job: str, shape: Shape, model: str) -> Timing | None:
    case = prepared(shape, job, model)
    if job == "serve":
        with serving(case.run) as (port, server):
            seconds = sum(seconds for _, seconds in ask(port, iter(case.histories())))
            return Timing(seconds, server.memory_info().rss / 2**30)
    words = command_of(job, case)
    return timed([*NEXTSTOP, *words]) if words else None


def in_python(job: str, way: str, shapes: list[Shape], model: str) -> list[Timing]:
    """One process, which takes the logs in turn."""
    folders = [prepared(shape, job, model).folder for shape in shapes]
    process = timed([sys.executable, ROOT / "benchmarks/jobs.py", job, way, model, *folders])
    return [Timing(float(seconds), process.peak_gb) for seconds in process.output.split()]


def measure(job: str, shapes: list[Shape], model: str) -> tuple[list[Timing], list[object]]:
    """The Python call's timing on each log, and the cells of COLUMNS for the last."""
    way = "network_floor" if model not in COUNTING and JOBS[job].network_floor else "floor"
    command, calls = as_command(job, shapes[-1], model), in_python(job, "call", [WARM_UP, *shapes], model)[1:]
    floor = in_python(job, way, [WARM_UP, shapes[-1]] if way == "floor" else shapes[-1:], model)[-1]
    beside = f"{getattr(JOBS[job], way).__doc__}: {floor.duration}"
    return calls, [command or "", calls[-1], beside, f"{calls[-1].seconds / floor.seconds:.1f}"]


def verdict(what: str, holds: bool) -> str:
    broken.extend([] if holds else [what])
    return "holds" if holds else "BROKEN"


def start(arguments: argparse.Namespace) -> Iterator[list[object]]:
    """Whole processes, each the best of {ROUNDS}. The floor is a process that only imports pydantic and YAML."""
    yield ["Command", "Time", "Floor", "Limit", ""]
    rounds = range(arguments.rounds)
    floor = min(timed([sys.executable, "-c", "import yaml; from pydantic import BaseModel"]) for _ in rounds)
    slips = "fit --model sasrec widht=8", "fit --model sasrec --split lats", "recommend --run nowhere --history a"
    for words, limit, status in [("--help", 0.5, 0), ("models", 0.5, 0), *((slip, 1, 2) for slip in slips)]:
        best = min(timed([*NEXTSTOP, *words.split()], status=status) for _ in rounds)
        yield [f"`{words}`", best, floor.duration, f"{limit} s", verdict(words, best.seconds < limit)]
    for model in (model for model in COUNTING if model in arguments.models):
        case = prepared(WARM_UP, "recommend", model)
        commands = [command_of(job, case) for job in ("validate", "recommend", "evaluate")]
        script = f"import cli, sys; assert not any(map(cli.main, {commands})); print('torch' in sys.modules)"
        process = timed([sys.executable, "-c", script])
        light = verdict(f"{model} without torch", process.output.endswith("False\n"))
        yield [f"`fit`, `recommend` and `evaluate` of `{model}`", process, "", "No torch", light]


def features(arguments: argparse.Namespace) -> Iterator[list[object]]:
    """`fit` is one epoch with nothing held out; `validate` is a plain `fit`, with its baselines and its refit. `load`
    includes one query. `recommend` gives {K} items a query, `sweep` runs {TRIALS} trials, and `serve` answers
    {REQUESTS} requests in turn, over HTTP or through `run.recommend`."""
    yield ["Job", "Model", "Log", COLUMNS]
    for log in arguments.logs:
        shape = scaled(LOGS[log], arguments.scale)
        for job in arguments.jobs:
            for model in ("transitions", "sasrec") if job in NETWORK_JOBS else ("transitions",):
                if model in arguments.models:
                    named = "" if job in ("read", "inspect") else f"`{model}`"
                    yield [job, named, log, *measure(job, [shape], model)[1]]


def specs(arguments: argparse.Namespace) -> Iterator[list[object]]:
    """`fit --split none --epochs 1` of each spec; heavier ones get smaller logs. Growth is the Python call's time over
    that for a tenth of the events and the same items, and may be {MAX_GROWTH} at most. Start-up would flatter it and
    is left out, but costs that go by the catalogue or the model's size still do."""
    yield ["Spec", "Events", "Items", COLUMNS, "A tenth", "Growth", ""]
    for model in arguments.models:
        events = SPEC_EVENTS.get(model, USUAL_EVENTS)
        items = events // EVENTS_PER_KEPT_ITEM if model in DROP_RARE else max(MIN_ITEMS, events // EVENTS_PER_ITEM)
        shape = scaled(Shape(events, items, 10), arguments.scale)
        (tenth, call), cells = measure("fit", [shape._replace(events=shape.events // 10), shape], model)
        growth = call.seconds / tenth.seconds
        linear = verdict(f"growth of {model}", growth <= MAX_GROWTH)
        yield [f"`{model}`", f"{shape.events:,}", f"{shape.items:,}", *cells, tenth.duration, f"{growth:.1f}", linear]


def scaled(shape: Shape, scale: float) -> Shape:
    return shape._replace(events=round(shape.events * scale), items=round(shape.items * scale))


def main() -> None:
    tables = {table.__name__: table for table in (start, features, specs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, choices in (("--only", tables), ("--jobs", JOBS), ("--logs", LOGS), ("--models", built_in())):
        parser.add_argument(flag, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--scale", type=float, default=1, help="times the events and items of every log")
    parser.add_argument("--rounds", type=int, default=5, help="how often each command of `start` is run")
    arguments, started = parser.parse_args(), time.time()
    print("A command is a whole process. A Python call is timed without imports, after the same call on a tiny log;")
    print("its memory is its process's. All logs are synthetic.\n")
    for name in arguments.logs:
        shape = scaled(LOGS[name], arguments.scale)
        print(f"- {name}: {shape}; {shape.queries:,} queries")
    for name in arguments.only:
        rows = tables[name](arguments)
        header = " | ".join(map(str, next(rows)))
        method = str(tables[name].__doc__).format(
            K=K, TRIALS=TRIALS, REQUESTS=REQUESTS, MAX_GROWTH=MAX_GROWTH, ROUNDS=arguments.rounds
        )
        print(f"\n## {name.capitalize()}\n\n{' '.join(method.split())}\n")
        print(f"| {header} |\n{'|---' * (header.count('|') + 1)}|")
        for row in rows:
            print(f"| {' | '.join(map(str, row))} |", flush=True)
    print(f"\nThis took {(time.time() - started) / 60:.1f} minutes.")
    sys.exit(f"Broken: {', '.join(broken)}" if broken else 0)


if __name__ == "__main__":
    with SCRATCH:
        main()
