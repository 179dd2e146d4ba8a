"""Second-order random walks (node2vec) on a weighted graph."""

from typing import NamedTuple, Self

import numpy as np

from datamodules.utils.arrays import offsets_of
from datamodules.utils.hashing import hash64
from datamodules.utils.search import first_at_least
from datamodules.utils.threads import in_threads, kernel


class Walker(NamedTuple):
    """Draws random walks on a graph in CSR form. Every edge must have a reverse, of any weight."""

    offsets: np.ndarray
    neighbours: np.ndarray
    """Sorted within each node."""
    bounds: np.ndarray
    """The running share of each node's outgoing weight."""

    @classmethod
    def of(cls, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, n_nodes: int) -> Self:
        """Builds it from edges sorted by source, then target."""
        offsets = offsets_of(np.bincount(sources, minlength=n_nodes))
        running = np.cumsum(weights / np.bincount(sources, weights)[sources])
        before = np.append(0, running)[offsets[sources]]
        return cls(offsets, targets.astype(np.int32), (running - before).astype(np.float32))

    def walk(self, starts: np.ndarray, length: int, p: float, q: float, seed: int) -> np.ndarray:
        """A walk from each start, which must have an edge. It depends on the seed and its start alone.

        Having come from v, a step to j has the edge's weight times 1 / p if j is v, 1 if j neighbours v, else 1 / q.
        """
        walks = np.empty((len(starts), length), np.int32)
        walks[:, 0] = starts
        states = hash64(starts, seed).astype(np.uint64)
        back, near, away = np.array([1 / p, 1, 1 / q]) / max(1 / p, 1, 1 / q)

        def walk_piece(start: int, stop: int) -> None:
            _walk(self.offsets, self.neighbours, self.bounds, back, near, away, states[start:stop], walks[start:stop])

        in_threads(walk_piece, len(starts), grain=1024)
        return walks


@kernel
def _draw(states: np.ndarray, walk: int) -> float:
    """The next uniform number of a walk's own generator, a 64-bit linear congruence."""
    states[walk] = states[walk] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return (states[walk] >> np.uint64(11)) * 2.0**-53


@kernel
def _walk(
    offsets: np.ndarray,
    neighbours: np.ndarray,
    bounds: np.ndarray,
    back: float,
    near: float,
    away: float,
    states: np.ndarray,
    walks: np.ndarray,
) -> None:
    """Fills `walks` by rejection sampling: it proposes by weight and accepts by bias, so it needs no pair table."""
    for step in range(1, walks.shape[1]):
        for walk in range(len(walks)):  # independent walks in turn, so that their cache misses overlap
            node = walks[walk, step - 1]
            previous = walks[walk, max(step - 2, 0)]
            while True:
                edge = first_at_least(bounds, offsets[node], offsets[node + 1] - 1, _draw(states, walk))
                proposal = neighbours[edge]
                chance = _draw(states, walk)
                if step == 1:
                    bias = 1.0
                elif proposal == previous:
                    bias = back
                elif (chance < near) == (chance < away):  # the same outcome either way, without a search
                    bias = near
                else:
                    last = offsets[previous + 1] - 1
                    found = neighbours[first_at_least(neighbours, offsets[previous], last, proposal)]
                    bias = near if found == proposal else away
                if chance < bias:
                    break
            walks[walk, step] = proposal
