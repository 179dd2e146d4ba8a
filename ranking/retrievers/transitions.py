"""Recency-weighted counts of what follows what."""

import numpy as np

from datamodules.events import Events
from datamodules.utils.threads import in_threads, kernel
from ranking.retrievers.config import TransitionsConfig
from ranking.retrievers.neighbour_model import NeighbourModel
from ranking.retrievers.neighbour_table import Neighbours, add_row, keep_strongest
from ranking.retrievers.occurrences import Occurrences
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
        by_gap = np.concatenate([forward[::-1] * config.backward, [0], forward]).astype(np.float32)
        # With how many events before and after it each one is paired.
        before = config.window if config.backward else 0
        after = config.window
        reach = np.zeros(events.n_items, np.int64)
        for piece in events.pieces():
            np.add.at(reach, piece.items, np.minimum(piece.positions, before) + np.minimum(piece.ages, after))
        table = Neighbours.with_room(reach.clip(max=config.neighbours))
        factors = (counts.clip(min=1) ** -config.source_power).astype(np.float32)
        index = Occurrences.of(events)

        def count_items(start: int, stop: int) -> None:
            _count(start, stop, index, before, after, by_gap, factors, table)

        in_threads(count_items, events.n_items, 1024)
        self._set_table(table)

    def _weighted_history(self, history: Events) -> tuple[Events, np.ndarray]:
        history = history.newest(self.config.history)
        return history, (history.ages + 1.0) ** -self.config.recency_power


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
    middle = len(by_gap) // 2
    for item in range(start, stop):
        size = 0
        for block in range(index.starts[item], index.starts[item + 1], BLOCK):
            rows = index.rows[block : min(block + BLOCK, index.starts[item + 1])]
            for place, row in enumerate(rows):
                owner = index.owners[block + place]
                lows[place] = max(row - before, index.offsets[owner])
                highs[place] = min(row + after + 1, index.offsets[owner + 1])
            for place in range(len(rows)):
                firsts[place] = index.items[lows[place]]  # only to bring each window into the cache
            for place, row in enumerate(rows):
                near = index.items[lows[place] : highs[place]]
                near_weights = by_gap[middle + lows[place] - row :]  # `middle` is the gap 0
                size = add_row(near, near_weights, factors[item], totals, touched, size)
        for place in range(size):
            neighbour = np.uint32(touched[place])
            weights[place] = totals[neighbour]
            totals[neighbour] = 0
        keep_strongest(touched[:size], weights[:size], table, item)
