"""Synthetic click logs of any shape. No default was chosen on them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

MAX_QUERIES, MAX_QUERY_EVENTS = 2000, 200_000
NEIGHBOURHOOD, POPULAR_SHARE, SPAN = 200, 0.2, 14 * 86_400


class Shape(NamedTuple):
    events: int
    items: int
    length: float
    """Of a sequence, on average."""

    def __str__(self) -> str:
        return f"{self.events:,} events, {self.items:,} items, sequences of about {self.length:,g}"

    @property
    def queries(self) -> int:
        return int(min(MAX_QUERIES, min(self.events, MAX_QUERY_EVENTS) / self.length))


def clicks(shape: Shape, sequences: int, first_id: int) -> pa.Table:
    """In order of time. Each sequence has a neighbourhood of items, and some clicks go to popular ones."""
    random, size = np.random.default_rng(first_id), round(sequences * shape.length)
    activity = random.lognormal(sigma=0.5, size=sequences)
    owners = random.choice(sequences, size, p=activity / activity.sum())
    near = random.integers(0, shape.items, sequences)[owners] + random.integers(0, NEIGHBOURHOOD, size)
    popular = (shape.items * random.random(size) ** 4).astype(int)
    items = np.where(random.random(size) < POPULAR_SHARE, popular, near % shape.items)
    if not first_id:  # the catalogue is as large as is said
        items[random.permutation(size)[: shape.items]] = np.arange(shape.items)
    times = 1_700_000_000 + np.sort(random.integers(0, SPAN, size))
    return pa.table({"user_id": owners + first_id, "item_id": items, "timestamp": times})


def write_logs(shape: Shape, folder: Path) -> None:
    """`log.csv` to learn from, and `queries.csv`, of other sequences, with their last items in `truth.csv`."""
    sequences = round(shape.events / shape.length)
    queries = clicks(shape, shape.queries, first_id=sequences)
    truth = queries.group_by("user_id", use_threads=False).aggregate([("item_id", "last")])
    folder.mkdir()
    csv.write_csv(clicks(shape, sequences, first_id=0), folder / "log.csv")
    csv.write_csv(queries, folder / "queries.csv")
    csv.write_csv(truth.rename_columns({"item_id_last": "item_id"}), folder / "truth.csv")
