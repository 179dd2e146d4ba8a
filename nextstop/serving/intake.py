"""From a request's events to the rows of a journal."""

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.logs.from_lists import times_of
from datamodules.logs.ids import PLACEHOLDERS
from datamodules.logs.journal import Row
from datamodules.logs.marks import marks_of_lists
from datamodules.options import IS_TARGET, WEIGHT
from datamodules.tables.values import labels
from nextstop.runs.record import Record
from nextstop.serving.bodies import Event


def rows_of(events: list[Event], record: Record) -> list[Row]:
    """Reads the events as the run read its log. A mistake names the event by its place, from 0."""
    if not events:
        return []
    table = pd.DataFrame(list(map(vars, events)), dtype=object).rename_axis("event")

    def ids(name: str, needed: bool) -> list[str]:
        found = labels(table[name]).without(PLACEHOLDERS)
        if needed and (found.codes < 0).any():
            raise UsageError(f"events.{np.argmax(found.codes < 0)}.{name} is missing.")
        return found.values().tolist()

    times = np.zeros(len(events), np.int64)
    is_text = np.array([isinstance(event.time, str) for event in events])
    for alike in filter(np.any, (is_text, ~is_text)):  # apart, or a good number would be blamed for a bad text
        times[alike] = times_of(table["time"][alike].infer_objects(), record.events, record.options)
    marks = marks_of_lists(
        {"types": table["type"], "weights": table["weight"].infer_objects()}, record.events, record.options
    )
    types = ids("type", needed=IS_TARGET in marks)
    targets = marks.get(IS_TARGET, np.ones(len(events), bool)).tolist()
    if record.options.target and IS_TARGET not in marks:
        targets = [event.target for event in events]
        if None in targets:
            raise UsageError(f"events.{targets.index(None)}.target is missing, and this run's --target needs it.")
    weights = marks.get(WEIGHT, np.ones(len(events))).tolist()
    sequences, items, users = ids("sequence", needed=True), ids("item", needed=True), ids("user", needed=False)
    return list(map(Row, sequences, times.tolist(), items, types, weights, targets, users))
