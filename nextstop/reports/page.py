"""`report`: one HTML file with everything in it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from datamodules.errors import UsageError
from datamodules.results.output_files import check_output, write_text
from datamodules.validation.metrics import interval, score_interval
from nextstop import __version__
from nextstop.output import text as display
from nextstop.reports.charts import charts_of
from nextstop.reports.findings import Findings
from nextstop.runs.input_files import files_of
from nextstop.runs.run import Run

SPLITS = {
    "time": "The last tenth of the events was held out, and everything was fitted on what came before. Each "
    "sequence that goes on after the cut gave one target.",
    "last": "Each sequence's last event was held out. Other sequences' later events were visible, so a live "
    "system may score lower.",
    "folds": "The sequences were split into folds, and each one's last event predicted from the other folds.",
    "none": "Nothing was held out, so there are no scores.",
}


def report(runs: Sequence[str | Path | Run], out: str | Path) -> None:
    """Writes the report on these folders of runs or sweeps."""
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out must end in .html, and {out} does not.")
    folders = [run.path if isinstance(run, Run) else Path(run) for run in runs]
    check_output(out, files_of(folders))
    all_findings = [Findings.of(folder) for folder in folders]
    sections = [
        {
            "name": findings.name,
            "metrics": findings.metrics,
            "protocol": SPLITS[findings.metrics["split"] if "queries" in findings.metrics else "none"],
            "columns": display.score_columns(findings.metrics),
            "charts": list(charts_of(findings)),
            "samples": list(findings.samples()),
        }
        for findings in all_findings
    ]
    templates = Environment(loader=PackageLoader("nextstop.reports", "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("page.html").render(
        sections=sections, comparison=_comparison(all_findings), plotly=get_plotlyjs(), version=__version__
    )
    write_text(out, page)


def _comparison(all_findings: list[Findings]) -> list[dict[str, Any]]:
    """The runs side by side. Those with the first one's very queries get a paired interval against it."""
    scored = [findings for findings in all_findings if findings.queries is not None]
    rows, gains = [], []
    for findings in scored if len(scored) > 1 else []:
        assert findings.queries is not None
        own = findings.queries[f"rank:{next(iter(findings.metrics['leaderboard']))}"]
        gains.append(scored[0].metric.gains(own.to_numpy()))
        first, run = scored[0].run, findings.run
        same = first and run and (first.record.data, first.record.folds) == (run.record.data, run.record.folds)
        rows.append(
            {
                **{key: findings.metrics[key] for key in ("data", "split", "label", "repeats")},
                "name": findings.name,
                "metric": str(scored[0].metric),
                "score": gains[-1].mean(),
                "interval": score_interval(gains[-1]),
                "lead": interval(gains[-1] - gains[0]) if same and len(gains) > 1 else None,
            }
        )
    return rows
