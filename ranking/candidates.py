"""Each query's candidates: the union of the sources' lists, with every source's opinion of each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.events import Queries, Rows
from datamodules.kdd_split import NO_PHASE
from datamodules.kernels import kernel
from ranking.archive import Archive
from ranking.neighbours import add_row
from ranking.ranker_config import RankerConfig, Source
from ranking.second_order import mark
from zoo.contract import Model
from zoo.topk import NO_ITEM, Catalogue

RANK_OFFSET = 10
"""A list's item at place r, from 0, weighs 1 / (RANK_OFFSET + r) in the union."""


class Opinion(NamedTuple):
    """What one source thinks. NaN where it has nothing to say."""

    scores: np.ndarray
    ranks: np.ndarray
    """Among the query's candidates, from 0."""
    relative: np.ndarray
    """The score's height above the source's floor, as a share of the best candidate's."""


class Candidates(NamedTuple):
    items: np.ndarray
    """A row a query, padded with NO_ITEM."""
    places: np.ndarray
    """In the union, from 0."""
    opinions: dict[str, Opinion]

    def take(self, rows: Rows, columns: np.ndarray | None = None) -> "Candidates":
        """Some queries, with some of their candidates (a row of columns each) or all."""
        width = max(1, (self.items[rows] != NO_ITEM).sum(axis=1).max(initial=0))

        def part(values: np.ndarray) -> np.ndarray:
            return values[rows, :width].copy() if columns is None else np.take_along_axis(values[rows], columns, 1)

        opinions = {name: Opinion(*map(part, opinion)) for name, opinion in self.opinions.items()}
        return Candidates(part(self.items), part(self.places), opinions)


class Retrieval:
    """The first stage, as fitted on one archive's events."""

    def __init__(self, config: RankerConfig, models: Mapping[str, Model], archive: Archive) -> None:
        self.config, self.models, self.archive = config, models, archive
        self.sources = {name: source for name, source in config.sources.items() if source and name in models}
        self.proposing = {name: source for name, source in self.sources.items() if source.candidates}

    def propose(self, queries: Queries, allowed: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The list of each source that proposes any. In a contest, a query gets only the items of its phase."""
        lists = {name: np.empty((len(queries), source.candidates), np.int32) for name, source in self.proposing.items()}
        phases = self.phases(queries)
        for phase in np.unique(phases):
            rows, mask = np.flatnonzero(phases == phase), allowed
            if phase != NO_PHASE:
                mask = (self.archive.phases.counts[:, phase] > 0) & (True if allowed is None else allowed)
            own = queries if len(rows) == len(queries) else queries.take(rows)
            for name, source in self.proposing.items():
                items, scores = self.models[name].top_k(self._view(own, source), source.candidates, mask)
                lists[name][rows] = np.where(scores == self.models[name].floor, NO_ITEM, items)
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

    def judge(self, queries: Queries, items: np.ndarray) -> Candidates:
        places = np.broadcast_to(np.arange(items.shape[1], dtype=np.float32), items.shape)
        opinions = {}
        for name, source in self.sources.items():
            model = self.models[name]
            scores = model.score(self._view(queries, source), items)
            ranks = np.empty_like(scores)
            np.put_along_axis(ranks, np.argsort(-scores, axis=1), places, axis=1)
            silent = (scores == model.floor) | np.isinf(scores)
            scores[silent] = ranks[silent] = np.nan
            heights = scores - (model.floor if np.isfinite(model.floor) else np.fmin.reduce(scores, 1, keepdims=True))
            opinions[name] = Opinion(scores, ranks, heights / np.fmax.reduce(heights, 1, keepdims=True, initial=1e-30))
        return Candidates(items, places, opinions)

    def phases(self, queries: Queries) -> np.ndarray:
        """A whole phase is known only in a contest."""
        return self.archive.contest_phases(queries) if self.config.contest else np.full(len(queries), NO_PHASE)

    def _view(self, queries: Queries, source: Source) -> Queries:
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
