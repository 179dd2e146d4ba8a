"""Queries with their answers, and the events that a model may see beside them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from datamodules.events import Events, Queries
from datamodules.utils.arrays import (
    Selection,
    map_arrays,
    prefixed,
    save_arrays,
    section,
    select,
)
from datamodules.utils.hashing import fingerprint


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Queries with their answers."""

    queries: Queries
    targets: np.ndarray
    share: float = 1.0
    """The share of its queries that the split gave. It is below 1 where they were too many."""

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Selection) -> "HeldOut":
        return HeldOut(self.queries.take(rows), select(self.targets, rows), self.share)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._arrays(), self.queries.history.fingerprint)

    def save(self, path: Path) -> None:
        """Writes the histories to `path`, and the rest beside it with the suffix `.answers`."""
        self.queries.history.save(path)
        save_arrays(self._arrays(), path.with_suffix(".answers"))

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays = map_arrays(path.with_suffix(".answers"))
        queries = Queries(Events.load(path), section("coming", arrays), arrays.get("existing"))
        return cls(queries, arrays["targets"])

    def _arrays(self) -> dict[str, np.ndarray]:
        existing = {} if self.queries.existing is None else {"existing": self.queries.existing}
        return {"targets": self.targets, **prefixed("coming", self.queries.coming), **existing}


@dataclass(frozen=True, eq=False)
class Fold:
    """The events that a model may learn from, and the held-out queries that it is scored on."""

    visible: Events
    held_out: HeldOut

    @classmethod
    def of(cls, visible: Events, held_out: HeldOut) -> Self:
        """A fold whose queries are offered only the items that exist by the end of the visible events.

        An item table is written after the log, so an item that it lists without visible events is likely a target.
        """
        if not visible.has_item_table or not len(visible):
            return cls(visible, held_out)
        queries = replace(held_out.queries, existing=visible.existing(undated=visible.counts > 0))
        return cls(visible, replace(held_out, queries=queries))
