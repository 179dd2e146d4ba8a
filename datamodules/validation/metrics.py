"""Accuracy over the whole catalogue, for a set of targets a query."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from datamodules.errors import UsageError
from datamodules.utils import disk
from datamodules.utils.ragged import Ragged

DEPTH = 200
"""How many items a run keeps for each held-out query, and so the largest k of a metric."""
MAX_VALIDATION_QUERIES = 20_000
"""The most queries on which a choice is made: epochs, weights, a sweep's trials."""
MIN_SCORED = 10
"""With fewer held-out queries than this, a fit gives no score."""
CUT_OFFS = (4, 10, 20, 50)
BOOTSTRAP_VALUES = 1000
"""Gains that take more distinct values are rounded to so many steps before they are resampled."""


class Hits(NamedTuple):
    """The targets that stand in the top k, query by query and best first."""

    queries: np.ndarray
    ranks: np.ndarray
    numbers: np.ndarray
    """Among the hits of its query, from 1."""
    n_targets: np.ndarray
    """Of its query."""
    k: int

    @classmethod
    def of(cls, ranks: Ragged, k: int) -> Self:
        is_hit = ranks.values <= k
        packed = np.sort(ranks.owners[is_hit] * (k + 1) + ranks.values[is_hit].astype(np.int64))
        queries, hit_ranks = np.divmod(packed, k + 1)
        numbers = np.arange(len(queries)) - queries.searchsorted(queries) + 1
        return cls(queries, hit_ranks, numbers, ranks.sizes[queries], k)

    @property
    def most(self) -> np.ndarray:
        """How many hits each one's query could have."""
        return np.minimum(self.n_targets, self.k)


def _discounts(ranks: np.ndarray) -> np.ndarray:
    return 1 / np.log2(ranks + 1)


def _ideal_sums(hits: Hits) -> np.ndarray:
    return np.cumsum(_discounts(np.arange(1, hits.k + 1)))[hits.most - 1]


GAINS: dict[str, Callable[[Hits], np.ndarray]] = {
    "hr": lambda hits: hits.numbers == 1,
    "ndcg": lambda hits: _discounts(hits.ranks) / _ideal_sums(hits),
    "mrr": lambda hits: (hits.numbers == 1) / hits.ranks,
    "recall": lambda hits: 1 / hits.n_targets,
    "precision": lambda hits: np.full(len(hits.ranks), 1 / hits.k),
    "map": lambda hits: hits.numbers / hits.ranks / hits.most,
}
"""What each hit adds to its query's score."""


class Metric(NamedTuple):
    """A ranking metric with its cut-off, such as ndcg@10."""

    name: str
    k: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads text such as `ndcg@10`. Accuracy is the hit rate."""
        found = re.fullmatch(rf"({'|'.join(GAINS)}|hit_?rate|accuracy)@(\d+)", text.strip().lower())
        if not found or not 1 <= int(found[2]) <= DEPTH:
            names = ", ".join(f"{name}@K" for name in GAINS)
            raise UsageError(f"Unknown metric {text!r}. Use one of {names}, with K from 1 to {DEPTH}.")
        name = found[1] if found[1] in GAINS else "hr"
        return cls(name, int(found[2]))

    def __str__(self) -> str:
        return f"{self.name}@{self.k}"

    def gains(self, ranks: Ragged) -> np.ndarray:
        """What each query adds to the metric, whose value is their mean."""
        hits = Hits.of(ranks, self.k)
        return np.bincount(hits.queries, GAINS[self.name](hits), len(ranks)).astype(float)

    def of(self, items: np.ndarray, targets: Ragged) -> float:
        """The metric's value for one ranked row of `items` a query."""
        return float(self.gains(ranks_of(items, targets)).mean())

    def target_weights(self, n_targets: np.ndarray) -> np.ndarray:
        """What one target is worth to a query that has so many, relative to a query's only target."""
        if self.name == "precision":
            return np.ones(len(n_targets))
        if self.name in ("hr", "mrr"):  # any one of them will do
            return 1 / n_targets
        ones = np.ones_like(n_targets)
        return GAINS[self.name](Hits(np.arange(len(ones)), ones, ones, n_targets, self.k))


def ranks_of(items: np.ndarray, targets: Ragged) -> Ragged:
    """Each target's rank in its query's row, from 1, or infinity. A negative code is no item, and never a hit."""

    def rank(piece: slice) -> np.ndarray:
        wanted = targets.values[piece, None]
        hits = (items[targets.owners[piece]] == wanted) & (wanted >= 0)
        return np.where(hits.any(axis=1), hits.argmax(axis=1) + 1.0, np.inf)

    return targets.with_values(disk.joined(map(rank, disk.pieces(len(targets.values), items.shape[1]))))


def hits_among(items: np.ndarray, targets: Ragged) -> np.ndarray:
    """Mask of the cells of `items` that hold one of their query's targets."""
    ranks = ranks_of(items, targets).values
    is_listed = np.isfinite(ranks)
    hits = np.zeros(items.shape, bool)
    hits[targets.owners[is_listed], ranks[is_listed].astype(int) - 1] = True
    return hits


