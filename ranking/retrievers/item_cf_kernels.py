"""Weighted item-to-item similarity, computed one item at a time into a dense row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.events import Events
from datamodules.utils.threads import in_threads, kernel
from ranking.retrievers.config import ItemCFConfig
from ranking.retrievers.neighbour_table import Neighbours, add_row, keep_strongest
from ranking.retrievers.occurrences import (
    Occurrences,
    most_neighbours,
    pair_weights,
    room_for_pairs,
    rows_around,
    weights_by_gap,
)
from zoo.vectors.model import dot


class _Factors(NamedTuple):
    """The factors of the formula in `similar_items`, computed once."""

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
    weights = _factors(events, index, config, window, time_scale)
    joined = _join_spaces(spaces, events.n_items)
    table = Neighbours.with_room(
        most_neighbours(events, window, window).clip(max=min(config.neighbours, events.n_items))
    )
    in_threads(lambda start, stop: _fill(index, weights, joined, start, stop, table), events.n_items, 256)
    return table


def _factors(events: Events, index: Occurrences, config: ItemCFConfig, window: int, time_scale: float) -> _Factors:
    forward = np.maximum(config.pairs.step_floor, config.pairs.decay ** np.arange(window))
    rarity = events.counts.clip(min=1) ** -config.popularity_power
    return _Factors(
        by_step=weights_by_gap(forward, config.backward, events),
        time_rate=np.float32(1 / time_scale),
        time_floor=np.float32(config.pairs.time_floor),
        by_sequence=events.piecewise(lambda piece: (1 / np.log1p(piece.lengths.clip(min=1))).astype(np.float32)),
        by_item=(rarity / np.log1p(index.sequence_counts().clip(min=1))).astype(np.float32),
        by_neighbour=rarity.astype(np.float32),
    )


def _join_spaces(spaces: Sequence[tuple[np.ndarray, int]], n_items: int) -> _Spaces:
    matrices = [vectors for vectors, _ in spaces]
    widths = [vectors.shape[1] for vectors in matrices]
    return _Spaces(
        vectors=np.hstack([np.empty((n_items, 0), np.float32), *matrices]),
        bounds=np.cumsum([0, *widths]),
        powers=np.array([power for _, power in spaces], np.int64),
    )


@kernel
def _fill(index: Occurrences, weights: _Factors, spaces: _Spaces, start: int, stop: int, table: Neighbours) -> None:
    """Computes the table's rows for the items from `start` to `stop`."""
    n_items = len(table.sizes)
    window = len(weights.by_step) // 2
    totals = np.zeros(n_items, np.float32)
    touched = np.empty(n_items + 1, np.int32)
    pairs = room_for_pairs(weights.by_step)
    room = room_for_pairs(weights.by_step)
    scores = np.empty(n_items, np.float32)
    for item in range(start, stop):
        size = 0
        totals[item] = 1  # as if already reached, which keeps an item out of its own list
        for place in range(index.starts[item], index.starts[item + 1]):
            row = index.rows[place]
            owner = index.owners[place]
            first, end = index.offsets[owner], index.offsets[owner + 1]
            if len(index.steps):
                low, high = rows_around(index.steps, row, first, end, window, window)
            else:
                low, high = max(row - window, first), min(row + window + 1, end)
            if len(index.strengths):
                by_step = pair_weights(index.steps, index.strengths, row, low, high, weights.by_step, room)
            else:
                by_step = weights.by_step[low - row + window :]  # from the step that leads to `low`
            time = index.times[row]
            times = index.times[low:high]
            for other in range(len(times)):
                gap = np.float32(abs(times[other] - time))
                closeness = np.reciprocal(np.float32(1) + gap * weights.time_rate)
                pairs[other] = by_step[other] * max(closeness, weights.time_floor)
            size = add_row(index.items[low:high], pairs, weights.by_sequence[owner], totals, touched, size)
        totals[item] = 0
        for place in range(size):
            neighbour = np.uint32(touched[place])
            scores[place] = totals[neighbour] * weights.by_item[item] * weights.by_neighbour[neighbour]
            totals[neighbour] = 0
        if len(spaces.powers):
            _multiply_by_cosines(spaces, item, touched[:size], scores)
        keep_strongest(touched[:size], scores[:size], table, item)


@kernel
def _multiply_by_cosines(spaces: _Spaces, item: int, others: np.ndarray, scores: np.ndarray) -> None:
    for space in range(len(spaces.powers)):
        low = spaces.bounds[space]
        high = spaces.bounds[space + 1]
        own = spaces.vectors[item, low:high]
        for place in range(len(others)):
            cosine = dot(own, spaces.vectors[others[place], low:high])
            scores[place] *= max(0.5 + 0.5 * cosine, 0) ** spaces.powers[space]
