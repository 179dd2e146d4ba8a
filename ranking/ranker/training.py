"""The first half of a ranker's fit: its sources on an inner fold, the training rows, its sources on all events."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from datamodules.errors import OutOfTime, UsageError
from datamodules.events import Events
from datamodules.goal import Goal
from datamodules.validation.folds import Fold, HeldOut
from datamodules.validation.metrics import MAX_VALIDATION_QUERIES
from datamodules.validation.samples import sample
from ranking.boosters.training_rows import TrainingRows
from ranking.features.archive import Archive, Period
from ranking.ranker.config import RankerConfig
from ranking.ranker.pipeline import RankingPipeline
from ranking.ranker.queries import ENOUGH_VALIDATION_QUERIES, QuerySets, with_lags
from ranking.ranker.rare_boost import median_degrees
from ranking.ranker.row_sampling import ALL_SOURCES, ASKED, PLANNED, TARGETS, RowSampler
from zoo.budget import Budget, Shares
from zoo.config import ModelConfig
from zoo.contract import Context, Model, build

INNER_QUERIES = 500_000
"""The first inner fold keeps so many of its queries, or more if `sampling.queries` needs them."""
WANTED_QUERIES = 4000
MAX_LEVELS = 5
"""Where `sampling.levels` is left open, so many folds at most are made to get WANTED_QUERIES."""


@dataclass(frozen=True)
class SampledRows:
    """The training rows of all inner folds."""

    parts: list[TrainingRows]
    """One for each of `QuerySets.training`, then one for each deeper fold."""
    recall: dict[str, float]
    """The share of the first fold's targets that each source proposed."""
    completed: float
    """The share of the planned queries that there was time for."""

    def joined(self, without: int | None = None) -> TrainingRows:
        """All the parts as one, except the part with the number `without`."""
        parts = [part for number, part in enumerate(self.parts) if number != without]
        return parts[0] if len(parts) == 1 else TrainingRows.join(parts)


@dataclass(frozen=True)
class InnerStage:
    """The sources as fitted on the first inner fold, with that fold's queries."""

    pipeline: RankingPipeline
    queries: QuerySets
    medians: list[float]
    """Of the targets' popularity, for `Rarity`."""
    sources_budget: Budget
    """For all fits of the sources, later ones included."""
    n_levels: int

    def sample_rows(self, context: Context) -> SampledRows:
        """From this fold's training queries, and from deeper folds while `sampling.levels` and `queries` allow."""
        sampling = self.pipeline.config.sampling
        sampler = RowSampler(self.pipeline, self.medians, context)
        n_queries = math.ceil(sampling.queries / math.sqrt(self.queries.remaining.targets.sizes.mean()))
        limit = n_queries // len(self.queries.training)
        chosen = [sample(part, limit, context.seed) for part in self.queries.training]
        parts = []
        tally = Counter[str]()
        for held_out in chosen:
            rows, own_tally = sampler.rows_for(held_out)
            parts.append(rows)
            tally.update(own_tally)
        completed = float(tally[ASKED] / tally[PLANNED]) if tally[PLANNED] else 1.0

        room = n_queries - sum(map(len, chosen))
        deeper_parts, share_of_folds = self._deeper_rows(room, context)

        names = [*self.pipeline.retrieval.proposing, ALL_SOURCES]
        recall = {name: float(tally[name] / max(tally[TARGETS], 1)) for name in names}
        return SampledRows(parts + deeper_parts, recall, completed * share_of_folds)

    def _deeper_rows(self, room: int, context: Context) -> tuple[list[TrainingRows], float]:
        """The rows of up to `room` queries from further inner folds, and the share of folds that there was time for."""
        n_folds = self.n_levels
        events = self.pipeline.archive.events
        parts: list[TrainingRows] = []
        for number in range(2, n_folds + 1):
            if room <= 0:
                break
            if self.sources_budget.is_spent:
                return parts, (number - 1) / n_folds
            fold = self._deeper_fold(events, room, context)
            if fold is None:
                break
            events = fold.visible
            held_out = sample(_as_served(fold, self.pipeline.reads_live, context), room, context.seed)
            fits_left = n_folds - number + 2  # this fold, those after it, and the final fit
            pipeline = self.refit(events, f"inner {number}", context, fits_left)
            rows, _ = RowSampler(pipeline, self.medians, context).rows_for(held_out)
            parts.append(rows)
            room -= len(held_out)
        return parts, 1.0

    def _deeper_fold(self, events: Events, room: int, context: Context) -> Fold | None:
        """A fold inside these events. Unless the spec asks for it, None once it would leave too little of the log."""
        if self.pipeline.config.sampling.levels:
            return context.ranker_fold(events, room)
        with suppress(UsageError):
            fold = context.ranker_fold(events, room)
            if 2 * len(fold.visible) >= len(self.pipeline.archive.events):
                return fold
        return None

    def refit(self, events: Events, label: str, context: Context, fits_left: int = 1) -> RankingPipeline:
        """The same sources, with the epochs that they chose here, on other events."""
        configs = {name: source.refit_config() for name, source in self.pipeline.sources.items()}
        budget = self.sources_budget.at_least(Shares.LATE_SOURCES * context.budget.seconds).part(1 / fits_left)
        sources = _fit_sources(configs, events, label, context, budget, stopping=None)
        archive = Archive(events, self.pipeline.archive.period.moved_to(events))
        return RankingPipeline(self.pipeline.config, sources, archive, context.repeats)


