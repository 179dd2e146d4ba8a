"""Results as plain text."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from datamodules.utils.terminal import printable


def table(rows: Sequence[Sequence[object]]) -> str:
    texts = [[printable(str(cell)).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in texts)


def as_json(metrics: Mapping[str, Any]) -> str:
    return json.dumps(metrics, indent=1)


def protocol(metrics: Mapping[str, Any]) -> str:
    parts = [f"{metrics['queries']:,} queries" if "queries" in metrics else "nothing held out"]
    if "split" in metrics:
        repeats = "allowed" if metrics["repeats"] == "allow" else "excluded"
        parts = [f"split {metrics['split']} ({metrics['label']})", f"repeats {repeats}", *parts]
    if "unseen_targets" in metrics:
        parts.append(f"{metrics['unseen_targets']:.2%} of targets unseen in training")
    return f"{metrics['model']} on {metrics['data']}: {', '.join(parts)}"


def evaluation(metrics: Mapping[str, Any]) -> str:
    """Every score, the chosen metric first."""
    official = [name for layout in _layouts() for name in layout.official_scores]
    names = [name for name in metrics if re.fullmatch(r"\w+@\d+", name) or name in official]
    names.sort(key=lambda name: name != metrics["metric"])
    return f"{protocol(metrics)}\n{table([(name, f'{metrics[name]:.7f}') for name in names])}"


def score_columns(metrics: Mapping[str, Any]) -> list[str]:
    chosen, k = metrics["metric"], metrics["metric"].partition("@")[2]
    usual = [chosen, f"hr@{k}", f"ndcg@{k}", f"mrr@{k}", f"rare_{chosen}", f"coverage@{k}"]
    official = [name for layout in _layouts() for name in layout.leading_scores]
    return [name for name in dict.fromkeys([*usual, *official]) if name in metrics]


def leaderboard(metrics: Mapping[str, Any]) -> str:
    if "leaderboard" not in metrics:
        return "\n".join([protocol(metrics), *metrics["fallbacks"]])
    chosen, names = metrics["metric"], score_columns(metrics)
    rows: list[list[str]] = [["model", *names, f"lead in {chosen} (95%)"]]
    for name, row in metrics["leaderboard"].items():
        lead = "" if row["role"] == "model" else "{:+.4f} to {:+.4f}".format(*row["lead_interval"])
        rows.append(["  " * (row["role"] == "member") + name, *(f"{row['scores'][key]:.4f}" for key in names), lead])
    return "\n".join([protocol(metrics), "", table(rows), "", *_findings(metrics)]).rstrip()


def sweep(results: Mapping[str, Any]) -> str:
    best, importances = results["best"], results["importances"]
    rows = [
        (key, value, f"{importances[key]:.2f}" if key in importances else "") for key, value in best["values"].items()
    ]
    heading = f"Trial {best['trial']} won, with {results['metric']} {best['inner_score']:.4f} on the inner fold."
    return "\n\n".join([heading, table([("option", "value", "importance"), *rows]), leaderboard(results)])


def _layouts() -> list[Any]:
    from datamodules.layout import layouts  # which loads pandas, and `models` does without

    return list(layouts().values())


def _findings(metrics: Mapping[str, Any]) -> Iterator[str]:
    facts = metrics["facts"]
    yield from metrics.get("fallbacks", [])
    yield from _listed("Blend weights", facts.get("weights", {}), ".4f")
    yield from _listed("Recall of the candidates on an inner fold", facts.get("recall", {}), ".4f")
    if "weights" in facts:
        yield from _listed("Correlations", {f"{a} ~ {b}": value for a, b, value in metrics["correlations"]}, ".2f")
    stages = {name: seconds for name, seconds in metrics["seconds"].items() if name.count("/") < 2}
    yield from _listed("Seconds", {name: seconds for name, seconds in stages.items() if seconds >= 1}, ".0f")


def _listed(label: str, values: Mapping[str, float], style: str) -> Iterator[str]:
    if values:
        yield f"{label}: " + ", ".join(f"{name} {value:{style}}" for name, value in values.items())
