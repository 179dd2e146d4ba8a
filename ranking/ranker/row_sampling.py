"""From held-out queries to training rows: retrieve each one's candidates, draw some, and compute their features."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from datamodules.events import Arrays, Queries
from datamodules.utils.arrays import prefixed, section
from datamodules.validation.folds import HeldOut
from datamodules.validation.metrics import hits_among
from datamodules.vocabulary import NO_ITEM
from ranking.boosters.training_rows import EVERY_SAMPLE, TrainingRows
from ranking.features.registry import compute
from ranking.ranker.candidates import RANK_OFFSET
from ranking.ranker.config import Sampling
from ranking.ranker.pipeline import RankingPipeline, in_batches
from ranking.ranker.queries import Purpose, answerable, draws_for, query_fields
from ranking.ranker.rare_boost import Rarity
from zoo.budget import Budget, Shares
from zoo.contract import Context

ALL_SOURCES = "all sources"
ASKED = "queries asked"
PLANNED = "queries planned"
TARGETS = "targets asked for"


@dataclass(frozen=True)
class RowSampler:
    """Makes training rows with one pipeline, whose sources must never have seen the targets."""

    pipeline: RankingPipeline
    medians: list[float]
    """Of the targets' popularity, for `Rarity`."""
    context: Context

    def rows_for(self, held_out: HeldOut) -> tuple[TrainingRows, Counter[str]]:
        """The rows, and a tally of the queries that were PLANNED and ASKED, their TARGETS, and those in each list.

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
        catalogue = self.pipeline.catalogue.offered_to(held_out.queries)
        parts = []
        tally = Counter({PLANNED: len(held_out)})
        for rows, piece in self.pipeline.pieces(held_out.queries):
            targets = held_out.targets.take(rows)
            lists = retrieval.propose(piece)
            items = retrieval.unite(piece, lists, catalogue)
            tally[ASKED] += len(piece)
            tally[TARGETS] += len(targets.values)
            for name, listed in (lists | {ALL_SOURCES: items}).items():
                tally[name] += int(hits_among(listed, targets).sum())

            is_target = hits_among(items, targets)
            has_negatives = ((items != NO_ITEM) & ~is_target).any(axis=1)
            kept = np.flatnonzero(is_target.any(axis=1) & has_negatives)
            if len(kept):
                weights = self.context.metric.target_weights(targets.sizes[kept])
                parts.append(self._rows_with_features(piece.take(kept), items[kept], is_target[kept], weights, random))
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
        self,
        queries: Queries,
        items: np.ndarray,
        is_target: np.ndarray,
        weights: np.ndarray,
        random: np.random.Generator,
    ) -> TrainingRows:
        """The features of each query's targets and drawn negatives. `weights` are the queries'."""
        pipeline = self.pipeline
        sampling = pipeline.config.sampling
        drawn, probabilities = draw(items, is_target, sampling, random)
        # Ranks are taken among all candidates, as in serving, before the drawn ones are picked out.
        candidates = pipeline.retrieval.score(queries, items).take(slice(None), drawn)
        candidates.items[probabilities == 0] = NO_ITEM
        # The targets are in every sample, and the negatives are dealt to the samples in turn.
        negative_numbers = np.arange(drawn.shape[1]) - is_target.sum(axis=1, keepdims=True)
        samples = np.where(negative_numbers < 0, EVERY_SAMPLE, negative_numbers % sampling.samples)
        by_cell = {
            "samples": samples.astype(np.int32),
            "starts": np.broadcast_to(np.arange(drawn.shape[1]) == 0, drawn.shape),
            "logit_offsets": -np.log(np.where(probabilities > 0, probabilities, 1).astype(np.float32)),
            "weights": weights[:, None].astype(np.float32),
            "rare": Rarity.of(pipeline, queries, candidates.items[:, :1], self.medians).is_rare,
        }

        def rows_of(rows: slice) -> TrainingRows:
            batch = pipeline.batch(queries.take(rows), candidates.take(rows))
            real = batch.items != NO_ITEM
            features = compute(pipeline.features, batch)
            columns = {name: _flat(values, real).astype(np.float32, copy=False) for name, values in features.items()}
            return TrainingRows(columns, **{name: _flat(values[rows], real) for name, values in by_cell.items()})

        return TrainingRows.join(in_batches(rows_of, *drawn.shape))


def _flat(values: np.ndarray, real: np.ndarray) -> np.ndarray:
    """A value for each candidate in the mask `real`, from values by query or by candidate."""
    return np.broadcast_to(values[:, : real.shape[1]], real.shape)[real]


def draw(
    items: np.ndarray, is_target: np.ndarray, sampling: Sampling, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of candidates: the targets' columns, then the drawn negatives', and their inclusion probabilities.

    Negatives are drawn without replacement: each gets an exponential arrival time, and the earliest are taken.
    Padding has the probability 0.
    """
    weights = (RANK_OFFSET + np.arange(items.shape[1])) ** -float(sampling.hardness)
    arrivals = np.where(items == NO_ITEM, np.inf, random.exponential(size=items.shape) / weights)
    arrivals[is_target] = -1 / arrivals[is_target]  # first, and still in a random order
    n_targets = is_target.sum(axis=1, keepdims=True)
    sizes = n_targets + sampling.samples * np.ceil(sampling.negatives * np.sqrt(n_targets)).astype(int)
    order = np.argsort(arrivals, axis=1)
    columns = order[:, : sizes.max()]
    # A candidate is drawn if it arrives before the first one that is left out.
    in_order = np.pad(np.take_along_axis(arrivals, order, axis=1), ((0, 0), (0, 1)), constant_values=np.inf)
    cutoff = np.take_along_axis(in_order, sizes.clip(max=items.shape[1]), axis=1)
    probabilities = -np.expm1(-weights[columns] * cutoff)
    is_drawn = in_order[:, : columns.shape[1]] < cutoff
    return columns, probabilities * is_drawn
