"""How a ranker learns: inner folds give training rows, and some of their queries are kept back to check it."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.errors import OutOfTime
from datamodules.events import Arrays, Events, Fold, HeldOut, prefixed, section
from datamodules.kdd_split import NO_PHASE, PHASE, PHASES
from datamodules.options import TIME
from datamodules.splits import sample
from datamodules.vocabulary import scramble
from ranking.adjustment import median_degrees
from ranking.archive import Archive, Period
from ranking.examples import Examples
from ranking.features.registry import Feature
from ranking.level import ASKED, UNION, Level
from ranking.ranker_config import RankerConfig
from ranking.screening import mean_variance_index
from zoo.config import ModelConfig
from zoo.contract import Context, Model
from zoo.metrics import MOST_CHECKS
from zoo.topk import Catalogue

SOURCES_TIME = 0.7
"""Of a time limit. The rest is for features and boosters."""
ROWS_TIME = 0.2
"""Of the time that is left when a level begins to make its rows."""
NETWORK_COST = 10
"""A network's claim on that time, against a counting model's."""
FEWEST_KEPT_BACK, MOST_KEPT_BACK = 1000, 5000
STOPPING_SHARE = 0.2
"""Of the first level's queries, for sources that stop early."""
PARTS = 3
PLANNED = "queries planned"
MOST_SCREENED_ROWS = 500_000


class Lessons(NamedTuple):
    parts: list[Examples]
    """The rows of each part of the first level, then of each deeper level."""
    recall: dict[str, float]
    """Of each source, at the first level."""
    completed: float
    """The share of the planned queries that there was time for."""

    def joined(self, without: int | None = None) -> Examples:
        parts = [part for number, part in enumerate(self.parts) if number != without]
        return parts[0] if len(parts) == 1 else Examples.join(parts)


