"""`blend`: one run out of several finished ones."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.utils.hashing import hash64, keys_of
from datamodules.utils.ragged import Ragged
from datamodules.validation.metrics import DEPTH, Metric
from nextstop import __version__
from nextstop.engine.leaderboard import Leaderboard, distinct_names
from nextstop.runs.folder import check_outside, writing
from nextstop.runs.record import FORMAT, Record, facts_of, write_run
from nextstop.runs.run import Run, load
from nextstop.specs import Spec, dump_spec, load_spec
from ranking.blends.config import BlendConfig
from ranking.blends.models import blend_of
from ranking.blends.weights import Calibration, calibrated, learn_mix, weighted_sum
from zoo.contract import Model
from zoo.store import Store
from zoo.topk import Catalogue, Ranking

N_FOLDS = 5
"""The held-out queries are cross-validated in this many folds."""

Learner = Callable[[np.ndarray], tuple[dict[str, float], dict[str, Calibration]]]
"""Learns each member's weight and calibration from the given rows of the held-out queries."""


def blend(
    runs: Sequence[str | Path | Run], out: str | Path, weights: Sequence[float] | None = None, overwrite: bool = False
) -> Run:
    """Blends runs with fixed weights, or with weights learned on their held-out scores.

    Each held-out query is scored with weights and calibrations that were learned on the other queries.
    """
    started = time.time()
    opened = [run if isinstance(run, Run) else load(run) for run in runs]
    _check_arguments(opened, weights)
    _check_compatible(opened)
    check_outside(Path(out), [run.path for run in opened])
    first = opened[0]
    names = distinct_names([run.path.resolve().name for run in opened])
    members = dict(zip(names, opened, strict=True))
    specs = {name: load_spec(run.path / "config.yaml") for name, run in members.items()}
    config = BlendConfig(
        members={name: spec.config for name, spec in specs.items()},
        weights=dict(zip(members, weights, strict=True)) if weights else None,
    )
    model, leaderboard = _fit_and_score(members, config)
    spec = dump_spec(config, _run_section(first, list(specs.values())))
    with writing(Path(out), overwrite=overwrite) as folder:
        Store(folder / "stages").save(model)
        metrics = leaderboard.finish(folder) | _description(opened, model, started)
        _keeper_of_log(opened).copy_log(folder)
        write_run(folder, _record(opened, config, model), spec, metrics, first.items)
    return Run(Path(out))


def _fit_and_score(members: dict[str, Run], config: BlendConfig) -> tuple[Model, Leaderboard]:
    """The blend as learned on all held-out queries, and a leaderboard with its cross-validated scores."""
    first = next(iter(members.values()))
    n_items = len(first.vocabulary)
    queries = _held_out_queries(first)
    rankings = {name: run.held_out()[1] for name, run in members.items()}
    uncalibrated = [name for name, run in members.items() if not run.model.probabilistic]
    learn = partial(
        learn_mix, rankings, Ragged.from_column(queries["target"]), to_calibrate=uncalibrated, config=config
    )
    shuffled_rows = np.argsort(hash64(keys_of(queries["sequence_id"])))

    leaderboard = Leaderboard("blend", Metric.parse(first.metrics["metric"]), n_items, first.metrics["split"])
    leaderboard.queries.append(queries)
    leaderboard.add("blend", "model", _cross_validated(rankings, shuffled_rows, learn, n_items))
    for name, ranking in rankings.items():
        leaderboard.add("blend (member)" if name == "blend" else name, "member", ranking)

    models = {name: run.model for name, run in members.items()}
    weights, calibrations = learn(shuffled_rows)
    return blend_of(models, weights, calibrations, first.model.catalogue.counts), leaderboard


def _held_out_queries(run: Run) -> pd.DataFrame:
    """The run's table of held-out queries, without the ranks that its own models gave the targets."""
    queries, _ = run.held_out()
    return queries.loc[:, ~queries.columns.str.startswith("rank:")]


