"""Leave-one-out accuracy on a line-per-sequence file. `fit` gets a copy without each line's last item.

python benchmarks/accuracy.py Beauty.txt --model auto [further arguments of fit]
"""

import sys
import tempfile
from pathlib import Path

from harness import NEXTSTOP, timed, without_last_items

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines, run = Path(sys.argv[1]), Path(scratch, "run")
        training = without_last_items(lines, Path(scratch))
        fit = timed([*NEXTSTOP, "fit", "--data", training, "--out", run, *sys.argv[2:]])
        print(f"{fit.output}\nfit took {fit.seconds:.0f} s and {fit.peak_gb:.1f} GB. On the last items:")
        print(timed([*NEXTSTOP, "evaluate", "--run", run, "--data", lines]).output)
