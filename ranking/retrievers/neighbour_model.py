"""What the counting models share: they answer by summing a table of neighbours over a weighted history."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from datamodules.events import Events, Queries
from datamodules.utils.arrays import map_arrays
from datamodules.utils.threads import in_threads
from ranking.retrievers.neighbour_table import Neighbours
from zoo.config import ModelConfig
from zoo.contract import Model
from zoo.topk import Catalogue, Ranking

CELLS_PER_PIECE = 2**20


class NeighbourModel[Config: ModelConfig](Model[Config]):
    """Base of the models that score an item by summing its weight as a neighbour of each history item.

    A subclass builds the table in `_fit`, hands it to `_set_table`, and supplies `_weighted_history`.
    """

    learned: ClassVar[tuple[str, ...]] = Neighbours._fields

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(*(getattr(self, name) for name in Neighbours._fields))

    def load(self, folder: Path) -> None:
        """Maps the table into memory rather than reading it: it is large, and a query needs little of it."""
        arrays = map_arrays(folder / "learned.safetensors")
        vars(self).update({name: arrays[name] for name in self.learned})

    def _set_table(self, table: Neighbours) -> None:
        """Keeps the table, and each of its arrays as an attribute for `save`."""
        vars(self).update(table._asdict(), neighbours=table)

    def _table_for(self, history: Events) -> Neighbours:
        return self.neighbours

    @abstractmethod
    def _weighted_history(self, history: Events) -> tuple[Events, np.ndarray]:
        """The events of a history that count, and the weight of each."""

    def _adjust_scores(self, history: Events, items: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Turns the items' sums into their final scores. By default they are the same."""
        return sums

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        recent, weights = self._weighted_history(queries.history)
        table = self._table_for(recent)

        def rank(start: int, stop: int) -> Ranking:
            rows = slice(start, stop)
            history = recent.view(rows)
            event_weights = weights[recent.offsets[start] : recent.offsets[stop]]
            items, sums = table.reach(history, event_weights)
            scores = self._adjust_scores(history, items, sums)
            return catalogue.best(queries.history.view(rows), items, scores, k)

        size = max(8, CELLS_PER_PIECE // table.widest_reach(recent))
        return Ranking.join(in_threads(rank, len(queries), grain=size, most=size))

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        history, weights = self._weighted_history(queries.history)
        sums = self._table_for(history).sums(history, weights, candidates)
        return self._adjust_scores(history, candidates, sums)
