"""Packed rows of encoded events as tensors, with everything hidden that a prediction must not see."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.encoder import Encoded, Encoder
from datamodules.events import Queries, offsets_of
from datamodules.packing import PADDING, Layout, Rows, Windows

SLOTS_PER_QUERY_BATCH = 4096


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


def make_batch(encoder: Encoder, encoded: Encoded, rows: Rows, predicted: np.ndarray) -> Batch:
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


def query_batches(encoder: Encoder, queries: Queries) -> Iterator[tuple[np.ndarray, Batch]]:
    """Batches that predict the coming events, each with the query that each of its predictions belongs to."""
    encoded, offsets = encoder.encode(queries)
    coming_slot = int(encoder.options.objective == "masked")
    lengths = np.minimum(queries.history.lengths, encoder.options.max_length) + coming_slot
    windows = Windows(offsets[1:] - lengths, lengths)
    order = np.argsort(lengths, kind="stable")  # like with like keeps the rows short
    batch_of = offsets_of(lengths[order])[:-1] // SLOTS_PER_QUERY_BATCH
    for members in np.split(order, np.flatnonzero(np.diff(batch_of)) + 1):
        layout = Layout.of(lengths[members])
        ends = layout.places + lengths[members] - 1
        predicted = np.zeros((layout.n_rows, layout.width), dtype=bool)
        predicted.flat[ends] = True
        yield members[np.argsort(ends)], make_batch(encoder, encoded, layout.fill(windows.take(members)), predicted)
