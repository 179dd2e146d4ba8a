"""Each query's candidates: the union of the sources' lists, with every source's scores of each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.events import Queries
from datamodules.layout import NO_GROUP, QueryGroups
from datamodules.utils.arrays import Selection
from datamodules.utils.threads import kernel
from datamodules.vocabulary import NO_ITEM
from ranking.features.archive import Archive
from ranking.ranker.config import RankerConfig, SourceConfig
from ranking.retrievers.neighbour_table import add_row
from ranking.retrievers.second_order import mark
from zoo.contract import Model
from zoo.topk import Catalogue

RANK_OFFSET = 10
"""A list's item at place r, from 0, weighs 1 / (RANK_OFFSET + r) in the union."""


class SourceScores(NamedTuple):
    """One source's scores of each query's candidates. NaN where it has nothing to say."""

    scores: np.ndarray
    ranks: np.ndarray
    """Among the query's candidates, from 0."""
    relative: np.ndarray
    """The score's height above the source's floor, as a share of the best candidate's."""

    @classmethod
    def of(cls, scores: np.ndarray, floor: float) -> "SourceScores":
        ranks = np.empty_like(scores)
        places = np.arange(scores.shape[1], dtype=np.float32)
        np.put_along_axis(ranks, np.argsort(-scores, axis=1), places, axis=1)
        silent = (scores == floor) | np.isinf(scores)
        scores[silent] = ranks[silent] = np.nan
        heights = scores - (floor if np.isfinite(floor) else np.fmin.reduce(scores, axis=1, keepdims=True))
        highest = np.fmax.reduce(heights, axis=1, keepdims=True, initial=1e-30)
        return cls(scores, ranks, heights / highest)


class Candidates(NamedTuple):
    items: np.ndarray
    """A row a query, padded with NO_ITEM."""
    places: np.ndarray
    """In the union, from 0."""
    by_source: dict[str, SourceScores]

    def take(self, rows: Selection, columns: np.ndarray | None = None) -> "Candidates":
        """Some queries, with some of their candidates (a row of columns each) or all."""
        width = max(1, (self.items[rows] != NO_ITEM).sum(axis=1).max(initial=0))

        def part(values: np.ndarray) -> np.ndarray:
            return values[rows, :width].copy() if columns is None else np.take_along_axis(values[rows], columns, 1)

        by_source = {name: SourceScores(*map(part, source)) for name, source in self.by_source.items()}
        return Candidates(part(self.items), part(self.places), by_source)


class Retrieval:
    """The first stage, as fitted on one archive's events."""

    def __init__(self, config: RankerConfig, models: Mapping[str, Model], archive: Archive) -> None:
        self.config, self.models, self.archive = config, models, archive
        self.sources = {name: source for name, source in config.sources.items() if source and name in models}
        self.proposing = {name: source for name, source in self.sources.items() if source.candidates}
        self.groups = archive.groups if config.contest else QueryGroups.none(archive.events.n_items)
        """Which items a group of queries is offered was decided after them, so only a contest may know it."""

    def propose(self, queries: Queries, allowed: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The list of each source that proposes any, within the mask `allowed`."""
        lists = {name: np.empty((len(queries), source.candidates), np.int32) for name, source in self.proposing.items()}
        groups = self.groups.of(queries)
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            own = queries if len(rows) == len(queries) else queries.take(rows)
            mask = allowed
            if group != NO_GROUP:
                mask = self.groups.offered[:, group] & (True if allowed is None else allowed)
            for name, source in self.proposing.items():
                model = self.models[name]
                items, scores = model.top_k(self._view(own, source), source.candidates, mask)
                lists[name][rows] = np.where(scores == model.floor, NO_ITEM, items)
        return lists

    def unite(self, queries: Queries, lists: Mapping[str, np.ndarray], catalogue: Catalogue) -> np.ndarray:
        """The listed items, by the sum of their reciprocal ranks."""
        items = np.hstack(list(lists.values()))
        weights = np.concatenate([1 / (RANK_OFFSET + np.arange(own.shape[1], dtype="f4")) for own in lists.values()])
        distinct = np.full((len(items), items.shape[1] + 1), NO_ITEM, np.int32)
        sums = np.full(distinct.shape, -np.inf, np.float32)
        _fuse(items, weights, len(catalogue.counts), distinct, sums)
        seen = self.archive.shifted(queries.history) if self.config.contest else queries.history
        width = min(self.config.candidates, items.shape[1], len(catalogue.counts))
        return catalogue.best(seen, distinct, sums, width).items

    def score(self, queries: Queries, items: np.ndarray) -> Candidates:
        """The candidates with every source's scores of them, whichever source proposed them."""
        places = np.broadcast_to(np.arange(items.shape[1], dtype=np.float32), items.shape)
        by_source = {}
        for name, source in self.sources.items():
            model = self.models[name]
            by_source[name] = SourceScores.of(model.score(self._view(queries, source), items), model.floor)
        return Candidates(items, places, by_source)

    def _view(self, queries: Queries, source: SourceConfig) -> Queries:
        if source.reads == "history":
            return queries
        read = self.archive.later if source.reads == "later" else self.archive.shifted
        return replace(queries, history=read(queries.history))


@kernel
def _fuse(items: np.ndarray, weights: np.ndarray, n_items: int, distinct: np.ndarray, sums: np.ndarray) -> None:
    totals = np.zeros(n_items, np.float32)
    for query in range(len(items)):
        listed = items[query] != NO_ITEM
        size = add_row(items[query][listed], weights[listed], np.float32(1), totals, distinct[query], 0)
        distinct[query, size] = NO_ITEM
        for place in range(size):
            sums[query, place], totals[distinct[query, place]] = totals[distinct[query, place]], 0


@kernel
def columns_of(wanted: np.ndarray, items: np.ndarray, n_items: int) -> np.ndarray:
    """Where each wanted item stands in its row of `items`, or -1."""
    found, columns = np.full(wanted.shape, -1, np.int32), np.full(n_items, -1, np.int32)
    for query in range(len(items)):
        mark(columns, items[query], True)
        for place in range(wanted.shape[1]):
            if wanted[query, place] != NO_ITEM:
                found[query, place] = columns[wanted[query, place]]
        mark(columns, items[query], False)
    return found
