"""Time and memory on a synthetic log of the KDD Cup's size, and on one ten times as large.

python benchmarks/scale.py [--events 1200000] [--factor 10] [--queries 2000]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from harness import NEXTSTOP, ROOT, Timing, timed
from pyarrow import csv

EVENTS_PER_ITEM, EVENTS_PER_USER = 12, 34
READ = "import sys; from datamodules.reading import read_log; read_log(sys.argv[1])"


def write_log(folder: Path, events: int, queries: int) -> None:
    """Clicks in order of time. Each user has a neighbourhood of items; a fifth of the clicks go to popular ones."""
    random = np.random.default_rng(0)
    items, users = events // EVENTS_PER_ITEM, events // EVENTS_PER_USER
    activity = random.lognormal(size=users)
    owners = random.choice(users, events, p=activity / activity.sum())
    near = random.integers(0, items, users)[owners] + random.integers(0, 200, events)
    clicked = np.where(random.random(events) < 0.2, items * random.random(events) ** 4, near % items).astype(np.int64)
    times = 1_700_000_000 + np.sort(random.integers(0, 14 * 86_400, events))
    log = pd.DataFrame({"user_id": owners, "item_id": random.permutation(items)[clicked], "timestamp": times})
    for name, rows in (("log", log), ("queries", log[owners < queries])):
        csv.write_csv(pa.Table.from_pandas(rows, preserve_index=False), folder / f"{name}.csv")


def measure(events: int, queries: int) -> dict[str, Timing]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own: a child's peak memory is never reported below its parent's.
        timed([sys.executable, __file__, "--write", folder, "--events", events, "--queries", queries])
        data, asked = ["--data", folder / "log.csv"], ["--data", folder / "queries.csv", "--out", folder / "out.csv"]
        fit = [*NEXTSTOP, "fit", *data, "--split", "none", "--model"]
        steps = {
            "read": [sys.executable, "-c", READ, folder / "log.csv"],
            "inspect": [*NEXTSTOP, "inspect", *data],
            "transitions": [*fit, "transitions", "--out", folder / "transitions"],
            "sasrec, one epoch": [*fit, "sasrec", "--epochs", 1, "--out", folder / "sasrec"],
            "recommend": [*NEXTSTOP, "recommend", "--run", folder / "sasrec", *asked],
        }
        return {step: timed(command, {"PYTHONPATH": str(ROOT)}) for step, command in steps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_200_000)
    parser.add_argument("--factor", type=int, default=10)
    parser.add_argument("--queries", type=int, default=2000)
    parser.add_argument("--write", type=Path, help="only write the synthetic log to this folder")
    arguments = parser.parse_args()
    if arguments.write:
        return write_log(arguments.write, arguments.events, arguments.queries)
    sizes = arguments.events, arguments.events * arguments.factor
    small, large = (measure(events, arguments.queries) for events in sizes)
    # Events and items grow alike, so for `recommend` the ratio is that of the time per item scored.
    print(f"| Step | {sizes[0]:,} synthetic events | {sizes[1]:,} | Time per event, large over small |")
    print("|---|---|---|---|")
    for step in small:
        cells = " | ".join(f"{run[step].seconds:.1f} s, {run[step].peak_gb:.1f} GB" for run in (small, large))
        print(f"| {step} | {cells} | {large[step].seconds / small[step].seconds / arguments.factor:.2f} |")


if __name__ == "__main__":
    main()