def _cross_validated(rankings: dict[str, Ranking], shuffled_rows: np.ndarray, learn: Learner, n_items: int) -> Ranking:
    """The blend's top lists, where each fold of the queries is blended with weights learned on the other folds."""
    # The stored lists are filtered already, and ties must not be broken by counts that include the targets.
    neutral = Catalogue(np.ones(n_items, int), np.ones(n_items, bool), repeats=True)
    blended = Ranking.empty(len(shuffled_rows), DEPTH)
    for fold in range(N_FOLDS):
        in_fold = slice(fold, None, N_FOLDS)
        rows = shuffled_rows[in_fold]
        weights, calibrations = learn(np.delete(shuffled_rows, in_fold))
        lists = [calibrated(ranking.take(rows), calibrations.get(name)) for name, ranking in rankings.items()]
        shares = np.array(list(weights.values())) / sum(weights.values())
        summed = weighted_sum(lists, shares)
        no_histories = Events.from_lists([[]] * len(rows), n_items)
        blended.items[rows], blended.scores[rows] = neutral.best(no_histories, summed.items, summed.scores, DEPTH)
    return blended


def _keeper_of_log(runs: list[Run]) -> Run:
    """The run whose log the blend takes: the first, unless it has none and another read the same times and users."""
    first = runs[0].record
    reading = (first.events.clock, first.options.user)
    read_alike = [run for run in runs if (run.record.events.clock, run.record.options.user) == reading]
    return next((run for run in read_alike if run.keeps_log), runs[0])


def _run_section(first: Run, specs: list[Spec]) -> dict[str, Any]:
    """The `run` section of the first run's spec. It asks for an item table if any member had one."""
    section = yaml.safe_load((first.path / "config.yaml").read_bytes())["run"]
    if any(spec.had_items for spec in specs):
        section["items"] = True
    return section


def _description(runs: list[Run], model: Model, started: float) -> dict[str, Any]:
    """The part of `metrics.json` other than the scores."""
    labels = [run.metrics["label"] for run in runs]
    keys = ("data", "split", "metric", "repeats", "seed", "goal", "several_targets", "cut", "at_cut")
    shared = {key: runs[0].metrics[key] for key in keys if key in runs[0].metrics}
    if any(run.metrics.get("live") for run in runs):
        shared["live"] = True
    return shared | {
        "model": "blend",
        "label": "contest" if "contest" in labels else labels[0],
        "facts": facts_of(model),
        "seconds": {"total": time.time() - started},
    }


def _record(runs: list[Run], config: BlendConfig, model: Model) -> Record:
    """The blend's record: that of the first run, with the side columns of all the runs."""
    first = runs[0].record
    columns = {name: column for run in runs for name, column in run.record.events.columns.items()}
    changes = {
        "format": FORMAT,
        "version": __version__,
        "item_type": next((run.record.item_type for run in runs if run.record.item_type), None),
        "name": "blend",
        "model": model.key,
        "needs": sorted(model.needs()),
        "stages": {"blend": model.key},
        "columns": config.columns(),
        "arrays": {name: form for run in runs for name, form in run.record.arrays.items()},
        "events": first.events.model_copy(update={"columns": columns}),
    }
    return first.model_copy(update=changes)


def _check_arguments(runs: list[Run], weights: Sequence[float] | None) -> None:
    if len(runs) < 2:
        raise UsageError("A blend needs at least two runs.")
    if not weights:
        return
    in_range = all(0 <= weight < np.inf for weight in weights)
    if len(weights) != len(runs) or not in_range or not any(weights):
        raise UsageError(f"--weights needs {len(runs)} numbers, one for each run: none negative, and not all 0.")


def _check_compatible(runs: list[Run]) -> None:
    """The runs must have been scored alike on the same held-out queries, and on enough of them."""
    first = runs[0]
    if len(_held_out_queries(first)) < 2 * N_FOLDS:
        raise UsageError(f"Too little data: a blend needs at least {2 * N_FOLDS} held-out queries.")
    for run in runs[1:]:
        difference = _difference(first, run)
        if difference:
            raise UsageError(f"{first.path} and {run.path} {difference}, so they cannot be blended.")


def _difference(first: Run, other: Run) -> str | None:
    if other.record.events.goal != first.record.events.goal:
        return "predict different things (see --predict and --target)"
    if other.record.data != first.record.data:
        return "were fitted on different data"
    if other.record.folds != first.record.folds:
        return "have different folds (see --split, --cut, --seed and --time-limit)"
    if _marking_columns(other) != _marking_columns(first):
        return "differ in --type or --weight"
    if other.metrics["repeats"] != first.metrics["repeats"]:
        return "differ in --repeats"
    return None


def _marking_columns(run: Run) -> tuple[str | None, str | None]:
    """The columns of the types and the weights. `--type none` is the same as having no such column."""
    options = run.record.options
    return options.type if run.record.events.types else None, options.weight
