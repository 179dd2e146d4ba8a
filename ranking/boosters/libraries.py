"""LightGBM and CatBoost behind one interface. Each library is imported only when a spec uses it."""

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
"""Called after each tree with the number so far and, now and then, the training loss. Returns whether to go on."""


class BoosterData(NamedTuple):
    """One sample of the training rows, in the form that a booster trains on."""

    matrix: np.ndarray
    """A row a candidate."""
    labels: np.ndarray
    bounds: np.ndarray
    """Where each query's rows begin, and where the last one's end."""
    weights: np.ndarray
    """Of each row, the same within a query."""
    logit_offsets: np.ndarray
    """Added to the scores in training only."""

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """The softmax within each query."""
        starts = self.bounds[:-1]
        sizes = np.diff(self.bounds)
        odds = np.exp(scores - np.repeat(np.maximum.reduceat(scores, starts), sizes))
        return odds / np.repeat(np.add.reduceat(odds, starts), sizes)


class Booster(ABC):
    """One trained model of boosted trees. A subclass adapts one library."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    @abstractmethod
    def train(cls, config: BoosterConfig, data: BoosterData, seed: int, watch: Watcher) -> Self:
        """Adds trees until the config's number is reached, or `watch` returns False."""

    @classmethod
    @abstractmethod
    def load(cls, path: Path) -> Self: ...

    @abstractmethod
    def predict(self, matrix: np.ndarray) -> np.ndarray:
        """Log-odds, up to a constant. It runs on the caller's thread alone."""

    @abstractmethod
    def importances(self) -> np.ndarray:
        """Each column's importance, on the library's own scale."""

    def save(self, path: Path) -> None:
        self.model.save_model(str(path))


class LightGBM(Booster):
    """A LightGBM model. The library has no listwise softmax, so that objective is supplied here."""

    @classmethod
    def train(cls, config: BoosterConfig, data: BoosterData, seed: int, watch: Watcher) -> Self:
        import lightgbm

        n_targets = np.repeat(np.add.reduceat(data.labels, data.bounds[:-1]), np.diff(data.bounds))

        def softmax(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
            probabilities = data.probabilities(scores)
            gradients = data.weights * (n_targets * probabilities - data.labels)
            hessians = data.weights * n_targets * probabilities * (1 - probabilities)
            return gradients, hessians

        def target_loss(scores: np.ndarray, _: Any) -> tuple[str, float, bool]:
            probabilities = data.probabilities(logit(scores) if config.objective == "binary" else scores)
            return "loss", float(-np.log(probabilities[data.labels > 0]).mean()), False

        def after_tree(state: Any) -> None:
            trees = state.iteration + 1
            loss = None
            if trees % TREES_PER_REPORT == 0:
                loss = state.model.eval_train(target_loss)[0][2]
            if not watch(trees, loss):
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
            data.matrix, data.labels, weight=data.weights, group=np.diff(data.bounds), init_score=data.logit_offsets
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
    """A CatBoost model. Its symmetric trees predict much faster than LightGBM's."""

    @classmethod
    def train(cls, config: BoosterConfig, data: BoosterData, seed: int, watch: Watcher) -> Self:
        import catboost

        def after_tree(state: Any) -> bool:
            losses = state.metrics.get("learn", {}).get(LOSSES[config.objective])  # YetiRank has none
            has_new_loss = losses and state.iteration % TREES_PER_REPORT == 1
            return watch(state.iteration, losses[-1] if has_new_loss else None)

        queries = np.repeat(np.arange(len(data.bounds) - 1), np.diff(data.bounds))
        weight_option = {"weight" if config.objective == "binary" else "group_weight": data.weights}
        rows = catboost.Pool(data.matrix, data.labels, group_id=queries, baseline=data.logit_offsets, **weight_option)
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
        callback = SimpleNamespace(after_iteration=after_tree)
        return cls(catboost.CatBoost(options).fit(rows, callbacks=[callback]))

    @classmethod
    def load(cls, path: Path) -> Self:
        import catboost

        return cls(catboost.CatBoost().load_model(str(path)))

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        return self.model.predict(matrix, prediction_type="RawFormulaVal", thread_count=1)

    def importances(self) -> np.ndarray:
        return self.model.get_feature_importance(type="PredictionValuesChange", thread_count=1)


LIBRARIES: dict[str, type[Booster]] = {"catboost": CatBoost, "lightgbm": LightGBM}
