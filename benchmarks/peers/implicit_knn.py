"""implicit's cosine neighbours file to file, in the peer's environment: FOLDER OUT.csv NEIGHBOURS K THREADS FORKS.

The model is never saved. implicit fits in threads but recommends on one, so the queries go to forked processes.
"""

import multiprocessing
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from implicit.nearest_neighbours import CosineRecommender
from kdd_files import read
from pyarrow import csv
from scipy import sparse

folder, out = sys.argv[1], Path(sys.argv[2])
neighbours, k, threads, forks = map(int, sys.argv[3:7])


def matrix(rows: np.ndarray | slice) -> sparse.csr_matrix:
    cells = users[rows].astype(np.int32), items[rows].astype(np.int32)
    return sparse.csr_matrix((np.ones(len(cells[0])), cells), (len(asked_at), items.max() + 1)).minimum(1)


def answer(askers: np.ndarray) -> None:
    with out.open("ab", buffering=0) as file:  # each piece is appended whole
        for some in np.array_split(askers, len(askers) // 64 + 1):
            found, scores = model.recommend(some, histories[some], k)
            listed = found.ravel() >= 0
            columns = np.repeat(some, k), np.tile(np.arange(1, k + 1), len(some)), found, scores.astype(np.float32)
            piece = pa.BufferOutputStream()
            table = pa.table([column.ravel()[listed] for column in columns], list("abcd"))
            csv.write_csv(table, piece, csv.WriteOptions(include_header=False))
            file.write(piece.getvalue())


users, items, times = read(folder, "*_click-*.csv", "user", "item", "time")
askers, query_times = read(folder, "*_qtime-*.csv", "user", "time")
asked_at = np.zeros(max(users.max(), askers.max()) + 1)
asked_at[askers] = query_times
model = CosineRecommender(K=neighbours, num_threads=threads)
model.fit(matrix(slice(None)), show_progress=False)
histories = matrix(times < asked_at[users])
out.write_text("sequence_id,rank,item_id,score\n")
with multiprocessing.get_context("fork").Pool(forks) as pool:
    pool.map(answer, np.array_split(askers, 8 * forks))
