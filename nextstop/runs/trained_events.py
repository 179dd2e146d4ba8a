"""Recognising the events that a run learned from."""

from functools import partial

import numpy as np

from datamodules.events import Events
from datamodules.options import USER
from datamodules.utils import disk
from datamodules.utils.hashing import hash64


def sorted_hashes(events: Events) -> np.ndarray:
    """The hashes of all the events, as `was_trained` looks them up. A run of format 1 keeps these, and not its log."""
    hashes = events.piecewise(partial(_hashes_of, by_items=True)).ravel()
    hashes.sort()
    return hashes


def was_trained(trained_hashes: np.ndarray, clock: str, events: Events, rows: np.ndarray) -> np.ndarray:
    """Whether a run trained on each of the events in `rows`, given its sorted hashes and the clock of its times.

    Where the events have times of the same clock, those alone decide.
    """
    has_comparable_times = events.timed and events.schema.clock == clock
    hashes = events.piecewise(partial(_hashes_of, by_items=not has_comparable_times))

    def are_known(some_rows: np.ndarray) -> np.ndarray:
        sought = hashes[some_rows]
        nearest = trained_hashes.take(disk.places_in(trained_hashes, sought.ravel()), mode="clip")
        return (nearest.reshape(sought.shape) == sought).any(axis=1)

    return disk.piecewise(are_known, rows)


def _hashes_of(events: Events, by_items: bool) -> np.ndarray:
    """A row for each event, of up to three hashes that identify it:

    - if `by_items`: the sequence's id, with all its items up to the event;
    - if there are times: the sequence's id, with the event's item and time;
    - if there are users too: the same with the user, as trips that are cut at pauses get new ids in each file.
    """
    owners = events.owners
    hashes = []
    if by_items:
        prefix_hashes = events.running_sums(hash64(events.items, events.positions))  # overflows, which is fine here
        hashes.append(hash64(events.keys[owners], prefix_hashes))
    if events.timed:
        owner_ids = [events.keys]
        if USER in events.traits:
            owner_ids.append(events.traits[USER])
        for ids in owner_ids:
            owner_and_item = hash64(ids[owners], events.items)
            hashes.append(hash64(owner_and_item, events.times))
    return np.stack(hashes, axis=1)
