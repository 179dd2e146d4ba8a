"""`blend`: one run out of several finished ones."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.vocabulary import keys_of, scramble
from nextstop import folder as run_folder
from nextstop.leaderboard import Leaderboard
from nextstop.record import write_run
from nextstop.run import Run, load
from nextstop.specs import dump_spec, load_spec
from ranking.blend import blend_of
from ranking.config import BlendConfig
from ranking.mixing import Calibration, calibrated, calibration_of, learn_weights, only_targets, weighted_sum
from zoo.metrics import DEPTH, MOST_CHECKS, Metric
from zoo.store import Store
from zoo.topk import Catalogue, Ranking

PARTS = 5


def blend(
    runs: Sequence[str | Path | Run], out: str | Path, weights: Sequence[float] | None = None, overwrite: bool = False
) -> Run:
    """Blends runs with fixed weights, or with weights learned on their held-out scores.

    Each held-out query is scored with weights and calibrations that were learned on the other queries.
    """
    started, opened = time.time(), [run if isinstance(run, Run) else load(run) for run in runs]
    _check(opened, weights)
    run_folder.check_outside(Path(out), [run.path for run in opened])
    names = [run.path.resolve().name for run in opened]
    names = names if len(set(names)) == len(names) else [f"{name}-{index + 1}" for index, name in enumerate(names)]
    members, first = dict(zip(names, opened, strict=True)), opened[0]
    table, lists = first.held_out()[0], {name: run.held_out()[1] for name, run in members.items()}
    table = table.loc[:, ~table.columns.str.startswith("rank:")]
    targets = table["target"].to_numpy()
    specs = {name: load_spec(run.path / "config.yaml") for name, run in members.items()}
    config = BlendConfig(
        members={name: spec.config for name, spec in specs.items()},
        weights=dict(zip(names, weights, strict=True)) if weights else None,
    )

    entries = {name: only_targets(ranking, targets) for name, ranking in lists.items()}

    def learn(rows: np.ndarray) -> tuple[dict[str, float], dict[str, Calibration]]:
        uncalibrated, some = [name for name, run in members.items() if not run.model.probabilistic], rows[:MOST_CHECKS]
        curves = {name: calibration_of(lists[name].take(some), targets[some]) for name in uncalibrated}
        chances = [calibrated(ranking.take(rows), curves.get(name)) for name, ranking in entries.items()]
        learned = weights or learn_weights(chances, targets[rows], config.evenness).tolist()
        return dict(zip(names, learned, strict=True)), curves

    # The stored lists are filtered already, and ties must not be broken by counts that include the targets.
    everything = np.ones(len(first.vocabulary), dtype=bool)
    neutral, blended = Catalogue(everything.astype(int), everything, True), Ranking.empty(len(table), DEPTH)
    order = np.argsort(scramble(keys_of(table["sequence_id"])))
    for part in range(PARTS):
        rows = order[part::PARTS]
        shares, curves = learn(np.delete(order, np.s_[part::PARTS]))
        chances = [calibrated(ranking.take(rows), curves.get(name)) for name, ranking in lists.items()]
        histories = Events.from_lists([[]] * len(rows), len(everything))
        summed = weighted_sum(chances, np.array(list(shares.values())) / sum(shares.values()))
        blended.items[rows], blended.scores[rows] = neutral.best(histories, *summed, DEPTH)

    model = blend_of({name: run.model for name, run in members.items()}, *learn(order), first.model.catalogue.counts)
    board = Leaderboard("blend", Metric.parse(first.metrics["metric"]), len(everything))
    board.queries.append(table)
    board.add("blend", "model", blended)
    for name, ranking in lists.items():
        board.add(name if name != "blend" else "blend (member)", "member", ranking)
    with run_folder.writing(Path(out), overwrite=overwrite) as folder:
        Store(folder / "stages").save(model)
        labels = [run.metrics["label"] for run in opened]
        metrics = board.finish(folder) | {
            **{key: first.metrics[key] for key in ("data", "split", "metric", "repeats", "seed")},
            "model": "blend",
            "label": "contest" if "contest" in labels else labels[0],
            "facts": model.facts,
            "seconds": {"total": time.time() - started},
        }
        changes = {"name": "blend", "model": model.key, "needs": sorted(model.needs()), "stages": {"blend": model.key}}
        settings = yaml.safe_load((first.path / "config.yaml").read_bytes())["run"]
        settings |= {"items": True} if any(spec.had_items for spec in specs.values()) else {}
        marks = first.trained_marks()
        arrays = {name: form for run in opened for name, form in run.record.arrays.items()}
        columns = {name: column for run in opened for name, column in run.record.events.columns.items()}
        schema = first.record.events.model_copy(update={"columns": columns})
        record = first.record.model_copy(
            update=changes | {"columns": config.columns(), "arrays": arrays, "events": schema}
        )
        write_run(folder, record, dump_spec(config, settings), metrics, first.items, marks)
    return Run(Path(out))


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
