"""LightGBM and CatBoost behind one face. Each library is imported only when a spec uses it."""

import time
from abc import ABC, abstractmethod
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from datamodules.kernels import thread_count
from ranking.ranker_config import Booster

BINS = 127


class Table(NamedTuple):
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


class Trees(ABC):
    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    @abstractmethod
    def train(cls, config: Booster, table: Table, seed: int, deadline: float) -> Self:
        """Stops adding trees at the deadline."""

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


class LightGBM(Trees):
    @classmethod
    def train(cls, config: Booster, table: Table, seed: int, deadline: float) -> Self:
        import lightgbm

        def softmax(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
            starts, sizes = table.bounds[:-1], np.diff(table.bounds)
            chances = np.exp(scores - np.repeat(np.maximum.reduceat(scores, starts), sizes))
            chances /= np.repeat(np.add.reduceat(chances, starts), sizes)
            return table.weights * (chances - table.labels), table.weights * chances * (1 - chances)

        def keep_deadline(state: Any) -> None:
            if time.time() > deadline:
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
        return cls(lightgbm.train(options, rows, config.trees, callbacks=[keep_deadline]))

    @classmethod
    def load(cls, path: Path) -> Self:
        import lightgbm

        return cls(lightgbm.Booster(model_file=path))

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        return self.model.predict(np.ascontiguousarray(matrix), raw_score=True, num_threads=1)

    def importances(self) -> np.ndarray:
        return self.model.feature_importance("gain")


class CatBoost(Trees):
    LOSSES = (("binary", "Logloss"), ("softmax", "QuerySoftMax"), ("lambdarank", "YetiRank"))

    @classmethod
    def train(cls, config: Booster, table: Table, seed: int, deadline: float) -> Self:
        import catboost

        queries = np.repeat(np.arange(len(table.bounds) - 1), np.diff(table.bounds))
        weighing = {"weight" if config.objective == "binary" else "group_weight": table.weights}
        rows = catboost.Pool(table.matrix, table.labels, group_id=queries, baseline=table.offsets, **weighing)
        options = {
            "loss_function": dict(cls.LOSSES)[config.objective],
            "iterations": config.trees,
            "learning_rate": config.learning_rate,
            "depth": config.depth,
            "rsm": config.feature_share,
            "l2_leaf_reg": config.l2,
            "leaf_estimation_method": "Newton",
            "leaf_estimation_iterations": 1,
            "border_count": BINS,
            "metric_period": config.trees,
            "random_seed": seed,
            "thread_count": thread_count(),
            "allow_writing_files": False,
            "logging_level": "Silent",
        }
        keep_deadline = SimpleNamespace(after_iteration=lambda _: time.time() <= deadline)
        return cls(catboost.CatBoost(options).fit(rows, callbacks=[keep_deadline]))

    @classmethod
    def load(cls, path: Path) -> Self:
        import catboost

        return cls(catboost.CatBoost().load_model(str(path)))

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        return self.model.predict(matrix, prediction_type="RawFormulaVal", thread_count=1)

    def importances(self) -> np.ndarray:
        return self.model.get_feature_importance(type="PredictionValuesChange", thread_count=1)


LIBRARIES: dict[str, type[Trees]] = {"catboost": CatBoost, "lightgbm": LightGBM}
