"""Accuracy on the last item of each line of a file, which `fit` never sees.

    python benchmarks/accuracy.py Beauty.txt --model auto [--seeds 0 1 2] [further arguments of fit]

Beside the saved model stand its members, and the model of the validation stage, which also lacks the second-last items.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from harness import NEXTSTOP, timed, without_last_items

import nextstop
from datamodules.splits import hold_out_last
from zoo.metrics import Metric, interval, ranks_of
from zoo.store import Store


def with_other_items(lines: Path, control: str, folder: Path) -> Path:
    """The same lines with the items renamed, or each drawn independently by popularity."""
    rows, random = [line.split() for line in lines.read_text().splitlines()], np.random.default_rng(0)
    names, codes = np.unique([item for row in rows for item in row[1:]], return_inverse=True)
    items = iter(random.permutation(names)[codes] if control == "renamed" else names[random.choice(codes, len(codes))])
    path = folder / f"{control}.txt"
    path.write_text("".join(" ".join([row[0], *(next(items) for _ in row[1:])]) + "\n" for row in rows))
    return path


def ranks_by_model(run: nextstop.Run, lines: Path) -> tuple[dict[str, np.ndarray], Metric]:
    held_out, metric = hold_out_last(run.read(lines, {}, print).events)[1], Metric.parse(run.metrics["metric"])
    models = {run.record.name: run.model, **run.model.members()}
    if key := run.record.stages.get("validation"):
        models["without the refit"] = Store(run.path / "stages").load(key)
    lists = {name: model.top_k(held_out.queries, metric.k).items for name, model in models.items()}
    return {name: ranks_of(items, held_out.targets) for name, items in lists.items()}, metric


def show(ranks: dict[str, list[np.ndarray]], metric: Metric) -> None:
    """Means over the seeds, with bootstrap intervals over the queries."""
    metrics = dict.fromkeys([metric, Metric("hr", metric.k)])
    first = metric.gains(np.array(next(iter(ranks.values())))).mean(axis=0)
    print(
        f"| Model | {' | '.join(map(str, metrics))} | Lead of the first | By seed |\n|---{'|---' * (len(metrics) + 2)}|"
    )
    for name, seeds in ranks.items():
        gains = [each.gains(np.array(seeds)).mean(axis=0) for each in metrics]
        cells = ["{:.4f} ({:.4f} to {:.4f})".format(own.mean(), *interval(own)) for own in gains]
        lead = "{:+.4f} to {:+.4f}".format(*interval(first - gains[0]))
        by_seed = " ".join(f"{metric.gains(own).mean():.4f}" for own in seeds)
        print(f"| {name} | {' | '.join(cells)} | {lead} | {by_seed} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("lines", type=Path)
    parser.add_argument("--training", type=Path, help="what to fit on, if not the lines without their last items")
    parser.add_argument("--control", choices=["renamed", "random"], help="replace the items first")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--keep", type=Path, help="a folder for the runs, whose stages a later call reuses")
    arguments, further = parser.parse_known_args()
    ranks = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lines = with_other_items(arguments.lines, arguments.control, folder) if arguments.control else arguments.lines
        training = arguments.training or without_last_items(lines, folder)
        for seed in arguments.seeds:
            out = (arguments.keep or folder) / f"seed-{seed}"
            fit = timed([*NEXTSTOP, "fit", "--data", training, "--out", out, "--overwrite", "--seed", seed, *further])
            print(f"{fit.output}fit took {fit.seconds:.0f} s and {fit.peak_gb:.1f} GB\n", flush=True)
            by_model, metric = ranks_by_model(nextstop.load(out), lines)
            for model, own in by_model.items():
                ranks[model].append(own)
    show(ranks, metric)


if __name__ == "__main__":
    main()