def upper_median(values: np.ndarray) -> float:
    """The median, or the higher of the two middle values if their number is even."""
    return float(disk.ordered(values)[len(values) // 2])


def rare_half(target_counts: np.ndarray) -> np.ndarray:
    """Mask of the targets that were seen no more often than the median target."""
    return target_counts <= upper_median(target_counts)


def summarise(
    items: np.ndarray,
    targets: Ragged,
    metric: Metric,
    target_counts: np.ndarray | None = None,
    n_items: int = 0,
    is_new: np.ndarray | None = None,
) -> dict[str, float]:
    """Every metric at the usual cut-offs, by name.

    With `target_counts` it adds the metrics on the rarer half of the targets, and with `n_items` the coverage.
    With the mask `is_new` it adds them on the targets that were launched after the cut, if there are any.
    """
    depth = items.shape[1]
    return summarise_in_pieces(lambda rows: items[rows], depth, targets, metric, target_counts, n_items, is_new)


def summarise_in_pieces(
    items_of: Callable[[slice], np.ndarray],
    depth: int,
    targets: Ragged,
    metric: Metric,
    target_counts: np.ndarray | None,
    n_items: int,
    is_new: np.ndarray | None = None,
) -> dict[str, float]:
    """Like `summarise`, where `items_of` gives the lists, `depth` long, of some queries at a time."""
    cut_offs = sorted({metric.k} | {k for k in CUT_OFFS if k <= depth})
    shown = {k: np.zeros(n_items + 1, bool) for k in cut_offs if n_items}  # the padding marks the spare last place
    is_rare = None if target_counts is None else rare_half(target_counts)
    masks = {prefix: mask for prefix, mask in (("rare_", is_rare), ("new_", is_new)) if mask is not None and mask.any()}
    totals: dict[tuple[str, str], float] = {}
    n_queries = Counter[str]()
    for rows in disk.pieces(len(targets), depth):
        items = items_of(rows)
        for k, is_shown in shown.items():
            is_shown[items[:, :k]] = True
        subsets = {"": ranks_of(items, targets.take(rows))}
        for prefix, mask in masks.items():
            subsets[prefix] = subsets[""].where(mask[targets.offsets[rows.start] : targets.offsets[rows.stop]])
        for prefix, ranks in subsets.items():
            n_queries[prefix] += len(ranks)
            for name, total in _totals(ranks, cut_offs).items():
                totals[prefix, name] = totals.get((prefix, name), 0) + total

    scores = {prefix + name: total / n_queries[prefix] for (prefix, name), total in totals.items()}
    return scores | {f"coverage@{k}": np.count_nonzero(is_shown[:-1]) / n_items for k, is_shown in shown.items()}


def _totals(ranks: Ragged, cut_offs: list[int]) -> dict[str, float]:
    """Each metric, summed over the queries."""
    all_hits = (Hits.of(ranks, k) for k in cut_offs)
    return {f"{name}@{hits.k}": float(gains(hits).sum()) for hits in all_hits for name, gains in GAINS.items()}


def by_sequence(gains: np.ndarray, sequences: np.ndarray) -> np.ndarray:
    """A value for each sequence, to resample in place of its queries' gains, which are not independent.

    `sequences` numbers each query's from 0. The values have the mean of the gains, and a sequence moves it as far as
    all its queries do together.
    """
    sizes = np.bincount(sequences)
    if len(sizes) == len(gains):
        return gains
    mean = gains.mean()
    return mean + np.bincount(sequences, gains - mean) / sizes.mean()


def score_interval(gains: np.ndarray) -> tuple[float, float]:
    """The 95% interval of a model's own score, whose gains lie between 0 and 1."""
    if gains.min() < gains.max():
        low, high = interval(gains)
        return max(low, 0.0), min(high, 1.0)  # the values of `by_sequence` may lie outside
    # A bootstrap of equal gains has no width. By the rule of three, 3 / n of the queries might still differ.
    differing_share = min(3 / len(gains), 1)
    low = gains[0] * (1 - differing_share)
    return float(low), float(low + differing_share)


def interval(gains: np.ndarray, seed: int = 0, draws: int = 2000) -> tuple[float, float]:
    """The bootstrap 95% interval of the mean. Pass two models' difference for a paired one."""
    # Gains take few distinct values, so a resample is a multinomial draw over them, whatever the number of queries.
    values, counts = np.unique(gains, return_counts=True)
    if len(values) > BOOTSTRAP_VALUES:
        rounded = np.rint(gains * BOOTSTRAP_VALUES / np.ptp(gains))
        _, bins, counts = np.unique(rounded, return_inverse=True, return_counts=True)
        values = np.bincount(bins, gains) / counts
    resampled_counts = np.random.default_rng(seed).multinomial(len(gains), counts / len(gains), draws)
    means = resampled_counts @ values / len(gains)
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
