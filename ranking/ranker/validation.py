"""A ranker measured on queries that its boosters never saw: against its sources, and for each `rare_boost`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.utils.ragged import Ragged
from datamodules.validation.folds import HeldOut
from datamodules.validation.metrics import Metric, ranks_of
from datamodules.vocabulary import NO_ITEM
from ranking.boosters.ensemble import BoosterEnsemble
from ranking.ranker.fallback import can_learn
from ranking.ranker.pipeline import RankingPipeline
from ranking.ranker.queries import answerable
from ranking.ranker.rare_boost import BOOSTS, Rarity
from ranking.ranker.training import InnerStage, SampledRows
from zoo.budget import Shares
from zoo.contract import Context


class ValidationSet(NamedTuple):
    """Queries, with boosters that did not learn from them."""

    held_out: HeldOut
    ensemble: BoosterEnsemble


def validation_sets(
    inner: InnerStage, rows: SampledRows, ensemble: BoosterEnsemble, context: Context
) -> list[ValidationSet]:
    """Each set of validation queries, with boosters that did not learn from it.

    Under cross-validation each set gets boosters of its own. Otherwise the ranker's `ensemble` serves.
    """
    sets = []
    for number, queries in enumerate(inner.queries.validation):
        held_out = answerable(queries, inner.pipeline.catalogue)
        if not len(held_out):
            continue
        if not inner.queries.cross_validates:
            sets.append(ValidationSet(held_out, ensemble))
            continue
        others = rows.joined(without=number)
        if can_learn(others):
            parts_left = len(inner.queries.validation) - number
            budget = context.budget.part(Shares.BOOSTERS / parts_left)
            boosters = BoosterEnsemble.train(ensemble.config, ensemble.columns, others, context, budget, reports=False)
            sets.append(ValidationSet(held_out, boosters))
    return sets


def source_scores(pipeline: RankingPipeline, sets: Sequence[HeldOut], metric: Metric) -> dict[str, float]:
    """The metric of each source that can answer alone."""
    targets = Ragged.join(held_out.targets for held_out in sets)
    scores = {}
    for name, source in pipeline.retrieval.sources.items():
        if source.reads == "history":
            lists = [pipeline.sources[name].top_k(held_out.queries, metric.k).items for held_out in sets]
            scores[name] = metric.of(np.vstack(lists), targets)
    return scores


def rare_curve(inner: InnerStage, sets: Sequence[ValidationSet], metric: Metric) -> list[dict[str, float]]:
    """The ranker's metric for each `rare_boost`, overall and where the target is rare. The first has no boost."""
    pipeline = inner.pipeline
    adjustment = pipeline.config.adjustment
    ranks: dict[float, list[Ragged]] = {boost: [] for boost in sorted({*BOOSTS, adjustment.rare_boost})}
    rare_masks = []
    for held_out, ensemble in sets:
        queries = held_out.queries
        targets = held_out.targets.padded(NO_ITEM)
        rare_masks.append(Rarity.of(pipeline, queries, targets, inner.medians).is_rare[targets != NO_ITEM])
        items, scores = pipeline.rank(queries, ensemble)
        rarity = Rarity.of(pipeline, queries, items, inner.medians)
        for boost, own_ranks in ranks.items():
            factors = rarity.factors(adjustment.model_copy(update={"rare_boost": boost}))
            best = pipeline.catalogue.offered_to(queries).best(queries.history, items, scores * factors, metric.k)
            pipeline.catalogue.fill(queries.history, best, 0)
            own_ranks.append(ranks_of(best.items, held_out.targets))

    is_rare = np.concatenate(rare_masks)
    curve = []
    for boost, own_ranks in ranks.items():
        joined = Ragged.join(own_ranks)
        overall = metric.gains(joined).mean()
        on_rare = metric.gains(joined.where(is_rare)).mean() if is_rare.any() else 0
        curve.append({"rare_boost": boost, str(metric): float(overall), f"rare_{metric}": float(on_rare)})
    return curve
