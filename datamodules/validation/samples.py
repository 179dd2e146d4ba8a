"""Seeded samples of queries. A draw depends on a sequence's key and the seed alone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.events import Events
from datamodules.utils import disk
from datamodules.utils.hashing import hash64
from datamodules.validation.folds import HeldOut
from datamodules.validation.openings import hold_out

MAX_HELD_OUT = 100_000
"""A split with more queries than this, over all its folds, gives a sample of them."""


class Sample(NamedTuple):
    """A seeded choice of at most `limit` queries. With one seed, a smaller sample lies within a larger one."""

    limit: int = MAX_HELD_OUT
    seed: int = 0

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """The chosen ones, in their old order, of the queries whose sequences have these keys."""
        rows = np.arange(0)
        for piece in disk.pieces(len(keys)):
            rows = np.append(rows, np.arange(piece.start, piece.stop))
            if len(rows) > self.limit:
                draws = hash64(keys[rows], self.seed + 2)
                rows = np.sort(rows[np.argpartition(draws, self.limit)[: self.limit]])
        return rows

    def hold_out(
        self, events: Events, sequences: np.ndarray, positions: np.ndarray, since: int | None = None
    ) -> HeldOut:
        """Like `hold_out`, but only the chosen queries have their histories copied."""
        rows = self.rows_of(disk.taken(events.keys, sequences))
        held_out = hold_out(events, sequences[rows], positions[rows], since)
        return replace(held_out, share=len(rows) / len(sequences) if len(sequences) else 1.0)


def sample(held_out: HeldOut, limit: int, seed: int = 0) -> HeldOut:
    """At most `limit` seeded queries, in their old order."""
    if len(held_out) <= limit:
        return held_out
    return held_out.take(Sample(limit, seed).rows_of(held_out.queries.history.keys))
