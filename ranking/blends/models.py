"""Models made of models: the weighted blend, and the bag of seeds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

import numpy as np
from pydantic import Field

from datamodules.errors import OutOfTime
from datamodules.events import Events, Queries
from datamodules.utils.hashing import fingerprint
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import DEPTH, MAX_VALIDATION_QUERIES
from datamodules.validation.samples import sample
from ranking.blends.config import BagConfig, BlendConfig
from ranking.blends.weights import Calibration, calibrated, calibration_of, learn_mix, look_up, weighted_sum
from zoo.config import ModelConfig
from zoo.contract import Context, Model, State
from zoo.topk import Catalogue, Ranking


class MixtureState(State):
    """How the parts are mixed, by their names."""

    weights: dict[str, float] = Field(default_factory=dict)
    """They add up to 1."""
    calibrations: dict[str, Calibration] = Field(default_factory=dict)


class Mixture[Config: ModelConfig](Model[Config]):
    """Base of bags and blends: a weighted sum of the scores in each part's top 200, or its top k if k is more."""

    reads_unseen = True  # each part decides for itself
    state_type = MixtureState
    state: MixtureState

    @property
    def probabilistic(self) -> bool:  # type: ignore[override]
        return all(part.probabilistic or name in self.state.calibrations for name, part in self.parts.items())

    @property
    def reads_live(self) -> bool:  # type: ignore[override]
        return any(part.reads_live for part in self.parts.values())

    def mix(self, counts: np.ndarray, weights: Mapping[str, float]) -> None:
        """Sets the normalised weights and the joint catalogue. Call it once the parts are in place."""
        total = sum(weights[name] for name in self.parts)
        self.state.weights = {name: float(weights[name] / total) for name in self.parts}
        catalogues = [part.catalogue for part in self.parts.values()]
        offered = np.logical_or.reduce([catalogue.offered for catalogue in catalogues])
        self.catalogue = Catalogue(counts, offered, catalogues[0].repeats)

    def update(self, earlier: Self, events: Events, is_new: np.ndarray, context: Context) -> None:
        """Updates each part, and keeps the weights."""
        for name, budget in context.budget.for_models({name: part.config for name, part in earlier.parts.items()}):
            self.parts[name] = context.update(name, earlier.parts[name], events, is_new, budget)
        self.state.calibrations = earlier.state.calibrations
        self.mix(events.counts, earlier.state.weights)

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        allowed = None if catalogue is self.catalogue else catalogue.offered
        items, scores = self._sum(queries, max(k, DEPTH), allowed)
        return catalogue.best(queries.history, items, scores, k)

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        return look_up(self._sum(queries, DEPTH, None), candidates)

    def _sum(self, queries: Queries, depth: int, allowed: np.ndarray | None) -> Ranking:
        weights = {name: weight for name, weight in self.state.weights.items() if weight}
        lists = []
        for name in weights:
            ranking = self.parts[name].top_k(queries, depth, allowed)
            lists.append(calibrated(ranking, self.state.calibrations.get(name)))
        return weighted_sum(lists, list(weights.values()))


class Bag(Mixture[BagConfig]):
    """The mean of one model fitted with several seeds."""

    def _fit(self, events: Events, context: Context) -> None:
        config = self.config
        equal_costs = dict.fromkeys(range(config.size), 1)
        for index, budget in context.budget.in_turn(equal_costs):
            name = f"seed-{index + 1}"
            seed = context.seed + config.first_seed + index
            with suppress(OutOfTime):
                self.parts[name] = context.fit(
                    name, config.member, events, validation=context.validation, seed=seed, budget=budget
                )
        if not self.parts:
            raise OutOfTime
        self.mix(events.counts, dict.fromkeys(self.parts, 1.0))

    def refit_config(self) -> BagConfig:
        return self.config.model_copy(update={"member": self._first.refit_config(), "size": len(self.parts)})

    def members(self) -> dict[str, Model]:
        return {"alone": self._first} if self.config.size > 1 else {}

    @property
    def _first(self) -> Model:
        return next(iter(self.parts.values()))


class Blend(Mixture[BlendConfig]):
    """Different models, under weights that the spec gives or that are learned on validation queries."""

    def _fit(self, events: Events, context: Context) -> None:
        config = self.config
        for name, budget in context.budget.for_models(config.active):
            with suppress(OutOfTime):
                member = config.active[name]
                self.parts[name] = context.fit(name, member, events, validation=context.validation, budget=budget)
        if not any(config.weights is None or config.weights[name] for name in self.parts):
            raise OutOfTime

        weights, calibrations = self._weights_and_calibrations(context)
        self.state.calibrations = calibrations
        self.mix(events.counts, weights)

    def _weights_and_calibrations(self, context: Context) -> tuple[Mapping[str, float], dict[str, Calibration]]:
        """Those of the spec. What it leaves open is learned on validation queries."""
        config = self.config
        uncalibrated = [name for name, part in self.parts.items() if not part.probabilistic]
        to_calibrate = uncalibrated if config.calibrations is None else []
        if config.weights is not None and not to_calibrate:
            return config.weights, config.calibrations or {}
        assert context.validation is not None
        held_out = sample(context.validation, MAX_VALIDATION_QUERIES, context.seed)
        lists = {name: part.top_k(held_out.queries, DEPTH) for name, part in self.parts.items()}
        rows = np.arange(len(held_out))
        return learn_mix(lists, held_out.targets, rows, to_calibrate, config)

    def refit_config(self) -> BlendConfig:
        members = {name: part.refit_config() for name, part in self.parts.items()}
        learned = {"members": members, "weights": self.state.weights, "calibrations": self.state.calibrations}
        return self.config.model_copy(update=learned)

    def members(self) -> dict[str, Model]:
        return self.parts


def blend_of(
    parts: Mapping[str, Model], weights: Mapping[str, float], calibrations: dict[str, Calibration], counts: np.ndarray
) -> Blend:
    """A blend of models that are fitted already."""
    members: dict[str, ModelConfig | None] = {name: part.config for name, part in parts.items()}
    blend = Blend(BlendConfig(members=members, weights=dict(weights), calibrations=calibrations))
    blend.parts = dict(parts)
    blend.state.calibrations = calibrations
    blend.key = fingerprint({}, blend.config.fingerprint(), *(part.key for part in parts.values()))
    blend.mix(counts, weights)
    return blend


def mean_of(fold_models: Sequence[Model], folds: Sequence[Fold], counts: np.ndarray) -> Blend:
    """The mean of the folds' models, which is what `--split folds` saves."""
    parts = {f"fold-{index + 1}": model for index, model in enumerate(fold_models)}
    calibrations = {}
    answering_kinds = {(model.config.kind, model.state.fallback) for model in fold_models}
    if len(answering_kinds) > 1:  # different kinds of model score on different scales
        for (name, model), fold in zip(parts.items(), folds, strict=True):
            held_out = sample(fold.held_out, MAX_VALIDATION_QUERIES)
            calibrations[name] = calibration_of(model.top_k(held_out.queries, DEPTH), held_out.targets)
    return blend_of(parts, dict.fromkeys(parts, 1.0), calibrations, counts)
