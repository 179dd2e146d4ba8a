"""Windows of steps packed side by side into rows, so that padding costs next to nothing."""

from typing import NamedTuple, Self

import numpy as np

from datamodules.utils.arrays import Selection, spans
from datamodules.utils.threads import kernel

PADDING = -1


class Windows(NamedTuple):
    """Runs of consecutive steps, each within one sequence."""

    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def tiling(cls, starts: np.ndarray, stops: np.ndarray, limit: int) -> Self:
        """Every range cut into windows from its end, so that the newest steps have the fullest context."""
        n_windows = -((starts - stops) // limit)  # the range's length over the limit, rounded up
        # A range's nth window ends n * limit before the range does.
        ends = np.repeat(stops, n_windows) - spans(np.zeros_like(n_windows), n_windows) * limit
        firsts = np.maximum(ends - limit, np.repeat(starts, n_windows))
        return cls(firsts, ends - firsts)

    def take(self, rows: np.ndarray) -> "Windows":
        return Windows(self.starts[rows], self.lengths[rows])


class PackedRows(NamedTuple):
    """Windows laid out in rows, as two arrays of rows x slots."""

    steps: np.ndarray
    """The step in each slot, or PADDING."""
    positions: np.ndarray
    """The slot's place in its window. A slot of padding is a window of its own."""

    def take(self, rows: Selection) -> "PackedRows":
        return PackedRows(self.steps[rows], self.positions[rows])


class Packing(NamedTuple):
    """Where each window lies, as the flat index of its first slot."""

    places: np.ndarray
    n_rows: int
    width: int

    @classmethod
    def of(cls, lengths: np.ndarray, width: int | None = None) -> Self:
        """Packs windows of these lengths, longest first, into rows of `width` or else of the longest window."""
        width = width or int(lengths.max())
        places = _best_fit(lengths, np.argsort(-lengths, kind="stable"), width)
        n_rows = int(places.max()) // width + 1
        return cls(places, n_rows, width)

    def fill(self, windows: Windows) -> PackedRows:
        """Lays out windows that have the lengths which were packed."""
        slots = spans(self.places, windows.lengths)
        within = slots - np.repeat(self.places, windows.lengths)
        steps = np.full(self.n_rows * self.width, PADDING)
        positions = np.zeros(self.n_rows * self.width, np.int32)
        steps[slots] = np.repeat(windows.starts, windows.lengths) + within
        positions[slots] = within
        return PackedRows(steps.reshape(-1, self.width), positions.reshape(-1, self.width))


@kernel
def _best_fit(lengths: np.ndarray, order: np.ndarray, width: int) -> np.ndarray:
    """Puts each window into the fullest row that has room for it. Rows with equal room form a linked stack."""
    places = np.empty(len(lengths), np.int64)
    top = np.full(width + 1, -1)  # by free room: the row on top of that stack, or -1
    below = np.empty(len(lengths), np.int64)  # by row: the next row of its stack
    n_rows = 0
    for window in order:
        room = lengths[window]
        while room < width and top[room] < 0:
            room += 1
        if room == width:
            row = n_rows
            n_rows += 1
        else:
            row = top[room]
            top[room] = below[row]
        places[window] = (row + 1) * width - room
        room -= lengths[window]
        below[row] = top[room]
        top[room] = row
    return places
