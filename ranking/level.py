"""One level of a ranker: sources fitted on some events, and the way from a query to its scored candidates."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from datamodules.events import HeldOut, Queries
from datamodules.kernels import in_threads
from ranking.archive import Archive
from ranking.candidates import Candidates, Retrieval, columns_of
from ranking.committee import Committee
from ranking.examples import EVERY_SAMPLE, Examples, draw
from ranking.features.registry import Batch, Feature, as_matrix, compute
from ranking.ranker_config import RankerConfig
from zoo.contract import Model
from zoo.topk import NO_ITEM, Catalogue, Ranking

Result = TypeVar("Result")

UNION, ASKED = "all sources", "queries asked"
CELLS_PER_RETRIEVAL = 2**20
CELLS_PER_BATCH = 2**15
"""Small enough that a batch's features stay in the processor's cache."""


class Level:
    """It is handed queries as a model's `_top_k` is: with known items only, and no empty history."""

    def __init__(
        self, config: RankerConfig, features: Mapping[str, Feature], sources: Mapping[str, Model], archive: Archive
    ) -> None:
        self.config, self.features, self.sources = config, features, sources
        self.archive = archive
        self.retrieval = Retrieval(config, sources, self.archive)

    def rank(self, queries: Queries, committee: Committee, catalogue: Catalogue) -> Ranking:
        """Each query's candidates with their scores, in no order."""
        rankings = []
        for _, piece in self._pieces(queries):
            items = self.retrieval.unite(piece, self.retrieval.propose(piece), catalogue)
            rankings.append(Ranking(items, self._scores(piece, items, committee)))
        return Ranking.join(rankings)

    def reserves(self, queries: Queries, catalogue: Catalogue) -> np.ndarray:
        """What the sources propose of a filtered catalogue, best first."""
        lists = [
            self.retrieval.unite(piece, self.retrieval.propose(piece, catalogue.offered), catalogue)
            for _, piece in self._pieces(queries)
        ]
        return np.concatenate(lists)

    def examples(
        self, held_out: HeldOut, catalogue: Catalogue, medians: np.ndarray, random: np.random.Generator, until: float
    ) -> tuple[Examples, Counter[str]]:
        """The training rows of as many queries as time allows, and how many were ASKED and retrieved by each source."""
        parts, tally = [], Counter[str]()
        for rows, piece in self._pieces(held_out.queries):
            targets, lists = held_out.targets[rows, None], self.retrieval.propose(piece)
            items = self.retrieval.unite(piece, lists, catalogue)
            hits = {name: int((listed == targets).sum()) for name, listed in (lists | {UNION: items}).items()}
            tally.update(hits | {ASKED: len(piece)})
            columns = columns_of(targets, items, self.archive.events.n_items)[:, 0]
            kept = np.flatnonzero((columns >= 0) & ((items != NO_ITEM).sum(axis=1) > 1))
            if len(kept):
                parts += self._rows(piece.take(kept), items[kept], columns[kept], medians, random)
            if time.time() > until:
                break
        return Examples.join(parts), tally

    def degrees(self, queries: Queries, items: np.ndarray, medians: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How often each item of a query's row was seen, and whether that is rarely."""
        phases = self.retrieval.phases(queries)[:, None]
        if self.config.contest:
            degrees = self.archive.degrees[items, phases]
        else:
            degrees = self.archive.counts_before(items, self.archive.counted_until(queries, False)).astype(np.float32)
        return degrees, degrees <= medians[phases]

    def _scores(self, queries: Queries, items: np.ndarray, committee: Committee) -> np.ndarray:
        used = {column.partition(".")[0] for column in committee.columns}
        features = {name: feature for name, feature in self.features.items() if name in used}
        candidates, scores = self.retrieval.judge(queries, items), np.zeros(items.shape, np.float32)

        def score(rows: slice) -> None:
            batch = self._batch(queries.take(rows), candidates.take(rows))
            matrix = as_matrix(compute(features, batch), committee.columns, batch.items.shape)
            scores[rows, : batch.items.shape[1]] = committee.scores(matrix, batch.items != NO_ITEM)

        _in_batches(score, *items.shape)
        return scores

    def _rows(
        self, queries: Queries, items: np.ndarray, columns: np.ndarray, medians: np.ndarray, random: np.random.Generator
    ) -> list[Examples]:
        drawn, chances = draw(items, columns, self.config.sampling, random)
        candidates = self.retrieval.judge(queries, items).take(slice(None), drawn)
        rare = self.degrees(queries, candidates.items[:, :1], medians)[1]
        samples = np.append(EVERY_SAMPLE, np.arange(drawn.shape[1] - 1) % self.config.sampling.samples)

        def describe(rows: slice) -> Examples:
            batch = self._batch(queries.take(rows), candidates.take(rows))
            real = batch.items != NO_ITEM

            def flat(values: np.ndarray, dtype: type) -> np.ndarray:
                return np.broadcast_to(values[..., : real.shape[1]], real.shape)[real].astype(dtype, copy=False)

            features = {name: flat(values, np.float32) for name, values in compute(self.features, batch).items()}
            offsets = -np.log(flat(chances[rows], np.float32))
            return Examples(features, flat(samples, np.int32), offsets, flat(rare[rows], bool))

        return _in_batches(describe, *drawn.shape)

    def _pieces(self, queries: Queries) -> Iterator[tuple[slice, Queries]]:
        size = max(1, CELLS_PER_RETRIEVAL // self.config.candidates)
        for start in range(0, len(queries), size):
            yield slice(start, start + size), queries.take(slice(start, start + size))

    def _batch(self, queries: Queries, candidates: Candidates) -> Batch:
        return Batch(queries, candidates, self.archive, self.sources, self.config.contest)


def _in_batches(work: Callable[[slice], Result], n_queries: int, width: int) -> list[Result]:
    most = max(1, CELLS_PER_BATCH // width)
    return in_threads(lambda start, stop: work(slice(start, stop)), n_queries, grain=most, most=most)
