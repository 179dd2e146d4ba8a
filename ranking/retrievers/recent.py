"""Counts that fade with time, read as of each query: what is trending, and what has lately followed what."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from datamodules.clock import SECOND
from datamodules.events import Events, Queries, Schema
from datamodules.live import WITNESSES, Live, Segment
from datamodules.steps import step_ages
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of
from datamodules.utils.ragged import Ragged
from datamodules.utils.threads import in_threads
from datamodules.validation.metrics import Metric
from datamodules.vocabulary import NO_ITEM
from ranking.blends.weights import weighted_sum
from ranking.retrievers.config import RecentConfig, RecentPairsConfig, TrendingConfig
from ranking.retrievers.fading import Lookups, Reader, all_events, gather, successors
from ranking.retrievers.neighbour_table import Neighbours
from zoo.contract import Context, Model, State
from zoo.topk import Catalogue, Ranking

EVENTS_KEPT = 2**19
QUERIES_PER_PIECE = 128

HALF_LIVES = 3.0 ** -np.arange(10)
"""What a fit chooses from, as shares of the time that the kept events span."""
QUERIES_TO_CHOOSE_BY = 1500
STEADY_METRIC = Metric("ndcg", 50)

SETTLED_EVENTS = 2**16
SETTLED_ITEMS = 500
FRESH_EVENTS = 2048
TICKS_PER_HALF_LIFE = 4

PAIRS_PER_ANCHOR = 1024
BACKOFF_EVENTS = 256
BACKOFF_WEIGHT = 0.1
"""Of the latest events of all, which speak where a history's items have few pairs."""


class Term(NamedTuple):
    """A weighted sum of a table's rows for each query. The rows' numbers stand as the items of `rows`."""

    table: Neighbours
    rows: Events
    weights: np.ndarray

    @classmethod
    def of(cls, table: Neighbours, numbers: np.ndarray, weights: np.ndarray, n_items: int) -> "Term":
        """With one row for each query."""
        places = np.arange(len(numbers) + 1)
        return cls(table, Events(Schema(n_items=n_items), numbers.astype(np.int32), numbers, places, numbers), weights)

    def sums(self, candidates: np.ndarray) -> np.ndarray:
        return self.table.sums(self.rows, self.weights, candidates)


class RecentState(State):
    """What the fit chose."""

    half_life: float = 1.0
    """In seconds, or counts."""


class RecentModel[Config: RecentConfig](Model[Config]):
    """Keeps the newest events of its log, and counts in them and in the live ones when it is asked."""

    reads_live = True
    state_type = RecentState
    state: RecentState
    learned = tuple(field.name for field in fields(Segment))

    @cached_property
    def past(self) -> Segment:
        return Segment(**{name: getattr(self, name) for name in self.learned})

    @property
    def half_life(self) -> float:
        """In the unit of the events' times."""
        return self.state.half_life * SECOND

    def live_for(self, queries: Queries) -> Live:
        """All that these queries may read."""
        return (queries.live or Live.whole([], len(queries))).after(self.past)

    def refit_config(self) -> Config:
        return self.config.model_copy(update={"half_life": self.state.half_life})

    def _fit(self, events: Events, context: Context) -> None:
        vars(self).update(_newest(events).arrays())
        self.state.half_life = self.config.half_life or self._best_half_life(events.n_items)

    def _best_half_life(self, n_items: int) -> float:
        """The one that best predicts some of the newest events, each from the events before it."""
        past = self.past
        span = np.ptp(past.times) / SECOND if len(past) > 2 * WITNESSES else 0
        if not span:
            return 1.0
        rows = np.unique(np.linspace(0.8 * len(past), len(past) - 1, QUERIES_TO_CHOOSE_BY).astype(int))
        histories = [items[items != NO_ITEM] for items in past.previous[rows, ::-1]]
        history = Events.from_lists(histories, n_items)
        live = Live.until(past, past.times[rows])

        def score(half_life: float) -> float:
            self.state.half_life = half_life
            ranking = self._rank(history, live, STEADY_METRIC.k, self.catalogue)
            return STEADY_METRIC.of(ranking.items, Ragged.singles(past.items[rows]))

        shares = HALF_LIVES[HALF_LIVES * len(past) >= WITNESSES]  # "now" is no more exact than so many events
        return max((span * shares).tolist(), key=score)

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        return self._rank(queries.history, self.live_for(queries), k, catalogue)

    def _rank(self, history: Events, live: Live, k: int, catalogue: Catalogue) -> Ranking:
        terms_of = self._terms(history, live)

        def rank(start: int, stop: int) -> Ranking:
            rows = slice(start, stop)
            lists = [Ranking(*term.table.reach(term.rows, term.weights)) for term in terms_of(rows)]
            return catalogue.best(history.view(rows), *weighted_sum(lists, np.ones(len(lists))), k)

        return Ranking.join(in_threads(rank, history.n_sequences, QUERIES_PER_PIECE, QUERIES_PER_PIECE))

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        terms_of = self._terms(queries.history, self.live_for(queries))

        def score(start: int, stop: int) -> np.ndarray:
            return np.sum([term.sums(candidates[start:stop]) for term in terms_of(slice(start, stop))], axis=0)

        return np.concatenate(in_threads(score, len(queries), QUERIES_PER_PIECE, QUERIES_PER_PIECE))

    @abstractmethod
    def _terms(self, history: Events, live: Live) -> Callable[[slice], list[Term]]:
        """A function from some of the queries to the terms whose sum is their scores."""


