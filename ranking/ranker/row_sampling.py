"""From held-out queries to training rows: retrieve each one's candidates, draw some, and compute their features."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from datamodules.events import Arrays, Queries
from datamodules.utils.arrays import prefixed, section
from datamodules.validation.folds import HeldOut
from datamodules.vocabulary import NO_ITEM
from ranking.boosters.training_rows import EVERY_SAMPLE, TrainingRows
from ranking.features.registry import compute
from ranking.ranker.candidates import RANK_OFFSET, columns_of
from ranking.ranker.config import Sampling
from ranking.ranker.pipeline import RankingPipeline, in_batches
from ranking.ranker.queries import Purpose, answerable, draws_for, query_fields
from ranking.ranker.rare_boost import Rarity
from zoo.budget import Budget, Shares
from zoo.contract import Context

ALL_SOURCES = "all sources"
ASKED = "queries asked"
PLANNED = "queries planned"


@dataclass(frozen=True)
class RowSampler:
    """Makes training rows with one pipeline, whose sources must never have seen the targets."""

    pipeline: RankingPipeline
    medians: list[float]
    """Of the targets' popularity, for `Rarity`."""
    context: Context

    def rows_for(self, held_out: HeldOut) -> tuple[TrainingRows, Counter[str]]:
        """The rows, and a tally of the queries that were PLANNED, ASKED, and answered by each source's list.

        Rows depend on no booster, so they are a stage of their own: trying other boosters does not make them again.
        """
        keep = self.pipeline.config.sampling.keep_rows
        arrays = self.context.remember("training rows", self._inputs(held_out), lambda: self._compute(held_out), keep)
        return TrainingRows.of(arrays), Counter(section("tally", arrays))

    def sample(
        self, held_out: HeldOut, random: np.random.Generator, budget: Budget
    ) -> tuple[TrainingRows, Counter[str]]:
        """The rows of as many of these queries as time allows, and their tally."""
        retrieval = self.pipeline.retrieval
        catalogue = self.pipeline.catalogue
        parts = []
        tally = Counter({PLANNED: len(held_out)})
        for rows, piece in self.pipeline.pieces(held_out.queries):
            targets = held_out.targets[rows, None]
            lists = retrieval.propose(piece)
            items = retrieval.unite(piece, lists, catalogue)
            tally[ASKED] += len(piece)
            for name, listed in (lists | {ALL_SOURCES: items}).items():
                tally[name] += int((listed == targets).sum())

            target_columns = columns_of(targets, items, len(catalogue.counts))[:, 0]
            has_negatives = (items != NO_ITEM).sum(axis=1) > 1
            kept = np.flatnonzero((target_columns >= 0) & has_negatives)
            if len(kept):
                parts.append(self._rows_with_features(piece.take(kept), items[kept], target_columns[kept], random))
            if budget.is_spent:
                break
        return TrainingRows.join(parts), tally

    def _inputs(self, held_out: HeldOut) -> list[str]:
        """All that the rows depend on."""
        pipeline = self.pipeline
        sources = [
            f"{name} {pipeline.sources[name].key} {source.candidates} {source.reads}"
            for name, source in pipeline.retrieval.sources.items()
        ]
        return [
            pipeline.config.model_dump_json(include={"candidates", "features", "contest"}),
            pipeline.config.sampling.model_dump_json(exclude={"rare_weight", "levels", "queries", "keep_rows"}),
            *sources,
            f"{self.medians} {pipeline.archive.period}",
            pipeline.archive.events.fingerprint,
            held_out.fingerprint,
        ]

    def _compute(self, held_out: HeldOut) -> tuple[Arrays, bool]:
        """The rows and their tally as arrays, and whether there was time for all queries.

        Some queries are cut down to their items, so that the boosters also learn to rank without the other fields.
        """
        random = np.random.default_rng(self.context.seed)
        budget = self.context.budget.part(Shares.TRAINING_ROWS)
        is_bare = draws_for(Purpose.BARE, held_out, self.context.seed) < self._bare_share(held_out.queries)
        bare = held_out.take(np.flatnonzero(is_bare))
        bare = replace(bare, queries=bare.queries.bare())
        full = held_out.take(np.flatnonzero(~is_bare))
        parts = []
        tally = Counter[str]()
        for group in (bare, full):
            rows, own_tally = self.sample(answerable(group, self.pipeline.catalogue), random, budget)
            parts.append(rows)
            tally.update(own_tally)
        counts = prefixed("tally", {name: np.array(count) for name, count in tally.items()})
        is_complete = tally[ASKED] == tally[PLANNED]
        return TrainingRows.join(parts).arrays() | counts, is_complete

    def _bare_share(self, queries: Queries) -> float:
        """The share of queries to cut down to their items: 0 if nothing else is read, or if a source needs more."""
        sources = self.pipeline.sources.values()
        reads_more = query_fields(self.pipeline.archive.events, queries) or any(model.prefers() for model in sources)
        can_do_without = not any(model.needs() for model in sources)
        return self.pipeline.config.sampling.bare_share if reads_more and can_do_without else 0

    def _rows_with_features(
        self, queries: Queries, items: np.ndarray, target_columns: np.ndarray, random: np.random.Generator
    ) -> TrainingRows:
        """The features of each query's target and drawn negatives."""
        pipeline = self.pipeline
        sampling = pipeline.config.sampling
        drawn, probabilities = draw(items, target_columns, sampling, random)
        # Ranks are taken among all candidates, as in serving, before the drawn ones are picked out.
        candidates = pipeline.retrieval.score(queries, items).take(slice(None), drawn)
        has_rare_target = Rarity.of(pipeline, queries, candidates.items[:, :1], self.medians).is_rare
        # The target is in every sample, and the negatives are dealt to the samples in turn.
        n_negatives = drawn.shape[1] - 1
        samples = np.append(EVERY_SAMPLE, np.arange(n_negatives) % sampling.samples)

        def rows_of(rows: slice) -> TrainingRows:
            batch = pipeline.batch(queries.take(rows), candidates.take(rows))
            columns = compute(pipeline.features, batch)
            return _flattened(batch.items != NO_ITEM, columns, samples, probabilities[rows], has_rare_target[rows])

        return TrainingRows.join(in_batches(rows_of, *drawn.shape))


