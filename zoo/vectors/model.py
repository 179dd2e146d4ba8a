"""Recommending by the cosine of item vectors, wherever they come from."""

from functools import cached_property

import numba
import numpy as np

from datamodules.events import Events, Queries
from datamodules.items.vectors import unit_rows
from datamodules.steps import newest_steps, step_ages
from datamodules.utils.threads import in_threads, kernel
from zoo.contract import Model
from zoo.topk import Catalogue, Ranking
from zoo.vectors.config import VectorConfig

CELLS_PER_PRODUCT = 2**23


@numba.njit(fastmath=True)  # free to reorder the sum, and so to vectorise it
def dot(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0)
    for place in range(len(left)):
        total += left[place] * right[place]
    return total


class VectorModel[Config: VectorConfig](Model[Config]):
    """Scores (1 + cosine) / 2 against a weighted mean of the history's vectors. Without a vector, the score is 0."""

    learned = ("item_vectors",)
    item_vectors: np.ndarray

    @cached_property
    def _has_vector(self) -> np.ndarray:
        return np.count_nonzero(self.item_vectors, axis=1) > 0

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        profiles = self._profiles(queries.history)
        items = np.arange(len(self.item_vectors), dtype=np.int32)
        size = max(1, CELLS_PER_PRODUCT // len(items))
        rankings = []
        for start in range(0, len(queries), size):  # in turn, as the product and the choice have threads of their own
            rows = slice(start, start + size)
            scores = self._scaled(profiles[rows] @ self.item_vectors.T, profiles[rows], self._has_vector)
            rankings.append(catalogue.best(queries.history.take(rows), items, scores, k))
        return Ranking.join(rankings)

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        profiles = self._profiles(queries.history)
        cosines = np.empty(candidates.shape, np.float32)

        def fill(start: int, stop: int) -> None:
            rows = slice(start, stop)
            _cosines(self.item_vectors, profiles[rows], candidates[rows], cosines[rows])

        in_threads(fill, len(queries))
        return self._scaled(cosines, profiles, self._has_vector[candidates])

    def _profiles(self, history: Events) -> np.ndarray:
        """A unit vector for each history: the sum of its newest items' vectors, weighted by recency."""
        history = newest_steps(history, self.config.history)
        weights = (self.config.decay ** step_ages(history) * history.weights).astype(np.float32)
        sums = np.add.reduceat(weights[:, None] * self.item_vectors[history.items], history.first_rows)
        return unit_rows(sums)

    @staticmethod
    def _scaled(cosines: np.ndarray, profiles: np.ndarray, has_vector: np.ndarray) -> np.ndarray:
        """Turns cosines into scores in place: (1 + cosine) / 2, or 0 where either side has no vector."""
        cosines += 1
        cosines *= has_vector * np.float32(0.5)
        cosines[~profiles.any(axis=1)] = 0
        return cosines


@kernel
def _cosines(vectors: np.ndarray, profiles: np.ndarray, candidates: np.ndarray, cosines: np.ndarray) -> None:
    for query in range(len(candidates)):
        for column in range(candidates.shape[1]):
            cosines[query, column] = dot(profiles[query], vectors[candidates[query, column]])
