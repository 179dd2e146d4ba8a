"""Weighted Item CF beside implicit's plain cosine neighbours: 500 an item, then 1,000 candidates a query.

    python benchmarks/item_cf.py KDD_FOLDER

Both learn from the clicks that are left when each query user's last one is held out. A fit is the best of three.
"""

import argparse
import json
import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from harness import ROOT, peer_python, timed
from scipy import sparse

from datamodules.events import Events, Fold
from datamodules.kdd import read_kdd
from datamodules.kdd_split import split_clicks
from datamodules.kernels import thread_count
from ranking.item_cf import ItemCF
from ranking.ranker_config import ItemCFConfig
from zoo.metrics import Metric

NEIGHBOURS, CANDIDATES = 500, 1000


def ours(fold: Fold) -> tuple[float, float, np.ndarray]:
    model, context = ItemCF(ItemCFConfig(neighbours=NEIGHBOURS)), SimpleNamespace(repeats=False)
    fit = min(timeit.repeat(lambda: model.fit(fold.visible, context), number=1, repeat=3))
    model.top_k(fold.held_out.queries.take(slice(10)), CANDIDATES)  # loads the kernels
    started = time.perf_counter()
    items = model.top_k(fold.held_out.queries, CANDIDATES).items
    return fit, time.perf_counter() - started, items


def peer(fold: Fold) -> tuple[float, float, np.ndarray]:
    python = peer_python("implicit", ["implicit==0.7.3"])
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / name for name in ("log.npz", "histories.npz", "items.npy")]
        sparse.save_npz(files[0], as_matrix(fold.visible))
        sparse.save_npz(files[1], as_matrix(fold.held_out.queries.history))
        command = [python, ROOT / "benchmarks/peers/implicit_knn.py", *files, NEIGHBOURS, CANDIDATES, thread_count()]
        fit, retrieve = json.loads(timed(command, {"OPENBLAS_NUM_THREADS": "1"}).output)
        return fit, retrieve, np.load(files[2])


def as_matrix(events: Events) -> sparse.csr_matrix:
    cells = (events.owners.astype(np.int32), events.items)
    return sparse.csr_matrix((np.ones(len(events)), cells), (events.n_sequences, events.n_items)).minimum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    fold = split_clicks(read_kdd(parser.parse_args().folder).events)
    print(f"{len(fold.visible):,} clicks, {len(fold.held_out):,} queries, {thread_count()} threads")
    for name, run in (("nextstop", ours), ("implicit", peer)):
        fit, retrieve, items = run(fold)
        metrics = (Metric("ndcg", 50), Metric("hr", CANDIDATES))
        scores = "  ".join(f"{metric} {metric.of(items, fold.held_out.targets):.4f}" for metric in metrics)
        print(f"{name:10}fit {fit:5.2f} s  candidates {retrieve:5.2f} s  {scores}", flush=True)


if __name__ == "__main__":
    main()
