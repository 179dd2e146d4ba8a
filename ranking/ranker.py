"""The two-stage ranker: sources propose candidates, and boosted trees order them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from datamodules.events import Events, Queries
from ranking.adjustment import popularity_factors
from ranking.archive import Archive, Period
from ranking.candidates import columns_of
from ranking.checks import rare_curve, source_scores
from ranking.committee import Committee
from ranking.features.registry import Feature, find
from ranking.level import Level
from ranking.ranker_config import Adjustment, RankerConfig
from ranking.training import PARTS, Lessons, Training
from zoo.config import ModelConfig
from zoo.contract import Context, Model
from zoo.topk import NO_ITEM, Catalogue, Ranking

FEWEST_QUERIES = 10
"""With fewer retrieved targets than this, there is nothing to learn from."""
BOOSTERS_TIME = 0.8
"""Of the time that the sources leave."""
EVENTS_FILE = "events.safetensors"


class Ranker(Model[RankerConfig]):
    """A score is about the chance of being the next item, given that it is a candidate. Any other item scores 0.

    Its `facts`: `recall` of each source, `importances`, `screening` indices, `checks` (the metric of the ranker and
    of each source on queries that the boosters never saw), `rare_curve`, and `fallback`, the source that answers
    in the ranker's place, if any.
    """

    level: Level
    committee: Committee

    def _fit(self, events: Events, context: Context) -> None:
        stopwatch = _Stopwatch()
        training = Training(self.config, self._features(), events, context)
        with stopwatch.timing("training rows"):
            lessons = training.lessons()
            examples = lessons.joined()
        self.level = training.final_level(events)
        self.parts = dict(self.level.sources)
        learned_from = int(examples.labels.sum())
        self.facts = {"recall": lessons.recall, "training_queries": learned_from, "fallback": None}
        columns, indices = training.screen(examples) if learned_from >= FEWEST_QUERIES else ([], {})
        if not columns:
            scores = source_scores(training.first, [training.held_out], context.metric)
            self._fall_back(max(scores, key=scores.__getitem__), "has too little to learn from", context)
            return

        with stopwatch.timing("boosters"):
            share = BOOSTERS_TIME / (PARTS if training.crossed else 1)
            self.committee = Committee.train(self.config, columns, examples, context, share)
        self.facts |= {
            "columns": columns,
            "screening": indices,
            "importances": self.committee.importances(),
            "median_degrees": training.medians.tolist(),
            "fields": training.fields,
            "period": self.level.archive.period._asdict(),
            "completed": min(lessons.completed, self.committee.completed),
            "own_seconds": stopwatch,
        }
        with stopwatch.timing("checks"):
            self._check(training, lessons, context)

    def _check(self, training: Training, lessons: Lessons, context: Context) -> None:
        checks, metric = [], context.metric
        for number, part in enumerate(training.checks):
            if len(part) and not training.crossed:
                checks.append((part, self.committee))
            elif len(part) and (others := lessons.joined(without=number)).labels.sum() >= FEWEST_QUERIES:
                share = BOOSTERS_TIME / (PARTS - number)
                checks.append(
                    (part, Committee.train(self.config, self.facts["columns"], others, context, share, False))
                )
        if not checks:
            return
        curve = rare_curve(training.first, checks, training.catalogue, training.medians, metric)
        own, sources = curve[0][str(metric)], source_scores(training.first, [part for part, _ in checks], metric)
        self.facts |= {"rare_curve": curve, "checks": {"ranker": own, "sources": sources}}
        best = max(sources, key=sources.__getitem__)
        # An adjustment asks for something other than accuracy, which a source alone cannot give.
        if self.config.fallback and sources[best] >= own and self.config.adjustment == Adjustment():
            figures = f"{metric} {own:.4f} against {sources[best]:.4f}"
            self._fall_back(best, f"does not beat its best source on validation ({figures})", context)

    def settled(self) -> ModelConfig:
        if self._stand_in:
            return self._stand_in.settled()
        sources = {
            name: source.model_copy(update={"model": self.parts[name].settled()})
            for name, source in self.level.retrieval.sources.items()
        }
        return self.config.model_copy(update={"sources": sources, "fallback": False, "check_share": 0.0})

    def needs(self) -> set[str]:
        if self._stand_in:
            return self._stand_in.needs()
        needs = super().needs()  # if a source needs anything, the boosters have seen no bare query
        return needs | (set(self.facts["fields"]) if needs or not self.config.sampling.bare_share else set())

    def prefers(self) -> set[str]:
        if self._stand_in:
            return self._stand_in.prefers()
        return (super().prefers() | set(self.facts["fields"])) - self.needs()

    def members(self) -> dict[str, Model]:
        sources = self.config.sources.items()
        return {
            name: self.parts[name]
            for name, source in sources
            if name in self.parts and source and source.reads == "history"
        }

    def save(self, folder: Path) -> None:
        if not self._stand_in:
            self.level.archive.events.save(folder / EVENTS_FILE)
            self.committee.save(folder)

    def load(self, folder: Path) -> None:
        if self._stand_in:
            self._answer_like(self._stand_in)
        else:
            archive = self._archive_of(Events.load(folder / EVENTS_FILE))
            self.level = Level(self.config, self._features(), self.parts, archive)
            self.committee = Committee.load(self.config, self.facts["columns"], folder)

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        if self._stand_in:
            return self._stand_in.top_k(queries, k, None if catalogue is self.catalogue else catalogue.offered)
        # A filter acts after the ranking, or it would change the features of the candidates that it leaves.
        candidates = self._rank(queries)
        ranking = catalogue.best(queries.history, *candidates, k)
        short = np.flatnonzero(ranking.items[:, -1] == NO_ITEM)
        if len(short) and not np.array_equal(catalogue.offered, self.catalogue.only(queries.existing).offered):
            refilled = self._with_reserves(queries.take(short), candidates.take(short), k, catalogue)
            ranking.items[short], ranking.scores[short] = refilled
        return ranking

    def _with_reserves(self, queries: Queries, candidates: Ranking, k: int, catalogue: Catalogue) -> Ranking:
        """The candidates that a filter leaves, then the sources' choice of the other items that it allows."""
        reserves = self.level.reserves(queries, catalogue)
        reserves[columns_of(reserves, candidates.items, len(catalogue.counts)) >= 0] = NO_ITEM
        behind = np.broadcast_to(-1.0 - np.arange(reserves.shape[1]), reserves.shape)
        joined = np.hstack([candidates.items, reserves]), np.hstack([candidates.scores, behind])
        items, scores = catalogue.best(queries.history, *joined, k)
        return Ranking(items, np.where(items == NO_ITEM, scores, scores.clip(min=self.floor)))

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        if self._stand_in:
            return self._stand_in.score(queries, candidates)
        items, scores = self._rank(queries)
        columns = columns_of(candidates, items, len(self.catalogue.counts))
        return np.where(columns >= 0, np.take_along_axis(scores, columns, axis=1), self.floor)

    def _rank(self, queries: Queries) -> Ranking:
        items, scores = self.level.rank(queries, self.committee, self.catalogue)
        degrees = self.level.degrees(queries, items, np.array(self.facts["median_degrees"]))
        return Ranking(items, scores * popularity_factors(*degrees, self.config.adjustment))

    def _archive_of(self, events: Events) -> Archive:
        if "period" in self.facts:
            return Archive(events, Period(**self.facts["period"]))
        start, end = int(events.times.min()), int(events.times.max())
        return Archive(events, Period.of(events)._replace(start=start, end=end, span=end - start), as_in_0_2=True)

    def _features(self) -> dict[str, Feature]:
        return find([name for name, used in self.config.features.items() if used], self.config.contest)

    @property
    def _stand_in(self) -> Model | None:
        return self.parts.get(self.facts["fallback"])

    def _fall_back(self, name: str, reason: str, context: Context) -> None:
        self.facts["fallback_reason"] = f"The ranker {reason}, so the source {name!r} answers in its place."
        context.say(self.facts["fallback_reason"])
        self.facts["fallback"] = name
        self._answer_like(self.parts[name])

    def _answer_like(self, source: Model) -> None:
        self.floor = source.floor
        self.reads_unseen = source.reads_unseen


class _Stopwatch(dict[str, float]):
    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.time()
        yield
        self[name] = round(time.time() - started, 2)
