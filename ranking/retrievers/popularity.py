"""The commonest items, whatever the history."""

from functools import cached_property

import numpy as np

from datamodules.events import Events, Queries
from ranking.retrievers.config import PopularityConfig
from zoo.contract import Context, Model
from zoo.topk import Catalogue, Ranking


class Popularity(Model[PopularityConfig]):
    learned = ("shares",)
    probabilistic = True

    shares: np.ndarray

    def _fit(self, events: Events, context: Context) -> None:
        weights = None
        if self.config.half_life and events.timed:
            later = len(events) - np.searchsorted(np.sort(events.times), events.times, side="right")
            weights = 0.5 ** (later / len(events) / self.config.half_life)
        totals = np.bincount(events.items, weights, events.n_items)
        self.shares = (totals / totals.sum()).astype(np.float32)

    @cached_property
    def _order(self) -> np.ndarray:
        items = self.catalogue.by_popularity
        return items[np.argsort(-self.shares[items], kind="stable")]

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        offered = self._order if catalogue is self.catalogue else self._order[catalogue.offered[self._order]]
        ranking = Ranking.empty(len(queries), k)
        catalogue.fill(queries.history, ranking, -np.inf, offered)
        return Ranking(ranking.items, np.append(self.shares, -np.inf)[ranking.items])

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        return self.shares[candidates]
