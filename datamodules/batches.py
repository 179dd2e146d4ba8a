"""Packed rows of encoded events as tensors, with everything hidden that a prediction must not see."""

import math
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
        """The attention mask, rows x slots x slots: whether a slot may look at another."""
        columns = torch.arange(self.positions.shape[1], device=self.positions.device)
        window_starts = columns - self.positions
        same_window = window_starts[:, :, None] == window_starts[:, None, :]
        return same_window & (columns[:, None] >= columns) if causal else same_window

    def lags(self, count: int) -> tuple[Tensor, Tensor]:
        """For each slot to predict: the flat indices of itself and the slots before it, and which of them exist."""
        back = torch.arange(count, device=self.slots.device)
        exists = self.positions.flatten()[self.slots, None] >= back
        return (self.slots[:, None] - back) * exists, exists


def make_batch(encoder: Encoder, encoded: Encoded, rows: PackedRows, predicted: np.ndarray) -> Batch:
    """The tensors of packed rows, with what must be hidden blanked. `predicted` masks the slots to predict."""
    padding = rows.events == PADDING
    masked = encoder.options.objective == "masked"
    # The event whose item a slot shows: its own if the objective is masked, else the one before.
    shown = np.maximum(rows.events - (0 if masked else 1), 0)
    hidden = (padding | predicted) if masked else padding
    features = {}
    for feature in encoder.shape.features:
        values = encoded.features[feature.name][rows.events if feature.known else shown]
        values[padding if feature.known else hidden] = 0
        features[feature.name] = torch.from_numpy(values)
    tokens = np.where(hidden, encoder.shape.blank, encoded.tokens[shown])
    slots = np.flatnonzero(predicted)
    return Batch(torch.from_numpy(tokens), torch.from_numpy(rows.positions), features, torch.from_numpy(slots))


class QueryBatches:
    """Batches that predict the queries' coming events. Each comes with the query index of each prediction."""

    def __init__(self, encoder: Encoder, queries: Queries, slots: int) -> None:
        self.encoder = encoder
        self.encoded, offsets = encoder.encode(queries)
        coming_slot = int(encoder.options.objective == "masked")
        lengths = np.minimum(queries.history.lengths, encoder.options.max_length) + coming_slot
        self.widest = encoder.options.max_length + coming_slot
        self.windows = Windows(offsets[1:] - lengths, lengths)
        order = np.argsort(lengths, kind="stable")  # similar lengths in a batch keep its rows short
        # A new batch begins each time the running total of slots passes a multiple of `slots`.
        batch_numbers = offsets_of(lengths[order])[:-1] // slots
        self.members = np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1)

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Batch]:
        members = self.members[index]
        windows = self.windows.take(members)
        rounded_width = math.ceil(int(windows.lengths.max()) / ROW_SLOTS) * ROW_SLOTS
        packing = Packing.of(windows.lengths, min(rounded_width, self.widest))
        last_slots = packing.places + windows.lengths - 1
        predicted = np.zeros((packing.n_rows, packing.width), dtype=bool)
        predicted.flat[last_slots] = True
        batch = make_batch(self.encoder, self.encoded, packing.fill(windows), predicted)
        return members[np.argsort(last_slots)], batch
