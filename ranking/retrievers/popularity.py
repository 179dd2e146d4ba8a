"""The commonest items, whatever the history."""

from functools import cached_property

import numpy as np

from datamodules.events import Events, Queries
from datamodules.utils import disk
from ranking.retrievers.config import PopularityConfig
from zoo.contract import Context, Model
from zoo.topk import Catalogue, Ranking


class Popularity(Model[PopularityConfig]):
    """Scores each item by its share of all events. With a `half_life`, recent events weigh more."""

    learned = ("shares",)
    probabilistic = True

    shares: np.ndarray

    def _fit(self, events: Events, context: Context) -> None:
        totals = self._faded_counts(events) if self.config.half_life and events.timed else events.counts
        self.shares = (totals / totals.sum()).astype(np.float32)

    def _faded_counts(self, events: Events) -> np.ndarray:
        """Each item's events, weighed by the share of the log that is newer."""
        ordered_times = disk.ordered(events.times)
        totals = np.zeros(events.n_items)
        for piece in events.pieces():
            n_later = len(events) - disk.places_in(ordered_times, piece.times, side="right")
            np.add.at(totals, piece.items, 0.5 ** (n_later / len(events) / self.config.half_life))
        return totals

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
