"""The report's charts, as Plotly figures. Plotly reads markup in labels, so users' names are escaped."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any, NamedTuple

import pandas as pd

from nextstop.reports.findings import Findings

MAX_BARS, MAX_CURVES = 20, 40
COLOURS = ["#1f6feb", "#d9730d", "#8b949e", "#2da44e", "#8250df", "#cf222e", "#0e9aa7", "#9a6700"]


class Chart(NamedTuple):
    title: str
    caption: str
    figure: dict[str, Any]


def charts_of(findings: Findings) -> Iterator[Chart]:
    """Those that the run has something for."""
    metrics, metric, facts = findings.metrics, str(findings.metric), findings.metrics["facts"]
    if findings.trials is not None:
        yield Chart("Sweep history", f"Each trial's {metric} on the inner fold.", _history(findings.trials, metric))
    if metrics.get("importances"):
        yield Chart("Option importances", "Which options told good trials from bad.", _bars(metrics["importances"]))
    if findings.curves is not None:
        for name, title, caption in (
            ("score", "Learning curves", f"{metric} on the inner fold, by which training stops."),
            ("loss", "Training loss", "By epoch for a network, by tree for a booster."),
        ):
            if len(points := findings.curves[findings.curves["name"].str.endswith(name)]):
                yield Chart(title, caption, _curves(points, metric if name == "score" else name))
    if findings.queries is not None:
        for column, title, axis in (
            ("target_count", "Accuracy by item popularity", "training events of the true next item"),
            ("history_length", "Accuracy by history length", "events in the history"),
        ):
            yield Chart(title, f"{metric} on the held-out queries.", _columns(findings.sliced(column), axis, metric))
    if (exposure := findings.exposure()) is not None:
        caption = f"Where the top {findings.metric.k} go, beside where people really went next."
        yield Chart("Exposure of the long tail", caption, _columns(exposure, "items by popularity", "share"))
    for key, title, caption in (
        ("recall", "Recall of each source", "The share of inner-fold targets among its candidates."),
        ("importances", "Feature importances", "The features that the boosters lean on most."),
        ("weights", "Blend weights", "Each member's share of the blend."),
    ):
        if facts.get(key):
            yield Chart(title, caption, _bars(facts[key]))
    if curve := facts.get("rare_curve"):
        caption = "What each adjustment.rare_boost gains on rarely seen items and costs overall, on the inner fold."
        yield Chart("Rare items against overall accuracy", caption, _trade_off(pd.DataFrame(curve), metric))
    if pairs := metrics.get("correlations"):
        caption = "Of two members' scores. The lower it is, the more they add to each other."
        yield Chart("Model correlations", caption, _bars({f"{a} ~ {b}": value for a, b, value in pairs}))


def _figure(traces: list[dict[str, Any]], x: str = "", y: str = "", **layout: Any) -> dict[str, Any]:
    def axis(title: str) -> dict[str, Any]:
        return {"title": {"text": title, "standoff": 8}, "automargin": True, "gridcolor": "#eaeef2", "zeroline": False}

    look = {
        "colorway": COLOURS,
        "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
        "font": {"family": "system-ui", "size": 12},
    }
    legend = {"legend": {"orientation": "h", "y": 1, "yanchor": "bottom"}}
    axes = {"xaxis": axis(x) | layout.pop("xaxis", {}), "yaxis": axis(y) | layout.pop("yaxis", {})}
    return {"data": traces, "layout": look | legend | axes | layout}


def _text(name: object) -> str:
    return escape(str(name), quote=False)


def _bars(values: Mapping[str, float]) -> dict[str, Any]:
    largest = sorted(values, key=values.__getitem__)[-MAX_BARS:]
    trace = {"type": "bar", "orientation": "h", "y": list(map(_text, largest)), "x": [values[name] for name in largest]}
    return _figure([trace], yaxis={"type": "category", "dtick": 1, "ticksuffix": " "})


def _columns(table: pd.DataFrame, x: str, y: str) -> dict[str, Any]:
    traces = [{"type": "bar", "name": _text(name), "x": list(table.index), "y": table[name].tolist()} for name in table]
    return _figure(traces, x, y, xaxis={"type": "category"})


def _curves(points: pd.DataFrame, y: str) -> dict[str, Any]:
    points = points.assign(stage=(points["stage"] + " " + points["name"].str.rpartition(" ")[0]).str.strip())
    stages = list(points.drop_duplicates(["stage", "step"], keep="last").groupby("stage", sort=False))[:MAX_CURVES]
    traces = [{"name": _text(stage), "x": own["step"].tolist(), "y": own["value"].tolist()} for stage, own in stages]
    return _figure(traces, "step", y, showlegend=len(traces) <= 6)


def _history(trials: pd.DataFrame, metric: str) -> dict[str, Any]:
    scored = trials.dropna(subset="score")
    traces = [
        {"name": state, "mode": "markers", "x": own["trial"].tolist(), "y": own["score"].tolist()}
        for state, own in scored.groupby("state")
    ]
    complete = scored[scored["state"] == "complete"]
    best = {"x": complete["trial"].tolist(), "y": complete["score"].cummax().tolist(), "line": {"shape": "hv"}}
    return _figure([*traces, {"name": "best so far", "mode": "lines", **best}], "trial", metric)


def _trade_off(curve: pd.DataFrame, metric: str) -> dict[str, Any]:
    labels = {
        "text": [f"x{boost:g}" for boost in curve["rare_boost"]],
        "textposition": "top right",
        "cliponaxis": False,
    }
    trace = {"mode": "lines+markers+text", "x": curve[metric].tolist(), "y": curve[f"rare_{metric}"].tolist()}
    return _figure([trace | labels], metric, f"{metric} on rare targets")
