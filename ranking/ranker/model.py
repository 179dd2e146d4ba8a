"""The two-stage ranker: sources propose candidates, and boosted trees order them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np

from datamodules.events import Events, Queries
from ranking.boosters.ensemble import BoosterEnsemble
from ranking.boosters.screening import screen
from ranking.features.archive import Archive
from ranking.ranker import fallback
from ranking.ranker.answerers import Answerer, BoostedAnswerer
from ranking.ranker.config import RankerConfig
from ranking.ranker.pipeline import RankingPipeline
from ranking.ranker.queries import query_fields
from ranking.ranker.staleness import why_stale
from ranking.ranker.state import Comparison, RankerState
from ranking.ranker.training import InnerStage, SampledRows, fit_inner_stage
from ranking.ranker.validation import rare_curve, source_scores, validation_sets
from zoo.budget import Shares
from zoo.config import ModelConfig
from zoo.contract import Context, Model
from zoo.topk import Catalogue, Ranking


class Ranker(Model[RankerConfig]):
    """Its parts are its sources, fitted on all events. `_fit` shows the whole training in order.

    One of them may answer in its place: `fallback.py` says when.
    """

    state_type = RankerState
    state: RankerState
    boosted: BoostedAnswerer | None = None
    """None once a source answers instead."""

    def _fit(self, events: Events, context: Context) -> None:
        state = self.state
        state.booster_events = len(events)
        inner = fit_inner_stage(self.config, events, context)
        with self._timing("training rows"):
            sampled = inner.sample_rows(context)
            rows = sampled.joined()
        state.recall = sampled.recall
        state.training_queries = int(rows.starts.sum())

        pipeline = inner.refit(events, "final", context)
        self.parts = dict(pipeline.sources)

        if not fallback.can_learn(rows):
            scores = source_scores(inner.pipeline, [inner.queries.remaining], context.metric)
            self._fall_back(fallback.without_boosters(scores), context)
            return

        state.columns, state.screening = screen(rows, self.config.screen)
        with self._timing("boosters"):
            budget = context.budget.part(Shares.BOOSTERS / len(inner.queries.training))
            ensemble = BoosterEnsemble.train(self.config, state.columns, rows, context, budget)
        state.importances = ensemble.importances()
        state.median_degrees = inner.medians
        state.fields = query_fields(events, inner.queries.remaining.queries)
        state.period = pipeline.archive.period
        state.completed = min(sampled.completed, ensemble.completed)
        self.boosted = BoostedAnswerer(pipeline, ensemble, state)

        with self._timing("checks"):
            self._compare_with_sources(inner, sampled, ensemble, context)

    def update(self, earlier: Self, events: Events, is_new: np.ndarray, context: Context) -> None:
        """Updates the sources and the archive. The boosters stay, unless `staleness.py` finds a reason."""
        reason = why_stale(earlier, events, is_new, context)
        if reason:
            context.say(f"The ranker's boosters are stale, so it is fitted anew: {reason}.")
            self.fit(events, context)
            return
        self.catalogue = Catalogue.of(events, context.repeats)
        self.state = earlier.state.model_copy(update={"own_seconds": {}, "booster_events": earlier.n_booster_events})
        sources = {name: part for name, part in earlier.parts.items() if earlier.state.fallback in (None, name)}
        for name, budget in context.budget.for_models({name: part.config for name, part in sources.items()}):
            self.parts[name] = context.update(name, sources[name], events, is_new, budget)
        if earlier.boosted:
            self.state.period = earlier.boosted.pipeline.archive.period.moved_to(events)
            pipeline = RankingPipeline(self.config, self.parts, Archive(events, self.state.period), context.repeats)
            self.boosted = BoostedAnswerer(pipeline, earlier.boosted.ensemble, self.state)

    @property
    def n_booster_events(self) -> int:
        """The length of the log when the boosters were trained."""
        return self.state.booster_events or int(self.catalogue.counts.sum())

    def _compare_with_sources(
        self, inner: InnerStage, sampled: SampledRows, ensemble: BoosterEnsemble, context: Context
    ) -> None:
        metric = context.metric
        sets = validation_sets(inner, sampled, ensemble, context)
        if not sets:  # no validation query, as in a refit: the boosters stay
            return
        self.state.rare_curve = rare_curve(inner, sets, metric)
        own = self.state.rare_curve[0][str(metric)]
        sources = source_scores(inner.pipeline, [each.held_out for each in sets], metric)
        self.state.checks = Comparison(ranker=own, sources=sources)
        decision = fallback.after_validation(self.config, self.state.checks, metric)
        if decision:
            self._fall_back(decision, context)

    def _fall_back(self, decision: fallback.Fallback, context: Context) -> None:
        """From now on the source answers, is what a refit fits, and no boosters or events are saved."""
        self.boosted = None
        self.state.fallback = decision.source
        self.state.fallback_reason = decision.message
        context.say(decision.message)

    @contextmanager
    def _timing(self, step: str) -> Iterator[None]:
        started = time.time()
        yield
        self.state.own_seconds[step] = round(time.time() - started, 2)

    @property
    def answerer(self) -> Answerer:
        return self.boosted or self.parts[str(self.state.fallback)]

    @property
    def floor(self) -> float:  # type: ignore[override]
        return self.answerer.floor

    @property
    def reads_unseen(self) -> bool:  # type: ignore[override]
        return self.answerer.reads_unseen

    @property
    def reads_live(self) -> bool:  # type: ignore[override]
        return self.answerer.reads_live

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        return self.answerer.top_k(queries, k, None if catalogue is self.catalogue else catalogue.offered)

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        return self.answerer.score(queries, candidates)

    def refit_config(self) -> ModelConfig:
        return self.answerer.refit_config()

    def needs(self) -> set[str]:
        return self.answerer.needs()

    def prefers(self) -> set[str]:
        return self.answerer.prefers()

    def members(self) -> dict[str, Model]:
        """The sources that can answer alone."""
        alone = [name for name, source in self.config.sources.items() if source and source.reads == "history"]
        return {name: self.parts[name] for name in alone if name in self.parts}

    def save(self, folder: Path) -> None:
        if self.boosted:
            self.boosted.save(folder)

    def load(self, folder: Path) -> None:
        if not self.state.fallback:
            self.boosted = BoostedAnswerer.load(folder, self.config, self.state, self.parts, self.catalogue.repeats)
