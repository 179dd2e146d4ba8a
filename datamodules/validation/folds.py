"""Queries with their answers, and the events that a model may see beside them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from datamodules.events import Events, Queries
from datamodules.live import Live, Segment
from datamodules.utils.arrays import (
    Selection,
    map_arrays,
    prefixed,
    save_arrays,
    section,
    select,
)
from datamodules.utils.hashing import fingerprint
from datamodules.utils.ragged import Ragged


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Queries with their answers."""

    queries: Queries
    targets: Ragged
    """The distinct items that answer each query, of which there is at least one."""
    share: float = 1.0
    """The share of its queries that the split gave. It is below 1 where they were too many."""
    times: np.ndarray | None = None
    """When each query is asked: the time of its targets, or of their window's start. No model is told."""

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Selection) -> "HeldOut":
        times = None if self.times is None else select(self.times, rows)
        return HeldOut(self.queries.take(rows), self.targets.take(rows), self.share, times)

    def fed(self, later: Segment, moments: np.ndarray | None = None) -> "HeldOut":
        """The same queries for a run that has been sent the `later` events up to these moments, or else their times."""
        assert self.times is not None
        live = Live.until(later, self.times if moments is None else moments)
        return replace(self, queries=replace(self.queries, live=live))

    def frozen(self) -> "HeldOut":
        return replace(self, queries=replace(self.queries, live=None))

    @cached_property
    def fingerprint(self) -> str:
        live = self.queries.live
        moments = {"moments": live.moments} if live else {}
        segments = [segment.fingerprint for segment in live.segments] if live else []
        return fingerprint(self._arrays() | moments, self.queries.history.fingerprint, *segments)

    def save(self, path: Path) -> None:
        """Writes the histories to `path`, and the rest beside it with the suffix `.answers`. They load frozen."""
        self.queries.history.save(path)
        save_arrays(self._arrays(), path.with_suffix(".answers"))

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays = map_arrays(path.with_suffix(".answers"))
        queries = Queries(Events.load(path), section("coming", arrays), arrays.get("existing"))
        return cls(queries, Ragged(arrays["targets"], arrays["target_offsets"]))

    def _arrays(self) -> dict[str, np.ndarray]:
        existing = {} if self.queries.existing is None else {"existing": self.queries.existing}
        targets = {"targets": self.targets.values, "target_offsets": self.targets.offsets}
        return targets | prefixed("coming", self.queries.coming) | existing


@dataclass(frozen=True, eq=False)
class Fold:
    """The events that a model may learn from, and the held-out queries that it is scored on."""

    visible: Events
    held_out: HeldOut
    cut: int | None = None
    """Under the time split, the time from which nothing is visible."""
    asks_at_cut: bool = False
    """Whether the queries are what the sequences that were there at the cut did next."""

    @classmethod
    def of(cls, visible: Events, held_out: HeldOut) -> Self:
        """A fold whose queries are offered only the items that exist by the end of the visible events."""
        existing = cls.existing_after(visible)
        if existing is None:
            return cls(visible, held_out)
        return cls(visible, replace(held_out, queries=replace(held_out.queries, existing=existing)))

    @staticmethod
    def existing_after(visible: Events) -> np.ndarray | None:
        """Mask of the items that validation may offer, or None if there is no item table.

        An item table is written after the log, so an item that it lists without visible events is likely a target.
        """
        if not visible.has_item_table or not len(visible):
            return None
        return visible.existing(undated=visible.counts > 0)
