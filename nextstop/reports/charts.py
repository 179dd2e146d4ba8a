"""The report's charts, as Plotly figures. Plotly reads markup in labels, so users' names are escaped."""

from collections.abc import Iterator, Mapping
from html import escape
from itertools import cycle
from typing import Any, NamedTuple

import pandas as pd

from nextstop.reports.findings import Findings

MAX_BARS = 20
MAX_CURVES = 40
MAX_LEGEND_ENTRIES = 6
COLOURS = ["#1f6feb", "#d9730d", "#8b949e", "#2da44e", "#8250df", "#cf222e", "#0e9aa7", "#9a6700"]


class Chart(NamedTuple):
    """One card of the report. `figure` is Plotly's JSON: `data` and `layout`."""

    title: str
    caption: str
    figure: dict[str, Any]
    is_wide: bool = False


def charts_of(findings: Findings) -> Iterator[Chart]:
    """Every chart for which the run, sweep or backtest has data."""
    yield from _backtest_charts(findings)
    yield from _sweep_charts(findings)
    yield from _training_charts(findings)
    yield from _held_out_charts(findings)
    yield from _model_charts(findings)


def _backtest_charts(findings: Findings) -> Iterator[Chart]:
    if "periods" in findings.metrics:
        caption = (
            f"{findings.metric} on each period's queries. "
            "The gap between the first model and its dashed line is what updating gains."
        )
        yield Chart("Accuracy by period", caption, _by_period(findings.metrics), is_wide=True)


def _sweep_charts(findings: Findings) -> Iterator[Chart]:
    metric = str(findings.metric)
    if findings.trials is not None:
        yield Chart("Sweep history", f"Each trial's {metric} on the inner fold.", _history(findings.trials, metric))
    importances = findings.metrics.get("importances")
    if importances:
        yield Chart("Option importances", "Which options told good trials from bad.", _bars(importances))


def _training_charts(findings: Findings) -> Iterator[Chart]:
    curves = findings.curves
    if curves is None:
        return
    metric = str(findings.metric)
    scores = curves[curves["name"].str.endswith("score")]
    if len(scores):
        yield Chart("Learning curves", f"{metric} on the inner fold, by which training stops.", _curves(scores, metric))
    losses = curves[curves["name"].str.endswith("loss")]
    if len(losses):
        yield Chart("Training loss", "By epoch for a network, by tree for a booster.", _curves(losses, "loss"))


def _held_out_charts(findings: Findings) -> Iterator[Chart]:
    if findings.queries is None:
        return
    metric = str(findings.metric)
    if "age" in findings.queries:
        scores, sizes, unit = findings.scores_by_age()
        caption = f"{metric} by the time since the cut. How fast a frozen model falls says how often to update it."
        figure = _over_time(scores, sizes, findings.metrics, f"{unit} since the cut")
        yield Chart("Accuracy by the model's age", caption, figure, is_wide=True)
    for column, title, axis in (
        ("target_count", "Accuracy by item popularity", "training events of the true next item"),
        ("history_length", "Accuracy by history length", "events in the history"),
    ):
        yield Chart(title, f"{metric} on the held-out queries.", _columns(findings.scores_by(column), axis, metric))
    exposure = findings.exposure()
    if exposure is not None:
        caption = f"Where the top {findings.metric.k} go, beside where people really went next."
        yield Chart("Exposure of the long tail", caption, _columns(exposure, "items by popularity", "share"))


def _model_charts(findings: Findings) -> Iterator[Chart]:
    """What a ranker or a blend learned."""
    facts = findings.metrics["facts"]
    for key, title, caption in (
        ("recall", "Recall of each source", "The share of inner-fold targets among its candidates."),
        ("importances", "Feature importances", "The features that the boosters lean on most."),
        ("weights", "Blend weights", "Each member's share of the blend."),
    ):
        if facts.get(key):
            yield Chart(title, caption, _bars(facts[key]))
    if facts.get("rare_curve"):
        caption = "What each adjustment.rare_boost gains on rarely seen items and costs overall, on the inner fold."
        figure = _trade_off(pd.DataFrame(facts["rare_curve"]), str(findings.metric))
        yield Chart("Rare items against overall accuracy", caption, figure)
    if findings.metrics.get("correlations"):
        caption = "Of two members' scores. The lower it is, the more they add to each other."
        correlations = {f"{first} ~ {second}": value for first, second, value in findings.metrics["correlations"]}
        yield Chart("Model correlations", caption, _bars(correlations))


