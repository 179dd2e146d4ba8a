"""From queries to a network's probabilities, and from those to the best items or the scores of given ones."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from datamodules.batches import QueryBatches
from datamodules.encoder import Encoder
from datamodules.events import Events, Queries
from datamodules.utils.threads import in_threads, thread_count
from zoo.networks.base import Network
from zoo.networks.cpu_layers import packed
from zoo.networks.heads import Cells
from zoo.networks.uploads import upload
from zoo.topk import Catalogue, Ranking

SLOTS_ON_CPU = 2**12
SLOTS_ON_GPU = 2**16
"""The most slots that are encoded at once."""
CELLS_ON_CPU = 2**21
CELLS_ON_GPU = 2**28
"""The most probabilities that are held at once."""
MIN_ROWS = 64
_THREAD_SETTING = threading.Lock()


class Scorer:
    """Answers queries with a network. It always computes in fp32, as bf16 scores would tie."""

    @torch.no_grad()
    def __init__(self, network: Network, encoder: Encoder) -> None:
        self.network = network
        self.encoder = encoder
        self.table = network.head.table()
        self.device = self.table.device

    def top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        ranking = Ranking.empty(len(queries), k)
        classes = self.encoder.classes

        def choose(rows: np.ndarray, history: Events, probabilities: Tensor) -> None:
            items = classes
            if not probabilities.is_cpu:  # only the items that could be among the best leave the device
                depth = min(2 * k + int(history.lengths.max()), len(classes))
                offered = torch.from_numpy(catalogue.offered[classes]).to(self.device)
                probabilities, columns = probabilities.masked_fill_(~offered, -1).topk(depth)
                items = classes[columns.cpu().numpy()]
            ranking.items[rows], ranking.scores[rows] = catalogue.best(history, items, probabilities.cpu().numpy(), k)

        self._for_each_chunk(queries, choose)
        return ranking

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        tokens = self.encoder.tokens[candidates]
        n_classes = len(self.table)
        scores = np.empty(candidates.shape, np.float32)

        def look_up(rows: np.ndarray, _: Events, probabilities: Tensor) -> None:
            columns = torch.from_numpy(tokens[rows].clip(max=n_classes - 1)).to(self.device, torch.long)
            scores[rows] = probabilities.gather(1, columns).cpu().numpy()

        self._for_each_chunk(queries, look_up)
        return np.where(tokens < n_classes, scores, 0)

    @torch.no_grad()
    def _for_each_chunk(self, queries: Queries, use: Callable[[np.ndarray, Events, Tensor], None]) -> None:
        """Hands `use` some queries at a time: their rows, their histories and a probability for every item."""
        batches = QueryBatches(self.encoder, queries, SLOTS_ON_CPU if self.table.is_cpu else SLOTS_ON_GPU)
        rows_that_fit = (CELLS_ON_CPU if self.table.is_cpu else CELLS_ON_GPU) // len(self.table)
        size = max(MIN_ROWS, rows_that_fit)
        table = packed(self.table, size) if len(queries) > size else self.table

        @torch.no_grad()  # each thread has its own mode
        def work(first: int, stop: int) -> None:
            for index in range(first, stop):
                rows, batch = batches[index]
                batch = upload(batch, self.device)
                sessions = self.network(batch)
                for start in range(0, len(rows), size):
                    part = slice(start, start + size)
                    piece = batch._replace(slots=batch.slots[part])
                    history = queries.history.take(rows[part])
                    seen = self._seen(history)
                    use(rows[part], history, self.network.probabilities(sessions[part], piece, table, seen))

        # A thread for each batch beats torch's threads within each operation, unless the batches are few or huge.
        if self.table.is_cpu and len(batches) >= 2 * thread_count() and rows_that_fit >= MIN_ROWS // 4:
            with _serial_torch():
                in_threads(work, len(batches), grain=1, most=1)
        else:
            work(0, len(batches))

    def _seen(self, history: Events) -> Cells | None:
        """The cells (query, token) of the items in each history. None if they may be recommended again."""
        if self.encoder.shape.repeats:
            return None
        cells = np.stack([history.owners, self.encoder.tokens[history.items]])
        has_output = cells[1] < len(self.table)
        owners, tokens = torch.from_numpy(cells[:, has_output]).to(self.device)
        return owners, tokens


@contextmanager
def _serial_torch() -> Iterator[None]:
    """Runs each torch operation inside the block on a single thread."""
    with _THREAD_SETTING:
        before = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)
