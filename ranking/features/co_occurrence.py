"""How a candidate stands to the history's items in other sequences. Counted for each query, so it can stop in time."""

from typing import NamedTuple

import numpy as np

from datamodules.events import Arrays, Events
from datamodules.utils.arrays import positions_in
from datamodules.utils.threads import kernel
from ranking.features.archive import Archive
from ranking.features.registry import Batch, feature
from ranking.retrievers.occurrences import Occurrences
from ranking.retrievers.second_order import mark

NEWEST = 20
"""Of a history's events."""
OCCURRENCES = 200
"""Of an item's events, the latest so many stand for all."""
WINDOW = 40
DECAY = 0.8
MIN_OVERLAP = 3
"""A sequence that ends with so many of the items that a history begins with is taken for the query's own."""
PAIR_GAPS, QUERY_GAPS = 2, 100
"""Time scales, in median gaps: between the events of a pair, and from a pair to the query."""

SUMS = ("pairs", "forward", "backward", "last_forward", "last_backward", "previous", "share", "affinity", "anchors")
TIMED_SUMS = ("quick", "last_quick", "current")
LEASTS = ("steps", "age", "remoteness", "gap")
COLUMNS = (*SUMS, *TIMED_SUMS, *LEASTS)
(PAIRS, FORWARD, BACKWARD, LAST_FORWARD, LAST_BACKWARD, PREVIOUS, SHARE, AFFINITY, ANCHORS) = range(9)
(QUICK, LAST_QUICK, CURRENT, STEPS, AGE, REMOTENESS, GAP) = range(9, 16)


class _Asked(NamedTuple):
    offsets: np.ndarray
    items: np.ndarray
    counts: np.ndarray
    """For each event of a history, its item's events before the horizon."""
    now: np.ndarray
    horizon: np.ndarray
    sequences: np.ndarray
    """The archive's sequence with each query's id, or ABSENT."""
    by_beginning_alone: bool


@feature()
def co_occurrence(batch: Batch) -> Arrays:
    columns: dict[str, np.ndarray] = {}
    counts = batch.archive.counts_before(batch.items, batch.horizon).clip(min=1).astype(np.float32)
    for side, events in batch.sides.items():
        found = pair_statistics(batch.archive, events, batch.items, batch.now, batch.horizon, batch.contest)
        found["explained"] = found["pairs"] / counts
        found["specific"] = (found["forward"] + found["backward"]) / counts
        columns |= {side + name: values for name, values in found.items()}
    return columns


def pair_statistics(
    archive: Archive, history: Events, candidates: np.ndarray, now: np.ndarray, horizon: np.ndarray, contest: bool
) -> dict[str, np.ndarray]:
    """Sums and minima over the pairs (an item of the history, the candidate) that other sequences hold.

    `pairs` counts them. The other sums weigh a pair by DECAY ** (its item's age in the history) / ln(1 + length):
    `forward` and `backward` also by DECAY ** (steps - 1), as do `last_...` and `previous` for the two newest items,
    and `share`, which divides by the item's count; `quick` by the time between the two, `current` by the time to
    the query, and `affinity` by how much of the history the sequence holds. `anchors` counts the history's items
    that have a pair. The minima are of steps, age, time gap and `remoteness`, the inverse of affinity.

    The query's own sequence is known by its id or its items. In a contest its later events are evidence, so they count.
    """
    counts = archive.counts_before(history.items[:, None], horizon[history.owners])[:, 0]
    found = np.zeros((*candidates.shape, len(COLUMNS)), np.float32)
    found[..., STEPS:] = np.inf
    sequences = positions_in(archive.events.keys, history.keys)
    by_beginning = contest or archive.as_in_0_2
    asked = _Asked(history.offsets, history.items, counts.astype(np.int32), now, horizon, sequences, by_beginning)
    _count(archive.occurrences, asked, archive.period.rate, candidates, found)
    columns = dict(zip(COLUMNS, np.moveaxis(found, -1, 0), strict=True))
    columns |= {name: np.where(np.isinf(columns[name]), np.float32(np.nan), columns[name]) for name in LEASTS}
    return {
        name: values for name, values in columns.items() if archive.events.timed or name not in (*TIMED_SUMS, "gap")
    }


