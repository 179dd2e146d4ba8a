"""LightGBM and CatBoost behind one face. Each library is imported only when a spec uses it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import logit

from datamodules.utils.threads import thread_count
from ranking.ranker.config import BoosterConfig

BINS = 63
TREES_PER_REPORT = 25
LOSSES = {"binary": "Logloss", "softmax": "QuerySoftMax", "lambdarank": "YetiRank"}
"""CatBoost's names."""

Watcher = Callable[[int, float | None], bool]
"""Is told the trees so far and, now and then, the training loss. Says whether to go on."""


class BoosterData(NamedTuple):
    """One sample, ready to learn from."""

    matrix: np.ndarray
    """A row a candidate."""
    labels: np.ndarray
    bounds: np.ndarray
    """Where each query's rows begin, and where the last one's end."""
    weights: np.ndarray
    """Of each row, the same within a query."""
    offsets: np.ndarray
    """Added to the scores in training only."""

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """The softmax within each query."""
        starts, sizes = self.bounds[:-1], np.diff(self.bounds)
        odds = np.exp(scores - np.repeat(np.maximum.reduceat(scores, starts), sizes))
        return odds / np.repeat(np.add.reduceat(odds, starts), sizes)


class Booster(ABC):
    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    @abstractmethod
    def train(cls, config: BoosterConfig, table: BoosterData, seed: int, watch: Watcher) -> Self: ...

    @classmethod
    @abstractmethod
    def load(cls, path: Path) -> Self: ...

    @abstractmethod
    def predict(self, matrix: np.ndarray) -> np.ndarray:
        """Log-odds, up to a constant. It runs on the caller's thread alone."""

    @abstractmethod
    def importances(self) -> np.ndarray: ...

    def save(self, path: Path) -> None:
        self.model.save_model(str(path))


class LightGBM(Booster):
    @classmethod
    def train(cls, config: BoosterConfig, table: BoosterData, seed: int, watch: Watcher) -> Self:
        import lightgbm

        def softmax(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
            probabilities = table.probabilities(scores)
            return table.weights * (probabilities - table.labels), table.weights * probabilities * (1 - probabilities)

        def target_loss(scores: np.ndarray, _: Any) -> tuple[str, float, bool]:
            probabilities = table.probabilities(logit(scores) if config.objective == "binary" else scores)
            return "loss", float(-np.log(probabilities[table.bounds[:-1]]).mean()), False

        def after_tree(state: Any) -> None:
            trees = state.iteration + 1
            if not watch(trees, None if trees % TREES_PER_REPORT else state.model.eval_train(target_loss)[0][2]):
                raise lightgbm.callback.EarlyStopException(state.iteration, [])

        options = {
            "objective": softmax if config.objective == "softmax" else config.objective,
            "boosting": "dart" if config.dart else "gbdt",
            "learning_rate": config.learning_rate,
            "max_depth": config.depth,
            "num_leaves": config.leaves,
            "min_data_in_leaf": config.leaf_rows,
            "bagging_fraction": config.row_share,
            "bagging_freq": 5,
            "feature_fraction": config.feature_share,
            "lambda_l2": config.l2,
            "max_bin": BINS,
            "feature_pre_filter": False,
            "metric": "none",
            "seed": seed,
            "deterministic": True,
            "force_row_wise": True,
            "num_threads": thread_count(),
            "verbose": -1,
        }
        rows = lightgbm.Dataset(
            table.matrix, table.labels, weight=table.weights, group=np.diff(table.bounds), init_score=table.offsets
        )
        return cls(lightgbm.train(options, rows, config.trees, callbacks=[after_tree]))

    @classmethod
    def load(cls, path: Path) -> Self:
        import lightgbm

        return cls(lightgbm.Booster(model_file=path))

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        return self.model.predict(np.ascontiguousarray(matrix), raw_score=True, num_threads=1)

    def importances(self) -> np.ndarray:
        return self.model.feature_importance("gain")


class CatBoost(Booster):
    @classmethod
    def train(cls, config: BoosterConfig, table: BoosterData, seed: int, watch: Watcher) -> Self:
        import catboost

        def after_tree(state: Any) -> bool:
            losses = state.metrics.get("learn", {}).get(LOSSES[config.objective])  # YetiRank has none
            return watch(state.iteration, losses[-1] if losses and state.iteration % TREES_PER_REPORT == 1 else None)

        queries = np.repeat(np.arange(len(table.bounds) - 1), np.diff(table.bounds))
        weighing = {"weight" if config.objective == "binary" else "group_weight": table.weights}
        rows = catboost.Pool(table.matrix, table.labels, group_id=queries, baseline=table.offsets, **weighing)
        options = {
            "loss_function": LOSSES[config.objective],
            "iterations": config.trees,
            "learning_rate": config.learning_rate,
            "depth": config.depth,
            "rsm": config.feature_share,
            "l2_leaf_reg": config.l2,
            "leaf_estimation_method": "Newton",
            "leaf_estimation_iterations": 1,
            "border_count": BINS,
            "metric_period": TREES_PER_REPORT,
            "random_seed": seed,
            "thread_count": thread_count(),
            "allow_writing_files": False,
            "logging_level": "Silent",
        }
        return cls(catboost.CatBoost(options).fit(rows, callbacks=[SimpleNamespace(after_iteration=after_tree)]))

    @classmethod
    def load(cls, path: Path) -> Self:
        import catboost

        return cls(catboost.CatBoost().load_model(str(path)))

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        return self.model.predict(matrix, prediction_type="RawFormulaVal", thread_count=1)

    def importances(self) -> np.ndarray:
        return self.model.get_feature_importance(type="PredictionValuesChange", thread_count=1)


LIBRARIES: dict[str, type[Booster]] = {"catboost": CatBoost, "lightgbm": LightGBM}
