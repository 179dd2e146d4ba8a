"""Choosing the best k: the one place where items are filtered and ties are broken."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from datamodules.events import Events, Queries
from datamodules.utils import disk
from datamodules.utils.arrays import padded
from datamodules.utils.search import bound_of_lowest
from datamodules.utils.threads import in_threads, kernel
from datamodules.vocabulary import NO_ITEM

NO_KEY = np.iinfo(np.int64).max
LOWEST_SCORE = np.finfo(np.float32).min
BLOCK = 64
"""How many scores are compared with the threshold at a time."""


class Ranking(NamedTuple):
    """A row a query, best first. A short row ends in NO_ITEM, with the score -inf. A large one is mapped from disk."""

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def empty(cls, n_queries: int, k: int) -> Self:
        return cls(disk.full(n_queries, NO_ITEM, np.int32, (k,)), disk.full(n_queries, -np.inf, np.float32, (k,)))

    def take(self, rows: np.ndarray) -> "Ranking":
        return Ranking(self.items[rows], self.scores[rows])

    @classmethod
    def join(cls, rankings: Iterable[Self]) -> Self:
        """The rankings one below another. Only one of them is held at a time."""
        items, scores = disk.GrowingArray(), disk.GrowingArray()
        for part in rankings:
            items.append(part.items)
            scores.append(part.scores)
        return cls(items.finish(), scores.finish())


@dataclass(frozen=True, eq=False)
class Catalogue:
    """What may be recommended, and in which order when scores tie."""

    counts: np.ndarray
    """Each item's events among those that the model learned from."""
    offered: np.ndarray
    """Mask of the items that may be recommended."""
    repeats: bool
    """Whether an item of a query's history may be recommended to it."""
    _wider: dict[tuple[int, bool], "Catalogue"] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, events: Events, repeats: bool) -> Self:
        """An item is on offer if it has an event, or an item table lists it."""
        return cls(events.counts, (events.counts > 0) | events.has_item_table, repeats)

    def only(self, allowed: np.ndarray | None) -> "Catalogue":
        """This catalogue, offering only the items in the mask `allowed`. None changes nothing."""
        if allowed is None:
            return self
        offered = self.offered & allowed[: len(self.offered)]
        return self if np.array_equal(offered, self.offered) else Catalogue(self.counts, offered, self.repeats)

    def widened(self, n_items: int) -> "Catalogue":
        """With codes up to `n_items` for the items that came after the fit. It does not offer them."""
        return self if n_items <= len(self.counts) else self._with_room(n_items, offers_all=False)

    def opened(self, n_items: int) -> "Catalogue":
        """Like `widened`, but it offers everything. Whoever uses it must know which items exist."""
        return self._with_room(max(n_items, len(self.counts)), offers_all=True)

    def offered_to(self, queries: Queries) -> "Catalogue":
        """What a model may choose from. Live queries differ in which items exist, and only the counts can tell."""
        return self.opened(queries.history.n_items) if queries.live else self.only(queries.existing)

    def _with_room(self, n_items: int, offers_all: bool) -> "Catalogue":
        if (n_items, offers_all) not in self._wider:
            offered = padded(self.offered, n_items) | offers_all
            self._wider[n_items, offers_all] = Catalogue(padded(self.counts, n_items), offered, self.repeats)
        return self._wider[n_items, offers_all]

    def known_in(self, queries: Queries) -> Events:
        """The histories without the items that neither the model nor the live events before the query know.

        A live model may offer whatever a history holds, so its histories also lose the items that do not exist yet.
        """
        history = queries.history
        catalogue = self.widened(history.n_items)

        def are_known(items: np.ndarray) -> np.ndarray:
            return (items != NO_ITEM) & (catalogue.offered[items] | (catalogue.counts[items] > 0))

        is_known = disk.piecewise(are_known, history.items)
        if queries.live and queries.existing is not None:
            is_known &= padded(queries.existing, history.n_items)[history.items]
        if queries.live and not is_known.all():
            rows = np.flatnonzero(~is_known)
            owners = history.offsets.searchsorted(rows, side="right") - 1
            is_known[rows] = queries.live.counts(history.items[rows], owners) > 0
        return history.where(is_known)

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
        """The items that each query must not get, as offsets and a flat array."""
        if self.repeats:
            return disk.zeros(len(history.offsets), np.int64), history.items[:0]
        return history.offsets, history.items

    def best(self, history: Events, items: np.ndarray, scores: np.ndarray, k: int) -> Ranking:
        """The best k of each query's row of `scores`.

        `items` names the columns, for all rows (1-D) or for each (2-D). A row holds an item at most once.
        """
        items = np.atleast_2d(np.ascontiguousarray(items, np.int32))
        scores = np.ascontiguousarray(scores, np.float32)
        precedence = self.precedence
        offsets, barred = self.barred(history)
        ranking = Ranking.empty(len(scores), k)

        def choose(start: int, stop: int) -> None:
            keys = np.full((stop - start, k), NO_KEY)
            _select(start, items, scores, precedence, offsets, barred, keys)
            keys.sort()  # NumPy's is vectorised
            _unpack(keys, self.by_popularity, ranking.items[start:stop], ranking.scores[start:stop])

        rows_per_task = max(1, 2**18 // max(scores.shape[1], 1))
        in_threads(choose, len(scores), grain=rows_per_task)
        return ranking

    def fill(self, history: Events, ranking: Ranking, floor: float, order: np.ndarray | None = None) -> None:
        """Completes short rows with popular items (or those of `order`), at the score `floor` or the row's lowest."""
        if (ranking.items[:, -1] == NO_ITEM).any():
            order = self.by_popularity if order is None else order
            offsets, barred = self.barred(history)
            _fill(order, len(self.counts), offsets, barred, ranking.items, ranking.scores, np.float32(floor))


@kernel
def _key_of(score: np.float32, place: int) -> np.int64:
    """One integer that is lower for a better score, and among equals for an earlier place."""
    negated = np.float32(np.float32(0) - score)  # which also makes -0 and 0 alike
    bits = np.int64(negated.view(np.int32))
    # Flipping all but the sign bit of a negative float makes the integers order as the floats do.
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered << 32) | place


