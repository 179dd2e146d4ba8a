"""`evaluate` with several runs: a champion and its challengers on the same queries."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from datamodules.errors import UsageError
from datamodules.tables.sources import DataSource
from datamodules.utils.terminal import say
from nextstop.engine.leaderboard import distinct_names, row_of
from nextstop.runs.evaluation import evaluations_of
from nextstop.runs.run import Run, load


def compare(
    runs: Sequence[str | Path | Run],
    data: DataSource | None,
    metric: str | None = None,
    skip_trained: bool = False,
    tell: Callable[[str], None] = say,
    **flags: Any,
) -> dict[str, Any]:
    """What `evaluate` gives for the first run, with a `leaderboard` of all and its paired lead over each.

    A target that any of the runs trained on is refused, or with `skip_trained` left out for all.
    """
    if isinstance(runs, str | Path | Run) or len(runs) < 2:
        raise UsageError("A comparison needs a list of at least two runs.")
    opened = [run if isinstance(run, Run) else load(run) for run in runs]
    names = distinct_names([run.path.resolve().name for run in opened])
    evaluations = evaluations_of(opened, data, metric, skip_trained, tell, flags)
    first = evaluations[0]
    counts = first.target_counts()  # the first run's, so that the same targets are rare in every row
    scored = {name: evaluation.score(counts) for name, evaluation in zip(names, evaluations, strict=True)}
    first_scores, first_gains = scored[names[0]]
    results = first_scores | first.description(counts)
    if any(run.metrics["label"] == "contest" for run in opened):
        results["label"] = "contest"
    return results | {
        "model": names[0],
        "several_targets": first.log.events.goal.has_sets,
        "leaderboard": {name: row_of("model", scores, gains, first_gains) for name, (scores, gains) in scored.items()},
        "notes": _notes_on_repeats(dict(zip(names, opened, strict=True)), opened[0].metrics["repeats"]),
    }


def _notes_on_repeats(runs: dict[str, Run], usual: str) -> list[str]:
    """A run answers by its own rule, which can decide the comparison."""
    rules = {name: run.metrics["repeats"] for name, run in runs.items()}
    return [f"Unlike the first run, {name} {rule}s repeats." for name, rule in rules.items() if rule != usual]