@kernel
def _count(index: Occurrences, asked: _Asked, rate: float, candidates: np.ndarray, found: np.ndarray) -> None:
    columns, affinities = np.full(len(index.starts) - 1, -1, np.int32), np.zeros(len(index.offsets), np.float32)
    fading, anchored = DECAY ** np.arange(max(WINDOW, NEWEST)), np.empty(candidates.shape[1], np.int64)
    own_to = np.full(len(index.offsets), -1, np.int32)
    for query in range(len(candidates)):
        own = slice(asked.offsets[query], asked.offsets[query + 1])
        history, counts = asked.items[own], asked.counts[own][::-1][:NEWEST]
        stops = index.starts[history[::-1][:NEWEST]] + counts
        starts = stops - np.minimum(counts, OCCURRENCES)
        mark(columns, candidates[query], True)
        anchored[:] = -1
        for age in range(len(counts)):
            for entry in range(starts[age], stops[age]):
                row, owner = index.rows[entry], index.owners[entry]
                affinities[owner] += np.sqrt(fading[age]) / np.log(2 + counts[age])
                end = _end_of(index, owner, asked.horizon[query])
                overlap = len(history) - 1 - age + end - row  # if this event is the history's own
                sequence = index.items[index.offsets[owner] : end]
                is_own = owner == asked.sequences[query] or _overlaps(sequence, history, overlap)
                if (is_own and not asked.by_beginning_alone) or _begins(history, sequence):
                    own_to[owner] = query
        for age in range(len(counts)):
            for entry in range(starts[age], stops[age]):
                row, owner = index.rows[entry], index.owners[entry]
                if own_to[owner] == query:
                    continue
                first, end = index.offsets[owner], _end_of(index, owner, asked.horizon[query])
                copies = counts[age] / (stops[age] - starts[age])
                weight, affinity = copies * fading[age] / np.log1p(end - first), affinities[owner]
                for other in range(max(first, row - WINDOW), min(end, row + WINDOW + 1)):
                    column = columns[index.items[other]]
                    if column < 0 or other == row:
                        continue
                    cell, steps = found[query, column], abs(other - row)
                    gap = abs(index.times[other] - index.times[row]) * rate
                    near, quick = weight * fading[steps - 1], weight / (1 + gap / PAIR_GAPS)
                    cell[PAIRS] += copies
                    cell[FORWARD if other > row else BACKWARD] += near
                    cell[SHARE] += near / counts[age]
                    cell[AFFINITY] += weight * affinity**2
                    cell[QUICK] += quick
                    cell[CURRENT] += weight / (1 + abs(index.times[other] - asked.now[query]) * rate / QUERY_GAPS)
                    if age == 0:
                        cell[LAST_FORWARD if other > row else LAST_BACKWARD] += near
                        cell[LAST_QUICK] += quick
                    elif age == 1:
                        cell[PREVIOUS] += near
                    cell[ANCHORS] += anchored[column] != age
                    anchored[column] = age
                    cell[STEPS], cell[AGE] = min(cell[STEPS], steps), min(cell[AGE], age)
                    cell[REMOTENESS], cell[GAP] = min(cell[REMOTENESS], 1 / affinity), min(cell[GAP], gap)
        for age in range(len(counts)):
            affinities[index.owners[starts[age] : stops[age]]] = 0
        mark(columns, candidates[query], False)


@kernel
def _end_of(index: Occurrences, owner: int, horizon: int) -> int:
    """The row at which a sequence's events before the horizon end."""
    first, end = index.offsets[owner], index.offsets[owner + 1]
    return end if index.times[end - 1] < horizon else first + np.searchsorted(index.times[first:end], horizon)


@kernel
def _overlaps(sequence: np.ndarray, history: np.ndarray, overlap: int) -> bool:
    """Whether the history begins with the sequence's end, as when a client sends only the latest items."""
    return MIN_OVERLAP <= overlap <= len(sequence) and _begins(history, sequence[len(sequence) - overlap :])


@kernel
def _begins(items: np.ndarray, beginning: np.ndarray) -> bool:
    return len(beginning) <= len(items) and beginning[0] == items[0] and (beginning == items[: len(beginning)]).all()
