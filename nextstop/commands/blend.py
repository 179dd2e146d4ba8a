"""`blend`: one run out of several finished ones."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.utils.hashing import hash64, keys_of
from datamodules.validation.metrics import DEPTH, Metric
from nextstop.engine.leaderboard import Leaderboard
from nextstop.runs import folder as run_folder
from nextstop.runs.record import Record, facts_of, write_run
from nextstop.runs.run import Run, load
from nextstop.specs import dump_spec, load_spec
from ranking.blends.config import BlendConfig
from ranking.blends.models import blend_of
from ranking.blends.weights import Calibration, calibrated, learn_mix, weighted_sum
from zoo.contract import Model
from zoo.store import Store
from zoo.topk import Catalogue, Ranking

PARTS = 5

Learner = Callable[[np.ndarray], tuple[dict[str, float], dict[str, Calibration]]]
"""From rows of the held-out queries to weights and calibrations."""


def blend(
    runs: Sequence[str | Path | Run], out: str | Path, weights: Sequence[float] | None = None, overwrite: bool = False
) -> Run:
    """Blends runs with fixed weights, or with weights learned on their held-out scores.

    Each held-out query is scored with weights and calibrations that were learned on the other queries.
    """
    started = time.time()
    opened = [run if isinstance(run, Run) else load(run) for run in runs]
    _check(opened, weights)
    run_folder.check_outside(Path(out), [run.path for run in opened])
    first = opened[0]
    members = dict(zip(_names_of(opened), opened, strict=True))
    specs = {name: load_spec(run.path / "config.yaml") for name, run in members.items()}
    config = BlendConfig(
        members={name: spec.config for name, spec in specs.items()},
        weights=dict(zip(members, weights, strict=True)) if weights else None,
    )

    queries = first.held_out()[0]
    queries = queries.loc[:, ~queries.columns.str.startswith("rank:")]
    lists = {name: run.held_out()[1] for name, run in members.items()}
    uncalibrated = [name for name, run in members.items() if not run.model.probabilistic]
    learn = partial(learn_mix, lists, queries["target"].to_numpy(), to_calibrate=uncalibrated, config=config)
    shuffled = np.argsort(hash64(keys_of(queries["sequence_id"])))

    board = Leaderboard("blend", Metric.parse(first.metrics["metric"]), len(first.vocabulary))
    board.queries.append(queries)
    board.add("blend", "model", _cross_blended(lists, shuffled, learn, len(first.vocabulary)))
    for name, ranking in lists.items():
        board.add(name if name != "blend" else "blend (member)", "member", ranking)

    models = {name: run.model for name, run in members.items()}
    model = blend_of(models, *learn(shuffled), first.model.catalogue.counts)
    run_section = yaml.safe_load((first.path / "config.yaml").read_bytes())["run"]
    if any(spec.had_items for spec in specs.values()):
        run_section["items"] = True
    with run_folder.writing(Path(out), overwrite=overwrite) as folder:
        Store(folder / "stages").save(model)
        labels = [run.metrics["label"] for run in opened]
        metrics = board.finish(folder) | {
            **{key: first.metrics[key] for key in ("data", "split", "metric", "repeats", "seed")},
            "model": "blend",
            "label": "contest" if "contest" in labels else labels[0],
            "facts": facts_of(model),
            "seconds": {"total": time.time() - started},
        }
        record = _record(opened, config, model)
        write_run(folder, record, dump_spec(config, run_section), metrics, first.items, first.trained_hashes())
    return Run(Path(out))


def _names_of(runs: list[Run]) -> list[str]:
    """The folders' names, numbered if two are alike."""
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [f"{name}-{number}" for number, name in enumerate(names, 1)]


def _cross_blended(lists: dict[str, Ranking], shuffled: np.ndarray, learn: Learner, n_items: int) -> Ranking:
    """The blend's top lists, each part of the queries under what `learn` makes of the other parts."""
    # The stored lists are filtered already, and ties must not be broken by counts that include the targets.
    neutral = Catalogue(np.ones(n_items, int), np.ones(n_items, bool), repeats=True)
    blended = Ranking.empty(len(shuffled), DEPTH)
    for part in range(PARTS):
        rows = shuffled[part::PARTS]
        weights, calibrations = learn(np.delete(shuffled, np.s_[part::PARTS]))
        own_lists = [calibrated(ranking.take(rows), calibrations.get(name)) for name, ranking in lists.items()]
        summed = weighted_sum(own_lists, np.array(list(weights.values())) / sum(weights.values()))
        no_histories = Events.from_lists([[]] * len(rows), n_items)
        blended.items[rows], blended.scores[rows] = neutral.best(no_histories, summed.items, summed.scores, DEPTH)
    return blended


def _record(runs: list[Run], config: BlendConfig, model: Model) -> Record:
    """The first run's, with the side columns of all."""
    first = runs[0].record
    columns = {name: column for run in runs for name, column in run.record.events.columns.items()}
    changes = {
        "name": "blend",
        "model": model.key,
        "needs": sorted(model.needs()),
        "stages": {"blend": model.key},
        "columns": config.columns(),
        "arrays": {name: form for run in runs for name, form in run.record.arrays.items()},
        "events": first.events.model_copy(update={"columns": columns}),
    }
    return first.model_copy(update=changes)


def _check(runs: list[Run], weights: Sequence[float] | None) -> None:
    if len(runs) < 2:
        raise UsageError("A blend needs at least two runs.")
    if weights and (
        len(weights) != len(runs) or not all(0 <= weight < np.inf for weight in weights) or not any(weights)
    ):
        raise UsageError(f"--weights needs {len(runs)} numbers, one for each run: none negative, and not all 0.")
    first = runs[0]
    if len(first.held_out()[0]) < 2 * PARTS:
        raise UsageError(f"Too little data: a blend needs at least {2 * PARTS} held-out queries.")
    for run in runs[1:]:
        differences = {
            "were fitted on different data": run.record.data != first.record.data,
            "have different folds (see --split, --seed and --time-limit)": run.record.folds != first.record.folds,
            "differ in --repeats": run.metrics["repeats"] != first.metrics["repeats"],
        }
        for difference in (text for text, holds in differences.items() if holds):
            raise UsageError(f"{first.path} and {run.path} {difference}, so they cannot be blended.")
