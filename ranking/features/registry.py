"""Features by name, and the batch of candidates that they are computed for."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.clock import END_OF_TIME
from datamodules.errors import UsageError, unknown
from datamodules.events import Arrays, Events, Queries
from datamodules.options import TIME
from datamodules.steps import step_ages
from ranking.features.archive import Archive
from ranking.features.matches import Matches
from ranking.ranker.candidates import Candidates
from zoo.contract import Model


@dataclass(frozen=True, eq=False)
class Batch:
    """What a feature function is given: some queries with their candidates. No history is empty."""

    queries: Queries
    candidates: Candidates
    archive: Archive
    sources: Mapping[str, Model]
    contest: bool

    @property
    def items(self) -> np.ndarray:
        """A row of candidates a query. What a feature says of the padding, -1, is ignored."""
        return self.candidates.items

    @property
    def history(self) -> Events:
        return self.queries.history

    @property
    def timed(self) -> bool:
        """Whether both the log and these queries have times."""
        return self.archive.events.timed and self.history.timed

    @cached_property
    def sides(self) -> dict[str, Events]:
        """The history and, in a contest, the events after the query, nearest last, by their columns' prefix."""
        sides = {"": self.history}
        if self.contest and self.timed:
            sides["later_"] = self.archive.later(self.history)
        return sides

    @cached_property
    def last_times(self) -> np.ndarray:
        """The time of each history's newest event."""
        return self.history.times[self.history.last_rows]

    @cached_property
    def ages(self) -> np.ndarray:
        """For each event of the histories, how many steps follow its own."""
        return step_ages(self.history)

    @cached_property
    def n_steps(self) -> np.ndarray:
        """Of each history."""
        return self.ages[self.history.first_rows] + 1

    @cached_property
    def matches(self) -> Matches:
        """The events of each history whose item is one of its candidates."""
        return Matches.of(self.history, self.items)

    @cached_property
    def pauses(self) -> np.ndarray:
        """The time from each history's newest event to its query."""
        present = np.maximum(self.now, self.queries.live.now) if self.queries.live else self.now
        return (self.queries.coming.get(TIME, present) - self.last_times).clip(min=0)

    @cached_property
    def now(self) -> np.ndarray:
        """The time of each query's coming event, or just after the log's end where that is unknown or later."""
        return self.archive.now(self.queries)

    @cached_property
    def horizon(self) -> np.ndarray:
        """For each query, the time from which events must not be read."""
        return np.full(len(self.queries), END_OF_TIME) if self.contest else self.now

    @cached_property
    def counted_until(self) -> np.ndarray:
        """For each query, the time before which `counts` and `history_counts` count events."""
        return self.archive.counted_until(self.queries, self.contest)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many events each candidate has before its query."""
        return self.archive.counts_before(self.items, self.counted_until)

    @cached_property
    def history_counts(self) -> np.ndarray:
        """For each event of the histories, how many events its item has before the query."""
        moments = self.counted_until[self.history.owners]
        return self.archive.counts_before(self.history.items[:, None], moments)[:, 0]


Function = Callable[[Batch], Arrays]


class RegisteredFeature(NamedTuple):
    """A feature function, with the flags that `feature` was given."""

    function: Function
    times: bool
    contest: bool
    repeats: bool


FEATURES: dict[str, RegisteredFeature] = {}


def feature(*, times: bool = False, contest: bool = False, repeats: bool = False) -> Callable[[Function], Function]:
    """Registers a function under its name, for a ranker's `features`.

    It returns named columns, each with a value per candidate (queries x candidates) or per query (1-D), NaN where
    unknown. A candidate's value must not depend on which others are in the batch. With `times` the function is
    skipped on a log without them, and with `repeats` where those are excluded; `contest` says that it reads past the
    query, so only a contest ranker may use it.
    """

    def register(function: Function) -> Function:
        FEATURES[function.__name__] = RegisteredFeature(function, times, contest, repeats)
        return function

    return register


def find(names: Iterable[str], contest: bool) -> dict[str, RegisteredFeature]:
    """The features of these names. Every module of this folder registers its own."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    for name in names:
        if name not in FEATURES:
            raise UsageError(f"{unknown('feature', name, FEATURES)} A feature of your own needs --plugin FILE.py.")
        if FEATURES[name].contest and not contest:
            raise UsageError(f"The feature {name!r} reads past the query. Leave it out, or set contest=true.")
    return {name: FEATURES[name] for name in names}


def compute(features: Mapping[str, RegisteredFeature], batch: Batch) -> dict[str, np.ndarray]:
    """The columns, named `feature.column`, each of a shape that broadcasts to the candidates'."""
    columns = {}
    for name, registered in features.items():
        if registered.times and not batch.archive.events.timed:
            continue
        for column, values in registered.function(batch).items():
            if values.shape not in (batch.items.shape, batch.items.shape[:1]):
                raise UsageError(f"The feature {name}.{column} must have a value per candidate or per query.")
            columns[f"{name}.{column}"] = values.reshape(len(values), -1)
    return columns


def as_matrix(columns: Arrays, names: list[str], shape: tuple[int, ...]) -> np.ndarray:
    """The named columns as one float32 array, by name, query and candidate. A column that is absent is NaN."""
    matrix = np.empty((len(names), *shape), np.float32)
    for place, name in enumerate(names):
        matrix[place] = columns.get(name, np.nan)
    return matrix
