"""From a request's events to the rows of a journal."""

from operator import attrgetter

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.logs.from_lists import times_of
from datamodules.logs.ids import PLACEHOLDERS
from datamodules.logs.journal import Row
from datamodules.logs.marks import marks_of_lists
from datamodules.options import IS_TARGET, WEIGHT
from datamodules.tables.values import text_of
from nextstop.runs.record import Record
from nextstop.serving.bodies import Event


def rows_of(events: list[Event], record: Record) -> list[Row]:
    """Reads the events as the run read its log. A mistake names the event by its place, from 0."""
    if not events:
        return []

    def column(name: str) -> pd.Series:
        return pd.Series(list(map(attrgetter(name), events)), name=name, dtype=object).rename_axis("event")

    def ids(name: str, needed: bool) -> list[str]:
        values = list(map(attrgetter(name), events))
        texts = {value: "" if text_of(value) in PLACEHOLDERS else text_of(value) for value in set(values)}
        found = list(map(texts.__getitem__, values))
        if needed and "" in found:
            raise UsageError(f"events.{found.index('')}.{name} is missing.")
        return found

    times = _read_times(column("time"), record)
    marks = marks_of_lists({"types": column("type"), "weights": column("weight")}, record.events, record.options)
    types = ids("type", needed=IS_TARGET in marks)
    targets = marks.get(IS_TARGET, np.ones(len(events), bool)).tolist()
    if record.options.target and IS_TARGET not in marks:
        targets = [event.target for event in events]
        if None in targets:
            raise UsageError(f"events.{targets.index(None)}.target is missing, and this run's --target needs it.")
    weights = marks.get(WEIGHT, np.ones(len(events))).tolist()
    sequences, items, users = ids("sequence", needed=True), ids("item", needed=True), ids("user", needed=False)
    return list(map(Row, sequences, times.tolist(), items, types, weights, targets, users))


def _read_times(column: pd.Series, record: Record) -> np.ndarray:
    """A number's unit is told by its size, so those of each size are read apart, and no event decides another's."""
    wholes = (str(time).partition(".")[0] for time in column.tolist())
    n_digits = np.array([len(whole) if whole.isdigit() else 0 for whole in wholes])
    times = np.zeros(len(column), np.int64)
    for size in np.unique(n_digits):
        times[n_digits == size] = times_of(column[n_digits == size].infer_objects(), record.events, record.options)
    return times
