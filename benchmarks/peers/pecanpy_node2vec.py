"""PecanPy's walks and gensim's skip-gram from file to file, in the peer's environment: FOLDER OUT.parquet SETTINGS.

The graph has the weights of `datamodules.graph.item_graph`.
"""

import json
import sys

import numpy as np
import pyarrow as pa
from gensim.models import Word2Vec
from kdd_files import read
from pecanpy.pecanpy import SparseOTF
from pyarrow import parquet
from scipy import sparse

folder, out, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
lines = np.stack(read(folder, "*_click-*.csv", "user", "item", "time"))
lines = lines[:, np.lexsort(lines[[1, 2, 0]])]
users, items, times = lines[:, np.diff(lines, prepend=-1).any(axis=0)]
ids, items, counts = np.unique(items.astype(int), return_inverse=True, return_counts=True)
gaps, within = np.diff(times), np.diff(users) == 0
rows = np.flatnonzero(within & (np.diff(items) != 0))
closeness = 1 / (1 + gaps[rows] / (100 * np.median(gaps[within & (gaps > 0)])))
sources, targets = items[np.r_[rows, rows + 1]], items[np.r_[rows + 1, rows]]
weights = np.log1p(counts[sources] / counts[targets]).clip(max=3) * np.r_[closeness, 0.8 * closeness]
edges = sparse.csr_matrix((weights.astype(np.float32), (sources, targets)), (len(ids), len(ids)))

graph = SparseOTF(p=settings["p"], q=settings["q"], workers=settings["threads"], random_state=0)
graph.indptr, graph.indices, graph.data = edges.indptr.astype(np.uint32), edges.indices.astype(np.uint32), edges.data
graph.set_node_ids(ids.astype(str).tolist())
model = Word2Vec(
    graph.simulate_walks(settings["epochs"], settings["walk_length"] - 1),  # it counts steps, not nodes
    vector_size=settings["width"],
    window=settings["window"],
    negative=settings["negatives"],
    alpha=settings["learning_rate"],
    sg=1,
    min_count=0,
    epochs=1,
    workers=settings["threads"],
)
vectors = pa.FixedSizeListArray.from_arrays(model.wv.vectors.ravel(), settings["width"])
parquet.write_table(pa.table({"item_id": model.wv.index_to_key, "vector": vectors}), out)
