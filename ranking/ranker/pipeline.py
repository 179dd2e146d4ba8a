"""The way from a query to its scored candidates: sources propose, features describe, boosters score."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from datamodules.events import Queries
from datamodules.layout import NO_GROUP
from datamodules.utils.threads import in_threads
from datamodules.vocabulary import NO_ITEM
from ranking.boosters.ensemble import BoosterEnsemble
from ranking.features.archive import Archive
from ranking.features.registry import Batch, as_matrix, compute
from ranking.ranker.candidates import Candidates, Retrieval
from ranking.ranker.config import RankerConfig
from zoo.contract import Model
from zoo.topk import Catalogue, Ranking

CELLS_PER_RETRIEVAL = 2**20
CELLS_PER_BATCH = 2**15
"""Small enough that a batch's features stay in the processor's cache."""


class RankingPipeline:
    """Ranks with sources and an archive of the same events.

    A pipeline on an inner fold makes the training rows, and one on all events answers. Like a model's `_top_k`, it
    is handed queries with known items only, and no empty history.
    """

    def __init__(self, config: RankerConfig, sources: Mapping[str, Model], archive: Archive, repeats: bool) -> None:
        self.config = config
        self.sources = sources
        self.archive = archive
        self.features = {name: own for name, own in config.find_features().items() if repeats or not own.repeats}
        self.catalogue = Catalogue.of(archive.events, repeats)
        self.retrieval = Retrieval(config, sources, archive)
        self._wider: RankingPipeline | None = None

    @property
    def reads_live(self) -> bool:
        return any(source.reads_live for source in self.sources.values())

    def with_room_for(self, queries: Queries) -> "RankingPipeline":
        """A pipeline that takes the items which came after the fit as it takes any item without events."""
        n_items = queries.history.n_items
        if n_items <= self.archive.events.n_items:
            return self
        if self._wider is None or self._wider.archive.events.n_items != n_items:
            archive = Archive(self.archive.events.widened(n_items), self.archive.period)
            self._wider = RankingPipeline(self.config, self.sources, archive, self.catalogue.repeats)
        return self._wider

    def rank(self, queries: Queries, ensemble: BoosterEnsemble) -> Ranking:
        """Each query's candidates with their scores, in no order."""
        rankings = []
        for _, piece in self.pieces(queries):
            retrieval = self.retrieval.for_exactly(piece)
            items = retrieval.unite(piece, retrieval.propose(piece), self.catalogue.offered_to(piece))
            rankings.append(Ranking(items, self._scores(piece, retrieval.score(piece, items), ensemble)))
        return Ranking.join(rankings)

    def reserves(self, queries: Queries, filtered: Catalogue) -> np.ndarray:
        """What the sources propose of a filtered catalogue, best first."""
        united = []
        for _, piece in self.pieces(queries):
            lists = self.retrieval.propose(piece, filtered.offered)
            united.append(self.retrieval.unite(piece, lists, filtered))
        return np.concatenate(united)

    def degrees(self, queries: Queries, items: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """The popularity of each item of a query's row: its count, or a contest's own figure for the query's group."""
        until = self.archive.counted_until(queries, self.config.contest)
        degrees = self.archive.counts_before(items, until).astype(np.float32)
        grouped = groups != NO_GROUP
        degrees[grouped] = self.retrieval.groups.degrees[items[grouped], groups[grouped, None]]
        return degrees

    def pieces(self, queries: Queries) -> Iterator[tuple[slice, Queries]]:
        """Splits the queries into pieces whose candidates fit in memory, and yields each with its rows."""
        size = max(1, CELLS_PER_RETRIEVAL // self.config.candidates)
        for start in range(0, len(queries), size):
            rows = slice(start, start + size)
            yield rows, queries.take(rows)

    def batch(self, queries: Queries, candidates: Candidates) -> Batch:
        return Batch(queries, candidates, self.archive, self.sources, self.config.contest)

    def _scores(self, queries: Queries, candidates: Candidates, ensemble: BoosterEnsemble) -> np.ndarray:
        used = {column.partition(".")[0] for column in ensemble.columns}
        features = {name: feature for name, feature in self.features.items() if name in used}
        scores = np.zeros(candidates.items.shape, np.float32)

        def score(rows: slice) -> None:
            batch = self.batch(queries.take(rows), candidates.take(rows))
            matrix = as_matrix(compute(features, batch), ensemble.columns, batch.items.shape)
            scores[rows, : batch.items.shape[1]] = ensemble.scores(matrix, batch.items != NO_ITEM)

        in_batches(score, *scores.shape)
        return scores


def in_batches[Result](work: Callable[[slice], Result], n_queries: int, width: int) -> list[Result]:
    """Calls `work` on threads, for slices of the queries whose features fit the cache."""
    size = max(1, CELLS_PER_BATCH // width)
    return in_threads(lambda start, stop: work(slice(start, stop)), n_queries, grain=size, most=size)
