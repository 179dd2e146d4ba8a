"""Small synthetic logs and shortcuts that many tests share."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.options import DataOptions, Options
from datamodules.validation.metrics import Metric
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.protocol import RunProtocol
from nextstop.output.progress import Monitor
from nextstop.parallel.launch import WorkerPool
from zoo.store import Store

ROOT = Path(__file__).parent.parent
CLI = [sys.executable, str(ROOT / "cli.py")]
PURCHASES = DataOptions(target=["event=purchase"], weight="quantity")
"""Reads `baskets` with everything that a goal can have but a window."""
SMALL = {"width": 16, "hidden": 32, "layers": 1, "size": 1, "trees": 8, "samples": 2, "max_epochs": 3, "rare": 0}


def clicks(n_sequences=300, n_items=60, seed=0, longest=12):
    """Shoppers who mostly step on to one of the next three items."""
    random, rows = np.random.default_rng(seed), []
    for sequence in range(n_sequences):
        item, moment = random.integers(n_items), 1_700_000_000 + random.integers(10**6)
        for _ in range(random.integers(4, longest)):
            rows.append((f"s{sequence}", f"i{item}", moment))
            item = (item + random.choice([1, 2, 3, 17], p=[0.6, 0.2, 0.1, 0.1])) % n_items
            moment += random.integers(60, 6000)
    return pd.DataFrame(rows, columns=["session_id", "item_id", "timestamp"])


def baskets(n_users=120, n_items=60, seed=0):
    """Shoppers who come back every few days, mostly for their own favourites. A visit's rows share one time."""
    random, rows = np.random.default_rng(seed), []
    for user in range(n_users):
        chances = np.full(n_items, 0.2 / n_items)
        chances[(random.integers(n_items) + np.arange(6)) % n_items] += 0.8 / 6
        moment = 1_700_000_000 + random.integers(10**6)
        for _ in range(random.integers(3, 8)):
            for item in random.choice(n_items, random.integers(1, 6), replace=False, p=chances):
                event = "purchase" if random.random() < 0.6 else "view"
                rows.append((f"u{user}", f"i{item}", moment, event, random.integers(1, 5)))
            moment += random.integers(86_400, 10 * 86_400)
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "event", "quantity"])


def shrunk(options):
    """The same config with every size small."""
    if isinstance(options, dict):
        return {name: shrunk(value) for name, value in options.items()}
    if not isinstance(options, Options):
        return options
    values = shrunk(dict(options))
    values |= {name: min(values[name], most) for name, most in SMALL.items() if values.get(name)}
    return options.model_copy(update=values | ({"epochs": min(values["epochs"], 2)} if values.get("epochs") else {}))


def context_in(folder, split="last", repeats=False, seed=0, devices=None):
    protocol = RunProtocol(split=split, metric=Metric("ndcg", 10), repeats=repeats, seed=seed)
    job = Job(folder, protocol, Monitor(folder / "logs", quiet=True), Store(folder / "stages"), WorkerPool(devices))
    return FitContext.of(job)


def command(*words, status=0, **options):
    """Runs the command line in a process of its own."""
    done = subprocess.run([*CLI, *map(str, words)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def wait_for(condition, seconds=180):
    deadline = time.time() + seconds
    while not (result := condition()):
        assert time.time() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def news(n_sessions=1500, seed=0):
    """Readers of articles that are out for a day or two. Most go on to one of the two that came out next."""
    random, rows = np.random.default_rng(seed), []
    for session in range(n_sessions):
        moment = int(random.integers(20 * 86_400))
        newest = 8 + moment // 20_000
        article = newest - random.integers(8)
        for _ in range(random.integers(2, 6)):
            rows.append((f"s{session}", f"a{article}", 1_700_000_000 + moment))
            article = newest - (newest - article - random.choice([1, 2, 5], p=[0.6, 0.3, 0.1])) % 8
            moment += int(random.integers(30, 600))
    frame = pd.DataFrame(rows, columns=["session_id", "item_id", "timestamp"])
    return frame.sort_values("timestamp", kind="stable", ignore_index=True)
