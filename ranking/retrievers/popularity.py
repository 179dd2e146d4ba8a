"""The commonest items, whatever the history."""

from functools import cached_property

import numpy as np

from datamodules.events import Events, Queries
from ranking.retrievers.config import PopularityConfig
from zoo.contract import Context, Model
from zoo.topk import Catalogue, Ranking


class Popularity(Model[PopularityConfig]):
    """Scores each item by its share of all events. With a `half_life`, recent events weigh more."""

    learned = ("shares",)
    probabilistic = True

    shares: np.ndarray

    def _fit(self, events: Events, context: Context) -> None:
        weights = None
        if self.config.half_life and events.timed:
            n_later = len(events) - np.searchsorted(np.sort(events.times), events.times, side="right")
            weights = 0.5 ** (n_later / len(events) / self.config.half_life)
        totals = np.bincount(events.items, weights, events.n_items)
        self.shares = (totals / totals.sum()).astype(np.float32)

    @cached_property
    def _order(self) -> np.ndarray:
        """The items on offer, best first."""
        items = self.catalogue.by_popularity
        return items[np.argsort(-self.shares[items], kind="stable")]

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        offered = self._order if catalogue is self.catalogue else self._order[catalogue.offered[self._order]]
        ranking = Ranking.empty(len(queries), k)
        catalogue.fill(queries.history, ranking, -np.inf, offered)
        scores = np.append(self.shares, -np.inf)  # NO_ITEM reads the last place
        return Ranking(ranking.items, scores[ranking.items])

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        return self.shares[candidates]
