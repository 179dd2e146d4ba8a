"""The second stage: every booster on every sample, and their blend."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from scipy.special import softmax

from datamodules.utils import disk
from ranking.boosters.libraries import LIBRARIES, Booster, BoosterData
from ranking.boosters.training_rows import TrainingRows
from ranking.features.registry import as_matrix
from ranking.ranker.config import BoosterConfig, RankerConfig
from zoo.budget import Budget
from zoo.contract import Context

MIN_LOGIT = -40.0
"""Relative to a query's best. It keeps every candidate's score above 0, the score of items that were not retrieved."""
PADDING_LOGIT = -1e9
SUFFIXES = {"catboost": "cbm", "lightgbm": "txt"}


class BoosterEnsemble:
    """A family of boosters for each entry of the spec's `boosters`, with one booster for each sample of negatives."""

    def __init__(self, config: RankerConfig, columns: list[str], families: dict[str, list[Booster]]) -> None:
        self.config = config
        self.columns = columns
        self.families = families
        self.completed = 1.0
        """The share of the planned trees that there was time for."""

    @classmethod
    def train(
        cls,
        config: RankerConfig,
        columns: list[str],
        rows: TrainingRows,
        context: Context,
        budget: Budget,
        reports: bool = True,
    ) -> Self:
        """Trains the boosters in turn. If it `reports`, their losses are the stage's curves."""
        boosters = _weighted_boosters(config)
        ensemble = cls(config, columns, {name: [] for name in boosters})
        total = config.sampling.samples * sum(booster.trees for booster in boosters.values())

        def watch(name: str, done: int, own_budget: Budget, trees: int, loss: float | None) -> bool:
            if reports and loss is not None:
                context.report(done + trees, {f"{name} loss": loss})
                context.progress(done + trees, total)
            is_late = own_budget.is_spent
            if is_late:
                ensemble.completed -= (boosters[name].trees - trees) / total
            return not is_late

        done = 0
        for number in range(config.sampling.samples):
            data = _booster_data(rows.sample(number), columns, config.sampling.rare_weight)
            for name, booster in boosters.items():
                own_budget = budget.part(booster.trees / (total - done))
                watcher = partial(watch, name, done, own_budget)
                trained = LIBRARIES[booster.library].train(booster, data, context.seed + number, watcher)
                ensemble.families[name].append(trained)
                done += booster.trees
        return ensemble

    def scores(self, matrix: np.ndarray, real: np.ndarray) -> np.ndarray:
        """Each candidate's approximate probability, from features by column, query and candidate. 0 where not `real`.

        The first booster orders all of a query's candidates. The others score only its shortlist.
        """
        by_cell = matrix.reshape(len(matrix), -1)
        first = next(iter(self.families.values()))[0]
        logits = _logits(first, by_cell.T, real)

        shortlist = np.argsort(-logits, axis=1)[:, : self.config.shortlist]
        shortlist_logits = np.take_along_axis(logits, shortlist, axis=1)
        shortlist_real = np.take_along_axis(real, shortlist, axis=1)
        first_cells = real.shape[1] * np.arange(len(real))[:, None]  # of each query, in `by_cell`
        shortlist_rows = by_cell.take((first_cells + shortlist).ravel(), axis=1).T

        def probabilities(booster: Booster) -> np.ndarray:
            own = shortlist_logits if booster is first else _logits(booster, shortlist_rows, shortlist_real)
            below_best = own - own.max(axis=1, keepdims=True)
            return softmax(below_best.clip(min=MIN_LOGIT), axis=1)

        means = [np.mean([probabilities(booster) for booster in family], axis=0) for family in self.families.values()]
        weights = [self.config.boosters[name].weight for name in self.families]
        blended = blend(means, weights)

        # The other candidates follow the shortlist, in the first booster's order.
        below_shortlist = (logits - shortlist_logits[:, -1:]).clip(MIN_LOGIT, 0)
        scores = blended.min(axis=1, keepdims=True) * np.exp(below_shortlist)
        np.put_along_axis(scores, shortlist, blended, axis=1)
        return (scores * real).astype(np.float32)

    def importances(self) -> dict[str, float]:
        """Each column's share of the importance, largest first. A booster counts by its weight in the blend."""
        shares = np.zeros(len(self.columns))
        for name, family in self.families.items():
            for booster in family:
                importances = np.nan_to_num(booster.importances())
                shares += self.config.boosters[name].weight * importances / max(importances.sum(), 1e-30)
        shares /= max(shares.sum(), 1e-30)
        return {self.columns[place]: float(shares[place]) for place in np.argsort(-shares, kind="stable")}

    def save(self, folder: Path) -> None:
        for place, (name, family) in enumerate(self.families.items()):
            for number, booster in enumerate(family):
                booster.save(_path(folder, place, number, self.config.boosters[name]))

    @classmethod
    def load(cls, config: RankerConfig, columns: list[str], folder: Path) -> Self:
        families = {}
        for place, (name, booster) in enumerate(_weighted_boosters(config).items()):
            paths = [_path(folder, place, number, booster) for number in range(config.sampling.samples)]
            families[name] = [LIBRARIES[booster.library].load(path) for path in paths]
        return cls(config, columns, families)


def blend(probabilities: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """The mean of the weighted harmonic and geometric means. Both are high only where every family agrees."""
    harmonic = 1 / np.average(np.reciprocal(probabilities), axis=0, weights=weights)
    geometric = np.exp(np.average(np.log(probabilities), axis=0, weights=weights))
    return (harmonic + geometric) / 2


def _logits(booster: Booster, rows: np.ndarray, real: np.ndarray) -> np.ndarray:
    """The predictions for a row a candidate, in the shape of `real`, with PADDING_LOGIT where that is false."""
    return np.where(real, booster.predict(rows).reshape(real.shape), PADDING_LOGIT)


def _weighted_boosters(config: RankerConfig) -> dict[str, BoosterConfig]:
    """The boosters with a weight above 0. CatBoost comes first, as it predicts many times faster."""
    ordered = sorted(config.boosters.items(), key=lambda named: (named[1].library != "catboost", named[0]))
    return {name: booster for name, booster in ordered if booster.weight}


def _path(folder: Path, place: int, number: int, booster: BoosterConfig) -> Path:
    return folder / f"booster{place}-sample{number}.{SUFFIXES[booster.library]}"


def _booster_data(sample: TrainingRows, columns: list[str], rare_weight: float) -> BoosterData:
    labels = sample.labels
    # Centred so that scores of zero give the share of targets, which is where a binary objective should start.
    rows_per_target = np.exp(sample.logit_offsets, dtype=np.float64).sum() / labels.sum()
    logit_offsets = sample.logit_offsets - np.log(rows_per_target)
    matrix = disk.joined(as_matrix(sample.columns, [name], labels.shape) for name in columns).T
    weights = np.where(sample.rare, rare_weight, 1.0) * sample.weights / sample.weights.mean()
    return BoosterData(matrix, labels.astype(np.float32), sample.bounds, weights, logit_offsets)