@kernel
def _score_of(key: int) -> np.float32:
    """The score that `_key_of` packed into this key."""
    ordered = key >> 32
    bits = np.int32(ordered ^ ((key >> 63) & 0x7FFFFFFF))
    return np.float32(0) - bits.view(np.float32)


@kernel
def _keep_lowest(keys: np.ndarray, k: int) -> int:
    """Moves the k lowest keys to the front, and returns a bound between them and the rest."""
    bound = bound_of_lowest(keys, k)
    size = 0
    for place in range(len(keys)):
        key = keys[place]
        keys[np.uint64(size)] = key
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
) -> None:
    """Fills `best` with the keys of the best items of the queries from `first`, in no order.

    Keys gather in a buffer. When it is full the best k stay, and the k-th sets the threshold for later scores.
    """
    k = best.shape[1]
    is_barred = np.zeros(len(precedence) + 1, np.bool_)
    keys = np.empty(2 * k + BLOCK, np.int64)
    columns = np.empty(BLOCK, np.uint32)
    for query in range(first, first + len(best)):
        barred_items = barred[offsets[query] : offsets[query + 1]]
        for item in barred_items:
            is_barred[item] = True
        row = scores[query]
        row_items = items[query % len(items)]  # a single row of items serves all queries
        size = 0
        threshold = LOWEST_SCORE
        for block in range(0, len(row), BLOCK):
            piece = row[block : block + BLOCK]
            found = 0
            for column in range(len(piece)):  # vectorises, and most blocks of a long row end here
                found += piece[column] >= threshold
            if not found:
                continue
            found = 0
            for column in range(len(piece)):  # without a branch, which could not be predicted
                columns[np.uint64(found)] = block + column
                found += piece[column] >= threshold
            for column in columns[:found]:
                item = row_items[column]
                if item >= 0 and precedence[item] != NO_ITEM and not is_barred[item]:
                    keys[np.uint64(size)] = _key_of(row[column], precedence[item])
                    size += 1
            if size > 2 * k:
                threshold = _score_of(_keep_lowest(keys[:size], k))
                size = k
        if size > k:
            _keep_lowest(keys[:size], k)
        for place in range(min(size, k)):
            best[query - first, place] = keys[place]
        for item in barred_items:
            is_barred[item] = False


@kernel
def _unpack(keys: np.ndarray, by_popularity: np.ndarray, items: np.ndarray, scores: np.ndarray) -> None:
    """Turns sorted keys back into items and scores."""
    for query in range(len(keys)):
        for place, key in enumerate(keys[query]):
            if key != NO_KEY:
                items[query, place] = by_popularity[key & 0xFFFFFFFF]  # the low half is the item's precedence
                scores[query, place] = _score_of(key)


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
    """Appends to each short row the first items of `popular` that it neither holds nor is barred from."""
    k = items.shape[1]
    # The last query that ruled each item out. The spare last place takes unknown items.
    taken_by = np.full(n_items + 1, -1, np.int32)
    for query in range(len(items)):
        if items[query, k - 1] != NO_ITEM:
            continue
        for item in barred[offsets[query] : offsets[query + 1]]:
            taken_by[item] = query
        size = 0
        lowest = floor
        while items[query, size] != NO_ITEM:
            taken_by[items[query, size]] = query
            lowest = min(lowest, scores[query, size])
            size += 1
        for item in popular:
            if size == k:
                break
            if taken_by[item] != query:
                items[query, size] = item
                scores[query, size] = lowest
                size += 1
