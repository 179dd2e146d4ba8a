"""The query's own history, its timing, and how a candidate compares with it."""

import numpy as np

from datamodules.events import Arrays
from datamodules.options import TIME
from datamodules.utils.threads import kernel
from ranking.features.registry import Batch, feature
from ranking.retrievers.second_order import mark

DECAY = 0.8


@feature()
def repeats(batch: Batch) -> Arrays:
    """Whether, how often and how lately the history holds the candidate."""
    history = batch.history
    found = np.zeros((3, *batch.items.shape), np.float32)
    _find_repeats(history.offsets, history.items, batch.items, batch.archive.events.n_items, found)
    distinct = np.bincount(np.unique(history.owners * history.n_items + history.items) // history.n_items)
    columns = {"count": found[0], "recent": found[1], "age": np.where(found[0] > 0, found[2], np.float32(np.nan))}
    return columns | {"habit": 1 - distinct / history.lengths}


@feature()
def taste(batch: Batch) -> Arrays:
    """The candidate's count against those of the history's items."""
    history = batch.history
    own, starts = np.log1p(batch.history_counts, dtype=np.float32), history.first_rows
    summaries = {
        "mean": np.add.reduceat(own, starts) / history.lengths.astype(np.float32),
        "max": np.maximum.reduceat(own, starts),
        "min": np.minimum.reduceat(own, starts),
        "last": own[history.last_rows],
    }
    candidate = np.log1p(batch.counts, dtype=np.float32)
    columns = {f"over_{name}": candidate - values[:, None] for name, values in summaries.items()}
    return columns | {"length": history.lengths, "last": summaries["last"]}


@feature(times=True)
def timing(batch: Batch) -> Arrays:
    """The time since the candidate's first and latest event, and the pauses in the history."""
    timeline, history = batch.archive.timeline, batch.history
    seen = batch.archive.counts_before(batch.items, batch.now)
    columns = {
        "item_idle": -timeline.nth(batch.items, seen - 1, batch.now),
        "item_age": -timeline.nth(batch.items, np.minimum(seen - 1, 0), batch.now),
    }
    if batch.timed:
        previous = history.times[np.maximum(history.offsets[1:] - 2, history.first_rows)]
        # No later than now, or every item would seem older as the run ages.
        last_times = batch.last_times if batch.archive.as_in_0_2 else np.minimum(batch.last_times, batch.now)
        columns |= {
            "pause": (batch.queries.coming.get(TIME, batch.now) - batch.last_times).clip(min=0),
            "previous_pause": np.where(history.lengths > 1, batch.last_times - previous, np.nan),
            "span": batch.last_times - history.times[history.first_rows],
            "debut": np.abs(timeline.nth(batch.items, np.minimum(seen - 1, 0), last_times)),
        }
    return columns


@kernel
def _find_repeats(
    offsets: np.ndarray, history: np.ndarray, candidates: np.ndarray, n_items: int, found: np.ndarray
) -> None:
    columns = np.full(n_items, -1, np.int32)
    for query in range(len(candidates)):
        mark(columns, candidates[query], True)
        for row in range(offsets[query], offsets[query + 1]):
            column, age = columns[history[row]], offsets[query + 1] - 1 - row
            if column >= 0:
                found[0, query, column] += 1
                found[1, query, column] += DECAY**age
                found[2, query, column] = age
        mark(columns, candidates[query], False)
