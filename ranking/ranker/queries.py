"""How the queries of a ranker's inner fold are split, so that no model is evaluated on queries that it learned from."""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from datamodules.events import Events, Queries
from datamodules.kinds import marks_of
from datamodules.layout import layout_of
from datamodules.options import TIME
from datamodules.utils.hashing import hash64
from datamodules.validation.folds import Fold, HeldOut
from datamodules.validation.metrics import MAX_VALIDATION_QUERIES
from ranking.ranker.config import RankerConfig
from zoo.topk import Catalogue

STOPPING_SHARE = 0.2
MIN_VALIDATION_QUERIES = 1000
"""If `check_share` gives fewer validation queries than this, cross-validation takes its place."""
ENOUGH_VALIDATION_QUERIES = 5000
CROSS_VALIDATION_PARTS = 3
SHORTEST_LAG = 1 / 64
"""As a share of the time from the cut to the query."""


class Purpose(IntEnum):
    """What a random draw is for. Each purpose gets draws that are independent of the others'."""

    VALIDATION = 3
    BARE = 4
    STOPPING = 5
    LAG = 6


class QuerySets(NamedTuple):
    """The inner fold's queries, split by their use. The queries of one sequence stay together."""

    stopping: HeldOut
    """The sources stop early on these. A source looks too good on the queries that chose its epoch."""
    remaining: HeldOut
    """All the others, which `training` and `validation` are taken from."""
    training: list[HeldOut]
    """The boosters learn from these."""
    validation: list[HeldOut]
    """The ranker is compared with its sources on these."""
    cross_validates: bool
    """Then both lists hold the same parts, and each part is scored by boosters that learned from the others."""

    @classmethod
    def of(cls, held_out: HeldOut, config: RankerConfig, seed: int, sources_stop_early: bool) -> Self:
        stopping = remaining = held_out
        draws = draws_for(Purpose.STOPPING, held_out, seed)
        stopping_share = min(STOPPING_SHARE, MAX_VALIDATION_QUERIES / len(held_out))
        for_stopping = draws <= np.quantile(draws, stopping_share)
        if sources_stop_early and not for_stopping.all():
            stopping = _where(held_out, for_stopping)
            remaining = _where(held_out, ~for_stopping)

        draws = draws_for(Purpose.VALIDATION, remaining, seed)
        if config.fallback and config.check_share * len(remaining) < MIN_VALIDATION_QUERIES:
            numbers = np.floor(draws * CROSS_VALIDATION_PARTS)
            parts = [_where(remaining, numbers == number) for number in range(CROSS_VALIDATION_PARTS)]
            return cls(stopping, remaining, parts, parts, cross_validates=True)
        validates = draws < min(config.check_share, ENOUGH_VALIDATION_QUERIES / len(remaining))
        training = [_where(remaining, ~validates)]
        validation = [_where(remaining, validates)]
        return cls(stopping, remaining, training, validation, cross_validates=False)


def with_lags(fold: Fold, seed: int) -> HeldOut:
    """The queries as a ranker will meet them: a third live, a third frozen at the cut, and a third in between.

    So one ranker serves a run that is fed its events, one that never is, and one that is updated now and then.
    """
    held_out = fold.held_out
    live = held_out.queries.live
    if live is None or fold.cut is None:
        return held_out
    thirds, within = np.divmod(3 * draws_for(Purpose.LAG, held_out, seed), 1)
    shares_missed = np.select([thirds == 0, thirds == 1], [0, 1], SHORTEST_LAG**within)
    moments = live.moments - (shares_missed * (live.moments - fold.cut)).astype(np.int64)
    return held_out.fed(live.segments[0], np.where(thirds == 1, fold.cut, moments))


def draws_for(purpose: Purpose, held_out: HeldOut, seed: int) -> np.ndarray:
    """A pseudo-random number from 0 to 1 for each query, the same for all queries of a sequence."""
    return hash64(held_out.queries.history.keys, seed + 100 * purpose) / 2.0**63


def answerable(held_out: HeldOut, catalogue: Catalogue) -> HeldOut:
    """The queries as a model is handed them: without unknown items, and only if a history is left."""
    history = catalogue.known_in(held_out.queries)
    known = replace(held_out, queries=replace(held_out.queries, history=history))
    return _where(known, history.lengths > 0)


def query_fields(events: Events, queries: Queries) -> list[str]:
    """The fields of these queries that the features read, beyond their items."""
    marks = sorted(marks_of(events))
    if not events.timed:
        return marks
    coming = [name for name in (TIME, *layout_of(events).query_fields) if name in queries.coming]
    return [*marks, TIME, *(f"coming.{name}" for name in coming)]


def _where(held_out: HeldOut, keep: np.ndarray) -> HeldOut:
    return held_out.take(np.flatnonzero(keep))
