"""Recognising the events that a run learned from, without keeping them."""

import numpy as np

from datamodules.events import Events
from datamodules.options import USER
from datamodules.utils.arrays import ABSENT, offsets_of, positions_in
from datamodules.utils.hashing import hash64


def event_hashes(events: Events, by_items: bool = True) -> np.ndarray:
    """Hashes that identify each event, in an array with a column for each event and up to three rows:

    - if `by_items`: the sequence's id, with all its items up to the event;
    - if there are times: the sequence's id, with the event's item and time;
    - if there are users too: the same with the user, as trips that are cut at pauses get new ids in each file.
    """
    owners = events.owners
    hashes = []
    if by_items:
        running_sum = offsets_of(hash64(events.items, events.positions))  # overflows, which is fine for a hash
        prefix_hashes = running_sum[1:] - running_sum[events.offsets[owners]]
        hashes.append(hash64(events.keys[owners], prefix_hashes))
    if events.timed:
        owner_ids = [events.keys]
        if USER in events.traits:
            owner_ids.append(events.traits[USER])
        for ids in owner_ids:
            owner_and_item = hash64(ids[owners], events.items)
            hashes.append(hash64(owner_and_item, events.times))
    return np.stack(hashes)


def was_trained(trained_hashes: np.ndarray, clock: str, events: Events, rows: np.ndarray) -> np.ndarray:
    """Whether a run trained on each of the events in `rows`, given its sorted hashes and the clock of its times.

    Where the events have times of the same clock, those alone decide.
    """
    has_comparable_times = events.timed and events.schema.clock == clock
    hashes = event_hashes(events, by_items=not has_comparable_times)
    is_known = positions_in(trained_hashes, hashes[:, rows]) != ABSENT
    return is_known.any(axis=0)
