"""What the counting models share: they answer by summing a table of neighbours over a weighted history."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np

from datamodules.events import Events, Queries
from datamodules.utils.arrays import map_arrays
from datamodules.utils.threads import in_threads
from ranking.retrievers.neighbour_table import Neighbours
from zoo.config import ModelConfig
from zoo.contract import Model
from zoo.topk import Catalogue, Ranking

Config = TypeVar("Config", bound=ModelConfig)

CELLS_PER_PIECE = 2**20


class NeighbourModel(Model[Config]):
    learned: ClassVar[tuple[str, ...]] = Neighbours._fields

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(*(getattr(self, name) for name in Neighbours._fields))

    def load(self, folder: Path) -> None:
        """The table is large, and a query reads little of it."""
        arrays = map_arrays(folder / "learned.safetensors")
        vars(self).update({name: arrays[name] for name in self.learned})

    def _adopt(self, table: Neighbours) -> None:
        vars(self).update(table._asdict(), neighbours=table)

    @abstractmethod
    def _weighted(self, history: Events) -> tuple[Events, np.ndarray]:
        """The events of a history that count, and the weight of each."""

    def _favour(self, history: Events, items: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """The scores that these items get for their sums."""
        return sums

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        recent, weights = self._weighted(queries.history)

        def rank(start: int, stop: int) -> Ranking:
            whole, history = (events.take(slice(start, stop)) for events in (queries.history, recent))
            items, sums = self.neighbours.reach(history, weights[recent.offsets[start] : recent.offsets[stop]])
            return catalogue.best(whole, items, self._favour(history, items, sums), k)

        size = max(8, CELLS_PER_PIECE // self.neighbours.widest_reach(recent))
        return Ranking.join(in_threads(rank, len(queries), grain=size, most=size))

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        history, weights = self._weighted(queries.history)
        return self._favour(history, candidates, self.neighbours.sums(history, weights, candidates))
