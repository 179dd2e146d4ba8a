"""The popularity adjustment, which trades overall accuracy for accuracy on rarely seen items."""

from typing import NamedTuple, Self

import numpy as np

from datamodules.events import Queries
from datamodules.layout import NO_GROUP
from datamodules.validation.folds import HeldOut
from datamodules.validation.metrics import upper_median
from ranking.ranker.config import Adjustment
from ranking.ranker.pipeline import RankingPipeline

BOOSTS = (1.0, 1.5, 2.0, 3.0, 5.0, 8.0)
"""The values of `rare_boost` at which a fit measures the trade-off."""


class Rarity(NamedTuple):
    """How popular each item of each query's row is, and whether it is rare: no more popular than the median target."""

    degrees: np.ndarray
    is_rare: np.ndarray

    @classmethod
    def of(cls, pipeline: RankingPipeline, queries: Queries, items: np.ndarray, medians: list[float]) -> Self:
        groups = pipeline.retrieval.groups.of(queries)
        degrees = pipeline.degrees(queries, items, groups)
        return cls(degrees, degrees <= np.array(medians)[groups, None])

    def factors(self, adjustment: Adjustment) -> np.ndarray:
        """What the scores are multiplied by. An item without events counts as one with a single event."""
        factors = np.maximum(adjustment.floor, 1 / np.log(self.degrees.clip(min=1) + 2))
        return np.where(self.is_rare, adjustment.rare_boost * factors, factors)


def median_degrees(pipeline: RankingPipeline, held_out: HeldOut) -> list[float]:
    """The targets' median popularity for each group of queries, and last for NO_GROUP.

    A group without queries of its own goes by all targets. One target stands for a query's set.
    """
    groups = pipeline.retrieval.groups.of(held_out.queries)
    medians = []
    for group in [*range(pipeline.retrieval.groups.size), NO_GROUP]:
        as_in_group = np.full(len(held_out), group)
        degrees = pipeline.degrees(held_out.queries, held_out.targets.firsts[:, None], as_in_group)[:, 0]
        in_group = degrees[groups == group]
        medians.append(upper_median(in_group if len(in_group) else degrees))
    return medians