def _flattened(
    real: np.ndarray, columns: Arrays, samples: np.ndarray, probabilities: np.ndarray, has_rare_target: np.ndarray
) -> TrainingRows:
    """One row for each candidate in the mask `real`, from values by query, by candidate or by both."""

    def flat(values: np.ndarray, dtype: type) -> np.ndarray:
        by_candidate = np.broadcast_to(values[..., : real.shape[1]], real.shape)
        return by_candidate[real].astype(dtype, copy=False)

    return TrainingRows(
        columns={name: flat(values, np.float32) for name, values in columns.items()},
        samples=flat(samples, np.int32),
        logit_offsets=-np.log(flat(probabilities, np.float32)),
        rare=flat(has_rare_target, bool),
    )


def draw(
    items: np.ndarray, target_columns: np.ndarray, sampling: Sampling, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of candidates: the target's column, then the drawn negatives', and their inclusion probabilities.

    Negatives are drawn without replacement: each gets an exponential arrival time, and the earliest are taken.
    Padding has the probability 0.
    """
    weights = (RANK_OFFSET + np.arange(items.shape[1])) ** -float(sampling.hardness)
    arrivals = np.where(items == NO_ITEM, np.inf, random.exponential(size=items.shape) / weights)
    arrivals[np.arange(len(items)), target_columns] = 0
    size = 1 + sampling.samples * sampling.negatives
    order = np.argsort(arrivals, axis=1)
    columns = order[:, :size]
    # A candidate is drawn if it arrives before the first one that is left out.
    cutoff = np.take_along_axis(arrivals, order[:, size : size + 1], axis=1) if size < items.shape[1] else np.inf
    probabilities = -np.expm1(-weights[columns] * cutoff)
    is_real = np.take_along_axis(items, columns, axis=1) != NO_ITEM
    return columns, probabilities * is_real
