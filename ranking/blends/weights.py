"""The arithmetic of blends: summing ranked lists, calibrating scores and learning weights."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from datamodules.utils.ragged import Ragged
from datamodules.utils.threads import in_threads, kernel
from datamodules.validation.metrics import MAX_VALIDATION_QUERIES, hits_among, ranks_of
from datamodules.vocabulary import NO_ITEM
from ranking.blends.config import BlendConfig
from zoo.topk import Ranking

Calibration = list[list[float]]
"""Rising scores, and the probability of each."""
KNOTS = 64
EM_STEPS = 300


def weighted_sum(rankings: Sequence[Ranking], weights: Sequence[float] | np.ndarray) -> Ranking:
    """Each listed item once, with the weighted sum of its scores, in no order. A list that lacks it adds nothing."""
    items = np.hstack([ranking.items for ranking in rankings])
    weighted = (_finite(ranking) * np.float32(weight) for ranking, weight in zip(rankings, weights, strict=True))
    scores = np.hstack(list(weighted))
    n_items = int(items.max(initial=0)) + 1
    in_threads(lambda start, stop: _merge(items[start:stop], scores[start:stop], n_items), len(items))
    return Ranking(items, scores)


def look_up(lists: Ranking, candidates: np.ndarray) -> np.ndarray:
    """Each candidate's score in its query's list, or 0."""
    size = int(max(lists.items.max(initial=0), candidates.max(initial=0))) + 2  # every item, and a spare place
    return _look_up(lists.items, _finite(lists), np.ascontiguousarray(candidates, np.int32), size)


def correlation(first: Ranking, second: Ranking) -> float:
    """The Pearson correlation of two models' scores, over the items that either lists."""
    pair = [_first_queries(first), _first_queries(second)]
    union = weighted_sum(pair, [1, 1]).items
    scores = np.stack([look_up(part, union)[union != NO_ITEM] for part in pair])
    both_vary = scores.std(axis=1).all()
    return float(np.corrcoef(scores)[0, 1]) if both_vary else 0.0


def calibration_of(ranking: Ranking, targets: Ragged) -> Calibration:
    """A map from scores to probabilities, by isotonic regression of hits on scores.

    It is interpolated between its knots, so that it keeps a list's order. A set of targets shares one probability,
    as in a network's softmax: otherwise a calibrated model would outweigh a network by the size of the sets.
    """
    from scipy.optimize import isotonic_regression

    items, scores = _first_queries(ranking)
    listed = items != NO_ITEM
    targets = targets.take(slice(MAX_VALIDATION_QUERIES))
    hit_scores = scores[hits_among(items, targets)]
    scores = np.sort(scores[listed]).astype(float)

    starts, sizes, hit_rates = _binned_hit_rates(scores, hit_scores)
    fit = isotonic_regression(hit_rates / targets.sizes.mean(), weights=sizes)
    first_bins = fit.blocks[:-1]  # of each run of bins that the regression pooled
    centres = np.add.reduceat(scores, starts[first_bins]) / fit.weights

    # A further knot at each end keeps the order of the scores beyond the outermost centres.
    spread = scores[-1] - scores[0] or 1.0
    knots = [scores[0] - 1e-3 * spread, *centres, scores[-1] + spread]
    highest = min(1.0, 2 * fit.x[-1]) + 2e-7
    probabilities = [0.0, *(fit.x[first_bins] + 1e-7), highest]
    return [list(map(float, knots)), list(map(float, probabilities))]


