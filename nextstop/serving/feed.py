"""What a served run knows beyond its fit: the journal's events, as histories and as live counts."""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.clock import DAY, YEAR
from datamodules.errors import UsageError
from datamodules.events import UNDATED, Events, Queries
from datamodules.layout import Layout
from datamodules.live import REACH, Live, Segment, now_of
from datamodules.logs.goals import EVENT
from datamodules.logs.journal import ROWS_PER_READ, Journal, Row, events_of, items_of
from datamodules.logs.merge import joined
from datamodules.utils.arrays import ABSENT, padded, positions_in
from datamodules.utils.hashing import keys_of
from datamodules.vocabulary import NO_ITEM, GrowingVocabulary
from nextstop.runs.run import Run

EVENTS_COUNTED = 2**20
"""At least so many of the journal's newest events are in the live counts. Older ones go, so memory stays level."""
LARGEST_SEGMENT = 2**18
COUNTER_SLACK = 100
"""A counter may lie so many lengths of the run's log beyond it."""
SEGMENT_RATIO = 4
"""Two segments are joined unless the older is so many times as large, which keeps them few."""


class View(NamedTuple):
    """The feed at one moment. A request takes one view and keeps to it."""

    vocabulary: GrowingVocabulary
    segments: tuple[Segment, ...] = ()

    def attach(self, queries: Queries) -> Queries:
        """The queries, which must be in this view's codes, made live."""
        history = queries.history
        schema = history.schema.model_copy(update={"n_items": len(self.vocabulary)})
        live = Live.whole(self.segments, len(queries))
        return replace(queries, history=replace(history, schema=schema), live=live)


class Feed:
    """Follows a journal, which other servers may write to as well. Its methods may be called from any thread."""

    def __init__(self, run: Run, path: Path) -> None:
        check_can_take_events(run)
        self.run = run
        self.stored = run.stored_log().events
        self.journal = Journal(path, run.record.events.clock)
        self.view = View(GrowingVocabulary(run.vocabulary))
        self._lock = threading.Lock()
        self._last_id = max(self.journal.last_id() - EVENTS_COUNTED, 0)
        self.catch_up()

    def add(self, rows: list[Row]) -> int:
        """Keeps the events and counts them. Returns how many the journal did not have."""
        earliest, latest = self._credible_times()
        for number, row in enumerate(rows):
            if not earliest <= row.time <= latest:
                side = "future" if row.time > latest else "past"
                raise UsageError(f"events.{number}.time lies far in the {side}. Is its unit or its clock wrong?")
        n_added = self.journal.add(rows)
        self.catch_up()
        return n_added

    def catch_up(self) -> None:
        """Counts what the journal has gained."""
        with self._lock:
            last_id = self.journal.last_id()
            while self._last_id < last_id:
                until = min(self._last_id + ROWS_PER_READ, last_id)
                self.view = self._with_events(self._last_id, until)
                self._last_id = until

    def histories(self, sequences: Sequence[str], view: View) -> Events:
        """All that the run and the journal know of each sequence, in the order asked."""
        rows = [row for sequence in dict.fromkeys(sequences) for row in self.journal.history(sequence)]
        keys = keys_of(sequences)
        stored = sequences_of(self.stored, np.unique(keys))
        events, _ = self._joined(stored, events_of(rows, view.vocabulary, self.stored), view.vocabulary)
        return sequences_of(events, keys)

    def _with_events(self, after: int, last: int) -> View:
        """The view with the journal's events between these ids."""
        rows = self.journal.between(after, last)
        vocabulary = self.view.vocabulary.including(items_of(rows))
        new = events_of(rows, vocabulary, self.stored)
        neighbours = events_of(self.journal.around(after, last, REACH), vocabulary, self.stored)
        known, _ = joined(self._stored_around(new), neighbours)
        events, is_new = self._joined(known, new, vocabulary)
        return View(vocabulary, _appended(self.view.segments, self._segment_of(events, is_new)))

    def _stored_around(self, new: Events) -> Events:
        """The run's events that the new ones are paired with or, as after an update, are copies of."""
        stored = sequences_of(self.stored, new.keys)
        n_later = stored.count_each(stored.times >= new.times.min())
        return stored.where(stored.ages < REACH + n_later[stored.owners])

    def _segment_of(self, events: Events, is_new: np.ndarray) -> Segment:
        """As in validation, only what follows the run's own log is live."""
        if self.stored.available_from is not None:
            events = replace(events, available_from=padded(self.stored.available_from, events.n_items, UNDATED))
        _, end = self.stored.time_range
        return Segment.of(events, is_new & (events.times >= end) & (events.items != NO_ITEM))

    def _joined(self, old: Events, new: Events, vocabulary: GrowingVocabulary) -> tuple[Events, np.ndarray]:
        return joined(old, new, None if self.run.record.options.predict == EVENT else vocabulary.keys)

    def _credible_times(self) -> tuple[int, int]:
        """Dates from a year before the log until tomorrow. Where the wall clock says nothing, the log's length does."""
        start, end = self.stored.time_range
        now = max(end, now_of(self.view.segments))
        slack = COUNTER_SLACK * max(end - start, 1)
        if self.stored.schema.clock != "date":
            return start - slack, now + slack
        tomorrow = time.time_ns() + DAY
        return start - YEAR, tomorrow if now <= tomorrow else now + slack


def check_can_take_events(run: Run) -> None:
    """Refuses a run whose log holds more than a journal does."""
    record = run.record
    reasons = {
        "its log has no times": record.events.clock == "none",
        "its log is a contest's": record.events.layout != Layout.name,
        "it reads side columns": bool(record.columns),
        "it cuts trips by --session-gap": bool(record.options.session_gap),
    }
    for reason, applies in reasons.items():
        if applies:
            raise UsageError(f"{run.path} cannot take events through a journal, since {reason}.")


def sequences_of(events: Events, keys: np.ndarray) -> Events:
    """The sequences with these keys. One that is not there is empty."""
    if not events.n_sequences:
        traits = {name: np.zeros_like(keys) for name in events.traits}
        return replace(events, offsets=np.zeros(len(keys) + 1, np.int64), keys=keys, traits=traits)
    places = positions_in(events.keys, keys)
    return replace(events.take(places, np.where(places == ABSENT, 0, events.lengths[places])), keys=keys)


def _appended(segments: tuple[Segment, ...], new: Segment) -> tuple[Segment, ...]:
    kept = list(segments)
    parts = [new]
    while kept and len(kept[-1]) < SEGMENT_RATIO * (size := sum(map(len, parts))):
        if len(kept[-1]) + size > LARGEST_SEGMENT:
            break
        parts.insert(0, kept.pop())
    kept.append(Segment.join(parts).indexed())
    while sum(map(len, kept[1:])) >= EVENTS_COUNTED:
        kept.pop(0)
    return tuple(filter(len, kept))
