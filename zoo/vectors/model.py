"""Recommending by the cosine of item vectors, wherever they come from."""

from functools import cached_property
from typing import TypeVar

import numba
import numpy as np

from datamodules.events import Events, Queries
from datamodules.items.vectors import unit_rows
from datamodules.utils.threads import in_threads, kernel
from zoo.contract import Model
from zoo.topk import Catalogue, Ranking
from zoo.vectors.config import VectorConfig

Config = TypeVar("Config", bound=VectorConfig)

CELLS_PER_PRODUCT = 2**23


@numba.njit(fastmath=True)  # free to reorder the sum, and so to vectorise it
def dot(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0)
    for place in range(len(left)):
        total += left[place] * right[place]
    return total


class VectorModel(Model[Config]):
    """Scores (1 + cosine) / 2 against a weighted mean of the history's vectors. Without a vector, the score is 0."""

    learned = ("item_vectors",)
    item_vectors: np.ndarray

    @cached_property
    def _described(self) -> np.ndarray:
        return np.count_nonzero(self.item_vectors, axis=1) > 0

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        profiles, items = self._profiles(queries.history), np.arange(len(self.item_vectors), dtype=np.int32)
        size, rankings = max(1, CELLS_PER_PRODUCT // len(items)), []
        for start in range(0, len(queries), size):  # in turn, as the product and the choice have threads of their own
            rows = slice(start, start + size)
            scores = self._scaled(profiles[rows] @ self.item_vectors.T, profiles[rows], self._described)
            rankings.append(catalogue.best(queries.history.take(rows), items, scores, k))
        return Ranking.join(rankings)

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        profiles, cosines = self._profiles(queries.history), np.empty(candidates.shape, np.float32)
        in_threads(lambda a, b: _cosines(self.item_vectors, profiles[a:b], candidates[a:b], cosines[a:b]), len(queries))
        return self._scaled(cosines, profiles, self._described[candidates])

    def _profiles(self, history: Events) -> np.ndarray:
        history = history.newest(self.config.history)
        weights = (self.config.decay**history.ages).astype(np.float32)
        return unit_rows(np.add.reduceat(weights[:, None] * self.item_vectors[history.items], history.first_rows))

    @staticmethod
    def _scaled(cosines: np.ndarray, profiles: np.ndarray, described: np.ndarray) -> np.ndarray:
        cosines += 1
        cosines *= described * np.float32(0.5)
        cosines[~profiles.any(axis=1)] = 0
        return cosines


@kernel
def _cosines(vectors: np.ndarray, profiles: np.ndarray, candidates: np.ndarray, cosines: np.ndarray) -> None:
    for query in range(len(candidates)):
        for column in range(candidates.shape[1]):
            cosines[query, column] = dot(profiles[query], vectors[candidates[query, column]])
