"""The events of a history whose item is one of its candidates, and sums over them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from datamodules.events import Events
from datamodules.utils.threads import kernel
from ranking.retrievers.second_order import mark


@dataclass(frozen=True, eq=False)
class Matches:
    """Each method takes a value for every event of the histories, and gives one for every candidate."""

    rows: np.ndarray
    """Of the histories, oldest first."""
    cells: np.ndarray
    """The flat index of each one's candidate."""
    shape: tuple[int, ...]

    @classmethod
    def of(cls, history: Events, candidates: np.ndarray) -> Self:
        cells = _cells_of(history.offsets, history.items, candidates, history.n_items)
        rows = np.flatnonzero(cells >= 0)
        return cls(rows, cells[rows], candidates.shape)

    def where(self, mask: np.ndarray) -> "Matches":
        """Only those within a mask of the histories' events."""
        keep = mask[self.rows]
        return Matches(self.rows[keep], self.cells[keep], self.shape)

    def count(self) -> np.ndarray:
        return self._shaped(np.bincount(self.cells, minlength=np.prod(self.shape)))

    def sum(self, values: np.ndarray) -> np.ndarray:
        return self._shaped(np.bincount(self.cells, values[self.rows], np.prod(self.shape)))

    def least(self, values: np.ndarray) -> np.ndarray:
        """NaN for a candidate that its history lacks."""
        found = np.full(np.prod(self.shape), np.nan, np.float32)
        np.fmin.at(found, self.cells, values[self.rows].astype(np.float32))
        return self._shaped(found)

    def greatest(self, values: np.ndarray) -> np.ndarray:
        return -self.least(-values)

    def _shaped(self, by_cell: np.ndarray) -> np.ndarray:
        return by_cell.astype(np.float32, copy=False).reshape(self.shape)


@kernel
def _cells_of(offsets: np.ndarray, history: np.ndarray, candidates: np.ndarray, n_items: int) -> np.ndarray:
    """For each event of the histories, the flat index of the candidate with its item, or -1."""
    cells = np.empty(len(history), np.int64)
    columns = np.full(n_items, -1, np.int32)
    for query in range(len(candidates)):
        mark(columns, candidates[query], True)
        for row in range(offsets[query], offsets[query + 1]):
            column = columns[history[row]]
            cells[row] = query * candidates.shape[1] + column if column >= 0 else -1
        mark(columns, candidates[query], False)
    return cells
