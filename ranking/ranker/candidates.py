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
from zoo.topk import Catalogue, Ranking

RANK_OFFSET = 10
"""A list's item at place r, from 0, weighs 1 / (RANK_OFFSET + r) in the union."""
MOST_TABULATED = 2**21
"""Queries times items."""


class SourceScores(NamedTuple):
    """One source's scores of each query's candidates. NaN where it gave only its floor."""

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
        unscored = (scores == floor) | np.isinf(scores)
        scores[unscored] = np.nan
        ranks[unscored] = np.nan
        lowest = floor if np.isfinite(floor) else np.fmin.reduce(scores, axis=1, keepdims=True)
        heights = scores - lowest
        highest = np.fmax.reduce(heights, axis=1, keepdims=True, initial=1e-30)
        return cls(scores, ranks, heights / highest)


class Candidates(NamedTuple):
    """Each query's candidates, with their places in the union and every source's scores of them."""

    items: np.ndarray
    """A row a query, padded with NO_ITEM."""
    places: np.ndarray
    """In the union, from 0."""
    by_source: dict[str, SourceScores]

    def take(self, rows: Selection, columns: np.ndarray | None = None) -> "Candidates":
        """Some queries, with some of their candidates (a row of columns each) or all."""
        n_candidates = (self.items[rows] != NO_ITEM).sum(axis=1)
        width = max(1, n_candidates.max(initial=0))

        def part(values: np.ndarray) -> np.ndarray:
            if columns is None:
                return values[rows, :width].copy()
            return np.take_along_axis(values[rows], columns, axis=1)

        by_source = {name: SourceScores(*map(part, source)) for name, source in self.by_source.items()}
        return Candidates(part(self.items), part(self.places), by_source)


class Tabulated:
    """A network's scores of every item for a few queries. It proposes and scores from them, and so runs only once."""

    def __init__(self, model: Model, queries: Queries) -> None:
        self.floor = model.floor
        self.catalogue = model.catalogue
        self.items = np.arange(len(model.catalogue.counts), dtype=np.int32)
        self.scores = model.score(queries, np.tile(self.items, (len(queries), 1)))

    def top_k(self, queries: Queries, k: int, allowed: np.ndarray | None) -> Ranking:
        catalogue = self.catalogue.only(queries.existing).only(allowed).widened(queries.history.n_items)
        return catalogue.best(queries.history, self.items, self.scores, k)

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        scores = np.take_along_axis(self.scores, candidates.clip(max=len(self.items) - 1), axis=1)
        scores[candidates >= len(self.items)] = self.floor
        scores[candidates == NO_ITEM] = -np.inf
        return scores


class Retrieval:
    """The first stage: the sources, fitted on one archive's events, propose candidates and score them."""

    def __init__(self, config: RankerConfig, models: Mapping[str, Model | Tabulated], archive: Archive) -> None:
        self.config = config
        self.models = models
        self.archive = archive
        self.sources = {name: source for name, source in config.sources.items() if source and name in models}
        self.proposing = {name: source for name, source in self.sources.items() if source.candidates}
        self.groups = archive.groups if config.contest else QueryGroups.none(archive.events.n_items)
        """Which items a group of queries is offered was decided after them, so only a contest may know it."""

    def for_exactly(self, queries: Queries) -> "Retrieval":
        """A quicker retrieval for these queries alone, if they are as few as a server's."""
        if self.config.contest or len(queries) * self.archive.events.n_items > MOST_TABULATED:
            return self
        networks = {
            name: model for name, model in self.models.items() if isinstance(model, Model) and model.config.distributed
        }
        tabulated = {name: Tabulated(model, queries) for name, model in networks.items()}
        return Retrieval(self.config, {**self.models, **tabulated}, self.archive)

    def propose(self, queries: Queries, allowed: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The list of each source that proposes any, within the mask `allowed`."""
        lists = {name: np.empty((len(queries), source.candidates), np.int32) for name, source in self.proposing.items()}
        groups = self.groups.of(queries)
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            in_group = queries if len(rows) == len(queries) else queries.take(rows)
            mask = allowed
            if group != NO_GROUP:
                mask = self.groups.offered[:, group] & (True if allowed is None else allowed)
            for name, source in self.proposing.items():
                model = self.models[name]
                items, scores = model.top_k(self._view(in_group, source), source.candidates, mask)
                lists[name][rows] = np.where(scores == model.floor, NO_ITEM, items)
        return lists

    def unite(self, queries: Queries, lists: Mapping[str, np.ndarray], catalogue: Catalogue) -> np.ndarray:
        """The union of the lists, ordered by reciprocal rank fusion and cut to the spec's `candidates`."""
        items = np.hstack(list(lists.values()))
        places = np.concatenate([np.arange(listed.shape[1], dtype=np.float32) for listed in lists.values()])
        weights = 1 / (RANK_OFFSET + places)
        distinct = np.full((len(items), items.shape[1] + 1), NO_ITEM, np.int32)
        sums = np.full(distinct.shape, -np.inf, np.float32)
        _fuse(items, weights, len(catalogue.counts), distinct, sums)
        seen = self.archive.shifted(queries.history) if self.config.contest else queries.history
        width = min(self.config.candidates, items.shape[1])
        return catalogue.best(seen, distinct, sums, width).items

    def score(self, queries: Queries, items: np.ndarray) -> Candidates:
        """The candidates with every source's scores of them, whichever source proposed them."""
        places = np.broadcast_to(np.arange(items.shape[1], dtype=np.float32), items.shape)
        by_source = {}
        for name, source in self.sources.items():
            model = self.models[name]
            scores = model.score(self._view(queries, source), items)
            by_source[name] = SourceScores.of(scores, model.floor)
        return Candidates(items, places, by_source)

    def _view(self, queries: Queries, source: SourceConfig) -> Queries:
        """The queries with the events that this source `reads` as their histories."""
        if source.reads == "history":
            return queries
        read = self.archive.later if source.reads == "later" else self.archive.shifted
        return replace(queries, history=read(queries.history))


@kernel
def _fuse(items: np.ndarray, weights: np.ndarray, n_items: int, distinct: np.ndarray, sums: np.ndarray) -> None:
    """Writes each row's distinct items to `distinct`, and the sum of each one's column weights to `sums`."""
    totals = np.zeros(n_items, np.float32)
    for query in range(len(items)):
        listed = items[query] != NO_ITEM
        size = add_row(items[query][listed], weights[listed], np.float32(1), totals, distinct[query], 0)
        distinct[query, size] = NO_ITEM
        for place in range(size):
            item = distinct[query, place]
            sums[query, place] = totals[item]
            totals[item] = 0


@kernel
def columns_of(wanted: np.ndarray, items: np.ndarray, n_items: int) -> np.ndarray:
    """Where each wanted item stands in its row of `items`, or -1."""
    found = np.full(wanted.shape, -1, np.int32)
    columns = np.full(n_items, -1, np.int32)
    for query in range(len(items)):
        mark(columns, items[query], True)
        for place in range(wanted.shape[1]):
            if wanted[query, place] != NO_ITEM:
                found[query, place] = columns[wanted[query, place]]
        mark(columns, items[query], False)
    return found
