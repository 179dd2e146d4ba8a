"""The context that fits are handed. Caching, early stopping with its refit, devices and resuming are all here."""

import gc
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file

from datamodules.errors import OutOfTime
from datamodules.events import Arrays, Events
from datamodules.utils.arrays import save_arrays
from datamodules.utils.hashing import fingerprint
from datamodules.validation.folds import Fold, HeldOut
from datamodules.validation.metrics import Metric
from nextstop.engine.code_keys import code_key
from nextstop.engine.job import Job
from nextstop.parallel.launch import FitTask
from nextstop.plugins import loaded_plugins
from zoo.budget import Budget, Shares
from zoo.config import ModelConfig
from zoo.contract import Model, build

if TYPE_CHECKING:
    from pytorch_lightning import LightningDataModule, LightningModule

EVENTS_WORTH_COLLECTING = 300_000
"""Smaller fits skip the garbage collection, which takes half a second with torch loaded."""


class Start(NamedTuple):
    """What an update starts from: a model, and the mask of the events that it has not seen."""

    earlier: Model
    is_new: np.ndarray


@dataclass(frozen=True)
class FitContext:
    """The `zoo.contract.Context` of one stage. That protocol documents the methods."""

    job: Job
    seed: int
    budget: Budget
    stage: str = ""
    """Its name, such as `validation/sasrec (final)`."""
    key: str = ""
    """A fingerprint of all that the stage's model depends on."""
    code: str = ""
    """The fingerprint of the code, which is part of `key`."""
    validation: HeldOut | None = None
    refit: bool = False
    """Whether this fit must finish an epoch, or a shard of a large log, even past the deadline."""
    start: Start | None = None
    """Set if the stage is an update."""
    shortfalls: list[str] = field(default_factory=list)
    """The stages within this fit that the deadline cut short or skipped."""

    @classmethod
    def of(cls, job: Job, budget: Budget = Budget()) -> "FitContext":  # noqa: B008
        """The outermost context of a command."""
        return cls(job, job.protocol.seed, budget)

    @property
    def metric(self) -> Metric:
        return self.job.protocol.metric

    @property
    def repeats(self) -> bool:
        return self.job.protocol.repeats

    def ranker_fold(self, events: Events, n_wanted: int = 0) -> Fold:
        return self.job.protocol.ranker_fold(events, n_wanted)

    def fit(
        self,
        name: str,
        config: ModelConfig,
        events: Events,
        *,
        validation: HeldOut | None = None,
        seed: int | None = None,
        budget: Budget | None = None,
        refit: bool = False,
    ) -> Model:
        seed = self.seed if seed is None else seed
        caller = replace(self, seed=seed, budget=budget or self.budget, refit=self.refit or refit)
        if config.needs_validation and validation is None:
            return caller._search_and_refit(name, config, events)

        return self._run(caller._child(name, config, events, validation), config, events)

    def update(
        self, name: str, earlier: Model, events: Events, is_new: np.ndarray, budget: Budget | None = None
    ) -> Model:
        caller = replace(self, budget=budget or self.budget, refit=True)
        child = caller._child(name, earlier.config, events, None, Start(earlier, is_new))
        return self._run(child, earlier.config, events)

    def _run(self, child: "FitContext", config: ModelConfig, events: Events) -> Model:
        """The model of a stage within this one."""
        try:
            with self.job.lock(child.key):
                model = child._load_finished() or child._fit_and_save(config, events)
        except OutOfTime:
            self.shortfalls.append(child.stage)
            if config.distributed:
                self.job.give_notice(f"The time limit left {child.stage} no room for one epoch, so it was skipped.")
            raise
        if model.key != child.key:
            self.job.cut_short[child.key] = model.key
            self.shortfalls.append(child.stage)
        self.job.used.setdefault(model.key, child.stage)
        return model

    def fit_here(self, config: ModelConfig, events: Events) -> Model:
        """Fits this stage's own model in this process."""
        if config.distributed and len(events) >= EVENTS_WORTH_COLLECTING:
            gc.collect()  # the last Trainer holds its data and optimiser in reference cycles
        started = time.time()
        model = build(config)
        if self.start:
            model.update(self.start.earlier, events, self.start.is_new, self)
        else:
            model.fit(events, self)
        model.state.seconds = round(time.time() - started, 2)
        is_complete = model.state.completed >= 1 and not self.shortfalls
        model.key = self.key if is_complete else self._cut_short_key
        return model

    def remember(
        self, name: str, inputs: list[str], compute: Callable[[], tuple[Arrays, bool]], keep: bool = True
    ) -> Arrays:
        key = self._key_of(name, *inputs)
        stage = f"{self.stage}/{name}"
        store = self.job.store
        if not keep:
            self.job.passing.add(key)
        if store.fetch(key):
            self._announce_reuse(key, stage)
            self.job.used.setdefault(key, stage)
            return load_file(store.folder / key / "arrays.safetensors")
        arrays, is_complete = compute()
        if is_complete:
            self.job.used.setdefault(key, stage)
            with store.writing(key) as folder:
                save_arrays(arrays, folder / "arrays.safetensors")
        else:
            self.shortfalls.append(stage)
        return arrays

    def train(self, module: "LightningModule", data: "LightningDataModule", **options: Any) -> float:
        from nextstop.engine.trainer import TrainingRun, train  # imported late: it loads torch

        run = TrainingRun(
            stage=self.stage,
            seed=self.seed,
            budget=self.budget,
            must_finish_an_epoch=self.refit,
            scratch=self.job.scratch(self.key),
            rank=self.job.workers.rank,
            listener=self.job.listener,
        )
        return train(module, data, run, **options)

    def report(self, step: int, values: Mapping[str, float]) -> None:
        self.job.listener.report(self.stage, step, values)

    def progress(self, done: int, total: int) -> None:
        self.job.listener.progress(self.stage, done, total)

    def say(self, message: str) -> None:
        self.job.listener.say(message)

    def _search_and_refit(self, name: str, config: ModelConfig, events: Events) -> Model:
        """Makes the config's open choices, such as the epochs, on an inner fold, then refits on all the events."""
        refit_seconds = (1 - Shares.SEARCH) * self.budget.seconds
        inner = self.job.protocol.inner_fold(events)
        if self.job.protocol.split == "folds":  # its inner fold holds out too little to be worth a refit
            return self.fit(name, config, inner.visible, validation=inner.held_out)
        budget = self.budget.part(Shares.SEARCH)
        search = self.fit(f"{name}/search", config, inner.visible, validation=inner.held_out, budget=budget)
        return self.fit(name, search.refit_config(), events, budget=self.budget.at_least(refit_seconds), refit=True)

    def _child(
        self, name: str, config: ModelConfig, events: Events, validation: HeldOut | None, start: Start | None = None
    ) -> "FitContext":
        """The context of the stage that fits this config on these events, or updates a model of it."""
        inputs = [config.fingerprint(), events.fingerprint]
        if start:
            inputs.append(fingerprint({"is_new": start.is_new}, start.earlier.key))
        if validation is not None and config.needs_validation:
            inputs.append(validation.fingerprint)
        elif not self.job.scores_every_epoch:
            validation = None
        stage = f"{self.stage}/{name}".lstrip("/")
        child = replace(self, stage=stage, code=code_key(config), validation=validation, start=start, shortfalls=[])
        return replace(child, key=child._key_of(*inputs))

    def _load_finished(self) -> Model | None:
        """This stage's model, if an earlier fit stored it."""
        key = self.job.cut_short.get(self.key, self.key)
        if not self.job.store.fetch(key):
            return None
        model = self.job.store.load(key)
        self._announce_reuse(key, self.stage)
        return model

    def _announce_reuse(self, key: str, stage: str) -> None:
        if key not in self.job.used:
            self.say(f"Reusing {stage}: an earlier fit finished it with the same code, settings and events.")

    def _fit_and_save(self, config: ModelConfig, events: Events) -> Model:
        """Fits this stage's model, in worker processes if it is a network and there are several devices."""
        job = self.job
        job.used.setdefault(self.key, self.stage)
        if config.distributed and not self.refit and self.budget.is_spent:
            raise OutOfTime
        if config.distributed and job.workers.size > 1:
            if self.start:
                job.store.save(self.start.earlier)
            is_new = self.start.is_new if self.start else None
            job.workers.run(self._task(config), events, self.validation, is_new, job.listener)
            model = job.store.load(self.key if self.key in job.store else self._cut_short_key)
        else:
            model = self.fit_here(config, events)
            job.store.save(model)
        shutil.rmtree(job.scratch(self.key), ignore_errors=True)
        return model

    def _key_of(self, *inputs: str) -> str:
        return fingerprint({}, *inputs, str(self.seed), self.job.protocol.model_dump_json(), self.code)

    @property
    def _cut_short_key(self) -> str:
        """The key of an incomplete model. It includes the deadline, so that no later command finds it."""
        return fingerprint({}, self.key, str(self.budget.deadline))

    def _task(self, config: ModelConfig) -> FitTask:
        return FitTask(
            config=config,
            protocol=self.job.protocol,
            folder=self.job.folder.resolve(),
            scratch=self.job.scratch(self.key).resolve(),
            stage=self.stage,
            key=self.key,
            seed=self.seed,
            budget=self.budget,
            refit=self.refit,
            earlier=self.start.earlier.key if self.start else None,
            plugins=list(loaded_plugins),
        )