class Trending(RecentModel[TrendingConfig]):
    """An item's share of the faded events.

    Time is cut into ticks. All queries of a tick share the counts up to its start, and read only the rest themselves.
    """

    def _terms(self, history: Events, live: Live) -> Callable[[slice], list[Term]]:
        n_items = history.n_items
        starts = live.now - live.now % max(int(self.half_life / TICKS_PER_HALF_LIFE), 1)
        ticks, tick_numbers = np.unique(starts, return_inverse=True)
        settled, settled_totals = self._settled(live.segments, ticks, n_items)
        fadings = 0.5 ** ((live.now - starts) / self.half_life)

        def terms_of(rows: slice) -> list[Term]:
            lookups = Lookups(live.moments[rows], live.now[rows], since=starts[rows])
            fresh, totals = gather(live.segments, all_events, lookups, self.half_life, FRESH_EVENTS)
            numbers = tick_numbers[rows]
            totals = (totals + fadings[rows] * settled_totals[numbers]).clip(min=1e-9)
            return [
                Term.of(settled, numbers, fadings[rows] / totals, n_items),
                Term.of(fresh, np.arange(len(totals)), 1 / totals, n_items),
            ]

        return terms_of

    def _settled(self, segments: tuple[Segment, ...], ticks: np.ndarray, n_items: int) -> tuple[Neighbours, np.ndarray]:
        """The commonest items before each tick, and the total weight of all."""
        everything = self.catalogue.opened(n_items)

        def count(start: int, stop: int) -> tuple[Ranking, np.ndarray]:
            own = ticks[start:stop]
            table, totals = gather(segments, all_events, Lookups(own, own), self.half_life, SETTLED_EVENTS)
            term = Term.of(table, np.arange(len(own)), np.ones(len(own)), n_items)
            no_histories = Events.from_lists([[]] * len(own), n_items)
            return everything.best(no_histories, *table.reach(term.rows, term.weights), SETTLED_ITEMS), totals

        rankings, totals = zip(*in_threads(count, len(ticks), grain=16, most=16), strict=True)
        items, weights = Ranking.join(rankings)
        sizes = (items != NO_ITEM).sum(axis=1, dtype=np.int32)
        starts = offsets_of(np.full(len(ticks), SETTLED_ITEMS))
        return Neighbours(starts, sizes, items.reshape(-1), weights.reshape(-1)), np.concatenate(totals)


class RecentPairs(RecentModel[RecentPairsConfig]):
    """An item's share of the faded successors of each of the history's newest items."""

    def _terms(self, history: Events, live: Live) -> Callable[[slice], list[Term]]:
        newest = history.newest(self.config.history)

        def terms_of(rows: slice) -> list[Term]:
            own = live.take(rows)
            lookups = Lookups(own.moments, own.now)
            latest, totals = gather(own.segments, all_events, lookups, self.half_life, BACKOFF_EVENTS)
            backoff = Term.of(latest, np.arange(len(totals)), BACKOFF_WEIGHT / (totals + 1), history.n_items)
            return [pairs_of(newest.view(rows), own, successors, self.half_life, self.config.decay), backoff]

        return terms_of


def pairs_of(anchors: Events, live: Live, read: Reader, half_life: float, decay: float) -> Term:
    """The shares among the pairs that `read` finds for each anchor, times `decay` for each later step."""
    queries = anchors.owners
    lookups = Lookups(live.moments[queries], live.now[queries], anchors.items.astype(np.int64))
    table, totals = gather(live.segments, read, lookups, half_life, PAIRS_PER_ANCHOR)
    rows = replace(anchors, items=np.arange(len(anchors), dtype=np.int32))
    return Term(table, rows, decay ** step_ages(anchors) / (totals + 1))


def _newest(events: Events) -> Segment:
    """The last EVENTS_KEPT events up to the log's "now"."""
    _, now = events.time_range
    oldest = disk.nth_lowest(events.times, max(len(events) - EVENTS_KEPT, 0))
    is_kept = disk.piecewise(lambda times: (times >= oldest) & (times <= now), events.times)
    return Segment.of(events, is_kept).take(slice(-EVENTS_KEPT, None))
