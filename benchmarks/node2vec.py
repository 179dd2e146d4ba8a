"""node2vec beside PecanPy with gensim, from the click files to a file of vectors, as whole processes.

    python benchmarks/node2vec.py KDD_FOLDER [--walks 3] [--no-peer]

Graph, walks, window, width, learning rate and threads are the same. Both read a copy of the folder that lacks each
query user's last click, and their vectors are scored on those clicks by the same code.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import NEXTSTOP, ROOT, in_turn, peer_python, timed

from datamodules.contests.kdd.clicks import NANOSECONDS_PER_STEP, TRAIN, read_kdd
from datamodules.contests.kdd.phases import phase_copies, split_clicks
from datamodules.items.table import by_code
from datamodules.logs.log import Log
from datamodules.utils.threads import thread_count
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric
from zoo.topk import Catalogue
from zoo.vectors.config import GraphEmbeddingConfig
from zoo.vectors.graph_embedding import GraphEmbedding, directions

METRICS = (Metric("ndcg", 50), Metric("hr", 50))


def write_visible(log: Log, fold: Fold, folder: Path) -> None:
    events = fold.visible
    times = events.times // NANOSECONDS_PER_STEP / 2**53
    clicks = pd.DataFrame({0: log.sequence_ids[events.owners], 1: log.vocabulary.ids[events.items], 2: times})
    for phase, rows in enumerate(phase_copies(events)):
        clicks.iloc[rows].to_csv(folder / f"{TRAIN}-{phase}.csv", header=False, index=False)


def accuracy(path: Path, log: Log, fold: Fold, config: GraphEmbeddingConfig) -> str:
    table, model = pd.read_parquet(path), GraphEmbedding(config)
    model.item_vectors = by_code(directions(np.stack(table["vector"])), table["item_id"].to_numpy(), log.vocabulary)
    model.catalogue = Catalogue.of(fold.visible, repeats=False)
    items = model.top_k(fold.held_out.queries, 50).items
    return ", ".join(f"{metric} {metric.of(items, fold.held_out.targets):.4f}" for metric in METRICS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--walks", type=int, default=3, help="from each node")
    parser.add_argument("--no-peer", action="store_true", help="time nextstop alone")
    arguments = parser.parse_args()
    config, threads = GraphEmbeddingConfig(epochs=arguments.walks), thread_count()
    settings = json.dumps(config.model_dump(mode="json") | {"threads": threads})
    log = read_kdd(arguments.folder)
    fold = split_clicks(log.events)
    print(f"{len(fold.visible):,} clicks, {config.epochs} walks a node, {threads} threads")
    with tempfile.TemporaryDirectory() as name:
        folder, run, out = Path(name), Path(name, "run"), Path(name, "vectors.parquet")
        write_visible(log, fold, folder)
        fit = ["fit", "--model", "node2vec", "--epochs", config.epochs, "--split", "none", "--data", folder]
        ours = in_turn([*NEXTSTOP, *fit, "--out", run], [*NEXTSTOP, "export", "--run", run, "--out", out])
        print(f"nextstop: {ours}; {accuracy(out, log, fold, config)}", flush=True)
        if arguments.no_peer:
            return
        python = peer_python("pecanpy", ["pecanpy==2.0.9", "gensim==4.4.0", "pyarrow==21.*"])
        peer = [python, ROOT / "benchmarks/peers/pecanpy_node2vec.py", folder, out, settings]
        theirs = timed(peer, {"NUMBA_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"})
        print(f"PecanPy and gensim: {theirs}; {accuracy(out, log, fold, config)}")
    print(f"Ratio: {theirs.seconds / ours.seconds:.1f}x")


if __name__ == "__main__":
    main()
