"""How often a candidate occurs near the history's items in other sequences.

Pairs are counted anew for each query, so that only the events before its time count.
"""

from typing import NamedTuple

import numpy as np

from datamodules.events import Arrays, Events
from datamodules.steps import step_ages
from datamodules.utils.arrays import positions_in
from datamodules.utils.threads import kernel
from ranking.features.archive import Archive
from ranking.features.registry import Batch, feature
from ranking.retrievers.occurrences import Occurrences, gap_between
from ranking.retrievers.second_order import mark

NEWEST = 20
"""How many of a history's newest events count."""
OCCURRENCES = 200
"""How many of an item's latest events are read. They stand for all of its events."""
WINDOW = 40
"""The most rows between the two events of a pair."""
DECAY = 0.8
MIN_OVERLAP = 3
"""A sequence that ends with so many of the items that a history begins with is taken for the query's own."""
PAIR_GAPS = 2
QUERY_GAPS = 100
"""Time scales, in median gaps: between the events of a pair, and from a pair to the query."""
SLOTS = 2**13
"""Of the hash table of the sequences that one query reads: a power of two, and twice NEWEST * OCCURRENCES or more."""
FREE = -1

SUMS = ("pairs", "forward", "backward", "last_forward", "last_backward", "previous", "share", "affinity", "anchors")
TIMED_SUMS = ("quick", "last_quick", "current")
STEP_SUMS = ("together",)
MINIMA = ("steps", "age", "remoteness", "gap")
COLUMNS = (*SUMS, *TIMED_SUMS, *STEP_SUMS, *MINIMA)
(PAIRS, FORWARD, BACKWARD, LAST_FORWARD, LAST_BACKWARD, PREVIOUS, SHARE, AFFINITY, ANCHORS) = range(9)
(QUICK, LAST_QUICK, CURRENT, TOGETHER, STEPS, AGE, REMOTENESS, GAP) = range(9, 17)


class _Queries(NamedTuple):
    """A batch of queries, as the kernels read it."""

    offsets: np.ndarray
    items: np.ndarray
    ages: np.ndarray
    """For each event of a history, how many steps follow its own."""
    counts: np.ndarray
    """For each event of a history, its item's events before the horizon."""
    now: np.ndarray
    horizon: np.ndarray
    sequences: np.ndarray
    """The archive's sequence with each query's id, or ABSENT."""
    by_beginning_alone: bool


class _Anchors(NamedTuple):
    """A query's items, newest first. Each is read at the entries `starts[anchor]:stops[anchor]` of the occurrences."""

    ages: np.ndarray
    counts: np.ndarray
    """The item's events before the horizon, of which those entries are the latest."""
    starts: np.ndarray
    stops: np.ndarray


class _Scratch(NamedTuple):
    """Arrays that the queries of a batch use in turn."""

    decays: np.ndarray
    """The powers of DECAY."""
    columns: np.ndarray
    """By item: its column among the query's candidates, or -1."""
    sequences: np.ndarray
    """By slot: a sequence that holds an anchor, or FREE. An array by sequence would be as long as the log."""
    slots: np.ndarray
    """By an anchor and the number of its entry: the slot of that entry's sequence."""
    affinities: np.ndarray
    """By slot: how much of the query's history the sequence holds."""
    is_excluded: np.ndarray
    """By slot: whether the sequence is taken for the query's own."""
    last_anchors: np.ndarray
    """By candidate: the last anchor that it was paired with, or -1."""


