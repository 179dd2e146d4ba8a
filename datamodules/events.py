"""The columnar event store, and the queries that are cut from it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field
from safetensors import safe_open

from datamodules.clock import SECOND, credible_range
from datamodules.goal import Goal
from datamodules.live import Live
from datamodules.options import IS_TARGET, TIME, WEIGHT, Column, Options
from datamodules.utils import disk
from datamodules.utils.arrays import (
    Selection,
    map_arrays,
    offsets_of,
    padded,
    pick,
    prefixed,
    save_arrays,
    section,
    select,
    spans,
    spans_in_pieces,
)
from datamodules.utils.hashing import fingerprint
from datamodules.vocabulary import NO_ITEM

Arrays = Mapping[str, np.ndarray]
UNDATED = np.iinfo(np.int64).min


class Schema(Options):
    """What is true of a whole log, and so of every part of it."""

    n_items: int
    clock: Literal["none", "counter", "date"] = "none"
    """`date`: times are nanoseconds since 1970. `counter`: ordered numbers. `none`: positions in the sequence."""
    layout: str = "table"
    """The name of the `Layout` that read the log."""
    trips: bool = False
    """The sequences are journeys, which make sense backwards too."""
    columns: dict[str, Column] = Field(default_factory=dict)
    """The side columns. `time` is listed, as known, where queries carry the time of the coming event."""
    # A stored study knows its log by a hash of this schema, so the plain values are not written.
    goal: Goal = Field(Goal(), exclude_if=lambda goal: goal == Goal())
    types: tuple[str, ...] = Field((), exclude_if=lambda types: not types)
    """The names of the kinds of event, if the log tells several apart."""


@dataclass(frozen=True, eq=False)
class Events:
    """Sequences of events as flat arrays: sequence `s` owns the rows `offsets[s]:offsets[s + 1]`, oldest first.

    The arrays of a large log are mapped from disk, and so is what the methods make of them. Arithmetic on a whole
    array would bring it into memory, so it goes through `piecewise` or `pieces`.
    """

    schema: Schema
    items: np.ndarray
    """int32 code of each event's item."""
    times: np.ndarray
    """int64, in the unit that `schema.clock` names."""
    offsets: np.ndarray
    keys: np.ndarray
    """int64 hash of each sequence's id. A log's sequences are sorted by it."""
    columns: Arrays = field(default_factory=dict)
    """Per event. Categorical values are int64 keys, times int64, numbers float32 (NaN if missing), vectors 2-D."""
    traits: Arrays = field(default_factory=dict)
    """Per sequence, such as the key of its `user`."""
    content: Arrays = field(default_factory=dict)
    """Per item code: float32 vectors from `--items`, all zeros for an item that has none."""
    available_from: np.ndarray | None = None
    """Per item code: the time from which `--items` says that it exists, or UNDATED. None if it gives no times."""

    @classmethod
    def from_lists(cls, sequences: Sequence[Sequence[int] | np.ndarray], n_items: int) -> Self:
        """Bare sequences of item codes, without times."""
        lengths = np.array([len(sequence) for sequence in sequences], dtype=np.int64)
        items = np.concatenate([*sequences, []]).astype(np.int32)
        positions = spans(np.zeros_like(lengths), lengths)
        return cls(Schema(n_items=n_items), items, positions, offsets_of(lengths), np.arange(len(lengths)))

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        """The parts' sequences one after another, with the last part's schema. Only one is held at a time."""
        joined: dict[str, disk.GrowingArray] = defaultdict(disk.GrowingArray)
        for part in parts:
            own = replace(part, offsets=part.lengths, content={}, available_from=None)
            for name, values in own.arrays().items():
                joined[name].append(values)
        arrays = {name: values.finish() for name, values in joined.items()}
        whole = cls.from_arrays(part.schema, arrays | {"offsets": offsets_of(arrays["offsets"])})
        return replace(whole, content=part.content, available_from=part.available_from)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def n_sequences(self) -> int:
        return len(self.keys)

    @property
    def n_items(self) -> int:
        return self.schema.n_items

    @property
    def timed(self) -> bool:
        """Whether `times` came from the log. Otherwise they are positions."""
        return self.schema.clock != "none"

    @property
    def goal(self) -> Goal:
        return self.schema.goal

    def with_goal(self, **changes: object) -> "Events":
        """The same events, with some fields of their goal changed."""
        goal = self.goal.model_copy(update=changes)
        return replace(self, schema=self.schema.model_copy(update={"goal": goal}))

    def widened(self, n_items: int) -> Self:
        """The same events, with codes up to `n_items` for later items, of which nothing is known."""
        schema = self.schema.model_copy(update={"n_items": n_items})
        content = {name: padded(vectors, n_items) for name, vectors in self.content.items()}
        dates = None if self.available_from is None else padded(self.available_from, n_items, UNDATED)
        return replace(self, schema=schema, content=content, available_from=dates)

    @property
    def is_target(self) -> np.ndarray:
        """Mask of the events that can be targets. The others are only evidence."""
        return self.columns.get(IS_TARGET, np.broadcast_to(True, len(self)))

    @property
    def weights(self) -> np.ndarray:
        """What `--weight` gives each event, or 1."""
        return self.columns.get(WEIGHT, np.broadcast_to(np.float32(1), len(self)))

    @cached_property
    def lengths(self) -> np.ndarray:
        return disk.piecewise(np.subtract, self.offsets[1:], self.first_rows)

    @property
    def owners(self) -> np.ndarray:
        """The index of each event's sequence."""
        pieces = disk.whole_sequences(self.offsets)
        return disk.joined(np.arange(piece.start, piece.stop).repeat(self.lengths[piece]) for piece in pieces)

    @property
    def positions(self) -> np.ndarray:
        """Each event's place in its sequence, from 0."""
        return self.piecewise(lambda piece: np.arange(len(piece)) - piece.first_rows.repeat(piece.lengths))

    @property
    def ages(self) -> np.ndarray:
        """How many events follow each one in its sequence."""
        return self.piecewise(lambda piece: piece.last_rows.repeat(piece.lengths) - np.arange(len(piece)))

    @property
    def first_rows(self) -> np.ndarray:
        return self.offsets[:-1]

    @property
    def last_rows(self) -> np.ndarray:
        """The row of each sequence's newest event."""
        return disk.piecewise(lambda ends: ends - 1, self.offsets[1:])

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of events of each item."""
        counts = np.zeros(self.n_items, np.int64)
        for piece in disk.pieces(len(self)):
            counts += np.bincount(self.items[piece], minlength=self.n_items)
        return counts

    @property
    def described(self) -> np.ndarray:
        """Mask of the items that have a content vector."""
        described = np.zeros(self.n_items, bool)
        for vectors in self.content.values():
            described |= vectors.any(axis=1)
        return described

    @property
    def has_item_table(self) -> bool:
        return bool(self.content) or self.available_from is not None

    @cached_property
    def time_range(self) -> tuple[int, int]:
        """The oldest credible time, and the newest, which is "now" for whatever learns from these events."""
        return credible_range(self.times) if self.timed else (int(self.times.min()), int(self.times.max()))

    def time_scale(self, given: float | None, median_gaps: float) -> float:
        """A length of time in the unit of `times`: `given` seconds (or counts), or else `median_gaps` median gaps.

        Gaps are taken within sequences. A log without times gives infinity, which turns every weight by time into 1.
        """
        if not self.timed:
            return np.inf
        if given is not None:
            return given * SECOND

        def positive_gaps(piece: Events) -> np.ndarray:
            same_sequence = piece.positions[1:] > 0
            gaps = np.diff(piece.times)[same_sequence]
            return gaps[gaps > 0]

        gaps = self.piecewise(positive_gaps)
        return median_gaps * disk.median(gaps) if len(gaps) else np.inf

    def existing(self, undated: np.ndarray | bool) -> np.ndarray:
        """Mask of the items that exist by the end of these events. `undated` decides for those without a date."""
        if self.available_from is None:
            return np.broadcast_to(undated, self.n_items)
        _, newest_time = self.time_range
        return np.where(self.available_from == UNDATED, undated, self.available_from <= newest_time)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the arrays and the schema, equal for equal events."""
        return fingerprint(self.arrays(), self.schema.model_dump_json())

    def known_of(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The columns that are known before an event happens, at these rows. It becomes a query's `coming`."""
        values = {TIME: self.times, **self.columns}
        return pick({name: values[name] for name, column in self.schema.columns.items() if column.known}, rows)

    def pieces(self) -> Iterator[Self]:
        """Views of whole sequences, each small enough for arithmetic in memory. There is always at least one."""
        return map(self.view, disk.whole_sequences(self.offsets))

    def piecewise(self, function: Callable[[Self], np.ndarray]) -> np.ndarray:
        """`function(self)`, for a function that treats each sequence by itself."""
        return disk.joined(map(function, self.pieces()))

    def view(self, sequences: slice) -> Self:
        """Consecutive sequences, which share their arrays with these events."""
        start, stop, _ = sequences.indices(self.n_sequences)
        if stop - start == self.n_sequences:
            return self
        rows = slice(self.offsets[start], self.offsets[stop])
        return self.gather(sequences, rows, np.diff(self.offsets[start : stop + 1]))

    def gather(self, sequences: Selection, rows: Selection, lengths: np.ndarray) -> Self:
        """New events made of `rows`, cut into sequences of `lengths` that keep the keys and traits of `sequences`."""
        per_event = [select(values, rows) for values in self._per_event]
        return self._made_of(sequences, offsets_of(lengths), per_event)

    def take(self, sequences: Selection, lengths: np.ndarray | None = None) -> Self:
        """The chosen sequences, whole or cut to their first `lengths` events."""
        lengths = select(self.lengths, sequences) if lengths is None else lengths
        return self._cut(sequences, select(self.first_rows, sequences), lengths)

    def where(self, keep: np.ndarray) -> Self:
        """The events that a mask keeps. Every sequence stays, if need be empty."""
        if keep.all():
            return self
        return self.gather(slice(None), disk.rows_where(keep), self.count_each(keep))

    def count_each(self, mask: np.ndarray) -> np.ndarray:
        """For each sequence, the number of its events within the mask."""

        def count(sequences: slice) -> np.ndarray:
            bounds = self.offsets[sequences.start : sequences.stop + 1]
            running_count = offsets_of(mask[bounds[0] : bounds[-1]])
            return np.diff(running_count[bounds - bounds[0]])

        return disk.joined(map(count, disk.whole_sequences(self.offsets)))

    def running_sums(self, values: np.ndarray) -> np.ndarray:
        """For each event, the int64 sum of `values` from the start of its sequence up to itself. For one piece."""
        sums = offsets_of(values)
        return sums[1:] - sums[self.first_rows].repeat(self.lengths)

    def newest(self, limit: int) -> Self:
        """Each sequence cut to its newest events."""
        if self.lengths.max(initial=0) <= limit:
            return self
        lengths = disk.piecewise(lambda whole: np.minimum(whole, limit), self.lengths)
        starts = disk.piecewise(np.subtract, self.offsets[1:], lengths)
        return self._cut(slice(None), starts, lengths)

    def without_columns(self, names: Collection[str]) -> Self:
        declared = {name: column for name, column in self.schema.columns.items() if name not in names}
        columns = {name: values for name, values in self.columns.items() if name not in names}
        return replace(self, schema=self.schema.model_copy(update={"columns": declared}), columns=columns)

    def reversed(self) -> Self:
        """Every sequence backwards."""
        rows = disk.piecewise(lambda owners, ages: self.first_rows[owners] + ages, self.owners, self.ages)
        return self.gather(slice(None), rows, self.lengths)

    def arrays(self) -> dict[str, np.ndarray]:
        """Every array under a flat name, as it is saved and hashed."""
        own = {"items": self.items, "times": self.times, "offsets": self.offsets, "keys": self.keys}
        sides = prefixed("columns", self.columns) | prefixed("traits", self.traits) | prefixed("content", self.content)
        dates = {} if self.available_from is None else {"available_from": self.available_from}
        return own | sides | dates

    def save(self, path: Path) -> None:
        """Writes the arrays as they are, for another process to map. `event_files` writes them small, to keep."""
        save_arrays(self.arrays(), path, {"schema": self.schema.model_dump_json()})

    @classmethod
    def load(cls, path: Path) -> Self:
        with safe_open(path, "numpy") as file:
            schema = Schema.model_validate_json(file.metadata()["schema"])
        return cls.from_arrays(schema, map_arrays(path))

    @classmethod
    def from_arrays(cls, schema: Schema, arrays: Arrays) -> Self:
        """It undoes `arrays`."""
        return cls(
            schema,
            items=arrays["items"],
            times=arrays["times"],
            offsets=arrays["offsets"],
            keys=arrays["keys"],
            columns=section("columns", arrays),
            traits=section("traits", arrays),
            content=section("content", arrays),
            available_from=arrays.get("available_from"),
        )

    @property
    def _per_event(self) -> list[np.ndarray]:
        return [self.items, self.times, *self.columns.values()]

    def _cut(self, sequences: Selection, starts: np.ndarray, lengths: np.ndarray) -> Self:
        """Like `gather` for one span of rows a sequence. The rows are never listed whole."""
        offsets = offsets_of(lengths)
        copies = [disk.GrowingArray() for _ in self._per_event]
        for rows in spans_in_pieces(starts, lengths, offsets):
            for copy, values in zip(copies, self._per_event, strict=True):
                copy.append(values[rows])
        return self._made_of(sequences, offsets, [copy.finish() for copy in copies])

    def _made_of(self, sequences: Selection, offsets: np.ndarray, per_event: list[np.ndarray]) -> Self:
        items, times, *columns = per_event
        return replace(
            self,
            items=items,
            times=times,
            offsets=offsets,
            keys=select(self.keys, sequences),
            columns=dict(zip(self.columns, columns, strict=True)),
            traits=pick(self.traits, sequences),
        )


@dataclass(frozen=True, eq=False)
class Queries:
    """Histories to continue, one sequence each, and what is known of each one's coming event."""

    history: Events
    coming: Arrays = field(default_factory=dict)
    """Per query: the schema's known columns, `time` among them where it is known."""
    existing: np.ndarray | None = None
    """Mask of the items that exist for these queries. No model offers another. None rules out no item."""
    live: Live | None = None
    """The events since the fit, for the models that count live. Their items exist too. None: the run is frozen."""

    def __len__(self) -> int:
        return self.history.n_sequences

    def take(self, rows: Selection) -> "Queries":
        return Queries(
            self.history.take(rows), pick(self.coming, rows), self.existing, self.live and self.live.take(rows)
        )

    def view(self, rows: slice) -> "Queries":
        """Like `take` for consecutive queries, without a copy."""
        return Queries(
            self.history.view(rows), pick(self.coming, rows), self.existing, self.live and self.live.take(rows)
        )

    def frozen(self, n_items: int) -> "Queries":
        """The same queries for a model that has heard nothing since there were only the first `n_items` items."""
        old = self.history
        if old.n_items <= n_items:
            return replace(self, live=None)
        items = np.where(old.items < n_items, old.items, np.int32(NO_ITEM))
        history = replace(old, schema=old.schema.model_copy(update={"n_items": n_items}), items=items)
        return Queries(history, self.coming, None if self.existing is None else self.existing[:n_items])

    def bare(self) -> "Queries":
        """The same queries with items alone: no times, columns, traits or ids."""
        old = self.history
        schema = Schema(n_items=old.n_items)
        history = Events(schema, old.items, old.positions, old.offsets, np.arange(len(self)))
        return Queries(history, existing=self.existing, live=self.live)
