"""Results as plain text."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from datamodules.utils.terminal import printable

if TYPE_CHECKING:
    from datamodules.layout import Layout


def table(rows: Sequence[Sequence[object]]) -> str:
    """Left-aligned columns. Each cell is shown as it is, but with its control characters escaped."""
    cells = [[printable(str(cell)).replace("\n", r"\n") for cell in row] for row in rows]
    return tabulate(cells, tablefmt="plain", disable_numparse=True, preserve_whitespace=True)


def as_json(metrics: Mapping[str, Any]) -> str:
    return json.dumps(metrics, indent=1)


def heading(metrics: Mapping[str, Any]) -> str:
    """One line on which model was scored, on what data, and how."""
    parts = [metrics["goal"]] if "goal" in metrics else []
    if "split" in metrics:
        repeats = "allowed" if metrics["repeats"] == "allow" else "excluded"
        parts.append(f"split {metrics['split']} ({metrics['label']})")
        if "periods" in metrics:
            parts.append(f"fitted at {metrics['cut']} and updated every {metrics['every']}")
        elif "cut" in metrics:
            parts.append(f"{'live from' if metrics.get('live') else 'frozen at'} {metrics['cut']}")
        parts.append(f"repeats {repeats}")
    parts.append(f"{metrics['queries']:,} queries" if "queries" in metrics else "nothing held out")
    if "unseen_targets" in metrics:
        parts.append(f"{metrics['unseen_targets']:.2%} of targets unseen in training")
    return f"{metrics['model']} on {metrics['data']}: {', '.join(parts)}"


def evaluation(metrics: Mapping[str, Any]) -> str:
    """Every score, the chosen metric first."""
    official = [name for layout in _layouts() for name in layout.official_scores]
    names = [name for name in metrics if re.fullmatch(r"\w+@\d+", name) or name in official]
    names.sort(key=lambda name: name != metrics["metric"])
    rows = [(name, f"{metrics[name]:.7f}") for name in names]
    return f"{heading(metrics)}\n{table(rows)}"


def score_columns(metrics: Mapping[str, Any]) -> list[str]:
    """The names of the scores that a leaderboard shows, the chosen metric first."""
    chosen = metrics["metric"]
    k = chosen.partition("@")[2]
    names = ("precision", "recall", "ndcg", "map", "hr") if metrics.get("several_targets") else ("hr", "ndcg", "mrr")
    usual = [chosen, *(f"{name}@{k}" for name in names), f"rare_{chosen}", f"new_{chosen}", f"coverage@{k}"]
    official = [name for layout in _layouts() for name in layout.leading_scores]
    return [name for name in dict.fromkeys([*usual, *official]) if name in metrics]


def live_note(metrics: Mapping[str, Any]) -> str | None:
    """Which of a run's two scores a user will get."""
    if not metrics.get("live"):
        return None
    metric = metrics["metric"]
    frozen = f"{metrics['frozen'][metric]:.4f}" if "frozen" in metrics else "a score that was not measured"
    return (
        f"Sent each event by `serve --events`, the run has {metric} {metrics[metric]:.4f} (live). "
        f"Without events or updates, as in `recommend`, it has {frozen} (frozen)."
    )


def new_items_note(metrics: Mapping[str, Any]) -> str | None:
    """What the leaderboard's column of new items stands for, if it has one."""
    if "new_targets" not in metrics:
        return None
    share = f"{metrics['new_targets']:.2%} of the targets"
    return f"new_{metrics['metric']} is the score on items launched after the cut, which are {share}."


def leaderboard(metrics: Mapping[str, Any]) -> str:
    """The scores of a run's model, its members and the baselines, with notes on the fit."""
    if "leaderboard" not in metrics:
        return "\n".join([heading(metrics), *_updates(metrics), *metrics["fallbacks"]])
    columns = score_columns(metrics)
    rows = [["model", *columns, f"lead in {metrics['metric']} (95%)"]]
    for index, (name, row) in enumerate(metrics["leaderboard"].items()):
        label = f"  {name}" if row["role"] == "member" else name
        scores = [f"{row['scores'][column]:.4f}" for column in columns]
        low, high = row["lead_interval"]
        lead = f"{low:+.4f} to {high:+.4f}" if index else ""
        rows.append([label, *scores, lead])
    return "\n".join([heading(metrics), "", table(rows), "", *_notes(metrics)]).rstrip()


def sweep(results: Mapping[str, Any]) -> str:
    """The winning trial, its option values, and its leaderboard."""
    best = results["best"]
    importances = results["importances"]
    rows = [("option", "value", "importance")]
    for key, value in best["values"].items():
        importance = f"{importances[key]:.2f}" if key in importances else ""
        rows.append((key, value, importance))
    winner = f"Trial {best['trial']} won, with {results['metric']} {best['inner_score']:.4f} on the inner fold."
    return "\n\n".join([winner, table(rows), leaderboard(results)])


def _updates(metrics: Mapping[str, Any]) -> list[str]:
    if "updates" not in metrics:
        return []
    scores = [f" It had {name} {score:.4f} then." for name, score in metrics["at_fit"].items()]
    return [f"Updates since its fit: {metrics['updates']:,}.{''.join(scores)}"]


def _layouts() -> list["Layout"]:
    from datamodules.layout import layouts  # imported late: it loads pandas, which `models` does not need

    return list(layouts().values())


def _notes(metrics: Mapping[str, Any]) -> list[str]:
    """The lines under a leaderboard."""
    facts = metrics.get("facts", {})
    correlations = {}
    if "weights" in facts:
        correlations = {f"{first} ~ {second}": value for first, second, value in metrics["correlations"]}
    outer_stages = {name: seconds for name, seconds in metrics.get("seconds", {}).items() if name.count("/") < 2}
    slow_stages = {name: seconds for name, seconds in outer_stages.items() if seconds >= 1}

    notes = [
        *filter(None, [live_note(metrics), new_items_note(metrics)]),
        *metrics.get("notes", []),
        *metrics.get("fallbacks", []),
    ]
    for label, values, number_format in (
        ("Blend weights", facts.get("weights"), ".4f"),
        ("Recall of the candidates on an inner fold", facts.get("recall"), ".4f"),
        ("Correlations", correlations, ".2f"),
        ("Seconds", slow_stages, ".0f"),
    ):
        if values:
            listed = ", ".join(f"{name} {value:{number_format}}" for name, value in values.items())
            notes.append(f"{label}: {listed}")
    return notes
