"""What the log's side columns say of a candidate, beside their values at the last event and the coming one."""

from typing import NamedTuple, Self

import numpy as np

from datamodules.events import Arrays, Events
from datamodules.vocabulary import UNKNOWN, positions_in
from ranking.archive import Archive
from ranking.features.registry import Batch, feature


class Shares(NamedTuple):
    """For each value of a categorical column, the share of each item's events that have it."""

    values: np.ndarray
    pairs: np.ndarray
    shares: np.ndarray
    n_items: int

    @classmethod
    def of(cls, events: Events, name: str) -> Self:
        values, codes = np.unique(events.columns[name], return_inverse=True)
        pairs, counts = np.unique(codes * events.n_items + events.items, return_counts=True)
        return cls(values, pairs, counts / events.counts[pairs % events.n_items], events.n_items)

    def compare(self, items: np.ndarray, values: np.ndarray) -> np.ndarray:
        found = positions_in(self.pairs, positions_in(self.values, values)[:, None] * np.int64(self.n_items) + items)
        return np.where(found == UNKNOWN, 0, self.shares[found])


class Means(NamedTuple):
    """Each item's mean in a numeric column."""

    means: np.ndarray

    @classmethod
    def of(cls, events: Events, name: str) -> Self:
        given = events.where(np.isfinite(events.columns[name]))
        sums = np.bincount(given.items, given.columns[name], events.n_items)
        return cls(sums / np.where(given.counts, given.counts, np.nan))

    def compare(self, items: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self.means[items] - values[:, None]


PROFILES: dict[str, type[Shares | Means]] = {"categorical": Shares, "numeric": Means}


@feature()
def side_columns(batch: Batch) -> Arrays:
    history, columns = batch.history, {}
    for name, profile in batch.archive.derive(_profiles).items():
        if name in history.columns:
            columns[f"{name}_last"] = profile.compare(batch.items, history.columns[name][history.offsets[1:] - 1])
        if name in batch.queries.coming:
            columns[f"{name}_coming"] = profile.compare(batch.items, batch.queries.coming[name])
    return columns


def _profiles(archive: Archive) -> dict[str, Shares | Means]:
    events = archive.events
    return {
        name: PROFILES[column.kind].of(events, name)
        for name, column in events.schema.columns.items()
        if column.kind in PROFILES and name in events.columns
    }
