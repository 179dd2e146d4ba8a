"""A table of each item's nearest items, summed over a weighted history."""

from typing import NamedTuple

import numpy as np

from datamodules.events import Events
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of
from datamodules.utils.search import bound_of_lowest, count_up_to
from datamodules.utils.threads import in_threads, kernel


class Neighbours(NamedTuple):
    """Each item's neighbours and their positive weights.

    Item `i` owns the `sizes[i]` entries from `starts[i]`, in no order.
    """

    starts: np.ndarray
    """int64, with one more entry than there are items."""
    sizes: np.ndarray
    items: np.ndarray
    """int32 item codes."""
    weights: np.ndarray
    """float32."""

    @classmethod
    def from_pairs(cls, rows: np.ndarray, items: np.ndarray, weights: np.ndarray, n_items: int) -> "Neighbours":
        """The plain way to a table: `items[i]` is a neighbour of `rows[i]`, and the weights of equal pairs add up.

        It holds every pair in memory. `transitions.py` fills a table row by row instead, for logs with too many.
        """
        from scipy.sparse import csr_array

        matrix = csr_array((weights.astype(np.float32), (rows, items)), shape=(n_items, n_items))
        starts = matrix.indptr.astype(np.int64)
        return cls(starts, np.diff(starts).astype(np.int32), matrix.indices.astype(np.int32), matrix.data)

    @classmethod
    def with_room(cls, room: np.ndarray) -> "Neighbours":
        """An empty table that can take so many neighbours of each item."""
        starts = offsets_of(room)
        sizes = np.zeros(len(room), np.int32)
        items = disk.zeros(int(starts[-1]), np.int32)
        weights = disk.zeros(int(starts[-1]), np.float32)
        return cls(starts, sizes, items, weights)

    def strongest(self, limit: int) -> "Neighbours":
        """A table with only the `limit` strongest neighbours of each item."""
        table = Neighbours.with_room(self.sizes.clip(max=limit))
        in_threads(lambda start, stop: _prune(self, start, stop, table), len(self.sizes), 1024)
        return table

    def widest_reach(self, history: Events) -> int:
        """Columns enough for the neighbours of any of these histories, and one to spare."""
        running_sizes = offsets_of(self.sizes[history.items])
        most = np.diff(running_sizes[history.offsets]).max(initial=0)
        return min(int(most), self._n_items(history)) + 1

    def reach(self, history: Events, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every neighbour of each history, with its weighted sum. Rows are padded with the item -1."""
        shape = (history.n_sequences, self.widest_reach(history))
        items = np.empty(shape, np.int32)
        sums = np.empty(shape, np.float32)
        _reach(self, self._n_items(history), history.offsets, history.items, weights.astype(np.float32), items, sums)
        return items, sums

    def sums(self, history: Events, weights: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """The weighted sum for each of a history's candidates."""
        sums = np.empty(candidates.shape, np.float32)
        weights = weights.astype(np.float32)

        def fill(start: int, stop: int) -> None:
            offsets = history.offsets[start : stop + 1]
            _sums(
                self, self._n_items(history), offsets, history.items, weights, candidates[start:stop], sums[start:stop]
            )

        in_threads(fill, len(candidates))
        return sums

    def _n_items(self, history: Events) -> int:
        """The rows need not be items, as in a table that is made for some queries."""
        return max(len(self.sizes), history.n_items)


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
    """An item's neighbours and their weights."""
    start = table.starts[item]
    stop = start + table.sizes[item]
    return table.items[start:stop], table.weights[start:stop]


@kernel
def add_row(
    items: np.ndarray, weights: np.ndarray, factor: float, totals: np.ndarray, touched: np.ndarray, size: int
) -> int:
    """Adds `factor * weights` to the items' `totals`.

    An item whose total was 0 is appended to `touched`, which holds `size` items so far. Returns its new size.
    """
    for place in range(len(items)):
        item = np.uint32(items[place])  # unsigned, to spare the check for an index from the end
        before = totals[item]
        after = before + factor * weights[place]
        totals[item] = after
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
    """Adds the weighted rows of a history's items to `totals`. Returns how many items are listed in `touched`."""
    size = 0
    for place in range(len(history)):
        size = add_row(*row_of(table, history[place]), weights[place], totals, touched, size)
    return size


@kernel
def _reach(
    table: Neighbours,
    n_items: int,
    offsets: np.ndarray,
    history: np.ndarray,
    weights: np.ndarray,
    items: np.ndarray,
    sums: np.ndarray,
) -> None:
    totals = np.zeros(n_items, np.float32)
    for query in range(len(items)):
        rows = slice(offsets[query], offsets[query + 1])
        size = _gather(table, history[rows], weights[rows], totals, items[query])
        items[query, size:] = -1
        sums[query, size:] = -np.inf
        for place in range(size):
            item = np.uint32(items[query, place])
            sums[query, place] = totals[item]
            totals[item] = 0


@kernel
def _sums(
    table: Neighbours,
    n_items: int,
    offsets: np.ndarray,
    history: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    sums: np.ndarray,
) -> None:
    totals = np.zeros(n_items, np.float32)
    touched = np.empty(n_items + 1, np.int32)
    for query in range(len(candidates)):
        rows = slice(offsets[query], offsets[query + 1])
        size = _gather(table, history[rows], weights[rows], totals, touched)
        for column in range(candidates.shape[1]):
            sums[query, column] = totals[candidates[query, column]]
        for place in range(size):
            totals[touched[place]] = 0
