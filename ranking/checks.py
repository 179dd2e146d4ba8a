"""A ranker measured on queries that its boosters never saw: against its sources, and for each `rare_boost`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.events import HeldOut
from ranking.adjustment import BOOSTS, popularity_factors
from ranking.committee import Committee
from ranking.level import Level
from zoo.metrics import Metric, ranks_of
from zoo.topk import Catalogue


def source_scores(level: Level, checks: Sequence[HeldOut], metric: Metric) -> dict[str, float]:
    """The metric of each source that can answer alone."""
    targets = np.concatenate([part.targets for part in checks])
    return {
        name: metric.of(
            np.vstack([level.sources[name].top_k(part.queries, metric.k).items for part in checks]), targets
        )
        for name, source in level.retrieval.sources.items()
        if source.reads == "history"
    }


def rare_curve(
    level: Level, checks: Sequence[tuple[HeldOut, Committee]], catalogue: Catalogue, medians: np.ndarray, metric: Metric
) -> list[dict[str, Any]]:
    """The metric, overall and where the target is rare. Each part of the checks has its own committee."""
    adjustment = level.config.adjustment
    gains: dict[float, list[np.ndarray]] = {boost: [] for boost in sorted({*BOOSTS, adjustment.rare_boost})}
    rare_parts = []
    for held_out, committee in checks:
        queries, targets = held_out.queries, held_out.targets
        rare_parts.append(level.degrees(queries, targets[:, None], medians)[1][:, 0])
        items, scores = level.rank(queries, committee, catalogue)
        degrees = level.degrees(queries, items, medians)
        for boost, parts in gains.items():
            factors = popularity_factors(*degrees, adjustment.model_copy(update={"rare_boost": boost}))
            best = catalogue.best(queries.history, items, scores * factors, metric.k)
            catalogue.fill(queries.history, best, 0)
            parts.append(metric.gains(ranks_of(best.items, targets)))
    rare = np.concatenate(rare_parts)
    return [
        {
            "rare_boost": boost,
            str(metric): float(joined.mean()),
            f"rare_{metric}": float(joined[rare].sum() / max(rare.sum(), 1)),
        }
        for boost, joined in zip(gains, map(np.concatenate, gains.values()), strict=True)
    ]
