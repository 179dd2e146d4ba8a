"""What marks an event beside its item and time: its type, its weight, and whether it is a target."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from datamodules.errors import UsageError, unknown
from datamodules.events import Schema
from datamodules.logs.event_rows import EventRows
from datamodules.options import IS_TARGET, TYPE, WEIGHT, DataOptions
from datamodules.tables.column_roles import NO_COLUMN, find, need, normalised
from datamodules.tables.conditions import Filter, target_names
from datamodules.tables.values import TRUTHS, Labels, bad_cell, holds_lists, labels, numbers, texts

KINDS = ("event", "action", "behavior", "behaviour", "interaction", "activity")
TYPES = (*(kind + ending for ending in ("type", "name", "") for kind in KINDS), "btag", "type")
"""The usual names of the type's column, as `normalised` spells them, and the likeliest first."""
LIST_MARKS = ("types", "weights", "targets")
MAX_TYPES = 32
MAX_WEIGHT = 1e12
MOST_SHOWN = 8


class Marks:
    """Reads the marks from the pieces of a table, and counts them."""

    def __init__(self, events: EventRows, remembered: Collection[str], is_queries: bool) -> None:
        options = events.options
        columns = events.table.columns
        self.target = Filter("--target", options.target, columns, events.roles.ids, options)
        self._weight = need(columns, options.weight, "--weight") if options.weight else None
        self._type = _type_column(events, is_queries)
        self._type_counts = Counter[str]()
        self._has_untyped = False
        self._has_weight = False
        self._events = events
        self._remembered = remembered
        self._is_queries = is_queries
        events.table.require(self.columns)

    @property
    def columns(self) -> list[str]:
        return [*self.target.columns, *filter(None, [self._type, self._weight])]

    @property
    def types(self) -> tuple[str, ...]:
        """The types that were met. In a log to learn from, one for all events tells nothing and many are no types."""
        names = tuple(sorted(self._type_counts))
        tell_apart = len(names) > 1 or self._has_untyped
        return names if self._is_queries or (tell_apart and len(names) <= MAX_TYPES) else ()

    @property
    def type_flag(self) -> str | None:
        """The --type that reads them again."""
        if self._events.options.type == NO_COLUMN:
            return NO_COLUMN
        return self._type if self.types else None

    def of(self, piece: pd.DataFrame, happened: np.ndarray) -> dict[str, np.ndarray]:
        """The columns for `Events`. The rows outside the mask `happened` are coming events, which need no weight."""
        marks = {}
        if self._type:
            found = labels(piece[self._type])
            marks[TYPE] = found.keys()
            self._count_types(Labels(found.codes[happened], found.texts))
        if self._weight:
            advice = f" --where '{self._weight}>0' drops such rows."
            marks[WEIGHT] = np.zeros(len(piece), np.float32)
            marks[WEIGHT][happened] = read_weights(piece[self._weight][happened], self._events.options, advice)
            self._has_weight |= bool(marks[WEIGHT].any())
        if self.target.conditions:
            marks[IS_TARGET] = self.target.met_by(piece)
        return marks

    def conclude(self) -> list[str]:
        """Notes on the types and the targets. Histories to continue need hold no target."""
        if self._weight and not self._has_weight and not self._is_queries:
            raise UsageError(f"Every weight in {self._weight!r} is 0, so there is nothing to learn. Is --weight right?")
        notes = [] if self._is_queries or not self._type else self._notes_on_types()
        if "target" not in self._remembered:
            notes += self.target.conclude(self._events.head, each_must_match=True, verb="The targets are")
        return notes

    def _count_types(self, types: Labels) -> None:
        self._has_untyped |= bool((types.codes < 0).any())
        if len(self._type_counts) <= MAX_TYPES:
            codes, counts = np.unique(types.codes[types.codes >= 0], return_counts=True)
            self._type_counts.update(dict(zip(types.texts[codes], counts.tolist(), strict=True)))

    def _notes_on_types(self) -> list[str]:
        counts = self._type_counts
        if len(counts) > MAX_TYPES:
            if self._events.options.type:
                raise UsageError(f"--type takes a column of up to {MAX_TYPES} values, and {self._type!r} has more.")
            return [f"{self._type!r} has over {MAX_TYPES} values, so it is not taken for the type of event."]
        if not self.types:
            return []
        advice = "" if self.target.conditions else " All are predicted; --target chooses some, and --where drops some."
        return [f"{self._type!r} is the type of event: {listing(counts)}.{advice}"]


def read_weights(column: pd.Series, options: DataOptions, advice: str = "") -> np.ndarray:
    weights = numbers(column, options.decimal)
    is_valid = (weights >= 0) & (weights <= MAX_WEIGHT)
    if not is_valid.all():
        complaint = f"is no weight, which is a number from 0 to {MAX_WEIGHT:g}.{advice}"
        raise bad_cell(texts(column), ~is_valid, complaint)  # an empty cell is quoted as such, and not as 'nan'
    return weights.astype(np.float32)


def marks_of_lists(given: Mapping[str, pd.Series], schema: Schema, options: DataOptions) -> dict[str, np.ndarray]:
    """The columns for `Events`, from the `types`, `weights` and `targets` of some histories, as far as a run uses them.

    Where the run's targets go by the type alone, the types tell which events are targets.
    """
    for name in given:
        if name not in LIST_MARKS:
            raise unknown("mark", name, LIST_MARKS)
    marks = {}
    if "types" in given and options.type and schema.types:
        marks[TYPE] = labels(given["types"]).keys()
        if options.target and all(find([options.type], name) for name in target_names(options)):
            target = Filter("--target", options.target, [options.type], (), options)
            marks[IS_TARGET] = target.met_by(given["types"].to_frame(options.type))
    if "weights" in given and options.weight:
        marks[WEIGHT] = read_weights(given["weights"], options)
    if "targets" in given and options.target:
        marks[IS_TARGET] = _read_truths(given["targets"])
    return marks


def listing(counts: Counter[str]) -> str:
    """The commonest values with their counts, for a note."""
    shown = [f"{value[:40]} ({count:,})" for value, count in counts.most_common(MOST_SHOWN)]
    more = f" and {len(counts) - MOST_SHOWN} more" if len(counts) > MOST_SHOWN else ""
    return ", ".join(shown) + more


def _read_truths(column: pd.Series) -> np.ndarray:
    written = texts(column).str.lower().replace(TRUTHS)
    is_valid = written.isin(["0", "1"])
    if not is_valid.all():
        raise bad_cell(column, ~is_valid, "is neither true nor false.")
    return (written == "1").to_numpy(bool)


def _type_column(events: EventRows, is_queries: bool) -> str | None:
    """The one that --type names, or else the one with the likeliest usual name. A run's queries are not guessed at."""
    flag = events.options.type
    if flag:
        return None if flag == NO_COLUMN else need(events.table.columns, flag, "--type")
    head = events.head
    free = head.columns.drop_duplicates(keep=False).difference(events.roles.names)
    usual = [name for name in free if normalised(name) in TYPES and not holds_lists(head[name])]
    usual = [name for name in usual if events.table.has_everywhere(name)]
    return None if is_queries else min(usual, key=lambda name: TYPES.index(normalised(name)), default=None)