def fit_inner_stage(config: RankerConfig, events: Events, context: Context) -> InnerStage:
    """Holds out the queries that the boosters will learn from, and fits the sources on the rest."""
    n_needed = config.sampling.queries + MAX_VALIDATION_QUERIES + ENOUGH_VALIDATION_QUERIES
    fold = context.ranker_fold(events, max(n_needed, INNER_QUERIES))
    log_has = {
        None: True,
        "content": bool(events.content),
        "times": events.timed,
        "repeats": context.repeats,
        "sets": events.goal.has_sets,
        "live": fold.held_out.queries.live is not None,
    }
    configs = {name: source.model for name, source in config.sources.items() if source and log_has[source.needs]}
    sources_stop_early = any(source.needs_validation for source in configs.values())
    reads_live = any(build(source).reads_live for source in configs.values())
    queries = QuerySets.of(_as_served(fold, reads_live, context), config, context.seed, sources_stop_early)

    sources_budget = context.budget.part(Shares.SOURCES)
    n_levels = config.sampling.levels or _levels_for(fold)
    budget = sources_budget.part(1 / (n_levels + 1))
    sources = _fit_sources(configs, fold.visible, "inner 1", context, budget, queries.stopping)
    archive = Archive(fold.visible, Period.of(fold.visible))
    pipeline = RankingPipeline(config, sources, archive, context.repeats)
    if not any(source.reads == "history" for source in pipeline.retrieval.proposing.values()):
        raise OutOfTime("The time limit leaves the ranker no source of candidates.")
    return InnerStage(pipeline, queries, median_degrees(pipeline, queries.remaining), sources_budget, n_levels)


def _as_served(fold: Fold, reads_live: bool, context: Context) -> HeldOut:
    return with_lags(fold, context.seed) if reads_live else fold.held_out.frozen()


def _levels_for(fold: Fold) -> int:
    if fold.visible.goal == Goal():
        return 1
    return min(math.ceil(WANTED_QUERIES / len(fold.held_out)), MAX_LEVELS)


def _fit_sources(
    configs: Mapping[str, ModelConfig],
    events: Events,
    label: str,
    context: Context,
    budget: Budget,
    stopping: HeldOut | None,
) -> dict[str, Model]:
    """Fits the sources in turn, and leaves out one that runs out of time. Without `stopping` queries it is a refit."""
    sources = {}
    for name, own_budget in budget.for_models(configs):
        config = configs[name]
        validation = stopping if config.needs_validation else None
        with suppress(OutOfTime):
            sources[name] = context.fit(
                f"{name} ({label})", config, events, validation=validation, budget=own_budget, refit=stopping is None
            )
    return sources