def _figure(traces: list[dict[str, Any]], x_title: str = "", y_title: str = "") -> dict[str, Any]:
    """A figure in the report's common style."""
    layout = {
        "colorway": COLOURS,
        "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
        "font": {"family": "system-ui", "size": 12},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
        "xaxis": _axis(x_title),
        "yaxis": _axis(y_title),
    }
    return {"data": traces, "layout": layout}


def _axis(title: str) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 8}, "automargin": True, "gridcolor": "#eaeef2", "zeroline": False}


def _label(name: object) -> str:
    return escape(str(name), quote=False)


def _bars(values: Mapping[str, float]) -> dict[str, Any]:
    """Horizontal bars for the largest values."""
    names = sorted(values, key=lambda name: values[name])[-MAX_BARS:]
    labels = [_label(name) for name in names]
    lengths = [values[name] for name in names]
    figure = _figure([{"type": "bar", "orientation": "h", "y": labels, "x": lengths}])
    figure["layout"]["yaxis"] |= {"type": "category", "dtick": 1, "ticksuffix": " "}
    return figure


def _columns(table: pd.DataFrame, x_title: str, y_title: str) -> dict[str, Any]:
    """Vertical bars: a group for each row of the table, and a colour for each column."""
    groups = list(table.index)
    traces = [{"type": "bar", "name": _label(name), "x": groups, "y": table[name].tolist()} for name in table]
    figure = _figure(traces, x_title, y_title)
    figure["layout"]["xaxis"]["type"] = "category"
    return figure


def _curves(points: pd.DataFrame, y_title: str) -> dict[str, Any]:
    """A line for each stage. Values with a prefix, as in `lightgbm loss`, get a line for each prefix."""
    prefixes = points["name"].str.rpartition(" ")[0]
    points = points.assign(line=(points["stage"] + " " + prefixes).str.strip())
    points = points.drop_duplicates(["line", "step"], keep="last")  # a resumed fit may repeat a step
    lines = list(points.groupby("line", sort=False))[:MAX_CURVES]
    traces = [{"name": _label(name), "x": line["step"].tolist(), "y": line["value"].tolist()} for name, line in lines]
    figure = _figure(traces, "step", y_title)
    figure["layout"]["showlegend"] = len(traces) <= MAX_LEGEND_ENTRIES
    return figure


def _by_period(results: Mapping[str, Any]) -> dict[str, Any]:
    periods = results["periods"]
    scores = pd.DataFrame([period["scores"] for period in periods], [period["start"] for period in periods])
    return _over_time(scores, [period["queries"] for period in periods], results, "start of the period")


def _over_time(scores: pd.DataFrame, sizes: list[int], results: Mapping[str, Any], x_title: str) -> dict[str, Any]:
    """A line for each column, which is a row of the leaderboard. A variant is dashed, in its model's colour."""
    points = {
        "x": scores.index.tolist(),
        "text": [f"{size:,} queries" for size in sizes],
        "mode": "lines+markers",
        "marker": {"size": 4},
    }
    colours = cycle(COLOURS)
    traces = []
    for name, values in scores.items():
        role = results["leaderboard"][name]["role"]
        if role == "variant":
            line = {"color": COLOURS[0], "width": 2, "dash": "dash"}
        else:
            line = {"color": next(colours), "width": 3 if role == "model" else 1}
        traces.append(points | {"name": _label(name), "y": values.tolist(), "line": line})
    figure = _figure(traces, x_title, results["metric"])
    figure["layout"]["yaxis"]["rangemode"] = "tozero"
    return figure


def _history(trials: pd.DataFrame, metric: str) -> dict[str, Any]:
    """A point for each trial's score, and a line for the best so far."""
    scored = trials.dropna(subset="score")
    traces = [
        {"name": state, "mode": "markers", "x": group["trial"].tolist(), "y": group["score"].tolist()}
        for state, group in scored.groupby("state")
    ]
    complete = scored[scored["state"] == "complete"]
    best = {"x": complete["trial"].tolist(), "y": complete["score"].cummax().tolist(), "line": {"shape": "hv"}}
    return _figure([*traces, {"name": "best so far", "mode": "lines", **best}], "trial", metric)


def _trade_off(curve: pd.DataFrame, metric: str) -> dict[str, Any]:
    """The score on rare targets against the overall score, with a point for each boost."""
    labels = {
        "text": [f"x{boost:g}" for boost in curve["rare_boost"]],
        "textposition": "top right",
        "cliponaxis": False,
    }
    trace = {"mode": "lines+markers+text", "x": curve[metric].tolist(), "y": curve[f"rare_{metric}"].tolist()}
    return _figure([trace | labels], metric, f"{metric} on rare targets")
