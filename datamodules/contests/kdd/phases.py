"""The held-out click rule of the KDD Cup 2020 Debiasing track, and the phases that it goes by."""

from dataclasses import replace

import numpy as np

from datamodules.events import Events, Queries
from datamodules.options import TIME
from datamodules.utils.arrays import offsets_of
from datamodules.utils.ragged import Ragged
from datamodules.validation.folds import Fold, HeldOut

PHASES = "phases"
"""Column: bit T is set if the files of phase T hold the click."""
PHASE = "phase"
"""Trait of a query user, and field of a query's `coming`."""
QUERY_TIME = "query_time"
"""Trait of a query user."""
NO_PHASE = -1
MIN_CLICKS = 3


def queries_of(events: Events, users: np.ndarray) -> Queries:
    """These users' queries. A history is every click before the query's time, from whichever phase."""
    earlier = events.times < events.traits[QUERY_TIME][events.owners]
    lengths = events.count_each(earlier)
    coming = {TIME: events.traits[QUERY_TIME][users], PHASE: events.traits[PHASE][users]}
    return Queries(events.take(users, lengths[users]), coming)


def split_clicks(events: Events) -> Fold:
    """Holds out each query user's last click of their own phase, and moves their query to its time.

    Every click of that user on that item leaves every phase. Splitting the visible events gives the next level.
    """
    owners = events.owners
    phases = events.traits[PHASE]
    own_phase_bit = np.where(phases == NO_PHASE, 0, 1 << phases.clip(min=0))
    eligible = (events.columns[PHASES] & own_phase_bit[owners]) != 0
    eligible &= events.times < events.traits[QUERY_TIME][owners]
    # Each user's range among the eligible clicks. The last of the range is the target.
    bounds = offsets_of(eligible)[events.offsets]
    asked = np.diff(bounds) >= MIN_CLICKS
    users = np.flatnonzero(asked)
    target_rows = np.flatnonzero(eligible)[bounds[users + 1] - 1]

    targets = np.zeros(events.n_sequences, np.int32)
    targets[users] = events.items[target_rows]
    query_times = events.traits[QUERY_TIME].copy()
    query_times[users] = events.times[target_rows]
    visible = events.where(~asked[owners] | (events.items != targets[owners]))
    visible = replace(visible, traits={**events.traits, QUERY_TIME: query_times})
    return Fold.of(visible, HeldOut(queries_of(visible, users), Ragged.singles(targets[users])))


def phase_copies(events: Events) -> list[np.ndarray]:
    """The rows that each phase's files hold. Phases overlap, so a click may stand in several."""
    masks = np.where(events.items >= 0, events.columns[PHASES], 0)
    last_click_phase = int(masks.max(initial=1)).bit_length() - 1
    last_query_phase = events.traits[PHASE].max(initial=0)
    n_phases = max(last_click_phase, last_query_phase) + 1
    return [np.flatnonzero((masks >> phase) & 1) for phase in range(n_phases)]


def phase_counts(events: Events, copies: list[np.ndarray]) -> np.ndarray:
    """The number of clicks with a row an item and a column a phase. `copies` comes from `phase_copies`."""
    return np.stack([np.bincount(events.items[rows], minlength=events.n_items) for rows in copies], axis=1)
