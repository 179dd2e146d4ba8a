"""What the events' types, weights and targets say of a candidate."""

import numpy as np

from datamodules.events import Arrays, Events
from datamodules.kinds import kinds_of
from datamodules.options import IS_TARGET, TYPE, WEIGHT
from datamodules.utils import disk
from datamodules.utils.hashing import keys_of
from ranking.features.archive import Archive
from ranking.features.item_means import ItemMeans
from ranking.features.registry import Batch, feature

MOST_TYPES = 8
"""So many of the commonest types get columns of their own."""


@feature()
def event_types(batch: Batch) -> Arrays:
    """For the targets and for each type: the candidate's share of such events, and its own in the history."""
    history = batch.history
    columns: dict[str, np.ndarray] = {}
    for name, (column, value, shares) in batch.archive.derive(_groups).items():
        share = shares.of_candidates(batch)
        columns |= {f"{name}_share": share, f"{name}_total": share * batch.counts}
        if column in history.columns:
            is_member = history.columns[column] == value
            own = batch.matches.where(is_member)
            columns |= {
                f"{name}_count": own.count(),
                f"{name}_age": own.least(batch.ages),
                f"{name}_habit": history.count_each(is_member) / history.lengths,
            }
    if columns:
        kinds = kinds_of(history, batch.archive.events.schema.types)
        columns["last"] = kinds[history.last_rows]
    return columns


@feature()
def weights(batch: Batch) -> Arrays:
    """The candidate's mean weight, and its weight in the history."""
    if WEIGHT not in batch.archive.events.columns:
        return {}
    history = batch.history
    mean = batch.archive.derive(_mean_weights).of_candidates(batch)
    columns = {"mean": mean, "total": mean * batch.counts}
    if WEIGHT in history.columns:
        own = batch.matches.sum(history.weights)
        whole = np.add.reduceat(history.weights, history.first_rows).clip(min=1e-12)
        columns |= {"own": own, "own_share": own / whole[:, None], "own_mean": whole / history.lengths}
    return columns


def _groups(archive: Archive) -> dict[str, tuple[str, int, ItemMeans]]:
    """By name: the column and the value that mark a group of events, and each item's share of them."""
    events = archive.events
    marks = {f"type_{name}": (TYPE, key) for name, key in _commonest_types(events).items()}
    if IS_TARGET in events.columns:
        marks["target"] = (IS_TARGET, True)
    return {
        name: (column, value, ItemMeans.of(archive, _equal(events.columns[column], value)))
        for name, (column, value) in marks.items()
    }


def _commonest_types(events: Events) -> dict[str, int]:
    keys = dict(zip(events.schema.types, keys_of(list(events.schema.types)).tolist(), strict=True))
    commonest = sorted(keys, key=lambda name: -np.count_nonzero(_equal(events.columns[TYPE], keys[name])))
    return {name: keys[name] for name in commonest[:MOST_TYPES]}


def _equal(values: np.ndarray, value: int) -> np.ndarray:
    return disk.piecewise(lambda piece: piece == value, values)


def _mean_weights(archive: Archive) -> ItemMeans:
    return ItemMeans.of(archive, archive.events.weights)
