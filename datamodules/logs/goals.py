"""Choosing a log's goal from its flags and its times, and ordering its rows to suit."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.clock import YEAR
from datamodules.errors import UsageError
from datamodules.goal import Goal
from datamodules.logs.rows import LogRows
from datamodules.options import TIE_BREAKER, USER, DataOptions
from datamodules.steps import neutral_order, opens_step
from datamodules.tables.column_roles import Roles
from datamodules.tables.time_scales import read_duration
from datamodules.utils import disk
from datamodules.utils.arrays import pick
from datamodules.utils.hashing import hash64

EVENT = "event"
BASKET = "basket"
ONE_TIME_PEOPLE = 0.95
"""Many of a shop's customers buy once. Their baskets are still steps, unless a larger share than this does."""
MAX_WINDOW = 30 * YEAR


class Choice(NamedTuple):
    """A goal, and why it treats ties as it does."""

    goal: Goal
    reason: str
    predict: str | None
    """The --predict that treats the ties of other data alike. None if this log has no times."""


def choose_goal(rows: LogRows, roles: Roles, options: DataOptions, remembered: Collection[str]) -> Choice:
    """The goal of these sorted rows. A --predict that a run `remembered` is passed over where they cannot meet it."""
    predict = options.predict
    window = None
    try:
        window = _window_of(predict, rows)
    except UsageError:
        if "predict" not in remembered:
            raise
    goal = Goal(window=window, target=tuple(options.target))
    if predict == EVENT:
        return Choice(goal, "the rows order the events that share a time (--predict event)", predict)
    if rows.times.clock == "none":
        return Choice(goal, "there are no times, so the rows give the order", predict)
    rows = _with_items(rows)
    n_steps = sum(int(_step_starts(rows, *piece).sum()) for piece in rows.pieces())
    if n_steps == len(rows):
        return Choice(goal, "no two events of a sequence share a time", predict or BASKET)
    if times_cannot_order(rows, roles, options):
        return Choice(goal, "most sequences have a single time, so the rows give the order", EVENT)
    reason = (
        f"events that share a time are one step, without an order: {n_steps:,} steps of {len(rows) / n_steps:.2f} "
        "events on average (--predict event goes by the rows)"
    )
    return Choice(goal.model_copy(update={"steps": True}), reason, predict or BASKET)


def times_cannot_order(rows: LogRows, roles: Roles, options: DataOptions) -> bool:
    """Whether most sequences of several events give all the same time, and no flag insists on steps."""
    if options.predict not in (None, EVENT):
        return False
    n_several = n_single_timed = 0
    for piece, offsets in rows.pieces():
        has_several = np.diff(offsets) > 1
        n_steps = np.add.reduceat(_step_starts(rows, piece, offsets), offsets[:-1])
        n_several += int(has_several.sum())
        n_single_timed += int((n_steps[has_several] == 1).sum())
    are_people = roles.are_people and not options.session_gap and options.predict is None
    return n_single_timed > (ONE_TIME_PEOPLE if are_people else 0.5) * n_several


def in_steps(rows: LogRows) -> LogRows:
    """The rows with no trace of the file's order within a step. A row without an item comes last in its own."""
    columns = rows.columns if rows.users is None else {**rows.columns, USER: rows.users}

    def order_of(piece: slice, offsets: np.ndarray) -> np.ndarray:
        starts = _step_starts(rows, piece, offsets)
        items = rows.items[piece]
        order = neutral_order(starts, rows.item_keys[items], rows.times.values[piece], pick(columns, piece))
        if (items < 0).any():
            order = order[np.lexsort((items[order] < 0, np.cumsum(starts)))]
        return piece.start + order

    rows = rows.take(disk.joined(order_of(*piece) for piece in rows.pieces()))
    if not rows.ties:
        return rows
    tie_breakers = rows.ties[0]
    for values in rows.ties[1:]:
        tie_breakers = disk.piecewise(hash64, tie_breakers, values)
    return replace(rows, columns={**rows.columns, TIE_BREAKER: tie_breakers})


def _with_items(rows: LogRows) -> LogRows:
    """Only some models keep the rows without an item, and the goal must not depend on the model."""
    has_item = disk.piecewise(lambda items: items >= 0, rows.items)
    return rows if has_item.all() else rows.take(disk.rows_where(has_item))


def _step_starts(rows: LogRows, piece: slice, offsets: np.ndarray) -> np.ndarray:
    return opens_step(offsets, [values[piece] for values in (rows.times.values, *rows.ties)])


def _window_of(predict: str | None, rows: LogRows) -> int | None:
    """The length of the window that --predict asks for, if any."""
    if predict in (None, EVENT):
        return None
    if predict != BASKET and not predict.strip()[:1].isdecimal():
        raise UsageError(f"--predict takes event, basket or a length of time such as 30d, and not {predict!r}.")
    if rows.times.clock == "none":
        raise UsageError(f"--predict {predict} needs times. Name their column with --time.")
    if predict == BASKET:
        return None
    if re.fullmatch(r"[\d.\s]+M\s*", predict):  # it would be read as minutes
        raise UsageError(f"--predict {predict} may mean months or minutes. Write it like 90d or 3min.")
    window = read_duration("--predict", predict, rows.times)
    if not 0 < window <= MAX_WINDOW:
        raise UsageError(f"--predict {predict} must be longer than 0, and no longer than 30 years.")
    return window
