"""What reversal, the tied head and the multi-stage head add to Accuracy@4, on the first of five folds.

python benchmarks/ablations.py DATA [flag=value ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from datamodules.options import DataOptions
from datamodules.reading import read_log
from datamodules.validation.metrics import interval, ranks_of
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.protocol import RunProtocol
from nextstop.output.progress import Monitor
from nextstop.parallel.memory import tune_process
from nextstop.settings import Settings
from nextstop.specs import load_spec
from zoo.store import Store

PARTS = {
    "reversal": ("mlp_smf", "reverse=true", "reverse=false"),
    "tied head": ("mlp_smf", "tied=true", "tied=false"),
    "multi-stage head": ("gru_ms_smf", "shortlist=50", "shortlist=0"),
}


def main(data: str, flags: list[str]) -> None:
    settings = Settings(split="folds", metric="hr@4", **dict(flag.split("=") for flag in flags))
    log = read_log(data, settings.part(DataOptions))
    protocol = RunProtocol.choose(log, settings)
    fold = protocol.folds(log.events, 5)[0]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        context = FitContext.of(Job(folder, protocol, Monitor(folder, quiet=True), Store(folder / "stages")))

        def gains(model: str, override: str) -> np.ndarray:
            fitted = context.fit(model, load_spec(model, ["reverse=true", override]).config, fold.visible)
            return protocol.metric.gains(ranks_of(fitted.top_k(fold.held_out.queries, 4).items, fold.held_out.targets))

        for part, (model, on, off) in PARTS.items():
            having, lacking = gains(model, on), gains(model, off)
            low, high = interval(having - lacking)
            scores = f"{having.mean():.4f} with, {lacking.mean():.4f} without"
            print(f"{part} ({model}): {scores}, {low:+.4f} to {high:+.4f} on {len(having):,} trips", flush=True)


if __name__ == "__main__":
    tune_process()
    main(sys.argv[1], sys.argv[2:])
