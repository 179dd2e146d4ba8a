"""The columnar event store, and the queries and folds that are cut from it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from datamodules.options import Column, Options
from datamodules.strays import credible_range

Arrays = Mapping[str, np.ndarray]
Rows = np.ndarray | slice
UNDATED = np.iinfo(np.int64).min
DTYPES = {"I32": np.int32, "I64": np.int64, "F32": np.float32, "F64": np.float64}


class Schema(Options):
    """What is true of a whole log, and so of every part of it."""

    n_items: int
    clock: Literal["none", "counter", "date"] = "none"
    """`date`: times are nanoseconds since 1970. `counter`: ordered numbers. `none`: positions in the sequence."""
    layout: Literal["table", "booking", "kdd"] = "table"
    trips: bool = False
    """The sequences are journeys, which make sense backwards too."""
    columns: dict[str, Column] = Field(default_factory=dict)
    """The side columns. `time` is listed, as known, where queries carry the time of the coming event."""


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices start, start + 1, ... of every span, one span after another."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def pick(arrays: Arrays, rows: Rows) -> dict[str, np.ndarray]:
    return {name: values[rows] for name, values in arrays.items()}


def prefixed(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": values for name, values in arrays.items()}


def section(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    """Undoes `prefixed`."""
    start = f"{prefix}."
    return {name.removeprefix(start): values for name, values in arrays.items() if name.startswith(start)}


def save_arrays(arrays: Arrays, path: Path, metadata: dict[str, str] | None = None) -> None:
    path.touch()
    usual = path.stat().st_mode  # safetensors leaves a file that only its owner can read
    path.unlink()  # it writes by renaming, and ext4 flushes a file that replaces another
    try:
        save_file({name: np.asarray(values, order="C") for name, values in arrays.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from None
    path.chmod(usual)


def map_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a file, paged in as they are used. safetensors checks the file, but could only copy from it."""
    with safe_open(path, "numpy") as file:
        forms = {name: file.get_slice(name) for name in file.offset_keys()}
        arrays, content = {}, np.asarray(np.memmap(path, mode="c"))
        start = 8 + int(content[:8].view("<u8")[0])  # the header follows its length, and the arrays have no gaps
        for name, form in forms.items():
            arrays[name] = np.ndarray(form.get_shape(), DTYPES[form.get_dtype()], content, start)
            start += arrays[name].nbytes
    return arrays


def fingerprint(arrays: Arrays, *texts: str) -> str:
    digest = hashlib.sha256("\0".join(texts).encode())
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].shape}".encode())
        digest.update(np.ascontiguousarray(arrays[name]).data)
    return digest.hexdigest()[:20]


