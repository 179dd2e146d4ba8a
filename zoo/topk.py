"""Choosing the best k: the one place where items are filtered and ties are broken."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from datamodules.events import Events
from datamodules.kernels import in_threads, kernel

NO_ITEM = -1


class Ranking(NamedTuple):
    """A row a query, best first. A short row ends in NO_ITEM, with the score -inf."""

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def empty(cls, n_queries: int, k: int) -> Self:
        return cls(np.full((n_queries, k), NO_ITEM, np.int32), np.full((n_queries, k), -np.inf, np.float32))

    def take(self, rows: np.ndarray) -> "Ranking":
        return Ranking(self.items[rows], self.scores[rows])

    @classmethod
    def join(cls, rankings: list[Self]) -> Self:
        return cls(
            np.concatenate([part.items for part in rankings]), np.concatenate([part.scores for part in rankings])
        )


@dataclass(frozen=True, eq=False)
class Catalogue:
    """What may be recommended, and in which order when scores tie."""

    counts: np.ndarray
    """Each item's events among those that the model learned from."""
    offered: np.ndarray
    """Mask of the items that may be recommended."""
    repeats: bool
    """Whether an item of a query's history may be recommended to it."""

    @classmethod
    def of(cls, events: Events, repeats: bool) -> Self:
        """An item is on offer if it has an event or content."""
        described = [vectors.any(axis=1) for vectors in events.content.values()]
        return cls(events.counts, np.logical_or.reduce([events.counts > 0, *described]), repeats)

    def only(self, allowed: np.ndarray) -> "Catalogue":
        return Catalogue(self.counts, self.offered & allowed, self.repeats)

    @cached_property
    def by_popularity(self) -> np.ndarray:
        """The items on offer, commonest first, then by code, which is the order of the ids' hashes."""
        items = np.flatnonzero(self.offered).astype(np.int32)
        return items[np.argsort(-self.counts[items], kind="stable")]

    @cached_property
    def precedence(self) -> np.ndarray:
        """Each item's place in `by_popularity`, or NO_ITEM."""
        places = np.full(len(self.counts), NO_ITEM, np.int32)
        places[self.by_popularity] = np.arange(len(self.by_popularity))
        return places

    def barred(self, history: Events) -> tuple[np.ndarray, np.ndarray]:
        """Offsets and sorted items that each query must not get."""
        if self.repeats:
            return np.zeros_like(history.offsets), history.items[:0]
        return history.offsets, history.items[np.lexsort((history.items, history.owners))]

    def best(self, history: Events, items: np.ndarray, scores: np.ndarray, k: int) -> Ranking:
        """The best k of each query's row of `scores`.

        `items` names the columns, for all rows (1-D) or for each (2-D). A row holds an item at most once.
        """
        items = np.ascontiguousarray(items, np.int32)
        scores = np.ascontiguousarray(scores, np.float32)
        shared = (np.atleast_2d(items), scores, self.precedence, self.by_popularity, *self.barred(history))
        ranking = Ranking.empty(len(scores), k)
        grain = max(1, 2**18 // max(scores.shape[1], 1))
        in_threads(lambda start, stop: _select(start, stop, *shared, *ranking), len(scores), grain)
        return ranking

    def fill(self, history: Events, ranking: Ranking, floor: float, order: np.ndarray | None = None) -> None:
        """Completes short rows with popular items (or those of `order`), at the score `floor` or the row's lowest."""
        if (ranking.items[:, -1] == NO_ITEM).any():
            _fill(self.by_popularity if order is None else order, *self.barred(history), *ranking, np.float32(floor))


@kernel
def _is_among(item: int, sorted_items: np.ndarray) -> bool:
    low, high = 0, len(sorted_items)
    while low < high:
        middle = (low + high) // 2
        if sorted_items[middle] < item:
            low = middle + 1
        else:
            high = middle
    return low < len(sorted_items) and sorted_items[low] == item


@kernel
def _sink(scores: np.ndarray, places: np.ndarray, size: int, score: float, place: int) -> None:
    """Replaces the root of a heap that keeps its worst entry on top."""
    node = 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        other = child + 1
        if other < size and (scores[other], -places[other]) < (scores[child], -places[child]):
            child = other
        if (score, -place) <= (scores[child], -places[child]):
            break
        scores[node], places[node] = scores[child], places[child]
        node = child
    scores[node], places[node] = score, place


@kernel
def _select(
    start: int,
    stop: int,
    items: np.ndarray,
    scores: np.ndarray,
    precedence: np.ndarray,
    by_popularity: np.ndarray,
    offsets: np.ndarray,
    barred: np.ndarray,
    best_items: np.ndarray,
    best_scores: np.ndarray,
) -> None:
    k = best_items.shape[1]
    for query in range(start, stop):
        row, names = scores[query], items[query % len(items)]
        own = barred[offsets[query] : offsets[query + 1]]
        heap, places = best_scores[query], best_items[query]
        for block in range(0, len(row), 64):
            piece, worst, contenders = row[block : block + 64], heap[0], 0
            for column in range(len(piece)):  # vectorises, and most blocks end here
                contenders += piece[column] >= worst
            if contenders == 0:
                continue
            for column in range(block, block + len(piece)):
                score, item = row[column], names[column]
                if score >= heap[0] and item != NO_ITEM and precedence[item] != NO_ITEM:
                    place = precedence[item]
                    if (score > heap[0] or place < places[0]) and not _is_among(item, own):
                        _sink(heap, places, k, score, place)
        for size in range(k - 1, -1, -1):
            score, place = heap[0], places[0]
            _sink(heap, places, size, heap[size], places[size])
            heap[size], places[size] = score, NO_ITEM if place == NO_ITEM else by_popularity[place]


@kernel
def _fill(
    popular: np.ndarray, offsets: np.ndarray, barred: np.ndarray, items: np.ndarray, scores: np.ndarray, floor: float
) -> None:
    k = items.shape[1]
    listed_for = np.full(popular.max() + 1 if len(popular) else 0, -1, np.int32)
    for query in range(len(items)):
        own = barred[offsets[query] : offsets[query + 1]]
        size, lowest = 0, floor
        while size < k and items[query, size] != NO_ITEM:
            listed_for[items[query, size]] = query
            lowest = min(lowest, scores[query, size])
            size += 1
        for item in popular:
            if size == k:
                break
            if listed_for[item] != query and not _is_among(item, own):
                items[query, size], scores[query, size] = item, lowest
                size += 1
