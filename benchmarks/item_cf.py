"""Item CF beside implicit, from the KDD Cup's files to a CSV file of 1,000 candidates a query, as whole processes.

    python benchmarks/item_cf.py KDD_FOLDER [--rounds 3]

Both keep 500 neighbours an item. Ours is timed as two commands, which save and load the run and read the folder
twice, and as one Python process. The ways take turns, and each is given its best round.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import NEXTSTOP, ROOT, Timing, in_turn, peer_python

from datamodules.kernels import thread_count

NEIGHBOURS, CANDIDATES = 500, 1000
SCRIPT = f"""
import sys, nextstop
run = nextstop.fit("item_cf", sys.argv[1], split="none", overrides={{"neighbours": {NEIGHBOURS}}})
run.top_lists(sys.argv[1], {CANDIDATES}).write(sys.argv[2])
"""
PEER = "implicit, with the queries on every core"


def one_round(data: Path) -> dict[str, Timing]:
    peer = [peer_python("implicit", ["implicit==0.7.3", "pyarrow"]), ROOT / "benchmarks/peers/implicit_knn.py", data]
    fit = [*NEXTSTOP, "fit", "--model", "item_cf", f"neighbours={NEIGHBOURS}", "--split", "none", "--data", data]
    with tempfile.TemporaryDirectory() as folder:
        run, out, cores = Path(folder, "run"), Path(folder, "candidates.csv"), thread_count()
        recommend = [*NEXTSTOP, "recommend", "--run", run, "--data", data, "--k", CANDIDATES, "--out", out]
        ways = {
            "nextstop fit, then recommend": [[*fit, "--out", run], recommend],
            "nextstop in one Python process": [[sys.executable, "-c", SCRIPT, data, out]],
            PEER: [[*peer, out, NEIGHBOURS, CANDIDATES, cores, cores]],
            "implicit, with the queries on one core": [[*peer, out, NEIGHBOURS, CANDIDATES, cores, 1]],
        }
        timings = {}
        for way, commands in ways.items():
            timing = in_turn(*commands, environment={"OPENBLAS_NUM_THREADS": "1"} if "implicit" in way else {})
            with out.open("rb") as lines:
                timings[way] = timing._replace(output=f"{sum(1 for _ in lines):,} lines")
            out.unlink()
        return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds = [one_round(arguments.folder) for _ in range(arguments.rounds)]
    best = {way: min(timings[way] for timings in rounds) for way in rounds[0]}
    for way, timing in best.items():
        seconds = ", ".join(f"{timings[way].seconds:.1f}" for timings in rounds)
        print(f"{way}: {timing} ({seconds}), {timing.output}; {best[PEER].seconds / timing.seconds:.1f}x")


if __name__ == "__main__":
    main()
