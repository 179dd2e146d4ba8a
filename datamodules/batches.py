"""Packed rows of encoded events as tensors, with everything hidden that a prediction must not see."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.encoder import Encoded, Encoder
from datamodules.events import Queries
from datamodules.network_inputs.packing import PADDING, PackedRows, Packing, Windows
from datamodules.utils.arrays import offsets_of

ROW_SLOTS = 32
"""Rows of queries are a multiple of this wide, at which attention on a CPU is thrice as fast."""


class Batch(NamedTuple):
    """Rows x slots. A slot stands for one event, and holds what is known before that event.

    Under the causal objective it also holds the previous event's item and the features that describe that item.
    Under the masked objective it holds its own, unless it is masked.
    """

    tokens: Tensor
    positions: Tensor
    features: dict[str, Tensor]
    slots: Tensor
    """The flat indices of the slots to predict."""

    def visible(self, causal: bool) -> Tensor:
        """Rows x slots x slots: whether a slot may look at another."""
        columns = torch.arange(self.positions.shape[1], device=self.positions.device)
        windows = columns - self.positions
        same_window = windows[:, :, None] == windows[:, None, :]
        return same_window & (columns[:, None] >= columns) if causal else same_window

    def lags(self, count: int) -> tuple[Tensor, Tensor]:
        """For each slot to predict: the flat indices of itself and the slots before it, and which of them exist."""
        back = torch.arange(count, device=self.slots.device)
        exists = self.positions.flatten()[self.slots, None] >= back
        return (self.slots[:, None] - back) * exists, exists


def make_batch(encoder: Encoder, encoded: Encoded, rows: PackedRows, predicted: np.ndarray) -> Batch:
    """`predicted` is a mask over the slots."""
    padding = rows.events == PADDING
    masked = encoder.options.objective == "masked"
    shown = np.maximum(rows.events - (0 if masked else 1), 0)
    hidden = padding | predicted if masked else padding
    features = {}
    for feature in encoder.shape.features:
        values = encoded.features[feature.name][rows.events if feature.known else shown]
        values[padding if feature.known else hidden] = 0
        features[feature.name] = torch.from_numpy(values)
    tokens = np.where(hidden, encoder.shape.blank, encoded.tokens[shown])
    slots = np.flatnonzero(predicted)
    return Batch(torch.from_numpy(tokens), torch.from_numpy(rows.positions), features, torch.from_numpy(slots))


class QueryBatches:
    """Batches that predict the coming events, each with the query that each of its predictions belongs to."""

    def __init__(self, encoder: Encoder, queries: Queries, slots: int) -> None:
        self.encoder = encoder
        self.encoded, offsets = encoder.encode(queries)
        coming_slot = int(encoder.options.objective == "masked")
        lengths = np.minimum(queries.history.lengths, encoder.options.max_length) + coming_slot
        self.widest = encoder.options.max_length + coming_slot
        self.windows = Windows(offsets[1:] - lengths, lengths)
        order = np.argsort(lengths, kind="stable")  # like with like keeps the rows short
        self.members = np.split(order, np.flatnonzero(np.diff(offsets_of(lengths[order])[:-1] // slots)) + 1)

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Batch]:
        members = self.members[index]
        windows = self.windows.take(members)
        layout = Packing.of(windows.lengths, min(-(-int(windows.lengths.max()) // ROW_SLOTS) * ROW_SLOTS, self.widest))
        ends = layout.places + windows.lengths - 1
        predicted = np.zeros((layout.n_rows, layout.width), dtype=bool)
        predicted.flat[ends] = True
        return members[np.argsort(ends)], make_batch(self.encoder, self.encoded, layout.fill(windows), predicted)
