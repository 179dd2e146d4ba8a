"""Recency-weighted counts of what follows what."""

import numpy as np

from datamodules.events import Events
from datamodules.steps import newest_steps, step_ages
from datamodules.utils.threads import in_threads, kernel
from ranking.retrievers.config import TransitionsConfig
from ranking.retrievers.neighbour_model import NeighbourModel
from ranking.retrievers.neighbour_table import Neighbours, add_row, keep_strongest
from ranking.retrievers.occurrences import (
    Occurrences,
    most_neighbours,
    pair_weights,
    room_for_pairs,
    rows_around,
    weights_by_gap,
)
from zoo.contract import Context

BLOCK = 64
"""So many events are fetched at a time. They lie all over the log, and this lets their fetches overlap."""


class Transitions(NeighbourModel[TransitionsConfig]):
    """Recommends the items that followed the history's items in the log, nearer ones counting more."""

    def _fit(self, events: Events, context: Context) -> None:
        self.count(events)

    def count(self, events: Events) -> None:
        """Counts the transitions into the table. This is the whole fit, and needs no context."""
        config = self.config
        counts = events.counts
        forward = np.arange(1, config.window + 1) ** -config.gap_power
        by_gap = weights_by_gap(forward, config.backward, events)
        # With how many steps before and after it each one is paired.
        before = config.window if config.backward else 0
        after = config.window
        table = Neighbours.with_room(most_neighbours(events, before, after).clip(max=config.neighbours))
        factors = (counts.clip(min=1) ** -config.source_power).astype(np.float32)
        index = Occurrences.of(events)

        def count_items(start: int, stop: int) -> None:
            _count(start, stop, index, before, after, by_gap, factors, table)

        in_threads(count_items, events.n_items, 1024)
        self._set_table(table)

    def _weighted_history(self, history: Events) -> tuple[Events, np.ndarray]:
        history = newest_steps(history, self.config.history)
        return history, (step_ages(history) + 1.0) ** -self.config.recency_power * history.weights


@kernel
def _count(
    start: int,
    stop: int,
    index: Occurrences,
    before: int,
    after: int,
    by_gap: np.ndarray,
    factors: np.ndarray,
    table: Neighbours,
) -> None:
    """Computes the table's rows for the items from `start` to `stop`."""
    totals = np.zeros(len(factors), np.float32)
    touched = np.empty(len(factors) + 1, np.int32)
    weights = np.empty_like(totals)
    lows = np.empty(BLOCK, np.int64)
    highs = np.empty_like(lows)
    firsts = np.empty_like(lows)
    middle = len(by_gap) // 2  # the gap 0
    room = room_for_pairs(by_gap)
    for item in range(start, stop):
        size = 0
        for block in range(index.starts[item], index.starts[item + 1], BLOCK):
            rows = index.rows[block : min(block + BLOCK, index.starts[item + 1])]
            for place, row in enumerate(rows):
                owner = index.owners[block + place]
                first, end = index.offsets[owner], index.offsets[owner + 1]
                if len(index.steps):
                    lows[place], highs[place] = rows_around(index.steps, row, first, end, before, after)
                else:
                    lows[place], highs[place] = max(row - before, first), min(row + after + 1, end)
            for place in range(len(rows)):
                firsts[place] = index.items[lows[place]]  # only to bring each window into the cache
            for place, row in enumerate(rows):
                low, high = lows[place], highs[place]
                if len(index.strengths):
                    near_weights = pair_weights(index.steps, index.strengths, row, low, high, by_gap, room)
                else:
                    near_weights = by_gap[middle + low - row :]
                size = add_row(index.items[low:high], near_weights, factors[item], totals, touched, size)
        for place in range(size):
            neighbour = np.uint32(touched[place])
            weights[place] = totals[neighbour]
            totals[neighbour] = 0
        keep_strongest(touched[:size], weights[:size], table, item)