@dataclass(frozen=True, eq=False)
class Events:
    """Sequences of events as flat arrays: sequence `s` owns the rows `offsets[s]:offsets[s + 1]`, oldest first."""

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
        return self.schema.clock != "none"

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """The index of each event's sequence."""
        return np.repeat(np.arange(self.n_sequences), self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """Each event's place in its sequence, from 0."""
        return spans(np.zeros_like(self.lengths), self.lengths)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of events of each item."""
        return np.bincount(self.items, minlength=self.n_items)

    @property
    def described(self) -> np.ndarray:
        """Mask of the items that have content."""
        return np.logical_or.reduce(
            [np.zeros(self.n_items, bool), *(rows.any(axis=1) for rows in self.content.values())]
        )

    @property
    def has_item_table(self) -> bool:
        return bool(self.content) or self.available_from is not None

    @cached_property
    def time_range(self) -> tuple[int, int]:
        """The oldest credible time, and the newest, which is "now" for whatever learns from these events."""
        return credible_range(self.times) if self.timed else (int(self.times.min()), int(self.times.max()))

    def existing(self, undated: np.ndarray | bool) -> np.ndarray:
        """Mask of the items that exist by the end of these events. `undated` decides for those without a date."""
        if self.available_from is None:
            return np.broadcast_to(undated, self.n_items)
        return np.where(self.available_from == UNDATED, undated, self.available_from <= self.time_range[1])

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.arrays(), self.schema.model_dump_json())

    def repeats(self) -> np.ndarray:
        """For each sequence, the number of events whose item stands earlier in it."""
        pairs = np.sort(self.owners * self.n_items + self.items)
        repeated = pairs[1:][pairs[1:] == pairs[:-1]]
        return np.bincount(repeated // self.n_items, minlength=self.n_sequences)

    def gather(self, sequences: Rows, rows: np.ndarray, lengths: np.ndarray) -> Self:
        """New sequences that stand for `sequences` and hold `rows`, so many each."""
        return replace(
            self,
            items=self.items[rows],
            times=self.times[rows],
            offsets=offsets_of(lengths),
            keys=self.keys[sequences],
            columns=pick(self.columns, rows),
            traits=pick(self.traits, sequences),
        )

    def take(self, sequences: Rows, lengths: np.ndarray | None = None) -> Self:
        """The chosen sequences, whole or cut to their first `lengths` events."""
        lengths = self.lengths[sequences] if lengths is None else lengths
        return self.gather(sequences, spans(self.offsets[:-1][sequences], lengths), lengths)

    def where(self, keep: np.ndarray) -> Self:
        """The events that a mask keeps. Every sequence stays, if need be empty."""
        if keep.all():
            return self
        return self.gather(slice(None), np.flatnonzero(keep), np.diff(offsets_of(keep)[self.offsets]))

    def newest(self, limit: int) -> Self:
        """Each sequence cut to its newest events."""
        if self.lengths.max(initial=0) <= limit:
            return self
        lengths = np.minimum(self.lengths, limit)
        return self.gather(slice(None), spans(self.offsets[1:] - lengths, lengths), lengths)

    def arrays(self) -> dict[str, np.ndarray]:
        own = {"items": self.items, "times": self.times, "offsets": self.offsets, "keys": self.keys}
        sides = prefixed("columns", self.columns) | prefixed("traits", self.traits) | prefixed("content", self.content)
        dates = {} if self.available_from is None else {"available_from": self.available_from}
        return own | sides | dates

    def save(self, path: Path) -> None:
        save_arrays(self.arrays(), path, {"schema": self.schema.model_dump_json()})

    @classmethod
    def load(cls, path: Path) -> Self:
        with safe_open(path, "numpy") as file:
            schema = Schema.model_validate_json(file.metadata()["schema"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        own = (arrays["items"], arrays["times"], arrays["offsets"], arrays["keys"])
        sides = (section("columns", arrays), section("traits", arrays), section("content", arrays))
        return cls(schema, *own, *sides, arrays.get("available_from"))


@dataclass(frozen=True, eq=False)
class Queries:
    """Histories to continue, one sequence each, and what is known of each one's coming event."""

    history: Events
    coming: Arrays = field(default_factory=dict)
    """Per query: the schema's known columns, `time` among them where it is known."""
    existing: np.ndarray | None = None
    """Mask of the items that exist for these queries. No model offers another. None rules out no item."""

    def __len__(self) -> int:
        return self.history.n_sequences

    def take(self, rows: Rows) -> "Queries":
        return Queries(self.history.take(rows), pick(self.coming, rows), self.existing)

    def bare(self) -> "Queries":
        """The same queries as mere lists of items."""
        old = self.history
        schema = Schema(n_items=old.n_items)
        history = Events(schema, old.items, old.positions, old.offsets, np.arange(len(self)))
        return Queries(history, existing=self.existing)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Queries with their answers."""

    queries: Queries
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Rows) -> "HeldOut":
        return HeldOut(self.queries.take(rows), self.targets[rows])

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._arrays(), self.queries.history.fingerprint)

    def save(self, path: Path) -> None:
        self.queries.history.save(path)
        save_arrays(self._arrays(), path.with_suffix(".answers"))

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays = load_file(path.with_suffix(".answers"))
        return cls(Queries(Events.load(path), section("coming", arrays), arrays.get("existing")), arrays["targets"])

    def _arrays(self) -> dict[str, np.ndarray]:
        existing = {} if self.queries.existing is None else {"existing": self.queries.existing}
        return {"targets": self.targets, **prefixed("coming", self.queries.coming), **existing}


@dataclass(frozen=True, eq=False)
class Fold:
    """What may be learned from, and what it is then judged on."""

    visible: Events
    held_out: HeldOut

    @classmethod
    def of(cls, visible: Events, held_out: HeldOut) -> Self:
        """The queries are offered only the items that exist by the end of the visible events.

        An item table is written after the log. That it lists an item without visible events hints at a target.
        """
        if not visible.has_item_table or not len(visible):
            return cls(visible, held_out)
        queries = replace(held_out.queries, existing=visible.existing(undated=visible.counts > 0))
        return cls(visible, replace(held_out, queries=queries))
