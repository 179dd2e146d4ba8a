"""What the live counts say of a candidate, and how much older than them the other sources are."""

import numpy as np

from datamodules.events import Arrays
from ranking.features.registry import Batch, feature
from ranking.retrievers.fading import predecessors, successors
from ranking.retrievers.recent import RecentPairs, Trending, pairs_of

WINDOWS = (0.25, 1, 4, 16)
"""In half-lives of the source."""
ANCHORS = 2
LOOKUPS = {"quick": (successors, 0.25), "slow": (successors, 8), "backward": (predecessors, 2)}
"""Which pairs of the newest items are read, and their half-life relative to the source's."""


@feature(times=True)
def live(batch: Batch) -> Arrays:
    """Columns from each source that is a `trending` or a `recent_pairs`, at scales around the one that it learned."""
    columns: dict[str, np.ndarray] = {}
    for name, model in batch.sources.items():
        if isinstance(model, Trending | RecentPairs):
            own = _popularity(batch, model) if isinstance(model, Trending) else _pairs(batch, model)
            columns |= {f"{name}_{column}": values for column, values in own.items()}
    return columns


def _popularity(batch: Batch, model: Trending) -> Arrays:
    live = model.live_for(batch.queries)
    lengths = (np.array(WINDOWS) * model.half_life).clip(max=2**61).astype(np.int64)
    since = live.now[:, None] - lengths
    numbers = np.arange(len(batch.queries))[:, None]
    counts = live.counts(batch.items, numbers, since.T[..., None])
    shares = counts / (live.totals(since).T[..., None] + 1)
    ages, idle_times = live.lifetimes(batch.items)
    columns = {f"share_{window}": own for window, own in zip(WINDOWS, shares, strict=True)}
    columns |= {
        "rise": (shares[0] + shares[1]) / np.where(counts[-1], shares[-2] + shares[-1], np.nan),
        "age": ages,
        "idle": idle_times,
        "fit_age": live.now - model.past.times.max(initial=0),
    }
    history = batch.history
    last_age, _ = live.lifetimes(history.items[history.last_rows, None])
    columns |= {"last_age": last_age[:, 0], "age_gap": np.abs(ages - last_age)}
    if batch.timed:
        columns["lag"] = batch.last_times - live.now
    return columns


def _pairs(batch: Batch, model: RecentPairs) -> Arrays:
    live = model.live_for(batch.queries)
    anchors = batch.history.newest(ANCHORS)
    columns = {}
    for name, (read, scale) in LOOKUPS.items():
        term = pairs_of(anchors, live, read, scale * model.half_life, decay=0.25)
        columns[name] = term.sums(batch.items)
        columns[f"{name}_rarity"] = term.weights[anchors.last_rows]  # the inverse of the last item's faded pairs
    return columns
