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

from datamodules.errors import UsageError
from datamodules.events import Arrays, Events, Fold, HeldOut, fingerprint, save_arrays
from datamodules.options import Options, SplitName
from datamodules.splits import inner_fold, teaching_fold
from nextstop import __version__, plugins
from nextstop.monitor import Listener
from nextstop.processes import Team, Work
from zoo.config import ModelConfig
from zoo.contract import Model, build
from zoo.metrics import Metric
from zoo.store import Store

SEARCH_SHARE = 0.55
EVENTS_WORTH_COLLECTING = 300_000
"""With torch loaded, collecting garbage takes half a second."""


class Rules(Options):
    """A run's protocol, with nothing left on auto. All of it bears on what a stage learns."""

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

    def context(self, deadline: float = math.inf) -> "FitContext":
        return FitContext(self, self.rules.seed, deadline)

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
    ) -> Model:
        now = time.time()
        child = FitContext(
            self.job, self.seed if seed is None else seed, now + (self.deadline - now) * share, self.stage
        )
        if config.needs_checks and checks is None:
            inner = self.inner_fold(events)
            if self.job.rules.split == "folds":
                return child.fit(name, config, inner.visible, checks=inner.held_out)
            scout = child.fit(f"{name}/search", config, inner.visible, checks=inner.held_out, share=SEARCH_SHARE)
            return better_finished(child.fit(name, scout.settled(), events), scout)

        checks_count = [checks.fingerprint] if checks is not None and config.needs_checks else []
        key = child._key_of(config.fingerprint(), events.fingerprint, *checks_count)
        stage = f"{self.stage}/{name}".lstrip("/")
        self.job.used.setdefault(key, stage)
        shown = checks if config.needs_checks or self.job.watches else None
        child = replace(child, stage=stage, key=key, checks=shown)
        with self.job.lock(key):
            if (model := self.job.store.reuse(key)) is not None:
                return model
            if config.distributed and self.job.team.size > 1:
                self.job.team.run(child._work(config), events, shown, self.job.listener)
                model = self.job.store.load(key)
            else:
                model = child.fit_here(config, events)
                self.job.store.save(model)
            shutil.rmtree(child.scratch, ignore_errors=True)
            return model

    def fit_here(self, config: ModelConfig, events: Events) -> Model:
        if config.distributed and len(events) >= EVENTS_WORTH_COLLECTING:
            gc.collect()  # the last Trainer holds its data and optimiser in reference cycles
        started, model = time.time(), build(config)
        model.key = self.key
        model.fit(events, self)
        model.facts |= {**self.outcome, "seconds": round(time.time() - started, 2)}
        return model

    def remember(self, name: str, inputs: list[str], compute: Callable[[], Arrays]) -> Arrays:
        key, store = self._key_of(name, *inputs), self.job.store
        self.job.used.setdefault(key, f"{self.stage}/{name}")
        if store.fetch(key):
            return load_file(store.folder / key / "arrays.safetensors")
        arrays = compute()
        with store.writing(key) as folder:
            save_arrays(arrays, folder / "arrays.safetensors")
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

    def _key_of(self, *inputs: str) -> str:
        code = [__version__, *sorted(plugins.loaded.values())]
        return fingerprint({}, *inputs, str(self.seed), self.job.rules.model_dump_json(), *code)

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
            plugins=list(plugins.loaded),
        )


def progress_of(model: Model) -> float:
    """The share of its planned training that the least finished part of a model got before the deadline."""
    return min([model.facts.get("completed", 1.0), *map(progress_of, model.parts.values())])


def better_finished(refit: Model, earlier: Model) -> Model:
    """The refit, unless the time limit cut it so short that the model it was to replace is likely better."""
    # A search plans for far more epochs than it needs, so its share says little: it did all that its refit plans.
    reached = 1.0 if earlier.config.needs_checks and earlier.config.distributed else progress_of(earlier)
    return refit if progress_of(refit) >= 0.7 * reached else earlier
