"""Choosing the best k: the one place where items are filtered and ties are broken."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from datamodules.events import Events
from datamodules.utils.search import bound_of_lowest
from datamodules.utils.threads import in_threads, kernel
from datamodules.vocabulary import NO_ITEM

NO_KEY = np.iinfo(np.int64).max
LOWEST_SCORE = np.finfo(np.float32).min
BLOCK = 64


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
        """An item is on offer if it has an event, or an item table lists it."""
        return cls(events.counts, (events.counts > 0) | events.has_item_table, repeats)

    def only(self, allowed: np.ndarray | None) -> "Catalogue":
        return self if allowed is None else Catalogue(self.counts, self.offered & allowed, self.repeats)

    def known_in(self, history: Events) -> Events:
        """The histories without the items that the model can say nothing of."""
        items = history.items
        return history.where((items != NO_ITEM) & (self.offered[items] | (self.counts[items] > 0)))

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
        """Offsets and items that each query must not get."""
        if self.repeats:
            return np.zeros_like(history.offsets), history.items[:0]
        return history.offsets, history.items

    def best(self, history: Events, items: np.ndarray, scores: np.ndarray, k: int) -> Ranking:
        """The best k of each query's row of `scores`.

        `items` names the columns, for all rows (1-D) or for each (2-D). A row holds an item at most once.
        """
        items = np.atleast_2d(np.ascontiguousarray(items, np.int32))
        scores = np.ascontiguousarray(scores, np.float32)
        shared, ranking = (items, scores, self.precedence, *self.barred(history)), Ranking.empty(len(scores), k)

        def choose(start: int, stop: int) -> None:
            keys = _select(start, *shared, np.full((stop - start, k), NO_KEY))
            keys.sort()  # NumPy's is vectorised
            _unpack(keys, self.by_popularity, ranking.items[start:stop], ranking.scores[start:stop])

        in_threads(choose, len(scores), grain=max(1, 2**18 // max(scores.shape[1], 1)))
        return ranking

    def fill(self, history: Events, ranking: Ranking, floor: float, order: np.ndarray | None = None) -> None:
        """Completes short rows with popular items (or those of `order`), at the score `floor` or the row's lowest."""
        if (ranking.items[:, -1] == NO_ITEM).any():
            order = self.by_popularity if order is None else order
            _fill(order, len(self.counts), *self.barred(history), *ranking, np.float32(floor))


@kernel
def _key_of(score: np.float32, place: int) -> np.int64:
    """One integer that is lower for a better score, and among equals for an earlier place."""
    bits = np.int64(np.float32(np.float32(0) - score).view(np.int32))  # which also makes -0 and 0 alike
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | place


@kernel
def _score_of(key: int) -> np.float32:
    return np.float32(0) - np.int32(key >> 32 ^ (key >> 63 & 0x7FFFFFFF)).view(np.float32)


@kernel
def _keep_lowest(keys: np.ndarray, k: int) -> int:
    """Moves the k lowest keys to the front, and returns a bound between them and the rest."""
    bound = bound_of_lowest(keys, k)
    size = 0
    for place in range(len(keys)):
        keys[np.uint64(size)] = key = keys[place]
        size += key <= bound
    return bound


@kernel
def _select(
    first: int,
    items: np.ndarray,
    scores: np.ndarray,
    precedence: np.ndarray,
    offsets: np.ndarray,
    barred: np.ndarray,
    best: np.ndarray,
) -> np.ndarray:
    """Fills `best` with the keys of the queries from `first`. Contenders gather, and are thinned when room runs out."""
    k, is_barred = best.shape[1], np.zeros(len(precedence) + 1, np.bool_)
    keys, columns = np.empty(2 * k + BLOCK, np.int64), np.empty(BLOCK, np.uint32)
    for query in range(first, first + len(best)):
        own = barred[offsets[query] : offsets[query + 1]]
        for item in own:
            is_barred[item] = True
        row, names, size, least = scores[query], items[query % len(items)], 0, LOWEST_SCORE
        for block in range(0, len(row), BLOCK):
            piece, found = row[block : block + BLOCK], 0
            for column in range(len(piece)):  # vectorises, and most blocks of a long row end here
                found += piece[column] >= least
            if not found:
                continue
            found = 0
            for column in range(len(piece)):  # without a branch, which could not be predicted
                columns[np.uint64(found)] = block + column
                found += piece[column] >= least
            for column in columns[:found]:
                item = names[column]
                if item >= 0 and precedence[item] != NO_ITEM and not is_barred[item]:
                    keys[np.uint64(size)] = _key_of(row[column], precedence[item])
                    size += 1
            if size > 2 * k:
                size, least = k, _score_of(_keep_lowest(keys[:size], k))
        if size > k:
            _keep_lowest(keys[:size], k)
        for place in range(min(size, k)):
            best[query - first, place] = keys[place]
        for item in own:
            is_barred[item] = False
    return best


@kernel
def _unpack(keys: np.ndarray, by_popularity: np.ndarray, items: np.ndarray, scores: np.ndarray) -> None:
    for query in range(len(keys)):
        for place, key in enumerate(keys[query]):
            if key != NO_KEY:
                items[query, place], scores[query, place] = by_popularity[key & 0xFFFFFFFF], _score_of(key)


@kernel
def _fill(
    popular: np.ndarray,
    n_items: int,
    offsets: np.ndarray,
    barred: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
    floor: float,
) -> None:
    k, closed_to = items.shape[1], np.full(n_items + 1, -1, np.int32)  # the spare last place takes unknown items
    for query in range(len(items)):
        if items[query, k - 1] != NO_ITEM:
            continue
        for item in barred[offsets[query] : offsets[query + 1]]:
            closed_to[item] = query
        size, lowest = 0, floor
        while items[query, size] != NO_ITEM:
            closed_to[items[query, size]] = query
            lowest = min(lowest, scores[query, size])
            size += 1
        for item in popular:
            if size == k:
                break
            if closed_to[item] != query:
                items[query, size], scores[query, size] = item, lowest
                size += 1
