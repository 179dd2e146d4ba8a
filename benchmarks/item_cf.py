"""Item CF beside implicit, from the KDD Cup's files to a CSV file of 1,000 candidates a query, as whole processes.

    python benchmarks/item_cf.py KDD_FOLDER [--rounds 3] [--no-peer]

Both keep 500 neighbours an item. Ours is timed as two commands, which save and load the run and read the folder
twice, and as one Python process. Each way is run several times in a row, and the best counts: on a virtual
machine, the first pays more for fresh memory.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from harness import NEXTSTOP, ROOT, in_turn, peer_python

from datamodules.utils.threads import thread_count

NEIGHBOURS, CANDIDATES = 500, 1000
SCRIPT = f"""
import sys, nextstop
run = nextstop.fit("item_cf", sys.argv[1], split="none", overrides={{"neighbours": {NEIGHBOURS}}})
run.top_lists(sys.argv[1], {CANDIDATES}).write(sys.argv[2])
"""


def peer_ways(data: Path, out: Path) -> dict[str, list[list]]:
    python, cores = peer_python("implicit", ["implicit==0.7.3", "pyarrow"]), thread_count()
    peer = ["env", "OPENBLAS_NUM_THREADS=1", python, ROOT / "benchmarks/peers/implicit_knn.py", data, out]
    return {
        "implicit, with the queries on every core": [[*peer, NEIGHBOURS, CANDIDATES, cores, cores]],
        "implicit, with the queries on one core": [[*peer, NEIGHBOURS, CANDIDATES, cores, 1]],
    }


def own_ways(data: Path, run: Path, out: Path) -> dict[str, list[list]]:
    fit = ["fit", "--model", "item_cf", f"neighbours={NEIGHBOURS}", "--split", "none", "--data", data, "--out", run]
    recommend = ["recommend", "--run", run, "--data", data, "--k", CANDIDATES, "--out", out]
    return {
        "nextstop fit, then recommend": [[*NEXTSTOP, *fit], [*NEXTSTOP, *recommend]],
        "nextstop in one Python process": [[sys.executable, "-c", SCRIPT, data, out]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="time nextstop alone")
    arguments, bests = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        run, out = Path(scratch, "run"), Path(scratch, "candidates.csv")
        ways = {} if arguments.no_peer else peer_ways(arguments.folder, out)
        ways |= own_ways(arguments.folder, run, out)
        for way, commands in ways.items():
            timings = []
            for _ in range(arguments.rounds):
                shutil.rmtree(run, ignore_errors=True)
                out.unlink(missing_ok=True)
                timings.append(in_turn(*commands))
            bests.append(best := min(timings))
            with out.open("rb") as file:
                lines = sum(1 for _ in file)
            rounds = ", ".join(f"{timing.seconds:.1f}" for timing in timings)
            print(f"{way}: {best} ({rounds}), {lines:,} lines; {bests[0].seconds / best.seconds:.1f}x", flush=True)


if __name__ == "__main__":
    main()
