"""PecanPy's walks and gensim's skip-gram, in the peer's environment: GRAPH.npz VECTORS.npy SETTINGS."""

import json
import sys
import time

import numpy as np
from gensim.models import Word2Vec
from pecanpy.pecanpy import SparseOTF

graph_file, vectors_file, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
graph = SparseOTF(p=settings["p"], q=settings["q"], workers=settings["threads"], random_state=0)
graph.read_npz(graph_file, weighted=True, implicit_ids=True)

started = time.perf_counter()
walks = graph.simulate_walks(settings["epochs"], settings["walk_length"] - 1)  # it counts steps, not nodes
walked = time.perf_counter()
model = Word2Vec(
    walks,
    vector_size=settings["width"],
    window=settings["window"],
    negative=settings["negatives"],
    sg=1,
    min_count=0,
    epochs=1,
    workers=settings["threads"],
)
print(json.dumps({"walks": walked - started, "seconds": time.perf_counter() - started}))
np.save(vectors_file, model.wv[graph.nodes])
