"""From held-out queries to training rows: retrieve each one's candidates, draw some, and compute their features."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from datamodules.events import Arrays, HeldOut, Queries
from datamodules.utils.arrays import prefixed, section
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
        arrays = self.context.remember("training rows", self._inputs(held_out), lambda: self._compute(held_out))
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
                parts += self._describe(piece.take(kept), items[kept], target_columns[kept], random)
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
            pipeline.config.sampling.model_dump_json(exclude={"rare_weight", "levels", "queries"}),
            *sources,
            f"{self.medians} {pipeline.archive.period}",
            pipeline.archive.events.fingerprint,
            held_out.fingerprint,
        ]

    def _compute(self, held_out: HeldOut) -> tuple[Arrays, bool]:
        """Some queries are cut down to their items, so that the boosters also learn to do without the rest."""
        random = np.random.default_rng(self.context.seed)
        budget = self.context.budget.part(Shares.TRAINING_ROWS)
        is_bare = draws_for(Purpose.BARE, held_out, self.context.seed) < self._bare_share(held_out.queries)
        bare = held_out.take(np.flatnonzero(is_bare))
        groups = [replace(bare, queries=bare.queries.bare()), held_out.take(np.flatnonzero(~is_bare))]
        parts = []
        tally = Counter[str]()
        for group in groups:
            rows, own_tally = self.sample(answerable(group, self.pipeline.catalogue), random, budget)
            parts.append(rows)
            tally.update(own_tally)
        counts = prefixed("tally", {name: np.array(count) for name, count in tally.items()})
        return TrainingRows.join(parts).arrays() | counts, tally[ASKED] == tally[PLANNED]

    def _bare_share(self, queries: Queries) -> float:
        sources = self.pipeline.sources.values()
        reads_more = query_fields(self.pipeline.archive.events, queries) or any(model.prefers() for model in sources)
        can_do_without = not any(model.needs() for model in sources)
        return self.pipeline.config.sampling.bare_share if reads_more and can_do_without else 0

    def _describe(
        self, queries: Queries, items: np.ndarray, target_columns: np.ndarray, random: np.random.Generator
    ) -> list[TrainingRows]:
        """The features of each query's target and drawn negatives."""
        pipeline = self.pipeline
        sampling = pipeline.config.sampling
        drawn, probabilities = draw(items, target_columns, sampling, random)
        # Ranks are taken among all candidates, as in serving, before the drawn ones are picked out.
        candidates = pipeline.retrieval.score(queries, items).take(slice(None), drawn)
        has_rare_target = Rarity.of(pipeline, queries, candidates.items[:, :1], self.medians).is_rare
        samples = np.append(EVERY_SAMPLE, np.arange(drawn.shape[1] - 1) % sampling.samples)

        def describe(rows: slice) -> TrainingRows:
            batch = pipeline.batch(queries.take(rows), candidates.take(rows))
            real = batch.items != NO_ITEM

            def flat(values: np.ndarray, dtype: type) -> np.ndarray:
                return np.broadcast_to(values[..., : real.shape[1]], real.shape)[real].astype(dtype, copy=False)

            columns = {name: flat(values, np.float32) for name, values in compute(pipeline.features, batch).items()}
            offsets = -np.log(flat(probabilities[rows], np.float32))
            return TrainingRows(columns, flat(samples, np.int32), offsets, flat(has_rare_target[rows], bool))

        return in_batches(describe, *drawn.shape)


def draw(
    items: np.ndarray, target_columns: np.ndarray, sampling: Sampling, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of candidates, the target's column and then the negatives', with each one's chance to be drawn.

    Negatives are drawn without replacement, by a race of exponential clocks. Padding has the chance 0.
    """
    weights = (RANK_OFFSET + np.arange(items.shape[1])) ** -float(sampling.hardness)
    clocks = np.where(items == NO_ITEM, np.inf, random.exponential(size=items.shape) / weights)
    clocks[np.arange(len(items)), target_columns] = 0
    size = 1 + sampling.samples * sampling.negatives
    order = np.argsort(clocks, axis=1)
    finish = np.take_along_axis(clocks, order[:, size : size + 1], axis=1) if size < items.shape[1] else np.inf
    columns = order[:, :size]
    return columns, -np.expm1(-weights[columns] * finish) * (np.take_along_axis(items, columns, axis=1) != NO_ITEM)
