"""implicit's cosine neighbours, in the peer's environment: LOG.npz HISTORIES.npz ITEMS.npy NEIGHBOURS K THREADS."""

import json
import sys
import timeit

import numpy as np
from implicit.nearest_neighbours import CosineRecommender
from scipy import sparse

clicks, histories = sparse.load_npz(sys.argv[1]), sparse.load_npz(sys.argv[2])
neighbours, k, threads = map(int, sys.argv[4:7])
model = CosineRecommender(K=neighbours, num_threads=threads)
fit = min(timeit.repeat(lambda: model.fit(clicks, show_progress=False), number=1, repeat=3))
lists = []
retrieve = timeit.timeit(lambda: lists.append(model.recommend(np.arange(histories.shape[0]), histories, k)), number=1)
np.save(sys.argv[3], lists[0][0])
print(json.dumps([fit, retrieve]))
