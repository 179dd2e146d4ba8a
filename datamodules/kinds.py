"""How the models tell events apart by their type, and by being a target."""

from collections.abc import Sequence

import numpy as np

from datamodules.events import Events
from datamodules.options import IS_TARGET, TYPE, WEIGHT
from datamodules.utils.arrays import positions_in
from datamodules.utils.hashing import keys_of

ROLES = 3
"""An event is not known to be a target or not, is evidence, or is a target."""


def count_kinds(types: Sequence[str]) -> int:
    return (len(types) + 1) * ROLES


def kinds_of(events: Events, types: Sequence[str]) -> np.ndarray:
    """A number for each event's type, among a model's `types`, and its role. It is 0 if neither is known."""
    kinds = np.zeros(len(events), np.int8)
    if TYPE in events.columns:
        kinds += (positions_in(np.sort(keys_of(list(types))), events.columns[TYPE]) + 1) * ROLES
    if IS_TARGET in events.columns:
        kinds += 1 + events.columns[IS_TARGET]
    return kinds


def marks_of(events: Events) -> set[str]:
    """Those of the columns TYPE, WEIGHT and IS_TARGET that the events have."""
    return events.columns.keys() & {TYPE, WEIGHT, IS_TARGET}


def strengths(events: Events) -> np.ndarray:
    """What each event counts for as something to predict: its weight, and less if it is only evidence.

    All the evidence together counts no more than the targets do.
    """
    n_targets = int(np.count_nonzero(events.is_target))
    evidence = np.float32(np.clip(n_targets / max(len(events) - n_targets, 1), 1e-6, 0.5))
    return events.piecewise(lambda piece: piece.weights * np.where(piece.is_target, np.float32(1), evidence))