@feature()
def co_occurrence(batch: Batch) -> Arrays:
    """The `pair_statistics` of each candidate, and two of them relative to the candidate's count."""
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
    `forward` and `backward` also by DECAY ** (steps - 1), as do `last_...` and `previous` for the two newest steps,
    `together` for the pairs within a step, and `share`, which divides by the item's count; `quick` by the time
    between the two, `current` by the time to the query, and `affinity` by how much of the history the sequence holds.
    `anchors` counts the history's items that have a pair.
    The minima are of steps, age, time gap and `remoteness`, the inverse of affinity.

    The query's own sequence is known by its id or its items. In a contest its later events are evidence, so they count.
    """
    counts = archive.counts_before(history.items[:, None], horizon[history.owners])[:, 0]
    found = np.zeros((*candidates.shape, len(COLUMNS)), np.float32)
    found[..., STEPS:] = np.inf
    sequences = positions_in(archive.events.keys, history.keys)
    by_beginning = contest or archive.as_in_0_2
    queries = _Queries(
        history.offsets,
        history.items,
        step_ages(history),
        counts.astype(np.int32),
        now,
        horizon,
        sequences,
        by_beginning,
    )
    _count(archive.occurrences, queries, archive.period.rate, candidates, found)

    columns = dict(zip(COLUMNS, np.moveaxis(found, -1, 0), strict=True))
    for name in MINIMA:  # a candidate without a pair has none
        columns[name] = np.where(np.isinf(columns[name]), np.float32(np.nan), columns[name])
    if not archive.events.timed:
        for name in (*TIMED_SUMS, "gap"):
            del columns[name]
    if not archive.events.goal.steps:
        del columns["together"]
    return columns


@kernel
def _count(index: Occurrences, queries: _Queries, rate: float, candidates: np.ndarray, found: np.ndarray) -> None:
    """Fills `found`, which is by query, candidate and name in COLUMNS."""
    scratch = _Scratch(
        decays=DECAY ** np.arange(max(WINDOW, NEWEST)),
        columns=np.full(len(index.starts) - 1, -1, np.int32),
        sequences=np.full(SLOTS, FREE),
        slots=np.empty((NEWEST, OCCURRENCES), np.int32),
        affinities=np.zeros(SLOTS, np.float32),
        is_excluded=np.zeros(SLOTS, np.bool_),
        last_anchors=np.empty(candidates.shape[1], np.int64),
    )
    for query in range(len(candidates)):
        anchors = _anchors_of(index, queries, query)
        mark(scratch.columns, candidates[query], True)
        scratch.last_anchors[:] = -1

        _assign_slots(index, anchors, scratch)
        _add_affinities(anchors, scratch)
        _exclude_own_sequence(index, queries, query, anchors, scratch)
        _add_pairs(index, queries, query, anchors, scratch, rate, found[query])

        for anchor in range(len(anchors.counts)):
            for slot in scratch.slots[anchor, : anchors.stops[anchor] - anchors.starts[anchor]]:
                scratch.sequences[slot] = FREE
                scratch.affinities[slot] = 0
                scratch.is_excluded[slot] = False
        mark(scratch.columns, candidates[query], False)


@kernel
def _anchors_of(index: Occurrences, queries: _Queries, query: int) -> _Anchors:
    rows = slice(queries.offsets[query], queries.offsets[query + 1])
    items = queries.items[rows][::-1][:NEWEST]
    counts = queries.counts[rows][::-1][:NEWEST]
    stops = index.starts[items] + counts
    starts = stops - np.minimum(counts, OCCURRENCES)
    return _Anchors(queries.ages[rows][::-1][:NEWEST], counts, starts, stops)


@kernel
def _assign_slots(index: Occurrences, anchors: _Anchors, scratch: _Scratch) -> None:
    """Gives a slot to each sequence that holds an anchor: the first free one from its hash on."""
    for anchor in range(len(anchors.counts)):
        for number, owner in enumerate(index.owners[anchors.starts[anchor] : anchors.stops[anchor]]):
            slot = (owner * 2654435761 >> 16) % SLOTS  # Knuth's multiplier spreads a run of neighbours
            while scratch.sequences[slot] != FREE and scratch.sequences[slot] != owner:
                slot = (slot + 1) % SLOTS
            scratch.sequences[slot] = owner
            scratch.slots[anchor, number] = slot


@kernel
def _add_affinities(anchors: _Anchors, scratch: _Scratch) -> None:
    """Credits each sequence for the anchors that it holds. Recent and rare ones count more."""
    for anchor in range(len(anchors.counts)):
        credit = np.sqrt(scratch.decays[anchors.ages[anchor]]) / np.log(2 + anchors.counts[anchor])
        for slot in scratch.slots[anchor, : anchors.stops[anchor] - anchors.starts[anchor]]:
            scratch.affinities[slot] += credit


@kernel
def _exclude_own_sequence(
    index: Occurrences, queries: _Queries, query: int, anchors: _Anchors, scratch: _Scratch
) -> None:
    """Marks the sequences that are the query's own, by their id or their items."""
    history = queries.items[queries.offsets[query] : queries.offsets[query + 1]]
    for anchor in range(len(anchors.counts)):
        for entry in range(anchors.starts[anchor], anchors.stops[anchor]):
            row = index.rows[entry]
            owner = index.owners[entry]
            end = _end_of(index, owner, queries.horizon[query])
            sequence = index.items[index.offsets[owner] : end]
            # If this event is the anchor itself, the two share the history before it and the sequence from it on.
            overlap = (len(history) - 1 - anchor) + (end - row)
            is_own = owner == queries.sequences[query] or _overlaps(sequence, history, overlap)
            if (is_own and not queries.by_beginning_alone) or _begins(history, sequence):
                scratch.is_excluded[scratch.slots[anchor, entry - anchors.starts[anchor]]] = True


