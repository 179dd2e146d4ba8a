"""Accuracy over the whole catalogue, for one target a query."""

import re
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from datamodules.errors import UsageError
from datamodules.utils import disk
from datamodules.utils.arrays import select

DEPTH = 200
"""How many items a run keeps for each held-out query, and so the largest k of a metric."""
MAX_VALIDATION_QUERIES = 20_000
"""The most queries on which a choice is made: epochs, weights, a sweep's trials."""
MIN_SCORED = 10
"""With fewer held-out queries than this, a fit gives no score."""
CUT_OFFS = (4, 10, 20, 50)
GAINS = {
    "hr": lambda ranks: np.ones_like(ranks),
    "ndcg": lambda ranks: 1 / np.log2(ranks + 1),
    "mrr": lambda ranks: 1 / ranks,
}


class Metric(NamedTuple):
    """A ranking metric with its cut-off, such as ndcg@10."""

    name: str
    k: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads text such as `ndcg@10`. With one target a query, accuracy and recall are the hit rate."""
        found = re.fullmatch(r"(ndcg|mrr|hr|hit_?rate|accuracy|recall)@(\d+)", text.strip().lower())
        if not found or not 1 <= int(found[2]) <= DEPTH:
            raise UsageError(f"Unknown metric {text!r}. Use ndcg@K, mrr@K or hr@K (accuracy@K), K from 1 to {DEPTH}.")
        name = found[1] if found[1] in GAINS else "hr"
        return cls(name, int(found[2]))

    def __str__(self) -> str:
        return f"{self.name}@{self.k}"

    def gains(self, ranks: np.ndarray) -> np.ndarray:
        """What each query adds to the metric, whose value is their mean."""
        return np.where(ranks <= self.k, GAINS[self.name](ranks), 0.0)

    def of(self, items: np.ndarray, targets: np.ndarray) -> float:
        """The metric's value for one ranked row of `items` per target."""
        return float(self.gains(ranks_of(items, targets)).mean())


def ranks_of(items: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each target's rank in its row, from 1, or infinity. A negative code is no item, and never a hit."""
    hits = (items == targets[:, None]) & (items >= 0)
    return np.where(hits.any(axis=1), hits.argmax(axis=1) + 1.0, np.inf)


def upper_median(values: np.ndarray) -> float:
    """The median, or the higher of the two middle values if their number is even."""
    return float(disk.ordered(values)[len(values) // 2])


def rare_half(target_counts: np.ndarray) -> np.ndarray:
    """Mask of the targets that were seen no more often than the median target."""
    return target_counts <= upper_median(target_counts)


def summarise(
    items: np.ndarray, targets: np.ndarray, metric: Metric, target_counts: np.ndarray | None = None, n_items: int = 0
) -> dict[str, float]:
    """Every metric at the usual cut-offs, by name.

    With `target_counts` it adds the metrics on the rarer half of the targets, and with `n_items` the coverage.
    """
    return summarise_in_pieces(lambda rows: items[rows], items.shape[1], targets, metric, target_counts, n_items)


def summarise_in_pieces(
    items_of: Callable[[slice], np.ndarray],
    depth: int,
    targets: np.ndarray,
    metric: Metric,
    target_counts: np.ndarray | None,
    n_items: int,
) -> dict[str, float]:
    """Like `summarise`, where `items_of` gives the lists, `depth` long, of some queries at a time."""
    cut_offs = sorted({metric.k} | {k for k in CUT_OFFS if k <= depth})
    shown = {k: np.zeros(n_items + 1, bool) for k in cut_offs if n_items}  # the padding marks the spare last place
    ranks = disk.zeros(len(targets), float)
    for rows in disk.pieces(len(targets), depth):
        items = items_of(rows)
        ranks[rows] = ranks_of(items, targets[rows])
        for k, is_shown in shown.items():
            is_shown[items[:, :k]] = True

    ranks_by_prefix = {"": ranks}
    if target_counts is not None:
        ranks_by_prefix["rare_"] = select(ranks, rare_half(target_counts))
    scores = {}
    for k in cut_offs:
        for name in GAINS:
            for prefix, own_ranks in ranks_by_prefix.items():
                scores[f"{prefix}{name}@{k}"] = float(disk.piecewise(Metric(name, k).gains, own_ranks).mean())
        if n_items:
            scores[f"coverage@{k}"] = np.count_nonzero(shown[k][:-1]) / n_items
    return scores


def score_interval(gains: np.ndarray) -> tuple[float, float]:
    """The 95% interval of a model's own score, whose gains lie between 0 and 1."""
    if gains.min() < gains.max():
        return interval(gains)
    # A bootstrap of equal gains has no width. By the rule of three, 3 / n of the queries might still differ.
    differing_share = min(3 / len(gains), 1)
    low = gains[0] * (1 - differing_share)
    return float(low), float(low + differing_share)


def interval(gains: np.ndarray, seed: int = 0, draws: int = 2000) -> tuple[float, float]:
    """The bootstrap 95% interval of the mean. Pass two models' difference for a paired one."""
    # Gains take few distinct values, so a resample is a multinomial draw over them, whatever the number of queries.
    values, counts = np.unique(gains, return_counts=True)
    resampled_counts = np.random.default_rng(seed).multinomial(len(gains), counts / len(gains), draws)
    means = resampled_counts @ values / len(gains)
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
