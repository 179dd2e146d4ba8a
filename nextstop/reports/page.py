"""`report`: one HTML file with everything in it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from datamodules.errors import UsageError
from datamodules.results.output_files import check_output, write_text
from datamodules.validation.metrics import Metric, by_sequence, interval, score_interval
from nextstop import __version__
from nextstop.output.text import live_note, new_items_note, score_columns
from nextstop.reports.charts import charts_of
from nextstop.reports.findings import Findings
from nextstop.runs.input_files import files_of
from nextstop.runs.run import Run

SPLIT_DESCRIPTIONS = {
    "time": "Everything was fitted on the events before the cut. Each sequence that goes on after it gave one query.",
    "last": "Each sequence's last targets were held out. Other sequences' later events were visible, so a live "
    "system may score lower.",
    "folds": "The sequences were split into folds, and each one's last targets predicted from the other folds.",
    "none": "Nothing was held out, so there are no scores.",
}
AT_THE_CUT = "Everything was fitted on the events before the cut, and its sequences were asked for their next targets."
BY_PERIOD = (
    "Everything was fitted on the events before the cut. Each period of {every} was then answered, and only after that "
    "were the models updated with its events."
)


def report(runs: Sequence[str | Path | Run], out: str | Path) -> None:
    """Writes the report on these folders of runs, sweeps or backtests."""
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out must end in .html, and {out} does not.")
    folders = [run.path if isinstance(run, Run) else Path(run) for run in runs]
    check_output(out, files_of(folders))
    all_findings = [Findings.of(folder) for folder in folders]
    sections = [_section(findings) for findings in all_findings]
    templates = Environment(loader=PackageLoader("nextstop.reports", "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("page.html").render(
        sections=sections, comparison=_comparison(all_findings), plotly=get_plotlyjs(), version=__version__
    )
    write_text(out, page)


def _section(findings: Findings) -> dict[str, Any]:
    """What the template shows of one run, sweep or backtest."""
    metrics = findings.metrics
    return {
        "name": findings.name,
        "metrics": metrics,
        "protocol": _protocol(metrics),
        "columns": score_columns(metrics),
        "notes": " ".join(filter(None, [live_note(metrics), new_items_note(metrics)])),
        "charts": list(charts_of(findings)),
        "samples": list(findings.samples()),
    }


def _protocol(metrics: dict[str, Any]) -> str:
    if "periods" in metrics:
        return BY_PERIOD.format(every=metrics["every"])
    if metrics.get("at_cut"):
        return AT_THE_CUT
    return SPLIT_DESCRIPTIONS[metrics["split"] if "queries" in metrics else "none"]


def _comparison(all_findings: list[Findings]) -> list[dict[str, Any]]:
    """A row for each scored run. Those with the same queries as the first get a paired interval against it."""
    scored = [findings for findings in all_findings if findings.queries is not None]
    if len(scored) < 2:
        return []
    first = scored[0]
    first_gains = _gains(first, first.metric)
    rows = []
    for findings in scored:
        gains = _gains(findings, first.metric)
        is_paired = findings is not first and _share_queries(first, findings)
        rows.append(
            {
                **{key: findings.metrics[key] for key in ("data", "split", "label", "repeats")},
                "name": findings.name,
                "metric": str(first.metric),
                "score": gains.mean(),
                "interval": score_interval(gains),
                "lead": interval(gains - first_gains) if is_paired else None,
            }
        )
    return rows


def _gains(findings: Findings, metric: Metric) -> np.ndarray:
    """The main model's score on each held-out sequence."""
    assert findings.queries is not None
    sequences, _ = findings.queries["sequence_id"].factorize()
    main_model = next(iter(findings.metrics["leaderboard"]))
    return by_sequence(metric.gains(findings.ranks(main_model)), sequences)


def _share_queries(first: Findings, other: Findings) -> bool:
    """Whether two runs held out the same queries and targets. Their item codes may differ, as after `--items`."""
    if first.run is None or other.run is None:
        return False
    ours, theirs = first.run.record, other.run.record
    if (ours.folds, ours.events.goal) != (theirs.folds, theirs.events.goal):
        return False
    return all(np.array_equal(first.item_ids(column), other.item_ids(column)) for column in ("target", "history"))
