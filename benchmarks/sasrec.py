"""SASRec beside tuned RePlay: time to NDCG@10 0.060, and the top 10 for every user from a loaded model.

python benchmarks/sasrec.py Beauty.txt [--no-peer]
"""

import argparse
import json
import tempfile
import timeit
from pathlib import Path

from harness import NEXTSTOP, ROOT, peer_python, timed, without_last_items

import nextstop

GOAL = 0.060
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lines", type=Path)
    parser.add_argument("--no-peer", action="store_true", help="time nextstop alone")
    arguments = parser.parse_args()
    lines = arguments.lines
    with tempfile.TemporaryDirectory() as scratch:
        shorter, out = without_last_items(lines, Path(scratch)), Path(scratch, "run")
        flags = ["--model", "sasrec", "--split", "none", "--epochs", 10]
        ours = timed([*NEXTSTOP, "fit", *flags, "--data", shorter, "--out", out])
        run = nextstop.load(out)
        score = run.evaluate(lines)["ndcg@10"]
        queries = run.read(shorter, {}, print).queries
        first, *later = timeit.repeat(lambda: run.rank(queries, 10), number=1, repeat=6)
    training, ranking = run.model.state.seconds, min(later)
    print(
        f"nextstop: NDCG@10 {score:.4f}, whole command {ours.seconds:.1f} s, the fit within it {training:.1f} s, "
        f"{ours.peak_gb:.2f} GB; top 10 in fp32 {ranking:.3f} s (at first {first:.3f} s)",
        flush=True,
    )
    if arguments.no_peer:
        return
    python = peer_python("replay", ["torch==2.13.0"], ["replay-rec==0.22.*", "lightning"])
    theirs = timed([python, ROOT / "benchmarks/peers/replay_sasrec.py", lines, GOAL], ALLOCATOR)
    peer = json.loads(theirs.output)
    print(
        f"RePlay:   NDCG@10 {peer['ndcg@10']:.4f}, training alone {peer['training_seconds']:.1f} s "
        f"({peer['epochs']} epochs), {theirs.peak_gb:.2f} GB; "
        f"top 10 in fp32 {peer['top_ten_fp32']:.3f} s, in bf16 {peer['top_ten_bf16']:.3f} s"
    )
    print(
        f"Ratios: {peer['training_seconds'] / ours.seconds:.1f}x the whole command, "
        f"{peer['training_seconds'] / training:.1f}x the fit; top 10 {peer['top_ten_fp32'] / ranking:.1f}x "
        f"and {peer['top_ten_bf16'] / ranking:.1f}x"
    )


if __name__ == "__main__":
    main()
