"""The context that fits are handed. Caching, early stopping with its refit, devices and resuming are all here."""

import gc
import math
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors.numpy import load_file

from datamodules.errors import OutOfTime, UsageError
from datamodules.events import Arrays, Events, Fold, HeldOut, fingerprint, save_arrays
from datamodules.options import Options, SplitName
from datamodules.splits import inner_fold, teaching_fold
from nextstop import plugins
from nextstop.code_keys import code_key
from nextstop.monitor import Listener
from nextstop.processes import Team, Work
from zoo.config import ModelConfig
from zoo.contract import Model, build
from zoo.metrics import Metric
from zoo.store import Store

SEARCH_SHARE = 0.5
EVENTS_WORTH_COLLECTING = 300_000
"""With torch loaded, collecting garbage takes half a second."""


class Rules(Options):
    """A run's protocol, with nothing left on auto. All but the time limit bears on what a whole stage learns."""

    split: SplitName
    metric: Metric
    repeats: bool
    seed: int
    time_limit: float | None = None

    def as_settings(self) -> dict[str, Any]:
        repeats = "allow" if self.repeats else "exclude"
        return {"split": self.split, "metric": str(self.metric), "repeats": repeats, "seed": self.seed}


@dataclass(frozen=True)
class Job:
    """What all the fits of one command share."""

    folder: Path
    rules: Rules
    listener: Listener
    store: Store
    team: Team = field(default_factory=Team)
    watches: bool = False
    """Score the checks after each epoch even where the number of epochs is set, for a sweep to prune by."""
    used: dict[str, str] = field(default_factory=dict)
    """The key of every stage so far, with its name."""
    cut_short: dict[str, str] = field(default_factory=dict)
    """For each stage that the deadline cut short, the other key that it is kept under. No later job finds it there."""
    notices: list[str] = field(default_factory=list)
    """Where the fit fell short of its spec."""

    def context(self, deadline: float = math.inf) -> "FitContext":
        return FitContext(self, self.rules.seed, deadline)

    def discard(self, stage: str) -> None:
        """Deletes a stage's model and checkpoints. Its parts stay, for other stages to share."""
        for key in [key for key, name in self.used.items() if name == stage]:
            with self.lock(key):
                self.store.delete(key)
                shutil.rmtree(self.folder / "scratch" / key, ignore_errors=True)
            del self.used[key]

    def lock(self, key: str) -> FileLock:
        """A sweep's worker that wants a stage waits for another that is fitting it."""
        return FileLock(self.folder / "scratch" / f"{key}.lock")


