"""One worker's share of a study: TPE with pruning, up to a total number of trials, whoever runs them."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import optuna
import pandas as pd
from optuna.trial import FrozenTrial, TrialState

from datamodules.errors import UsageError
from sweeps.liveness import heartbeat, is_alive, record_owner
from sweeps.space import Space
from sweeps.storage import Storage
from zoo.budget import Budget

KEPT_PERCENTILE = 25

Report = Callable[[int, float], None]
"""Takes an epoch and its score. It raises `optuna.TrialPruned` to prune the trial."""
Objective = Callable[[int, Mapping[str, Any], Report], float]
"""Takes a trial's number, its option values and a `Report`, and returns the trial's score."""


class TrialFailed(Exception):
    """Raised by an objective to end one trial, and not the study."""


class TrialCutShort(Exception):
    """Raised by an objective whose deadline came first. The trial does not count, so a later command replaces it."""


class Study:
    """An Optuna study that several workers share, and that a later command can resume."""

    def __init__(self, storage: Storage, name: str, identity: Mapping[str, str], prune: bool = True) -> None:
        """`identity` holds fingerprints of what must stay the same for trials to be comparable."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        pruner = optuna.pruners.PercentilePruner(KEPT_PERCENTILE, n_startup_trials=2, n_warmup_steps=3)
        self.storage = storage
        with storage.locked():
            self.study = optuna.create_study(
                storage=storage.backend,
                study_name=name,
                direction="maximize",
                pruner=pruner if prune else optuna.pruners.NopPruner(),
                load_if_exists=True,
            )
            if "identity" not in self.study.user_attrs:
                self.study.set_user_attr("identity", dict(identity))
        original = self.study.user_attrs["identity"]
        changed = [part for part in original if identity.get(part) != original[part]]
        if changed:
            raise UsageError(f"The study {name!r} was begun with another {' and '.join(changed)}. Use a new --out.")

    @property
    def trials(self) -> list[FrozenTrial]:
        """The trials that count: all but those whose worker was stopped."""
        return [trial for trial in self.study.get_trials(deepcopy=False) if "interrupted" not in trial.user_attrs]

    @property
    def is_idle(self) -> bool:
        """Whether no worker is running a trial."""
        return all(trial.state != TrialState.RUNNING for trial in self.trials)

    def work(
        self, objective: Objective, space: Space, defaults: Mapping[str, Any], total: int, seed: int, budget: Budget
    ) -> Iterator[FrozenTrial]:
        """Runs trials and yields each, until the study has `total` finished ones or the time is up."""
        while not budget.is_spent:
            with self.storage.locked():
                self._interrupt_abandoned_trials()
                states = [trial.state for trial in self.trials if trial.state != TrialState.WAITING]
                trial = self._ask(space, defaults, seed) if len(states) < total else None
            if trial:
                try:
                    yield self._run(trial, objective)
                except TrialCutShort:
                    return
            elif TrialState.RUNNING in states:
                time.sleep(0.2)  # if that trial's worker dies, this one replaces the trial
            else:
                return

    def best(self) -> FrozenTrial:
        """The complete trial with the highest score."""
        complete = [trial for trial in self.trials if trial.state == TrialState.COMPLETE]
        if not complete:
            reasons = [trial.user_attrs["failure"] for trial in self.trials if "failure" in trial.user_attrs]
            advice = f"The first failure: {reasons[0]}" if reasons else "Allow more time."
            raise UsageError(f"No trial finished. {advice}")
        return max(complete, key=lambda trial: trial.value or 0.0)

    def table(self) -> pd.DataFrame:
        """A row for each trial, as in `trials.csv`."""
        rows = [
            {
                "trial": trial.number,
                "state": trial.state.name.lower(),
                "score": trial.value,
                "epochs": len(trial.intermediate_values),
                "seconds": trial.duration.total_seconds() if trial.duration else None,
                **trial.params,
                "failure": trial.user_attrs.get("failure"),
            }
            for trial in self.trials
        ]
        return pd.DataFrame(rows)

    def importances(self) -> dict[str, float]:
        """How much each option mattered. Pruned trials count with their last score, as often few others are left."""
        scored = [trial for trial in self.trials if trial.value is not None]
        if len({trial.value for trial in scored}) < 2:
            return {}
        copy = optuna.create_study(direction="maximize")
        copy.add_trials(
            optuna.create_trial(params=trial.params, distributions=trial.distributions, value=trial.value)
            for trial in scored
        )
        with warnings.catch_warnings(action="ignore"):
            return {key: float(share) for key, share in optuna.importance.get_param_importances(copy).items()}

    def _ask(self, space: Space, defaults: Mapping[str, Any], seed: int) -> optuna.Trial:
        """Starts the next trial. The first one tries the spec's own values."""
        # Seeded by the trial's number: a sampler with a fixed seed would replay its first draws on every resume.
        number = len(self.study.get_trials(deepcopy=False))
        self.study.sampler = optuna.samplers.TPESampler(seed=hash((seed, number)) % 2**32)
        default_trials = [trial for trial in self.trials if "defaults" in trial.user_attrs]
        if not default_trials:
            self.study.enqueue_trial(dict(defaults), {"defaults": True})
        is_first = all(trial.state == TrialState.WAITING for trial in default_trials)
        keys = defaults if is_first else space
        trial = self.study.ask({key: space[key] for key in keys})
        record_owner(trial)
        return trial

    def _run(self, trial: optuna.Trial, objective: Objective) -> FrozenTrial:
        def report(epoch: int, score: float) -> None:
            trial.report(score, epoch)
            if "defaults" not in trial.user_attrs and trial.should_prune():
                raise optuna.TrialPruned

        score = None
        state = TrialState.COMPLETE
        try:
            with heartbeat(trial):
                score = objective(trial.number, trial.params, report)
        except optuna.TrialPruned:
            state = TrialState.PRUNED
        except TrialFailed as failure:
            trial.set_user_attr("failure", str(failure))
            state = TrialState.FAIL
        except BaseException:
            self._interrupt(trial.number)
            raise
        return self.study.tell(trial, score, state, skip_if_finished=True)

    def _interrupt_abandoned_trials(self) -> None:
        for trial in self.trials:
            if trial.state == TrialState.RUNNING and not is_alive(trial):
                self._interrupt(trial.number)

    def _interrupt(self, number: int) -> None:
        """Fails an unfinished trial, and flags it so that it does not count towards the total."""
        backend = self.storage.backend
        study_id = backend.get_study_id_from_name(self.study.study_name)
        trial_id = backend.get_trial_id_from_study_id_trial_number(study_id, number)
        if not backend.get_trial(trial_id).state.is_finished():
            backend.set_trial_user_attr(trial_id, "interrupted", True)
            backend.set_trial_state_values(trial_id, TrialState.FAIL)
