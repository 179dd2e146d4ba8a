"""Layouts: all that differs between a plain log and a contest's data. General code asks the layout, never its name."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from datamodules.errors import unknown
from datamodules.events import Events, Queries
from datamodules.logs.build import finish
from datamodules.logs.from_table import log_from_table
from datamodules.logs.log import Log
from datamodules.logs.request import LogRequest
from datamodules.network_inputs.trip_features import Recipe
from datamodules.options import Column, SplitName
from datamodules.utils.ragged import Ragged
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric
from datamodules.validation.splits import Splitter

CONTESTS = ("datamodules.contests.kdd.layout:KddLayout", "datamodules.contests.booking.layout:BookingLayout")
"""In the order in which they are offered a source."""
NO_GROUP = -1


class QueryGroups(NamedTuple):
    """A contest's candidate filter: it parts its queries into groups, and offers each group only some items."""

    field: str
    """The field of a query's `coming` that holds its group's number."""
    offered: np.ndarray
    """A mask with a row an item and a column a group."""
    degrees: np.ndarray
    """Likewise, each item's popularity as the contest counts it for that group."""

    @classmethod
    def none(cls, n_items: int) -> Self:
        """No groups, so every query may be offered every item."""
        return cls("", np.zeros((n_items, 0), bool), np.zeros((n_items, 0), np.float32))

    @property
    def size(self) -> int:
        return self.offered.shape[1]

    def of(self, queries: Queries) -> np.ndarray:
        """Each query's group, or NO_GROUP if it names none that is here."""
        named = queries.coming.get(self.field, np.full(len(queries), NO_GROUP))
        return np.where(named < self.size, named, NO_GROUP)


class Submission(NamedTuple):
    """A contest's file of recommendations: a row a query, with its id and then its items."""

    columns: list[str]
    has_header: bool

    @property
    def width(self) -> int:
        return len(self.columns) - 1


class Layout:
    """How one kind of data is read, split and scored. This is a plain table's, and a contest overrides parts of it."""

    name: ClassVar[str] = "table"
    splitter: ClassVar[type[Splitter]] = Splitter
    metric: ClassVar[Metric] = Metric("ndcg", 10)
    """The default of `--metric`."""
    has_calendar: ClassVar[bool] = True
    """Whether its dates are real, so that weekdays and months mean something."""
    sequence_columns: ClassVar[Mapping[str, Column]] = {}
    """Columns that the reader adds, with one value for a whole sequence."""
    query_fields: ClassVar[tuple[str, ...]] = ()
    """Fields of a query's `coming` that the ranker's features read, besides its time."""
    recipes: ClassVar[Mapping[str, Recipe]] = {}
    """Built-in features of the networks that come from its own columns."""
    submission: ClassVar[Submission | None] = None
    """What `recommend --format NAME` writes."""
    answer_columns: ClassVar[tuple[str, ...]] = ("sequence_id", "item_id")
    """Of a file of answers that has no header."""
    official_scores: ClassVar[tuple[str, ...]] = ()
    """The names of its own scores that `evaluate` prints."""
    leading_scores: ClassVar[tuple[str, ...]] = ()
    """Those of them that a leaderboard shows."""

    def recognises(self, request: LogRequest) -> bool:
        """Whether this layout reads the request's source."""
        return True

    def read(self, request: LogRequest) -> Log:
        return finish(log_from_table(request.table, request))

    def files_in(self, folder: Path) -> list[Path]:
        """The files that it would read from a folder."""
        return []

    def for_split(self, events: Events, split: SplitName, wanted: Mapping[str, Column]) -> Events:
        """The events without the columns that would leak under this split. The model asks for those in `wanted`."""
        return events

    def query_groups(self, events: Events) -> QueryGroups:
        return QueryGroups.none(events.n_items)

    def score_fold(self, items: np.ndarray, fold: Fold) -> dict[str, float]:
        """Its own scores of a top list for each held-out query."""
        return {}

    def answer_fields(self, table: pd.DataFrame) -> dict[str, np.ndarray]:
        """What its own scores need of a file of answers, if the file has it."""
        return {}

    def score_answers(self, items: np.ndarray, targets: Ragged, answers: pd.DataFrame) -> dict[str, float]:
        """Its own scores, where `answers` has the `answer_fields`."""
        return {}


@cache
def layouts() -> dict[str, Layout]:
    """By name. The plain table's comes last, as it recognises everything."""
    classes = [*map(pkgutil.resolve_name, CONTESTS), Layout]
    return {layout.name: layout() for layout in classes}


def layout_of(events: Events) -> Layout:
    """The layout that read these events."""
    return layouts()[events.schema.layout]


def splitter_of(events: Events, seed: int = 0) -> Splitter:
    return layout_of(events).splitter(events, seed)


def submissions() -> dict[str, Submission]:
    """The contests' formats, by name."""
    return {name: layout.submission for name, layout in layouts().items() if layout.submission}


def submission_named(format: str) -> Submission | None:
    """The contest's format of this name. None stands for the long one."""
    if format != "long" and format not in submissions():
        raise unknown("--format", format, ["long", *submissions()])
    return submissions().get(format)
