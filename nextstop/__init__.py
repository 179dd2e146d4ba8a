"""Predict what comes next in a sequence.

run = nextstop.fit("sasrec", frame)
run.metrics["ndcg@10"]
run.recommend([["lisbon", "porto"]], k=4)
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datamodules.errors import UsageError
    from nextstop.commands.backtest import backtest
    from nextstop.commands.blend import blend
    from nextstop.commands.compare import compare
    from nextstop.commands.fit import fit
    from nextstop.commands.sweep import sweep
    from nextstop.reports.page import report
    from nextstop.runs.run import Run, load

__version__ = "0.5.0"
__all__ = ["Run", "UsageError", "backtest", "blend", "compare", "fit", "load", "report", "sweep"]

_MODULES = {
    "Run": "nextstop.runs.run",
    "UsageError": "datamodules.errors",
    "backtest": "nextstop.commands.backtest",
    "blend": "nextstop.commands.blend",
    "compare": "nextstop.commands.compare",
    "fit": "nextstop.commands.fit",
    "load": "nextstop.runs.run",
    "report": "nextstop.reports.page",
    "sweep": "nextstop.commands.sweep",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, which keeps the command line quick to start."""
    if name not in _MODULES:
        raise AttributeError(f"module 'nextstop' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_MODULES[name]}:{name}")
