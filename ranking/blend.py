"""Models made of models: the weighted blend, and the bag of seeds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from datamodules.errors import OutOfTime
from datamodules.events import Events, Fold, Queries, fingerprint
from datamodules.splits import sample
from ranking.config import BagConfig, BlendConfig
from ranking.mixing import Calibration, calibrated, calibration_of, learn_weights, look_up, weighted_sum
from zoo.config import ModelConfig
from zoo.contract import Context, Model
from zoo.metrics import DEPTH, MOST_CHECKS
from zoo.topk import Catalogue, Ranking

Config = TypeVar("Config", bound=ModelConfig)


class Mixture(Model[Config]):
    """A weighted sum over each part's top 200, or its top k if k is more. The weights are in `facts`."""

    reads_unseen = True  # each part decides for itself

    @property
    def probabilistic(self) -> bool:  # type: ignore[override]
        return all(part.probabilistic or name in self._calibrations for name, part in self.parts.items())

    @property
    def _calibrations(self) -> dict[str, Calibration]:
        return self.facts.get("calibrations", {})

    def adopt(self, counts: np.ndarray, weights: Mapping[str, float]) -> None:
        """Completes the model once its parts are in place."""
        total = sum(weights[name] for name in self.parts)
        self.facts["weights"] = {name: float(weights[name] / total) for name in self.parts}
        catalogues = [part.catalogue for part in self.parts.values()]
        offered = np.logical_or.reduce([catalogue.offered for catalogue in catalogues])
        self.catalogue = Catalogue(counts, offered, catalogues[0].repeats)

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        allowed = None if catalogue is self.catalogue else catalogue.offered
        return catalogue.best(queries.history, *self._sum(queries, max(k, DEPTH), allowed), k)

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        return look_up(self._sum(queries, DEPTH, None), candidates)

    def _sum(self, queries: Queries, depth: int, allowed: np.ndarray | None) -> Ranking:
        weights = {name: weight for name, weight in self.facts["weights"].items() if weight}
        lists = [
            calibrated(self.parts[name].top_k(queries, depth, allowed), self._calibrations.get(name))
            for name in weights
        ]
        return weighted_sum(lists, list(weights.values()))


class Bag(Mixture[BagConfig]):
    def _fit(self, events: Events, context: Context) -> None:
        config = self.config
        for index in range(config.size):
            name, seed = f"seed-{index + 1}", context.seed + config.first_seed + index
            share = 1 / (config.size - index)
            with suppress(OutOfTime):
                member = context.fit(name, config.member, events, checks=context.checks, seed=seed, share=share)
                self.parts[name] = member
        if not self.parts:
            raise OutOfTime
        self.adopt(events.counts, dict.fromkeys(self.parts, 1.0))

    def settled(self) -> BagConfig:
        return self.config.model_copy(update={"member": self._first.settled(), "size": len(self.parts)})

    def members(self) -> dict[str, Model]:
        return {"alone": self._first} if self.config.size > 1 else {}

    @property
    def _first(self) -> Model:
        return next(iter(self.parts.values()))


class Blend(Mixture[BlendConfig]):
    def _fit(self, events: Events, context: Context) -> None:
        config, weights = self.config, self.config.weights
        for index, (name, member) in enumerate(config.active.items()):
            share = 1 / (len(config.active) - index)
            with suppress(OutOfTime):
                self.parts[name] = context.fit(name, member, events, checks=context.checks, share=share)
        if not any(weights is None or weights[name] for name in self.parts):
            raise OutOfTime
        self.facts["calibrations"] = config.calibrations or {}
        uncalibrated = [name for name, part in self.parts.items() if not part.probabilistic]
        if context.checks is not None and (weights is None or (uncalibrated and config.calibrations is None)):
            checks = sample(context.checks, MOST_CHECKS, context.seed)
            lists = {name: part.top_k(checks.queries, DEPTH) for name, part in self.parts.items()}
            if config.calibrations is None:
                self.facts["calibrations"] = {
                    name: calibration_of(lists[name], checks.targets) for name in uncalibrated
                }
            chances = [calibrated(ranking, self._calibrations.get(name)) for name, ranking in lists.items()]
            weights = weights or dict(zip(lists, learn_weights(chances, checks.targets, config.evenness), strict=True))
        assert weights, "a config without weights needs checks"
        self.adopt(events.counts, weights)

    def settled(self) -> BlendConfig:
        members = {name: part.settled() for name, part in self.parts.items()}
        return self.config.model_copy(
            update={"members": members, "weights": self.facts["weights"], "calibrations": self._calibrations}
        )

    def members(self) -> dict[str, Model]:
        return self.parts


def blend_of(
    parts: Mapping[str, Model], weights: Mapping[str, float], calibrations: dict[str, Calibration], counts: np.ndarray
) -> Blend:
    """A blend of models that are fitted already."""
    members: dict[str, ModelConfig | None] = {name: part.config for name, part in parts.items()}
    blend = Blend(BlendConfig(members=members, weights=dict(weights), calibrations=calibrations))
    blend.parts, blend.facts["calibrations"] = dict(parts), calibrations
    blend.key = fingerprint({}, blend.config.fingerprint(), *(part.key for part in parts.values()))
    blend.adopt(counts, weights)
    return blend


def mean_of(fold_models: Sequence[Model], folds: Sequence[Fold], counts: np.ndarray) -> Blend:
    parts = {f"fold-{index + 1}": model for index, model in enumerate(fold_models)}
    calibrations = {}
    answering = {(model.config.kind, model.facts.get("fallback")) for model in fold_models}
    if len(answering) > 1:  # unlike models answer, on unlike scales
        for (name, model), fold in zip(parts.items(), folds, strict=True):
            checks = sample(fold.held_out, MOST_CHECKS)
            calibrations[name] = calibration_of(model.top_k(checks.queries, DEPTH), checks.targets)
    return blend_of(parts, dict.fromkeys(parts, 1.0), calibrations, counts)