def _binned_hit_rates(scores: np.ndarray, hit_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts sorted scores into bins that shrink towards the top. Returns each bin's start, size and share of hits."""
    top_share = min(1, 20 / len(scores))
    quantiles = 1 - np.geomspace(1, top_share, KNOTS)
    edge_places = (quantiles * (len(scores) - 1)).astype(int)
    edges = np.unique(scores[edge_places])
    starts = np.searchsorted(scores, edges)
    sizes = np.diff(starts, append=len(scores))
    hit_bins = np.searchsorted(edges, hit_scores, side="right") - 1
    return starts, sizes, np.bincount(hit_bins, minlength=len(edges)) / sizes


def calibrated(ranking: Ranking, calibration: Calibration | None) -> Ranking:
    """The ranking with probabilities in place of its scores. Without a calibration it is unchanged."""
    if calibration is None:
        return ranking
    probabilities = np.interp(ranking.scores, calibration[0], calibration[1])
    return Ranking(ranking.items, probabilities.astype(np.float32))


def learn_mix(
    lists: Mapping[str, Ranking],
    targets: Ragged,
    rows: np.ndarray,
    to_calibrate: Collection[str],
    config: BlendConfig,
) -> tuple[dict[str, float], dict[str, Calibration]]:
    """The weights and calibrations that the config leaves open, learned on these rows of each member's top lists."""
    first_rows = rows[:MAX_VALIDATION_QUERIES]
    learned = {name: calibration_of(lists[name].take(first_rows), targets.take(first_rows)) for name in to_calibrate}
    calibrations = (config.calibrations or {}) | learned
    if config.weights:
        return config.weights, calibrations
    entries = [
        calibrated(_only_targets(ranking, targets, rows), calibrations.get(name)) for name, ranking in lists.items()
    ]
    weights = learn_weights(np.hstack([_finite(entry) for entry in entries]), config.evenness)
    return dict(zip(lists, weights.tolist(), strict=True)), calibrations


def _only_targets(ranking: Ranking, targets: Ragged, rows: np.ndarray) -> Ranking:
    """A list of one entry for each target of these queries: the target's own, or NO_ITEM if it is not listed."""
    ranks = ranks_of(ranking.items, targets).take(rows)
    is_listed = np.isfinite(ranks.values)
    cells = (rows[ranks.owners], np.where(is_listed, ranks.values - 1, 0).astype(int))
    return Ranking(np.where(is_listed, ranking.items[cells], NO_ITEM)[:, None], ranking.scores[cells][:, None])


def learn_weights(probabilities: np.ndarray, evenness: float) -> np.ndarray:
    """The mixture under which the targets are likeliest (by EM), drawn towards equal weights.

    `probabilities` has a row a target and a column a model.
    """
    probabilities = probabilities.astype(float)
    probabilities = probabilities[probabilities.any(axis=1)]
    # A target just outside one list is not impossible.
    probabilities += 1e-3 * probabilities.mean(axis=1, keepdims=True)
    equal = np.full(probabilities.shape[1], 1 / probabilities.shape[1])
    weights = equal
    if len(probabilities):
        for _ in range(EM_STEPS):
            mixed = probabilities @ weights
            weights = weights * (probabilities / mixed[:, None]).mean(axis=0)
    return evenness * equal + (1 - evenness) * weights


def _first_queries(ranking: Ranking) -> Ranking:
    return Ranking(ranking.items[:MAX_VALIDATION_QUERIES], ranking.scores[:MAX_VALIDATION_QUERIES])


def _finite(ranking: Ranking) -> np.ndarray:
    """The scores, with 0 for the padding."""
    return np.where(ranking.items == NO_ITEM, np.float32(0), ranking.scores)


@kernel
def _merge(items: np.ndarray, scores: np.ndarray, size: int) -> None:
    """Adds the score of each repeated item of a row to its first occurrence, and blanks the repeat."""
    first_column = np.zeros(size, np.int32)
    for query in range(len(items)):
        for column, item in enumerate(items[query]):
            if item != NO_ITEM:
                first = first_column[item]
                if first < column and items[query, first] == item:
                    scores[query, first] += scores[query, column]
                    items[query, column] = NO_ITEM
                else:
                    first_column[item] = column


@kernel
def _look_up(items: np.ndarray, scores: np.ndarray, candidates: np.ndarray, size: int) -> np.ndarray:
    found = np.empty(candidates.shape, np.float32)
    row = np.zeros(size, np.float32)
    for query in range(len(items)):
        for column, item in enumerate(items[query]):
            row[item] = scores[query, column]  # NO_ITEM lands in the spare last place
        for column, item in enumerate(candidates[query]):
            found[query, column] = row[item]
        for item in items[query]:
            row[item] = 0
    return found
