"""How a fitted ranker answers with its boosters. A source that it falls back on has the same methods."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from datamodules.event_files import read_events, write_events
from datamodules.events import Events, Queries
from datamodules.vocabulary import NO_ITEM
from ranking.boosters.ensemble import BoosterEnsemble
from ranking.features.archive import Archive, Period
from ranking.ranker.candidates import columns_of
from ranking.ranker.config import RankerConfig
from ranking.ranker.pipeline import RankingPipeline
from ranking.ranker.rare_boost import Rarity
from ranking.ranker.state import RankerState
from ranking.retrievers.config import TrendingConfig
from zoo.config import ModelConfig
from zoo.contract import Model
from zoo.topk import Catalogue, Ranking

EVENTS_FOLDER = "events"
EARLIER_EVENTS_FILE = "events.safetensors"
"""Where earlier releases kept a ranker's events."""


class Answerer(Protocol):
    """The methods of the model contract that a ranker delegates."""

    @property
    def floor(self) -> float: ...

    @property
    def reads_unseen(self) -> bool: ...

    @property
    def reads_live(self) -> bool: ...

    def top_k(self, queries: Queries, k: int, allowed: np.ndarray | None = None) -> Ranking: ...

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray: ...

    def refit_config(self) -> ModelConfig: ...

    def needs(self) -> set[str]: ...

    def prefers(self) -> set[str]: ...


@dataclass(frozen=True)
class BoostedAnswerer:
    """Answers with the boosters.

    A score is roughly the probability of being the next item, given that a candidate is. Other items score 0.
    """

    pipeline: RankingPipeline
    ensemble: BoosterEnsemble
    state: RankerState
    floor: float = 0.0
    reads_unseen: bool = False

    @property
    def reads_live(self) -> bool:
        return self.pipeline.reads_live

    def top_k(self, queries: Queries, k: int, allowed: np.ndarray | None = None) -> Ranking:
        """Filters after ranking: filtering first would change the features of the candidates that are left."""
        unfiltered = self.pipeline.catalogue.offered_to(queries)
        catalogue = unfiltered.only(allowed)
        candidates = self._rank(queries)
        ranking = catalogue.best(queries.history, candidates.items, candidates.scores, k)
        short = np.flatnonzero(ranking.items[:, -1] == NO_ITEM)
        if len(short) and not np.array_equal(catalogue.offered, unfiltered.offered):
            refilled = self._with_reserves(queries.take(short), candidates.take(short), k, catalogue)
            ranking.items[short] = refilled.items
            ranking.scores[short] = refilled.scores
        return ranking

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        items, scores = self._rank(queries)
        columns = columns_of(candidates, items, max(queries.history.n_items, self.pipeline.archive.events.n_items))
        return np.where(columns >= 0, np.take_along_axis(scores, columns, axis=1), self.floor)

    def refit_config(self) -> ModelConfig:
        """The boosters were accepted, so a refit trains them on all queries and holds none out."""
        sources = {}
        for name, source in self.pipeline.retrieval.sources.items():
            model = self.pipeline.sources[name].refit_config()
            sources[name] = source.model_copy(update={"model": model})
        return self.pipeline.config.model_copy(update={"sources": sources, "fallback": False, "check_share": 0.0})

    def needs(self) -> set[str]:
        needs = {field for source in self.pipeline.sources.values() for field in source.needs()}
        saw_bare_queries = not needs and self.pipeline.config.sampling.bare_share
        return needs if saw_bare_queries else needs | set(self.state.fields)

    def prefers(self) -> set[str]:
        prefers = {field for source in self.pipeline.sources.values() for field in source.prefers()}
        return (prefers | set(self.state.fields)) - self.needs()

    def save(self, folder: Path) -> None:
        write_events(self.pipeline.archive.events, folder / EVENTS_FOLDER)
        self.ensemble.save(folder)

    @classmethod
    def load(
        cls, folder: Path, config: RankerConfig, state: RankerState, sources: dict[str, Model], repeats: bool
    ) -> Self:
        archive = _archive_of(_saved_events(folder), state.period)
        pipeline = RankingPipeline(config, sources, archive, repeats)
        return cls(pipeline, BoosterEnsemble.load(config, state.columns, folder), state)

    def _rank(self, queries: Queries) -> Ranking:
        """Each query's scored candidates. An empty history has no features, and gets what is trending."""
        is_empty = queries.history.lengths == 0
        if not is_empty.any():
            return self._boosted(queries)
        ranking = Ranking.empty(len(queries), self.pipeline.config.candidates)
        for is_own, rank in ((is_empty, self._trending), (~is_empty, self._boosted)):
            if is_own.any():
                items, scores = rank(queries.take(is_own))
                ranking.items[is_own, : items.shape[1]] = items
                ranking.scores[is_own, : items.shape[1]] = scores
        return ranking

    def _boosted(self, queries: Queries) -> Ranking:
        pipeline = self.pipeline.with_room_for(queries)
        items, scores = pipeline.rank(queries, self.ensemble)
        rarity = Rarity.of(pipeline, queries, items, self.state.median_degrees)
        return Ranking(items, scores * rarity.factors(pipeline.config.adjustment))

    def _trending(self, queries: Queries) -> Ranking:
        for source in self.pipeline.sources.values():
            if isinstance(source.config, TrendingConfig):
                return source.top_k(queries, self.pipeline.config.candidates)
        return Ranking.empty(len(queries), 1)

    def _with_reserves(self, queries: Queries, candidates: Ranking, k: int, filtered: Catalogue) -> Ranking:
        """The candidates that a filter leaves, then the sources' choice of the other items that it allows."""
        reserves = self.pipeline.with_room_for(queries).reserves(queries, filtered)
        is_candidate = columns_of(reserves, candidates.items, len(filtered.counts)) >= 0
        reserves[is_candidate] = NO_ITEM
        # Negative scores keep the reserves in their order and behind every candidate. They are shown as the floor.
        behind = np.broadcast_to(-1.0 - np.arange(reserves.shape[1]), reserves.shape)
        items = np.hstack([candidates.items, reserves])
        scores = np.hstack([candidates.scores, behind])
        items, scores = filtered.best(queries.history, items, scores, k)
        return Ranking(items, np.where(items == NO_ITEM, scores, scores.clip(min=self.floor)))


def _saved_events(folder: Path) -> Events:
    earlier_file = folder / EARLIER_EVENTS_FILE
    return Events.load(earlier_file) if earlier_file.exists() else read_events(folder / EVENTS_FOLDER)


def _archive_of(events: Events, period: Period | None) -> Archive:
    """The archive of a loaded ranker. One that was saved without a period used its oldest and its newest event."""
    if period:
        return Archive(events, period)
    start = int(events.times.min())
    end = int(events.times.max())
    period = replace(Period.of(events), start=start, end=end, span=end - start)
    return Archive(events, period, as_in_0_2=True)
