"""The commonest items, whatever the history."""

from functools import cached_property

import numpy as np

from datamodules.events import Events, Queries
from datamodules.kinds import strengths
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
        fades = self.config.half_life and events.timed
        ordered_times = disk.ordered(events.times) if fades else None
        own_strengths = strengths(events)
        totals = np.zeros(events.n_items)
        for piece in disk.pieces(len(events)):
            weights = own_strengths[piece]
            if ordered_times is not None:
                n_later = len(events) - disk.places_in(ordered_times, events.times[piece], side="right")
                weights = weights * 0.5 ** (n_later / len(events) / self.config.half_life)
            totals += np.bincount(events.items[piece], weights, events.n_items)
        self.shares = (totals / (totals.sum() or 1)).astype(np.float32)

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