@kernel
def _add_pairs(
    index: Occurrences,
    queries: _Queries,
    query: int,
    anchors: _Anchors,
    scratch: _Scratch,
    rate: float,
    found: np.ndarray,
) -> None:
    """Adds each pair of an anchor's event and a candidate's event near it to that candidate's row of `found`."""
    for anchor in range(len(anchors.counts)):
        count = anchors.counts[anchor]
        age = anchors.ages[anchor]
        for entry in range(anchors.starts[anchor], anchors.stops[anchor]):
            row = index.rows[entry]
            owner = index.owners[entry]
            slot = scratch.slots[anchor, entry - anchors.starts[anchor]]
            if scratch.is_excluded[slot]:
                continue
            first = index.offsets[owner]
            end = _end_of(index, owner, queries.horizon[query])
            copies = count / (anchors.stops[anchor] - anchors.starts[anchor])  # the events that this one stands for
            weight = copies * scratch.decays[age] / np.log1p(end - first)
            affinity = scratch.affinities[slot]
            for other in range(max(first, row - WINDOW), min(end, row + WINDOW + 1)):
                column = scratch.columns[index.items[other]]
                if column < 0 or other == row:
                    continue
                ahead = gap_between(index.steps, row, other)
                steps = abs(ahead)
                gap = abs(index.times[other] - index.times[row]) * rate
                gap_to_query = abs(index.times[other] - queries.now[query]) * rate
                near = weight * scratch.decays[max(steps - 1, 0)]
                quick = weight / (1 + gap / PAIR_GAPS)

                cell = found[column]
                cell[PAIRS] += copies
                cell[FORWARD if ahead > 0 else BACKWARD if ahead else TOGETHER] += near
                cell[SHARE] += near / count
                cell[AFFINITY] += weight * affinity**2
                cell[QUICK] += quick
                cell[CURRENT] += weight / (1 + gap_to_query / QUERY_GAPS)
                if age == 0:
                    cell[LAST_FORWARD if ahead > 0 else LAST_BACKWARD] += near
                    cell[LAST_QUICK] += quick
                elif age == 1:
                    cell[PREVIOUS] += near
                cell[ANCHORS] += scratch.last_anchors[column] != anchor
                scratch.last_anchors[column] = anchor
                cell[STEPS] = min(cell[STEPS], steps)
                cell[AGE] = min(cell[AGE], age)
                cell[REMOTENESS] = min(cell[REMOTENESS], 1 / affinity)
                cell[GAP] = min(cell[GAP], gap)


@kernel
def _end_of(index: Occurrences, owner: int, horizon: int) -> int:
    """The row at which a sequence's events before the horizon end."""
    first = index.offsets[owner]
    end = index.offsets[owner + 1]
    if index.times[end - 1] < horizon:
        return end
    return first + np.searchsorted(index.times[first:end], horizon)


@kernel
def _overlaps(sequence: np.ndarray, history: np.ndarray, overlap: int) -> bool:
    """Whether the history begins with the sequence's end, as when a client sends only the latest items."""
    return MIN_OVERLAP <= overlap <= len(sequence) and _begins(history, sequence[len(sequence) - overlap :])


@kernel
def _begins(items: np.ndarray, beginning: np.ndarray) -> bool:
    """Whether `items` starts with `beginning`."""
    return len(beginning) <= len(items) and beginning[0] == items[0] and (beginning == items[: len(beginning)]).all()
