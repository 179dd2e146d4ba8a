"""The commonest items, whatever the history."""

from functools import cached_property

import numpy as np

from datamodules.events import Events, Queries
from datamodules.kinds import strengths
from datamodules.steps import step_ages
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
        weights = strengths(events)
        if self.config.half_life and events.timed:
            weights = disk.piecewise(np.multiply, weights, fading(events, self.config.half_life))
        if decay := self.config.decay:
            weights = disk.piecewise(lambda own, ages: own * decay**ages, weights, step_ages(events))
        totals = np.zeros(events.n_items)
        for piece in disk.pieces(len(events)):
            totals += np.bincount(events.items[piece], weights[piece], events.n_items)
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


def fading(events: Events, half_life: float) -> np.ndarray:
    """A weight for each event that halves with each `half_life` of the log's events that are newer, as a share."""
    ordered_times = disk.ordered(events.times)

    def weigh(times: np.ndarray) -> np.ndarray:
        n_later = len(events) - disk.places_in(ordered_times, times, side="right")
        return 0.5 ** (n_later / len(events) / half_life)

    return disk.piecewise(weigh, events.times)
