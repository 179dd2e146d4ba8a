"""A table of each item's nearest items, summed over a weighted history."""

from typing import NamedTuple

import numpy as np

from datamodules.events import Events
from datamodules.utils.arrays import offsets_of
from datamodules.utils.search import bound_of_lowest, count_up_to
from datamodules.utils.threads import in_threads, kernel


class Neighbours(NamedTuple):
    """Item `i` owns the `sizes[i]` entries from `starts[i]`, in no order. Weights are positive."""

    starts: np.ndarray
    sizes: np.ndarray
    items: np.ndarray
    weights: np.ndarray

    @classmethod
    def with_room(cls, room: np.ndarray) -> "Neighbours":
        """An empty table that can take so many neighbours of each item."""
        starts = offsets_of(room)
        return cls(starts, np.zeros(len(room), np.int32), np.zeros(starts[-1], np.int32), np.zeros(starts[-1], "f4"))

    def strongest(self, limit: int) -> "Neighbours":
        table = Neighbours.with_room(self.sizes.clip(max=limit))
        in_threads(lambda start, stop: _prune(self, start, stop, table), len(self.sizes), 1024)
        return table

    def widest_reach(self, history: Events) -> int:
        """Columns enough for the neighbours of any of these histories, and one to spare."""
        most = np.diff(offsets_of(self.sizes[history.items])[history.offsets]).max(initial=0)
        return min(int(most), len(self.sizes)) + 1

    def reach(self, history: Events, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every neighbour of each history, with its weighted sum. Rows are padded with the item -1."""
        shape = (history.n_sequences, self.widest_reach(history))
        items, sums = np.empty(shape, np.int32), np.empty(shape, np.float32)
        _reach(self, history.offsets, history.items, weights.astype(np.float32), items, sums)
        return items, sums

    def sums(self, history: Events, weights: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """The weighted sum for each of a history's candidates."""
        sums, weights = np.empty(candidates.shape, np.float32), weights.astype(np.float32)
        in_threads(
            lambda a, b: _sums(self, history.offsets[a : b + 1], history.items, weights, candidates[a:b], sums[a:b]),
            len(candidates),
        )
        return sums


@kernel
def keep_strongest(items: np.ndarray, weights: np.ndarray, table: Neighbours, row: int) -> None:
    """Fills a row of the table with the strongest positive entries that fit. The earlier of equals stays."""
    start = table.starts[row]
    room = table.starts[row + 1] - start
    keys = -weights.view(np.int32)  # positive floats order as their bits do, so the strongest has the lowest key
    bound = np.int32(-1)
    ties = room
    if 0 < room < len(keys):
        bound = np.int32(min(bound, bound_of_lowest(keys, room)))
        ties = room - count_up_to(keys, np.int32(bound - 1))
    kept_items = table.items[start : start + room]
    kept_weights = table.weights[start : start + room]
    size = 0
    for place in range(len(keys)):
        if size == room:
            break
        kept_items[size] = items[place]
        kept_weights[size] = weights[place]
        tied = (keys[place] == bound) & (ties > 0)
        ties -= tied
        size += (keys[place] < bound) | tied
    table.sizes[row] = size


@kernel
def row_of(table: Neighbours, item: int) -> tuple[np.ndarray, np.ndarray]:
    start = table.starts[item]
    return table.items[start : start + table.sizes[item]], table.weights[start : start + table.sizes[item]]


@kernel
def add_row(
    items: np.ndarray, weights: np.ndarray, factor: float, totals: np.ndarray, touched: np.ndarray, size: int
) -> int:
    """Adds to a dense row of totals, and lists in `touched` the items that it reaches first. Returns their number."""
    for place in range(len(items)):
        item = np.uint32(items[place])  # unsigned, to spare the check for an index from the end
        before = totals[item]
        totals[item] = after = before + factor * weights[place]
        touched[np.uint64(size)] = item
        size += (before == 0) & (after > 0)
    return size


@kernel
def _prune(table: Neighbours, start: int, stop: int, pruned: Neighbours) -> None:
    for item in range(start, stop):
        keep_strongest(*row_of(table, item), pruned, item)


@kernel
def _gather(
    table: Neighbours, history: np.ndarray, weights: np.ndarray, totals: np.ndarray, touched: np.ndarray
) -> int:
    size = 0
    for place in range(len(history)):
        size = add_row(*row_of(table, history[place]), weights[place], totals, touched, size)
    return size


@kernel
def _reach(
    table: Neighbours,
    offsets: np.ndarray,
    history: np.ndarray,
    weights: np.ndarray,
    items: np.ndarray,
    sums: np.ndarray,
) -> None:
    totals = np.zeros(len(table.sizes), np.float32)
    for query in range(len(items)):
        own = slice(offsets[query], offsets[query + 1])
        size = _gather(table, history[own], weights[own], totals, items[query])
        items[query, size:], sums[query, size:] = -1, -np.inf
        for place in range(size):
            item = np.uint32(items[query, place])
            sums[query, place], totals[item] = totals[item], 0


@kernel
def _sums(
    table: Neighbours,
    offsets: np.ndarray,
    history: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    sums: np.ndarray,
) -> None:
    totals, touched = np.zeros(len(table.sizes), np.float32), np.empty(len(table.sizes) + 1, np.int32)
    for query in range(len(candidates)):
        own = slice(offsets[query], offsets[query + 1])
        size = _gather(table, history[own], weights[own], totals, touched)
        for column in range(candidates.shape[1]):
            sums[query, column] = totals[candidates[query, column]]
        for place in range(size):
            totals[touched[place]] = 0
