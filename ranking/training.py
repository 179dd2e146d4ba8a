"""How a ranker learns: inner folds give training rows, and some of their queries are kept back to check it."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from datamodules.events import Arrays, Events, Fold, HeldOut, prefixed, section
from datamodules.kdd_split import PHASE, PHASES
from datamodules.options import TIME
from datamodules.splits import sample
from datamodules.vocabulary import scramble
from ranking.adjustment import BOOSTS, median_degrees, popularity_factors
from ranking.committee import Committee
from ranking.examples import Examples
from ranking.features.registry import Feature
from ranking.level import ASKED, Level
from ranking.ranker_config import RankerConfig
from ranking.screening import mean_variance_index
from zoo.config import ModelConfig
from zoo.contract import Context, Model
from zoo.metrics import ranks_of
from zoo.topk import Catalogue

SOURCES_TIME = 0.7
"""Of a time limit. The rest is for features and boosters."""
ROWS_TIME = 0.2
"""Of the time that is left when a level begins to make its rows."""
NETWORK_COST = 10
"""A network's claim on that time, against a counting model's."""
MOST_CHECKS = 5000
MOST_SCREENED_ROWS = 500_000


class Training:
    """One fit of a ranker. Making it fits the first level's sources."""

    def __init__(self, config: RankerConfig, features: Mapping[str, Feature], events: Events, context: Context) -> None:
        self.config, self.features, self.context = config, features, context
        self.fold = context.inner_fold(events)
        self._sources_deadline = time.time() + SOURCES_TIME * (context.deadline - time.time())
        self._levels_left = config.sampling.levels + 1

        has = {None: True, "content": bool(events.content), "times": events.timed}
        models = {name: source.model for name, source in config.sources.items() if source and has[source.needs]}
        self.first = self._level(self.fold.visible, models, "inner 1", self.fold.held_out)
        self.settled = {name: model.settled() for name, model in self.first.sources.items()}

        held_out = self.fold.held_out
        degrees = self.first.archive.degrees[held_out.targets]
        self.medians = np.array(median_degrees(degrees, self.first.retrieval.phases(held_out.queries)))
        checked = self._draws(held_out, 3) < min(config.check_share, MOST_CHECKS / len(held_out))
        self._catalogue = Catalogue.of(self.fold.visible, context.repeats)
        self.checks = _answerable(held_out.take(np.flatnonzero(checked)), self._catalogue)
        self._lessons = held_out.take(np.flatnonzero(~checked))

    @property
    def fields(self) -> list[str]:
        """What the features read of a query, beyond its items."""
        coming = [f"coming.{name}" for name in (TIME, PHASE) if name in self.fold.held_out.queries.coming]
        return [TIME, *coming] if self.fold.visible.timed else []

    def final_level(self, events: Events) -> Level:
        self._levels_left = 1
        return self._level(events, self.settled, "final")

    def examples(self) -> tuple[Examples, dict[str, float]]:
        """The rows of all levels, and each source's recall at the first."""
        sampling, fold = self.config.sampling, self.fold
        lessons = sample(self._lessons, sampling.queries, self.context.seed)
        arrays = self._remembered(self.first, fold, lessons)
        parts, room = [Examples.of(arrays)], sampling.queries - len(lessons)
        for number in range(2, sampling.levels + 1):
            if room <= 0 or time.time() > self._sources_deadline:
                break
            fold = self.context.inner_fold(fold.visible)
            deeper = sample(fold.held_out, room, self.context.seed)
            level = self._level(fold.visible, self.settled, f"inner {number}")
            parts.append(Examples.of(self._remembered(level, fold, deeper)))
            room -= len(deeper)
        tally = section("tally", arrays)
        recall = {name: float(tally[name] / tally[ASKED]) for name in sorted(tally) if name != ASKED}
        return parts[0] if len(parts) == 1 else Examples.join(parts), recall

    def screen(self, examples: Examples) -> tuple[list[str], dict[str, float]]:
        """The columns to learn from, and the Mean Variance Indices by which they were chosen."""
        names = sorted(name for name, values in examples.columns.items() if _varies(values))
        if self.config.screen is None:
            return names, {}
        rows, labels = slice(MOST_SCREENED_ROWS), examples.labels
        # Every query has one target, so the index cannot see what a column of the query alone is worth.
        exempt = [name for name in names if not _varies_within(examples.columns[name][rows], labels[rows])]
        screened = [name for name in names if name not in exempt]
        indices = {name: mean_variance_index(examples.columns[name][rows], labels[rows]) for name in screened}
        indices = dict(sorted(indices.items(), key=lambda named: -named[1]))
        return sorted([*exempt, *list(indices)[: self.config.screen]]), indices

    def check_sources(self) -> dict[str, float]:
        """The run's metric on the queries kept back, for each source that can answer alone."""
        metric, queries = self.context.metric, self.checks.queries
        return {
            name: metric.of(self.first.sources[name].top_k(queries, metric.k).items, self.checks.targets)
            for name, source in self.first.retrieval.sources.items()
            if source.reads == "history"
        }

    def check_committee(self, committee: Committee) -> list[dict[str, Any]]:
        """The metric on the same queries, overall and where the target is rare, for each `rare_boost`."""
        metric, queries, targets = self.context.metric, self.checks.queries, self.checks.targets
        rare_targets = self.first.degrees(queries, targets[:, None], self.medians)[1][:, 0]
        items, scores = self.first.rank(queries, committee, self._catalogue, None)
        degrees, curve = self.first.degrees(queries, items, self.medians), []
        for boost in sorted({*BOOSTS, self.config.adjustment.rare_boost}):
            factors = popularity_factors(*degrees, self.config.adjustment.model_copy(update={"rare_boost": boost}))
            best = self._catalogue.best(queries.history, items, scores * factors, metric.k)
            self._catalogue.fill(queries.history, best, 0)
            gains = metric.gains(ranks_of(best.items, targets))
            rare = float(gains[rare_targets].sum() / max(rare_targets.sum(), 1))
            curve.append({"rare_boost": boost, str(metric): float(gains.mean()), f"rare_{metric}": rare})
        return curve

    def _level(
        self, events: Events, configs: Mapping[str, ModelConfig], label: str, checks: HeldOut | None = None
    ) -> Level:
        costs = {name: _cost(config) for name, config in configs.items()}
        waiting, sources = self._levels_left * sum(costs.values()), dict[str, Model]()
        for name, config in configs.items():
            left = self.context.deadline - time.time()
            open_share = SOURCES_TIME if np.isinf(left) else (self._sources_deadline - time.time()) / max(left, 1e-9)
            share = float(np.clip(open_share, 0.1, 1)) * costs[name] / waiting
            own_checks = checks if config.needs_checks else None
            sources[name] = self.context.fit(f"{name} ({label})", config, events, checks=own_checks, share=share)
            waiting -= costs[name]
        self._levels_left -= 1
        if PHASE not in self.fold.held_out.queries.coming:  # which phases keep a click was decided after it
            events = replace(events, columns={name: events.columns[name] for name in events.columns if name != PHASES})
        return Level(self.config, self.features, sources, events)

    def _remembered(self, level: Level, fold: Fold, lessons: HeldOut) -> Arrays:
        """A level's rows depend on no booster, so trying other boosters does not make them again."""
        settings = self.config.model_dump_json(include={"candidates", "features", "contest"})
        sampling = self.config.sampling.model_dump_json(exclude={"rare_weight", "levels", "queries"})
        sources = [
            f"{name} {level.sources[name].key} {source.candidates} {source.reads}"
            for name, source in level.retrieval.sources.items()
        ]
        run = f"{self.context.seed} {self.context.repeats} {self.medians}"
        inputs = [settings, sampling, *sources, run, fold.visible.fingerprint, lessons.fingerprint]
        return self.context.remember("training rows", inputs, lambda: self._collect(level, lessons))

    def _collect(self, level: Level, lessons: HeldOut) -> Arrays:
        catalogue = Catalogue.of(level.archive.events, self.context.repeats)
        random, sources = np.random.default_rng(self.context.seed), level.sources.values()
        extras = self.fields or any(model.prefers() for model in sources)
        optional = extras and not any(model.needs() for model in sources)
        stripped = self._draws(lessons, 4) < (self.config.sampling.bare_share if optional else 0)
        bare = lessons.take(np.flatnonzero(stripped))
        until = time.time() + ROWS_TIME * (self.context.deadline - time.time())
        parts, tally = [], Counter[str]()
        for group in (replace(bare, queries=bare.queries.bare()), lessons.take(np.flatnonzero(~stripped))):
            examples, found = level.examples(_answerable(group, catalogue), catalogue, self.medians, random, until)
            parts.append(examples)
            tally.update(found)
        return Examples.join(parts).arrays() | prefixed("tally", {name: np.array(n) for name, n in tally.items()})

    def _draws(self, held_out: HeldOut, salt: int) -> np.ndarray:
        """A number from 0 to 1 for each query."""
        return scramble(held_out.queries.history.keys, self.context.seed + 100 * salt) / 2.0**63


def _answerable(held_out: HeldOut, catalogue: Catalogue) -> HeldOut:
    """The queries as a model is handed them: without unknown items, and only if a history is left."""
    history = held_out.queries.history
    history = history.where(catalogue.offered[history.items])
    return replace(held_out, queries=replace(held_out.queries, history=history)).take(np.flatnonzero(history.lengths))


def _cost(config: ModelConfig) -> int:
    return NETWORK_COST if config.distributed else 1 + sum(map(_cost, config.parts().values()))


def _varies(values: np.ndarray) -> bool:
    return bool((values != values[0]).any() and not np.isnan(values).all())


def _varies_within(values: np.ndarray, starts: np.ndarray) -> bool:
    """Whether the rows of some query differ. `starts` marks each query's first."""
    return not np.array_equal(values, values[starts][np.cumsum(starts) - 1], equal_nan=True)
