"""The events of a log by item: the index that counting goes through."""

from typing import NamedTuple

import numpy as np

from datamodules.events import Events
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of
from datamodules.utils.threads import kernel


class Occurrences(NamedTuple):
    """An index of a log's events by item, with the log's own arrays beside it.

    Item `i` has its events at the log's rows `rows[starts[i]:starts[i + 1]]`.
    """

    starts: np.ndarray
    rows: np.ndarray
    owners: np.ndarray
    """The sequence of each entry of `rows`."""
    offsets: np.ndarray
    items: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, events: Events) -> "Occurrences":
        """Each item's events stand in the log's order."""
        starts = offsets_of(events.counts)
        dtype = np.int32 if len(events) < 2**31 else np.int64
        rows = disk.zeros(len(events), dtype)
        owners = disk.zeros(len(events), dtype)
        index = cls(starts, rows, owners, events.offsets, events.items, events.times)
        next_free = starts.copy()
        for piece in disk.whole_sequences(events.offsets):
            log_rows = np.arange(events.offsets[piece.start], events.offsets[piece.stop])
            _enter(index, log_rows, piece.start + events.view(piece).owners, next_free)
        return index

    def sequence_counts(self) -> np.ndarray:
        """The number of distinct sequences that hold each item."""
        return _count_sequences(self.offsets, self.items, len(self.starts) - 1)


@kernel
def _enter(index: Occurrences, rows: np.ndarray, owners: np.ndarray, next_free: np.ndarray) -> None:
    """Enters each row at the next free place of its item: a stable counting sort."""
    for place, row in enumerate(rows):
        item = index.items[row]
        index.rows[next_free[item]] = row
        index.owners[next_free[item]] = owners[place]
        next_free[item] += 1


@kernel
def _count_sequences(offsets: np.ndarray, items: np.ndarray, n_items: int) -> np.ndarray:
    counts = np.zeros(n_items, np.int64)
    seen_in = np.full(n_items, -1)
    for sequence in range(len(offsets) - 1):
        for item in items[offsets[sequence] : offsets[sequence + 1]]:
            counts[item] += seen_in[item] != sequence
            seen_in[item] = sequence
    return counts
