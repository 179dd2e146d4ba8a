"""Accuracy on the last item of each line of a file, which `fit` never sees.

    python benchmarks/accuracy.py Beauty.txt --model auto [--seeds 0 1 2] [further arguments of fit]
    python benchmarks/accuracy.py Beauty.txt --run RUN --least-events 5

Beside the saved model stand its members, and the model of the validation stage, which also lacks the second-last items.

A 5-core file keeps only items with five events or more, so a lower count in training gives away a target.
`--least-events 5` adds a table without those items, in which no model can gain from that.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import NEXTSTOP, timed, without_last_items

import nextstop
from datamodules.utils.ragged import Ragged
from datamodules.validation.folds import HeldOut
from datamodules.validation.metrics import Metric, interval, ranks_of
from datamodules.validation.openings import hold_out
from datamodules.validation.splits import last_targets
from zoo.contract import Model
from zoo.store import Store

UNREFITTED = "without the refit"


def with_other_items(lines: Path, control: str, folder: Path) -> Path:
    """The same lines with the items renamed, or each drawn independently by popularity."""
    rows, random = [line.split() for line in lines.read_text().splitlines()], np.random.default_rng(0)
    names, codes = np.unique([item for row in rows for item in row[1:]], return_inverse=True)
    items = iter(random.permutation(names)[codes] if control == "renamed" else names[random.choice(codes, len(codes))])
    path = folder / f"{control}.txt"
    path.write_text("".join(" ".join([row[0], *(next(items) for _ in row[1:])]) + "\n" for row in rows))
    return path


def fitted_runs(training: Path, seeds: list[int], folder: Path, further: list[str]) -> Iterator[nextstop.Run]:
    for seed in seeds:
        out = folder / f"seed-{seed}"
        fit = timed([*NEXTSTOP, "fit", "--data", training, "--out", out, "--overwrite", "--seed", seed, *further])
        print(f"{fit.output}fit took {fit.seconds:.0f} s and {fit.peak_gb:.1f} GB\n", flush=True)
        yield nextstop.load(out)


def run_fitted_on(training: Path, path: Path) -> nextstop.Run:
    """A run of other events is refused, since it may have seen the targets."""
    run = nextstop.load(path)
    items = run.read(training, {}, print).events.items
    if (items < 0).any() or not np.array_equal(np.bincount(items, minlength=len(run.items)), run.items["events"]):
        raise SystemExit(f"{path} was not fitted on the lines without their last items, or on what --training names.")
    return run


def models_of(run: nextstop.Run) -> dict[str, Model]:
    models = {run.record.name: run.model, **run.model.members()}
    if key := run.record.stages.get("validation"):
        models[UNREFITTED] = Store(run.path / "stages").load(key)
    return models


def ranks_among(common: np.ndarray, model: Model, held_out: HeldOut, k: int) -> Ragged:
    """Each target's rank once all but the `common` items are struck from its list. Ranks up to k are exact.

    The mask `allowed` would not do: it changes a ranker's candidates, and so its scores.
    """
    ranks = np.full(len(held_out), np.inf)
    rows, depth = np.arange(len(held_out)), k
    while len(rows):
        asked = held_out.take(rows)
        items = model.top_k(asked.queries, depth).items
        kept = (items >= 0) & common[items]
        gaps_last = np.argsort(~kept, axis=1, kind="stable")
        closed = np.take_along_axis(np.where(kept, items, -1), gaps_last, axis=1)
        ranks[rows] = ranks_of(closed, asked.targets).values
        goes_on = items[:, -1] >= 0
        rows, depth = rows[goes_on & (kept.sum(axis=1) < k)], depth * 4
    return Ragged.singles(ranks)


def ranks_without_rare(run: nextstop.Run, held_out: HeldOut, k: int, least_events: int) -> dict[str, Ragged]:
    common = run.items["events"].to_numpy() >= least_events
    targets = held_out.targets.values
    left = held_out.take(np.flatnonzero((targets >= 0) & common[targets]))
    return {name: ranks_among(common, model, left, k) for name, model in models_of(run).items()}


def mean_gains(metric: Metric, seeds: list[Ragged]) -> np.ndarray:
    return np.mean([metric.gains(ranks) for ranks in seeds], axis=0)


def show(ranks: dict[str, list[Ragged]], metric: Metric) -> None:
    """Means over the seeds, with bootstrap intervals over the queries."""
    metrics = dict.fromkeys([metric, Metric("hr", metric.k)])
    first = mean_gains(metric, next(iter(ranks.values())))
    print(
        f"| Model | {' | '.join(map(str, metrics))} | Lead of the first | By seed |\n|---{'|---' * (len(metrics) + 2)}|"
    )
    for name, seeds in ranks.items():
        gains = [mean_gains(each, seeds) for each in metrics]
        cells = ["{:.4f} ({:.4f} to {:.4f})".format(own.mean(), *interval(own)) for own in gains]
        lead = "{:+.4f} to {:+.4f}".format(*interval(first - gains[0]))
        by_seed = " ".join(f"{metric.gains(own).mean():.4f}" for own in seeds)
        print(f"| {name} | {' | '.join(cells)} | {lead} | {by_seed} |", flush=True)
    show_lead(ranks, metric)


def show_lead(ranks: dict[str, list[Ragged]], metric: Metric) -> None:
    scores = {name: mean_gains(metric, seeds).mean() for name, seeds in ranks.items() if name != UNREFITTED}
    first, *members = scores
    if members:
        best = max(members, key=scores.__getitem__)
        lead = f"{scores[first] / scores[best] - 1:+.1%}" if scores[best] else "undefined"
        print(f"\nLead of {first} over its best member, {best}, in {metric}: {lead}")


def show_without_rare(ranks: dict[str, list[Ragged]], metric: Metric, least_events: int, n_queries: int) -> None:
    left = len(next(iter(ranks.values()))[0])
    print(f"\nWithout the items of under {least_events} training events, {left:,} of {n_queries:,} queries are left.\n")
    if left:
        show(ranks, metric)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("lines", type=Path)
    parser.add_argument("--training", type=Path, help="what to fit on, if not the lines without their last items")
    parser.add_argument("--control", choices=["renamed", "random"], help="replace the items first")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--keep", type=Path, help="a folder for the runs, whose stages a later call reuses")
    parser.add_argument("--run", type=Path, help="score this run instead of fitting one")
    parser.add_argument("--least-events", type=int, metavar="N", help="add a table without items of under N events")
    arguments, further = parser.parse_known_args()
    if arguments.run and (further or arguments.keep or arguments.seeds != [0]):
        parser.error("--run fits nothing, so it takes no --seeds, --keep or arguments of fit")
    ranks, ranks_of_common = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lines = with_other_items(arguments.lines, arguments.control, folder) if arguments.control else arguments.lines
        training = arguments.training or without_last_items(lines, folder)
        fits = fitted_runs(training, arguments.seeds, arguments.keep or folder, further)
        for run in [run_fitted_on(training, arguments.run)] if arguments.run else fits:
            events = run.read(lines, {}, print).events
            held_out = hold_out(events, *last_targets(events))
            metric = Metric.parse(run.metrics["metric"])
            for name, model in models_of(run).items():
                ranks[name].append(ranks_of(model.top_k(held_out.queries, metric.k).items, held_out.targets))
            if arguments.least_events:
                for name, own in ranks_without_rare(run, held_out, metric.k, arguments.least_events).items():
                    ranks_of_common[name].append(own)
    show(ranks, metric)
    if arguments.least_events:
        show_without_rare(ranks_of_common, metric, arguments.least_events, len(held_out))


if __name__ == "__main__":
    main()
