"""node2vec beside PecanPy with gensim: the same graph, walks a node, window and threads.

    python benchmarks/node2vec.py KDD_FOLDER

Both learn from the clicks that are left when each query user's last one is held out, and are scored on those clicks
by the same code. Times are of walking and training, without imports or building the graph.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import ROOT, peer_python, timed
from pytorch_lightning import Trainer
from torch_geometric.data import Data

from datamodules.events import Fold
from datamodules.gaps import time_scale
from datamodules.graph import WalkData, item_graph
from datamodules.kdd import read_kdd
from datamodules.kdd_split import split_clicks
from datamodules.kernels import thread_count
from zoo.graph.config import GraphEmbeddingConfig
from zoo.graph.model import MEDIAN_GAPS, GraphEmbedding, directions
from zoo.graph.skip_gram import SkipGram
from zoo.metrics import Metric
from zoo.topk import Catalogue

METRICS = (Metric("ndcg", 50), Metric("hr", 50))


def ours(graph: Data, config: GraphEmbeddingConfig) -> tuple[float, np.ndarray]:
    started = time.perf_counter()
    walks = WalkData(graph, config.walk_length, config.p, config.q, config.batch_size)
    module = SkipGram(config, walks.visits())
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    Trainer(accelerator="cpu", max_epochs=config.epochs, logger=False, **quiet).fit(module, walks)
    return time.perf_counter() - started, module.vectors()


def peer(graph: Data, config: GraphEmbeddingConfig) -> tuple[float, np.ndarray]:
    python = peer_python("pecanpy", ["pecanpy==2.0.9", "gensim==4.4.0"])
    walker = WalkData(graph).walker
    settings = json.dumps(config.model_dump(mode="json") | {"threads": thread_count()})
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder) / "graph.npz", Path(folder) / "vectors.npy"
        np.savez(files[0], indptr=walker.offsets, indices=walker.neighbours, data=graph.edge_weight.numpy())
        command = [python, ROOT / "benchmarks/peers/pecanpy_node2vec.py", *files, settings]
        result = json.loads(timed(command, {"NUMBA_NUM_THREADS": str(thread_count())}).output)
        return result["seconds"], np.load(files[1])


def accuracy(vectors: np.ndarray, fold: Fold, config: GraphEmbeddingConfig) -> str:
    model = GraphEmbedding(config)
    model.item_vectors, model.catalogue = directions(vectors), Catalogue.of(fold.visible, repeats=False)
    items = model.top_k(fold.held_out.queries, 50).items
    return "  ".join(f"{metric} {metric.of(items, fold.held_out.targets):.4f}" for metric in METRICS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--walks", type=int, default=10, help="from each node")
    arguments = parser.parse_args()
    config = GraphEmbeddingConfig(epochs=arguments.walks)
    fold = split_clicks(read_kdd(arguments.folder).events)
    graph = item_graph(fold.visible, config.weighted, time_scale(fold.visible, None, MEDIAN_GAPS))
    print(f"{graph.num_nodes:,} nodes, {graph.num_edges:,} edges, {config.epochs} walks each, {thread_count()} threads")
    for name, embed in (("nextstop", ours), ("PecanPy + gensim", peer)):
        seconds, vectors = embed(graph, config)
        print(f"{name:18}{seconds:7.1f} s  {accuracy(vectors, fold, config)}", flush=True)


if __name__ == "__main__":
    main()