class Training:
    """One fit of a ranker. Making it fits the first level's sources."""

    def __init__(self, config: RankerConfig, features: Mapping[str, Feature], events: Events, context: Context) -> None:
        self.config, self.features, self.context = config, features, context
        self.fold = context.inner_fold(events, teaching=True)
        self._sources_deadline = time.time() + SOURCES_TIME * (context.deadline - time.time())
        self._levels_left = config.sampling.levels + 1

        has = {None: True, "content": bool(events.content), "times": events.timed}
        models = {name: source.model for name, source in config.sources.items() if source and has[source.needs]}
        stopping, held_out = self._part_queries(any(model.needs_checks for model in models.values()))
        self.held_out = held_out
        self._period = Period.of(self.fold.visible)
        self.first = self._level(self.fold.visible, models, "inner 1", stopping, refit=False)
        if not any(source.reads == "history" for source in self.first.retrieval.proposing.values()):
            raise OutOfTime("The time limit leaves the ranker no source of candidates.")
        self.settled = {name: model.settled() for name, model in self.first.sources.items()}

        archive = self.first.archive
        degrees = archive.degrees[held_out.targets]
        until = archive.counted_until(held_out.queries, config.contest)
        degrees[:, NO_PHASE] = archive.counts_before(held_out.targets[:, None], until)[:, 0]
        self.medians = np.array(median_degrees(degrees, self.first.retrieval.phases(held_out.queries)))
        self.catalogue = Catalogue.of(self.fold.visible, context.repeats)
        draws = self._draws(held_out, 3)
        self.crossed = config.fallback and config.check_share * len(held_out) < FEWEST_KEPT_BACK
        """A share would be too few to judge by. So each part is checked in turn, by boosters that learn the others."""
        if self.crossed:
            self._lessons = checks = [held_out.take(np.flatnonzero(draws * PARTS // 1 == n)) for n in range(PARTS)]
        else:
            kept_back = draws < min(config.check_share, MOST_KEPT_BACK / len(held_out))
            self._lessons, checks = ([held_out.take(np.flatnonzero(mask))] for mask in (~kept_back, kept_back))
        self.checks = [_answerable(part, self.catalogue) for part in checks]

    @property
    def fields(self) -> list[str]:
        """What the features read of a query, beyond its items."""
        coming = [f"coming.{name}" for name in (TIME, PHASE) if name in self.fold.held_out.queries.coming]
        return [TIME, *coming] if self.fold.visible.timed else []

    def final_level(self, events: Events) -> Level:
        self._levels_left = 1
        return self._level(events, self.settled, "final")

    def lessons(self) -> Lessons:
        sampling, fold, seed = self.config.sampling, self.fold, self.context.seed
        sampled = [sample(part, sampling.queries // len(self._lessons), seed) for part in self._lessons]
        collected = [self._remembered(self.first, fold, part) for part in sampled]
        tally = sum((Counter(section("tally", arrays)) for arrays in collected), Counter())
        completed = float(tally[ASKED] / tally[PLANNED]) if tally[PLANNED] else 1.0
        room = sampling.queries - sum(map(len, sampled))
        for number in range(2, sampling.levels + 1):
            if room <= 0:
                break
            if time.time() > self._sources_deadline:
                completed *= (number - 1) / sampling.levels
                break
            fold = self.context.inner_fold(fold.visible, teaching=True)
            deeper = sample(fold.held_out, room, seed)
            collected.append(self._remembered(self._level(fold.visible, self.settled, f"inner {number}"), fold, deeper))
            room -= len(deeper)
        names = [*self.first.retrieval.proposing, UNION]
        recall = {name: float(tally[name] / max(tally[ASKED], 1)) for name in names}
        return Lessons(list(map(Examples.of, collected)), recall, completed)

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

    def _part_queries(self, sources_stop_early: bool) -> tuple[HeldOut, HeldOut]:
        """The queries that sources stop on, and the others. A source looks too good on those that chose its epoch."""
        held_out = self.fold.held_out
        draws = self._draws(held_out, 5)
        stopping = draws <= np.quantile(draws, min(STOPPING_SHARE, MOST_CHECKS / len(held_out)))
        if not sources_stop_early or stopping.all():
            return held_out, held_out
        return held_out.take(np.flatnonzero(stopping)), held_out.take(np.flatnonzero(~stopping))

    def _level(
        self,
        events: Events,
        configs: Mapping[str, ModelConfig],
        label: str,
        checks: HeldOut | None = None,
        refit: bool = True,
    ) -> Level:
        costs = {name: _cost(config) for name, config in configs.items()}
        waiting, sources = self._levels_left * sum(costs.values()), dict[str, Model]()
        for name, config in configs.items():
            left = self.context.deadline - time.time()
            open_share = SOURCES_TIME if np.isinf(left) else (self._sources_deadline - time.time()) / max(left, 1e-9)
            share = float(np.clip(open_share, 0.1, 1)) * costs[name] / waiting
            own_checks = checks if config.needs_checks else None
            with suppress(OutOfTime):
                stage = f"{name} ({label})"
                sources[name] = self.context.fit(stage, config, events, checks=own_checks, share=share, refit=refit)
            waiting -= costs[name]
        self._levels_left -= 1
        if PHASE not in self.fold.held_out.queries.coming:  # which phases keep a click was decided after it
            events = replace(events, columns={name: events.columns[name] for name in events.columns if name != PHASES})
        return Level(self.config, self.features, sources, Archive(events, self._period.moved_to(events)))

    def _remembered(self, level: Level, fold: Fold, lessons: HeldOut) -> Arrays:
        """A level's rows depend on no booster, so trying other boosters does not make them again."""
        settings = self.config.model_dump_json(include={"candidates", "features", "contest"})
        sampling = self.config.sampling.model_dump_json(exclude={"rare_weight", "levels", "queries"})
        sources = [
            f"{name} {level.sources[name].key} {source.candidates} {source.reads}"
            for name, source in level.retrieval.sources.items()
        ]
        run = f"{self.context.seed} {self.context.repeats} {self.medians} {self._period}"
        inputs = [settings, sampling, *sources, run, fold.visible.fingerprint, lessons.fingerprint]
        return self.context.remember("training rows", inputs, lambda: self._collect(level, lessons))

    def _collect(self, level: Level, lessons: HeldOut) -> tuple[Arrays, bool]:
        catalogue = Catalogue.of(level.archive.events, self.context.repeats)
        random, sources = np.random.default_rng(self.context.seed), level.sources.values()
        extras = self.fields or any(model.prefers() for model in sources)
        optional = extras and not any(model.needs() for model in sources)
        stripped = self._draws(lessons, 4) < (self.config.sampling.bare_share if optional else 0)
        bare = lessons.take(np.flatnonzero(stripped))
        until = time.time() + ROWS_TIME * (self.context.deadline - time.time())
        parts, tally = [], Counter[str]()
        for group in (replace(bare, queries=bare.queries.bare()), lessons.take(np.flatnonzero(~stripped))):
            asked = _answerable(group, catalogue)
            examples, found = level.examples(asked, catalogue, self.medians, random, until)
            parts.append(examples)
            tally.update(found + Counter({PLANNED: len(asked)}))
        counts = prefixed("tally", {name: np.array(count) for name, count in tally.items()})
        return Examples.join(parts).arrays() | counts, tally[ASKED] == tally[PLANNED]

    def _draws(self, held_out: HeldOut, salt: int) -> np.ndarray:
        """A number from 0 to 1 for each query."""
        return scramble(held_out.queries.history.keys, self.context.seed + 100 * salt) / 2.0**63


def _answerable(held_out: HeldOut, catalogue: Catalogue) -> HeldOut:
    """The queries as a model is handed them: without unknown items, and only if a history is left."""
    history = catalogue.known_in(held_out.queries.history)
    return replace(held_out, queries=replace(held_out.queries, history=history)).take(np.flatnonzero(history.lengths))


def _cost(config: ModelConfig) -> int:
    return NETWORK_COST if config.distributed else 1 + sum(map(_cost, config.parts().values()))


def _varies(values: np.ndarray) -> bool:
    return bool((values != values[0]).any() and not np.isnan(values).all())


def _varies_within(values: np.ndarray, starts: np.ndarray) -> bool:
    """Whether the rows of some query differ. `starts` marks each query's first."""
    return not np.array_equal(values, values[starts][np.cumsum(starts) - 1], equal_nan=True)
