"""The arithmetic of blends: summing ranked lists, calibrating scores and learning weights."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from datamodules.utils.threads import in_threads, kernel
from datamodules.validation.metrics import MAX_VALIDATION_QUERIES
from datamodules.vocabulary import NO_ITEM
from ranking.blends.config import BlendConfig
from zoo.topk import Ranking

Calibration = list[list[float]]
"""Rising scores, and the probability of each."""
KNOTS = 64


def weighted_sum(rankings: Sequence[Ranking], weights: Sequence[float] | np.ndarray) -> Ranking:
    """Every listed item once, in no order. An item outside a list gets nothing from that list."""
    items = np.hstack([ranking.items for ranking in rankings])
    scores = np.hstack([_finite(part) * np.float32(weight) for part, weight in zip(rankings, weights, strict=True)])
    size = int(items.max(initial=0)) + 1
    in_threads(lambda start, stop: _merge(items[start:stop], scores[start:stop], size), len(items))
    return Ranking(items, scores)


def look_up(lists: Ranking, candidates: np.ndarray) -> np.ndarray:
    """Each candidate's score in its query's list, or 0."""
    size = int(max(lists.items.max(initial=0), candidates.max(initial=0))) + 2
    return _look_up(lists.items, _finite(lists), np.ascontiguousarray(candidates, np.int32), size)


def correlation(first: Ranking, second: Ranking) -> float:
    """Pearson's, over the items that either model lists."""
    pair = [
        Ranking(part.items[:MAX_VALIDATION_QUERIES], part.scores[:MAX_VALIDATION_QUERIES]) for part in (first, second)
    ]
    union = weighted_sum(pair, [1, 1]).items
    scores = np.stack([look_up(part, union)[union != NO_ITEM] for part in pair])
    return float(np.corrcoef(scores)[0, 1]) if scores.std(axis=1).all() else 0.0


def calibration_of(ranking: Ranking, targets: np.ndarray) -> Calibration:
    """Isotonic regression of hits on scores. It is read between its knots, so that it keeps a list's order."""
    from scipy.optimize import isotonic_regression

    items, scores = ranking.items[:MAX_VALIDATION_QUERIES], ranking.scores[:MAX_VALIDATION_QUERIES]
    listed = items != NO_ITEM
    hits, scores = (
        scores[listed & (items == targets[:MAX_VALIDATION_QUERIES, None])],
        np.sort(scores[listed]).astype(float),
    )
    shares = 1 - np.geomspace(1, min(1, 20 / len(scores)), KNOTS)
    edges = np.unique(scores[(shares * (len(scores) - 1)).astype(int)])
    starts = np.searchsorted(scores, edges)
    sizes = np.diff(starts, append=len(scores))
    rates = np.bincount(np.searchsorted(edges, hits, side="right") - 1, minlength=len(edges)) / sizes
    fit = isotonic_regression(rates, weights=sizes)
    centres = np.add.reduceat(scores, starts[fit.blocks[:-1]]) / fit.weights
    spread = scores[-1] - scores[0] or 1.0
    knots = [scores[0] - 1e-3 * spread, *centres, scores[-1] + spread]
    probabilities = [0.0, *(fit.x[fit.blocks[:-1]] + 1e-7), min(1.0, 2 * fit.x[-1]) + 2e-7]
    return [list(map(float, knots)), list(map(float, probabilities))]


def calibrated(ranking: Ranking, calibration: Calibration | None) -> Ranking:
    if calibration is None:
        return ranking
    return Ranking(ranking.items, np.interp(ranking.scores, calibration[0], calibration[1]).astype(np.float32))


def learn_mix(
    lists: Mapping[str, Ranking],
    targets: np.ndarray,
    rows: np.ndarray,
    to_calibrate: Collection[str],
    config: BlendConfig,
) -> tuple[dict[str, float], dict[str, Calibration]]:
    """The weights and calibrations that the config leaves open, learned on these rows of each member's top lists."""
    some = rows[:MAX_VALIDATION_QUERIES]
    learned = {name: calibration_of(lists[name].take(some), targets[some]) for name in to_calibrate}
    calibrations = (config.calibrations or {}) | learned
    if config.weights:
        return config.weights, calibrations
    entries = [
        calibrated(_only_targets(ranking, targets).take(rows), calibrations.get(name))
        for name, ranking in lists.items()
    ]
    weights = learn_weights(entries, targets[rows], config.evenness)
    return dict(zip(lists, weights.tolist(), strict=True)), calibrations


def _only_targets(ranking: Ranking, targets: np.ndarray) -> Ranking:
    """Each list cut to the one entry that `learn_weights` reads: its target's, if it has it."""
    columns = (ranking.items == targets[:, None]).argmax(axis=1, keepdims=True)
    return Ranking(*(np.take_along_axis(values, columns, axis=1) for values in ranking))


def learn_weights(rankings: Sequence[Ranking], targets: np.ndarray, evenness: float) -> np.ndarray:
    """The mixture under which the targets are likeliest (by EM), drawn towards equal weights."""
    probabilities = np.hstack([look_up(ranking, targets[:, None]) for ranking in rankings]).astype(float)
    probabilities = probabilities[probabilities.any(axis=1)]
    probabilities += 1e-3 * probabilities.mean(
        axis=1, keepdims=True
    )  # a target just outside one list is not impossible
    weights = equal = np.full(len(rankings), 1 / len(rankings))
    for _ in range(300 if len(probabilities) else 0):
        weights = weights * (probabilities / (probabilities @ weights)[:, None]).mean(axis=0)
    return evenness * equal + (1 - evenness) * weights


def _finite(ranking: Ranking) -> np.ndarray:
    return np.where(ranking.items == NO_ITEM, np.float32(0), ranking.scores)


@kernel
def _merge(items: np.ndarray, scores: np.ndarray, size: int) -> None:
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
    found, row = np.empty(candidates.shape, np.float32), np.zeros(size, np.float32)
    for query in range(len(items)):
        for column, item in enumerate(items[query]):
            row[item] = scores[query, column]  # NO_ITEM lands in the spare last place
        for column, item in enumerate(candidates[query]):
            found[query, column] = row[item]
        for item in items[query]:
            row[item] = 0
    return found
