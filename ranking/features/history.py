"""The query's own history, its timing, and how a candidate compares with it."""

import numpy as np

from datamodules.events import Arrays
from ranking.features.registry import Batch, feature

DECAY = 0.8


@feature()
def repeats(batch: Batch) -> Arrays:
    """How often and how lately the history holds the candidate, and the share of the history that is repeats."""
    history = batch.history
    distinct_pairs = np.unique(history.owners * history.n_items + history.items)  # of a sequence and an item
    n_distinct = np.bincount(distinct_pairs // history.n_items)
    return {
        "count": batch.matches.count(),
        "recent": batch.matches.sum(DECAY**batch.ages),
        "age": batch.matches.least(batch.ages),
        "habit": 1 - n_distinct / history.lengths,
    }


@feature()
def taste(batch: Batch) -> Arrays:
    """How the candidate's popularity compares with that of the history's items."""
    history = batch.history
    log_counts = np.log1p(batch.history_counts, dtype=np.float32)
    starts = history.first_rows
    is_last = batch.ages == 0
    summaries = {
        "mean": np.add.reduceat(log_counts, starts) / history.lengths.astype(np.float32),
        "max": np.maximum.reduceat(log_counts, starts),
        "min": np.minimum.reduceat(log_counts, starts),
        "last": np.add.reduceat(log_counts * is_last, starts) / history.count_each(is_last).astype(np.float32),
    }
    candidate = np.log1p(batch.counts, dtype=np.float32)
    columns = {f"over_{name}": candidate - values[:, None] for name, values in summaries.items()}
    return columns | {"length": history.lengths, "last": summaries["last"]}


@feature(times=True)
def timing(batch: Batch) -> Arrays:
    """The time since the candidate's first and latest event, and the pauses in the history."""
    timeline = batch.archive.timeline
    history = batch.history
    seen = batch.archive.counts_before(batch.items, batch.now)
    # The places of each candidate's latest and first event before the query. Both are -1 if it has none.
    latest = seen - 1
    first = np.minimum(latest, 0)
    columns = {
        "item_idle": -timeline.nth(batch.items, latest, batch.now),
        "item_age": -timeline.nth(batch.items, first, batch.now),
    }
    if batch.timed:
        second_last_rows = np.maximum(history.last_rows - history.count_each(batch.ages == 0), history.first_rows)
        previous = history.times[second_last_rows]
        # No later than now, or every item would seem older as the run ages.
        last_times = batch.last_times if batch.archive.as_in_0_2 else np.minimum(batch.last_times, batch.now)
        columns |= {
            "pause": batch.pauses,
            "previous_pause": np.where(batch.n_steps > 1, batch.last_times - previous, np.nan),
            "span": batch.last_times - history.times[history.first_rows],
            "debut": np.abs(timeline.nth(batch.items, first, last_times)),
        }
    return columns