@dataclass(frozen=True)
class FitContext:
    job: Job
    seed: int
    deadline: float
    stage: str = ""
    key: str = ""
    checks: HeldOut | None = None
    code: str = ""
    refit: bool = False
    """This fit finishes an epoch whatever the deadline."""
    shortfalls: list[str] = field(default_factory=list)
    """The stages within this fit that the deadline cut short or skipped."""
    outcome: dict[str, float] = field(default_factory=dict)
    """What this fit's Trainer has to add to the model's facts."""

    @property
    def metric(self) -> Metric:
        return self.job.rules.metric

    @property
    def repeats(self) -> bool:
        return self.job.rules.repeats

    @property
    def scratch(self) -> Path:
        return self.job.folder / "scratch" / self.key

    @property
    def checkpoint(self) -> Path | None:
        path = self.scratch / "last.ckpt"
        return path if path.exists() else None

    def inner_fold(self, events: Events, teaching: bool = False) -> Fold:
        fold = (teaching_fold if teaching else inner_fold)(events, self.job.rules.split, self.job.rules.seed)
        if not len(fold.held_out) or fold.visible.lengths.max(initial=0) < 2:
            raise UsageError(
                "Too little data to hold out an inner fold, on which epochs, weights or a ranker are chosen. "
                "Use a larger log, --split last, a single network with --epochs N, or --model transitions."
            )
        return fold

    def fit(
        self,
        name: str,
        config: ModelConfig,
        events: Events,
        *,
        checks: HeldOut | None = None,
        seed: int | None = None,
        share: float = 1.0,
        refit: bool = False,
    ) -> Model:
        now = time.time()
        deadline = now + (self.deadline - now) * share
        child = replace(self, seed=self.seed if seed is None else seed, deadline=deadline, refit=self.refit or refit)
        if config.needs_checks and checks is None:
            inner = self.inner_fold(events)
            if self.job.rules.split == "folds":
                return child.fit(name, config, inner.visible, checks=inner.held_out)
            scout = child.fit(f"{name}/search", config, inner.visible, checks=inner.held_out, share=SEARCH_SHARE)
            child = child.with_at_least((1 - SEARCH_SHARE) * (deadline - now))
            return child.fit(name, scout.settled(), events, refit=True)

        checks_count = [checks.fingerprint] if checks is not None and config.needs_checks else []
        child = replace(
            child, stage=f"{self.stage}/{name}".lstrip("/"), code=code_key(config), shortfalls=[], outcome={}
        )
        key = child._key_of(config.fingerprint(), events.fingerprint, *checks_count)
        child = replace(child, key=key, checks=checks if config.needs_checks or self.job.watches else None)
        try:
            with self.job.lock(key):
                model = child._finished_before() or child._fit_anew(config, events)
        except OutOfTime:
            self.shortfalls.append(child.stage)
            if config.distributed:
                self.give_notice(f"The time limit left {child.stage} no room for one epoch, so it was skipped.")
            raise
        if model.key != key:
            self.job.cut_short[key] = model.key
            self.shortfalls.append(child.stage)
        self.job.used.setdefault(model.key, child.stage)
        return model

    def with_at_least(self, seconds: float) -> "FitContext":
        """For a refit. It keeps the time that was planned for it, or it would be worse than what was validated."""
        return replace(self, deadline=max(self.deadline, time.time() + seconds))

    def fit_here(self, config: ModelConfig, events: Events) -> Model:
        if config.distributed and len(events) >= EVENTS_WORTH_COLLECTING:
            gc.collect()  # the last Trainer holds its data and optimiser in reference cycles
        started, model = time.time(), build(config)
        model.fit(events, self)
        model.facts |= {**self.outcome, "seconds": round(time.time() - started, 2)}
        whole = model.facts.get("completed", 1) >= 1 and not self.shortfalls
        model.key = self.key if whole else self._cut_short(self.key)
        return model

    def remember(self, name: str, inputs: list[str], compute: Callable[[], tuple[Arrays, bool]]) -> Arrays:
        key, store, stage = self._key_of(name, *inputs), self.job.store, f"{self.stage}/{name}"
        if store.fetch(key):
            self._announce_reuse(key, stage)
            self.job.used.setdefault(key, stage)
            return load_file(store.folder / key / "arrays.safetensors")
        arrays, whole = compute()
        if whole:
            self.job.used.setdefault(key, stage)
            with store.writing(key) as folder:
                save_arrays(arrays, folder / "arrays.safetensors")
        else:
            self.shortfalls.append(stage)
        return arrays

    def trainer(self, **options: Any) -> Any:
        from nextstop.training import make_trainer

        return make_trainer(self, **options)

    def report(self, step: int, values: Mapping[str, float]) -> None:
        self.job.listener.report(self.stage, step, values)

    def progress(self, done: int, total: int) -> None:
        self.job.listener.progress(self.stage, done, total)

    def say(self, message: str) -> None:
        self.job.listener.say(message)

    def give_notice(self, message: str) -> None:
        """Says it now, and again beside the scores and in the report."""
        self.job.notices.append(message)
        self.say(message)

    def _finished_before(self) -> Model | None:
        key = self.job.cut_short.get(self.key, self.key)
        if not self.job.store.fetch(key):
            return None
        model = self.job.store.load(key)
        self._announce_reuse(key, self.stage)
        return model

    def _announce_reuse(self, key: str, stage: str) -> None:
        if key not in self.job.used:
            self.say(f"Reusing {stage}: an earlier fit finished it with the same code, settings and events.")

    def _fit_anew(self, config: ModelConfig, events: Events) -> Model:
        store = self.job.store
        self.job.used.setdefault(self.key, self.stage)
        if config.distributed and not self.refit and time.time() > self.deadline:
            raise OutOfTime
        if config.distributed and self.job.team.size > 1:
            self.job.team.run(self._work(config), events, self.checks, self.job.listener)
            model = store.load(self.key if self.key in store else self._cut_short(self.key))
        else:
            model = self.fit_here(config, events)
            store.save(model)
        shutil.rmtree(self.scratch, ignore_errors=True)
        return model

    def _key_of(self, *inputs: str) -> str:
        rules = self.job.rules.model_dump_json(exclude={"time_limit"})
        return fingerprint({}, *inputs, str(self.seed), rules, self.code)

    def _cut_short(self, key: str) -> str:
        return fingerprint({}, key, str(self.deadline))

    def _work(self, config: ModelConfig) -> Work:
        return Work(
            config=config,
            rules=self.job.rules.model_dump(),
            folder=self.job.folder.resolve(),
            scratch=self.scratch.resolve(),
            stage=self.stage,
            key=self.key,
            seed=self.seed,
            deadline=self.deadline if math.isfinite(self.deadline) else None,
            refit=self.refit,
            plugins=list(plugins.loaded),
        )
