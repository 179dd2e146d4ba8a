"""An item's mean of a value that its events have, up to each query's time."""

from typing import NamedTuple, Self

import numpy as np

from datamodules.utils import disk
from ranking.features.archive import Archive
from ranking.features.registry import Batch


class ItemMeans(NamedTuple):
    """Running totals along each item's events."""

    sums: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, archive: Archive, values: np.ndarray) -> Self:
        """`values` has one for each of the archive's events, or NaN."""
        rows = archive.occurrences.rows
        sums = disk.zeros(len(rows) + 1, np.float64)
        sizes = disk.zeros(len(rows) + 1, np.int64)
        for piece in disk.pieces(len(rows)):
            own = values[rows[piece]]
            given = np.isfinite(own)
            sums[1:][piece] = np.where(given, own, 0)
            sizes[1:][piece] = given
        return cls(np.cumsum(sums, out=sums), np.cumsum(sizes, out=sizes))

    def of_candidates(self, batch: Batch) -> np.ndarray:
        """Each candidate's mean, or NaN if it has no value yet."""
        starts = batch.archive.occurrences.starts[:-1][batch.items]
        stops = starts + batch.counts
        sizes = self.sizes[stops] - self.sizes[starts]
        return (self.sums[stops] - self.sums[starts]) / np.where(sizes, sizes, np.nan)
