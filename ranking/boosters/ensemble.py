"""The second stage: every booster on every sample, and their blend."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from scipy.special import softmax

from ranking.boosters.libraries import LIBRARIES, Booster, BoosterData
from ranking.boosters.training_rows import TrainingRows
from ranking.features.registry import as_matrix
from ranking.ranker.config import BoosterConfig, RankerConfig
from zoo.budget import Budget
from zoo.contract import Context

MIN_LOGIT = -40.0
"""Below a query's best. It keeps every chance above zero, and so above the items that were not retrieved."""
MIN_TARGETS = 10
"""With fewer targets among the rows, there is nothing to learn from."""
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
        boosters = _voting(config)
        ensemble = cls(config, columns, {name: [] for name in boosters})
        total = config.sampling.samples * sum(booster.trees for booster in boosters.values())

        def watch(name: str, done: int, own_budget: Budget, trees: int, loss: float | None) -> bool:
            if reports and loss is not None:
                context.report(done + trees, {f"{name} loss": loss})
                context.progress(done + trees, total)
            if late := own_budget.is_spent:
                ensemble.completed -= (boosters[name].trees - trees) / total
            return not late

        done = 0
        for number in range(config.sampling.samples):
            data = _data_of(rows.sample(number), columns, config.sampling.rare_weight)
            for name, booster in boosters.items():
                watcher = partial(watch, name, done, budget.part(booster.trees / (total - done)))
                trained = LIBRARIES[booster.library].train(booster, data, context.seed + number, watcher)
                ensemble.families[name].append(trained)
                done += booster.trees
        return ensemble

    def scores(self, matrix: np.ndarray, real: np.ndarray) -> np.ndarray:
        """A chance-like score of each candidate, from features by column, query and candidate. 0 where not `real`.

        The first model orders all of a query's candidates. Only its shortlist is worth the others' time.
        """
        by_cell = matrix.reshape(len(matrix), -1)
        first = next(iter(self.families.values()))[0]
        logits = np.where(real, first.predict(by_cell.T).reshape(real.shape), -1e9)
        listed = np.argsort(-logits, axis=1)[:, : self.config.shortlist]
        leading, present = np.take_along_axis(logits, listed, 1), np.take_along_axis(real, listed, 1)
        rows = by_cell.take((listed + real.shape[1] * np.arange(len(real))[:, None]).ravel(), axis=1).T

        def probabilities(trees: Booster) -> np.ndarray:
            own = leading if trees is first else np.where(present, trees.predict(rows).reshape(listed.shape), -1e9)
            return softmax((own - own.max(axis=1, keepdims=True)).clip(min=MIN_LOGIT), axis=1)

        means = [np.mean([probabilities(trees) for trees in family], axis=0) for family in self.families.values()]
        blended = blend(means, [self.config.boosters[name].weight for name in self.families])
        below = (logits - leading[:, -1:]).clip(MIN_LOGIT, 0)
        scores = blended.min(axis=1, keepdims=True) * np.exp(below)
        np.put_along_axis(scores, listed, blended, axis=1)
        return (scores * real).astype(np.float32)

    def importances(self) -> dict[str, float]:
        """Each column's share, over all models by their weight in the blend, largest first."""
        shares = np.zeros(len(self.columns))
        for name, family in self.families.items():
            for trees in family:
                own = np.nan_to_num(trees.importances())
                shares += self.config.boosters[name].weight * own / max(own.sum(), 1e-30)
        shares /= max(shares.sum(), 1e-30)
        return {self.columns[place]: float(shares[place]) for place in np.argsort(-shares, kind="stable")}

    def save(self, folder: Path) -> None:
        for place, (name, family) in enumerate(self.families.items()):
            for number, trees in enumerate(family):
                trees.save(_path(folder, place, number, self.config.boosters[name]))

    @classmethod
    def load(cls, config: RankerConfig, columns: list[str], folder: Path) -> Self:
        numbers = range(config.sampling.samples)
        families = {
            name: [LIBRARIES[booster.library].load(_path(folder, place, number, booster)) for number in numbers]
            for place, (name, booster) in enumerate(_voting(config).items())
        }
        return cls(config, columns, families)


def blend(probabilities: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """Half the weighted harmonic mean plus half the weighted geometric mean. Both ask that every family agrees."""
    harmonic = 1 / np.average(np.reciprocal(probabilities), axis=0, weights=weights)
    return (harmonic + np.exp(np.average(np.log(probabilities), axis=0, weights=weights))) / 2


def _voting(config: RankerConfig) -> dict[str, BoosterConfig]:
    """CatBoost comes first, as it predicts many times faster."""
    ordered = sorted(config.boosters.items(), key=lambda named: (named[1].library != "catboost", named[0]))
    return {name: booster for name, booster in ordered if booster.weight}


def _path(folder: Path, place: int, number: int, booster: BoosterConfig) -> Path:
    return folder / f"booster{place}-sample{number}.{SUFFIXES[booster.library]}"


def _data_of(sample: TrainingRows, columns: list[str], rare_weight: float) -> BoosterData:
    labels = sample.labels
    # Centred so that scores of zero give the share of targets, which is where a binary objective should start.
    offsets = sample.offsets - np.log(np.exp(sample.offsets, dtype=np.float64).sum() / labels.sum())
    matrix = as_matrix(sample.columns, columns, labels.shape).T
    return BoosterData(
        matrix, labels.astype(np.float32), sample.bounds, np.where(sample.rare, rare_weight, 1.0), offsets
    )
