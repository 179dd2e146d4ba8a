"""Weighted item-to-item similarity, computed one item at a time into a dense row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.events import Events
from datamodules.utils.threads import in_threads, kernel
from ranking.retrievers.config import ItemCFConfig
from ranking.retrievers.neighbour_table import Neighbours, add_row, keep_strongest
from ranking.retrievers.occurrences import Occurrences
from zoo.vectors.model import dot


class _PairWeights(NamedTuple):
    by_step: np.ndarray
    """For the steps from -window to window."""
    time_rate: np.float32
    time_floor: np.float32
    by_sequence: np.ndarray
    by_item: np.ndarray
    by_neighbour: np.ndarray


class _Spaces(NamedTuple):
    """Several vectors of each item side by side, so that they are fetched together."""

    vectors: np.ndarray
    bounds: np.ndarray
    powers: np.ndarray


def similar_items(
    events: Events, config: ItemCFConfig, time_scale: float, spaces: Sequence[tuple[np.ndarray, int]] = ()
) -> Neighbours:
    """Each item's strongest neighbours. With n events of an item, in m sequences, and sequences of length L:

        S(i, j) = (n_i n_j) ** -power * sum over pairs of direction * step * time / (ln(1 + m_i) ln(1 + L))

    times ((1 + cosine) / 2) ** power for each of `spaces`, which are unit or zero vectors with their power.
    """
    index = Occurrences.of(events)
    window = min(config.window, int(events.lengths.max(initial=1)))
    fading = np.maximum(config.pairs.step_floor, config.pairs.decay ** np.arange(window))
    rarity = events.counts.clip(min=1) ** -config.popularity_power
    weights = _PairWeights(
        np.concatenate([config.backward * fading[::-1], [0], fading]).astype(np.float32),
        np.float32(1 / time_scale),
        np.float32(config.pairs.time_floor),
        (1 / np.log1p(events.lengths.clip(min=1))).astype(np.float32),
        (rarity / np.log1p(index.sequence_counts().clip(min=1))).astype(np.float32),
        rarity.astype(np.float32),
    )
    joined = _Spaces(
        np.hstack([np.empty((events.n_items, 0), np.float32), *(vectors for vectors, _ in spaces)]),
        np.cumsum([0, *(vectors.shape[1] for vectors, _ in spaces)]),
        np.array([power for _, power in spaces], np.int64),
    )
    partners = np.repeat((events.lengths - 1).clip(max=2 * window), events.lengths)
    room = np.bincount(events.items, partners, events.n_items).clip(max=min(config.neighbours, events.n_items))
    table = Neighbours.with_room(room.astype(np.int64))
    in_threads(lambda start, stop: _fill(index, weights, joined, start, stop, table), events.n_items, 256)
    return table


@kernel
def _fill(index: Occurrences, weights: _PairWeights, spaces: _Spaces, start: int, stop: int, table: Neighbours) -> None:
    n_items, window = len(table.sizes), len(weights.by_step) // 2
    totals, touched = np.zeros(n_items, np.float32), np.empty(n_items + 1, np.int32)
    pairs, scores = np.empty(2 * window + 1, np.float32), np.empty(n_items, np.float32)
    for item in range(start, stop):
        size, totals[item] = 0, 1  # as if already reached, which keeps an item out of its own list
        for place in range(index.starts[item], index.starts[item + 1]):
            row, owner = index.rows[place], index.owners[place]
            low, high = max(row - window, index.offsets[owner]), min(row + window + 1, index.offsets[owner + 1])
            time, times, steps = index.times[row], index.times[low:high], weights.by_step[low - row + window :]
            for other in range(len(times)):
                closeness = np.reciprocal(np.float32(1) + np.float32(abs(times[other] - time)) * weights.time_rate)
                pairs[other] = steps[other] * max(closeness, weights.time_floor)
            size = add_row(index.items[low:high], pairs, weights.by_sequence[owner], totals, touched, size)
        totals[item] = 0
        for place in range(size):
            found = np.uint32(touched[place])
            scores[place], totals[found] = totals[found] * weights.by_item[item] * weights.by_neighbour[found], 0
        if len(spaces.powers):
            _multiply(spaces, item, touched[:size], scores)
        keep_strongest(touched[:size], scores[:size], table, item)


@kernel
def _multiply(spaces: _Spaces, item: int, others: np.ndarray, scores: np.ndarray) -> None:
    for space in range(len(spaces.powers)):
        low, high = spaces.bounds[space], spaces.bounds[space + 1]
        own = spaces.vectors[item, low:high]
        for place in range(len(others)):
            cosine = dot(own, spaces.vectors[others[place], low:high])
            scores[place] *= max(0.5 + 0.5 * cosine, 0) ** spaces.powers[space]
