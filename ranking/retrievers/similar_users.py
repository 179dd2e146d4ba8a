"""What the sequences most like a history chose lately."""

from dataclasses import replace

import numpy as np

from datamodules.events import Events
from datamodules.kinds import strengths
from datamodules.steps import step_ages
from datamodules.utils import disk
from datamodules.utils.arrays import ABSENT, offsets_of, positions_in
from datamodules.utils.threads import in_threads
from ranking.retrievers.config import SimilarUsersConfig
from ranking.retrievers.neighbour_model import CELLS_PER_PIECE, NeighbourModel
from ranking.retrievers.neighbour_table import Neighbours
from ranking.retrievers.popularity import fading
from zoo.contract import Context

HISTORY = 500
"""How many of a sequence's newest events count."""
MOST_EVENTS = 2_000_000
MOST_SEQUENCES = 50_000
"""Of a larger log, the sequences that were active last are kept."""
LINKS = 1000
"""The most sequences that an item leads to."""
SAME = 0.999
"""A sequence with a higher cosine is taken for the query's own."""


class SimilarUsers(NeighbourModel[SimilarUsersConfig]):
    """Its table has a row for each item, of the sequences that hold it, and then one for each sequence, of its items.

    A history leads through the first rows to its nearest sequences, and those through the others to the scores.
    """

    learned = (*NeighbourModel.learned, "rarities", "keys")
    rarities: np.ndarray
    keys: np.ndarray

    def _fit(self, events: Events, context: Context) -> None:
        self.rarities = 1 / np.log(events.counts + 5)
        events = _latest(events.newest(HISTORY))
        self.keys = events.keys.copy()
        profiles, weights = self._profiles(events)
        offers = strengths(events) / np.sqrt(events.lengths + 5)[events.owners]
        if events.schema.clock == "date":
            offers *= fading(events, self.config.half_life)
        else:
            offers *= 0.5 ** step_ages(events)
        n_items = events.n_items
        rows = np.append(profiles.items, n_items + events.owners)
        links = np.append(n_items + profiles.owners, events.items)
        table = Neighbours.from_pairs(rows, links, np.append(weights, offers), n_items + events.n_sequences)
        self._set_table(table.strongest(LINKS))

    def _profiles(self, events: Events) -> tuple[Events, np.ndarray]:
        """Each sequence's distinct items, with weights that make a unit vector. Recent and rare items weigh more."""
        pairs, rows, places = np.unique(
            events.owners * events.n_items + events.items, return_index=True, return_inverse=True
        )
        owners, items = np.divmod(pairs, events.n_items)
        weights = np.log1p(2 * np.bincount(places, self.config.decay ** step_ages(events))) * self.rarities[items]
        norms = np.sqrt(np.bincount(owners, weights**2)).clip(min=1e-30)
        distinct = events.gather(slice(None), rows, np.bincount(owners, minlength=events.n_sequences))
        return distinct, weights / norms[owners]

    def _weighted_history(self, history: Events) -> tuple[Events, np.ndarray]:
        """The rows of each history's nearest sequences in place of its items, weighted by their squared cosines."""
        profiles, weights = self._profiles(history.newest(HISTORY))
        own_places = positions_in(self.keys, history.keys)
        own_rows = np.where(own_places == ABSENT, ABSENT, len(self.rarities) + own_places)

        def nearest(start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            own_weights = weights[profiles.offsets[start] : profiles.offsets[stop]]
            rows, cosines = self.neighbours.reach(profiles.view(slice(start, stop)), own_weights)
            cosines[(rows == own_rows[start:stop, None]) | (cosines > SAME)] = 0
            k = min(self.config.neighbours, cosines.shape[1])
            is_near = (cosines >= np.partition(cosines, -k, axis=1)[:, -k, None]) & (cosines > 0)
            return rows[is_near], cosines[is_near], is_near.sum(axis=1)

        size = max(8, CELLS_PER_PIECE // self.neighbours.widest_reach(profiles))
        found = in_threads(nearest, history.n_sequences, grain=size, most=size)
        rows, cosines, lengths = map(np.concatenate, zip(*found, strict=True))
        near = replace(
            history, items=rows, times=np.zeros(len(rows), np.int64), offsets=offsets_of(lengths), columns={}
        )
        return near, cosines**2 / np.bincount(near.owners, cosines**2)[near.owners]


def _latest(events: Events) -> Events:
    """The sequences that were active last, as many as the limits allow."""
    filled = disk.rows_where(events.lengths)
    ends = disk.taken(events.times, disk.taken(events.last_rows, filled))
    newest = filled[np.argsort(-ends, kind="stable")[:MOST_SEQUENCES]]
    return events.take(np.sort(newest[np.cumsum(events.lengths[newest]) <= MOST_EVENTS]))
