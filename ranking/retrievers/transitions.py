"""Recency-weighted counts of what follows what."""

import numpy as np

from datamodules.events import Events
from datamodules.utils.threads import in_threads, kernel
from ranking.retrievers.config import TransitionsConfig
from ranking.retrievers.neighbour_model import NeighbourModel
from ranking.retrievers.neighbour_table import Neighbours, add_row, keep_strongest
from ranking.retrievers.occurrences import Occurrences
from zoo.contract import Context


class Transitions(NeighbourModel[TransitionsConfig]):
    def _fit(self, events: Events, context: Context) -> None:
        self.count(events)

    def count(self, events: Events) -> None:
        """The whole fit, which needs no context."""
        config, counts = self.config, events.counts
        forward = np.arange(1, config.window + 1) ** -config.gap_power
        by_gap = np.concatenate([forward[::-1] * config.backward, [0], forward]).astype(np.float32)
        before = np.minimum(events.positions, config.window if config.backward else 0)
        after = np.minimum(events.ages, config.window)
        reach = np.bincount(events.items, before + after, events.n_items).astype(np.int64)
        table = Neighbours.with_room(reach.clip(max=config.neighbours))
        factors = (counts.clip(min=1) ** -config.source_power).astype(np.float32)
        shared = (Occurrences.of(events), before, after, by_gap, factors, table)
        in_threads(lambda start, stop: _count(start, stop, *shared), events.n_items, 1024)
        self._adopt(table)

    def _weighted(self, history: Events) -> tuple[Events, np.ndarray]:
        history = history.newest(self.config.history)
        return history, (history.ages + 1.0) ** -self.config.recency_power


@kernel
def _count(
    start: int,
    stop: int,
    index: Occurrences,
    before: np.ndarray,
    after: np.ndarray,
    by_gap: np.ndarray,
    factors: np.ndarray,
    table: Neighbours,
) -> None:
    totals, touched = np.zeros(len(factors), np.float32), np.empty(len(factors) + 1, np.int32)
    weights, middle = np.empty_like(totals), len(by_gap) // 2
    for item in range(start, stop):
        size = 0
        for event in index.rows[index.starts[item] : index.starts[item + 1]]:
            near = index.items[event - before[event] : event + after[event] + 1]
            size = add_row(near, by_gap[middle - before[event] :], factors[item], totals, touched, size)
        for place in range(size):
            found = np.uint32(touched[place])
            weights[place], totals[found] = totals[found], 0
        keep_strongest(touched[:size], weights[:size], table, item)
