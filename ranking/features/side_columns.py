"""What the log's side columns say of a candidate, beside their values at the last event and the coming one."""

from typing import NamedTuple, Self

import numpy as np

from datamodules.events import Arrays
from datamodules.utils import disk
from datamodules.utils.arrays import positions_in
from datamodules.utils.distinct import numbered
from ranking.features.archive import Archive, Timeline
from ranking.features.item_means import ItemMeans
from ranking.features.registry import Batch, feature


class Shares(NamedTuple):
    """For a value of a categorical column, the share of an item's events that have it."""

    values: np.ndarray
    pairs: np.ndarray
    """Each `value's place * number of items + item` that occurs."""
    timeline: Timeline
    """By a pair's place."""

    @classmethod
    def of(cls, archive: Archive, name: str) -> Self:
        events = archive.events
        values, codes = numbered(events.columns[name])
        pairs, places = numbered(disk.piecewise(lambda code, item: code * events.n_items + item, codes, events.items))
        return cls(values, pairs, Timeline.of(places, events.times, len(pairs)))

    def compare(self, batch: Batch, values: np.ndarray) -> np.ndarray:
        """The share of each candidate's events that have its query's value."""
        codes = positions_in(self.values, values)[:, None]
        pairs = codes * np.int64(batch.archive.events.n_items) + batch.items
        places = positions_in(self.pairs, pairs)
        return self.timeline.before(places, batch.counted_until) / batch.counts.clip(min=1)


class Means(NamedTuple):
    """Each item's mean in a numeric column."""

    means: ItemMeans

    @classmethod
    def of(cls, archive: Archive, name: str) -> Self:
        return cls(ItemMeans.of(archive, archive.events.columns[name]))

    def compare(self, batch: Batch, values: np.ndarray) -> np.ndarray:
        """Each candidate's mean, minus its query's value."""
        return self.means.of_candidates(batch) - values[:, None]


PROFILES: dict[str, type[Shares | Means]] = {"categorical": Shares, "numeric": Means}


@feature()
def side_columns(batch: Batch) -> Arrays:
    """How well each candidate fits the side columns of the history's last event, and those of the coming one."""
    history = batch.history
    columns = {}
    for name, profile in batch.archive.derive(_profiles).items():
        if name in history.columns:
            columns[f"{name}_last"] = profile.compare(batch, history.columns[name][history.last_rows])
        if name in batch.queries.coming:
            columns[f"{name}_coming"] = profile.compare(batch, batch.queries.coming[name])
    return columns


def _profiles(archive: Archive) -> dict[str, Shares | Means]:
    events = archive.events
    return {
        name: PROFILES[column.kind].of(archive, name)
        for name, column in events.schema.columns.items()
        if column.kind in PROFILES and name in events.columns
    }
