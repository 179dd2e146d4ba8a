"""Packed rows of encoded events as tensors, with everything hidden that a prediction must not see."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.encoder import Encoded, Encoder
from datamodules.events import Queries
from datamodules.network_inputs.packing import PADDING, PackedRows, Packing, Windows
from datamodules.network_inputs.step_sets import StepSets
from datamodules.steps import MAX_EVENTS_IN_REACH
from datamodules.utils.arrays import offsets_of

ROW_SLOTS = 32
"""Rows of queries are a multiple of this wide, at which attention on a CPU is thrice as fast."""


class Members(NamedTuple):
    """The events that the slots show, where a slot is a set. Flat slot `s` has those at `bounds[s]:bounds[s + 1]`."""

    tokens: Tensor
    kinds: Tensor
    shares: Tensor
    """Of their slot's weight."""
    slots: Tensor
    bounds: Tensor


class Earlier(NamedTuple):
    """For each slot to predict, a row of the events that it and the slots before it show, newest first."""

    places: Tensor
    """In `Batch.event_tokens`."""
    lags: Tensor
    """How many slots back each stands."""
    shares: Tensor
    """Of its slot, and 0 for the padding."""


class Batch(NamedTuple):
    """Rows x slots. A slot stands for one step, and holds what is known before that step.

    Under the causal objective it also holds the previous step's token and the features that describe its items.
    Under the masked objective it holds its own, unless it is masked.
    """

    tokens: Tensor
    positions: Tensor
    features: dict[str, Tensor]
    slots: Tensor
    """The flat indices of the slots to predict."""
    members: Members | None = None
    """Where slots are sets. Each then has a token of its own, which follows the blank by its flat index."""
    is_goal: Tensor | None = None
    """For each slot to predict: whether it is asked for targets, and not for evidence. None means all."""

    @property
    def event_tokens(self) -> Tensor:
        """The item token of each event that the slots show."""
        return self.tokens.flatten() if self.members is None else self.members.tokens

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

    def earlier(self, count: int) -> Earlier:
        """The events within `lags(count)`. Of sets it takes the latest MAX_EVENTS_IN_REACH."""
        slots, exists = self.lags(count)
        if self.members is None:
            return Earlier(slots, torch.arange(count, device=slots.device).expand_as(slots), exists.float())
        members = self.members
        stops = members.bounds[self.slots + 1]
        firsts = members.bounds[self.slots + 1 - exists.sum(dim=1)]
        width = max(count, MAX_EVENTS_IN_REACH)
        if stops.is_cpu:  # a GPU would stop to tell how many are needed
            width = min(width, max((stops - firsts).tolist(), default=0))
        places = stops[:, None] - 1 - torch.arange(width, device=stops.device)
        exists = places >= firsts[:, None]
        places = places * exists
        lags = (self.slots[:, None] - members.slots[places]) * exists
        return Earlier(places, lags, members.shares[places] * exists)


def make_batch(encoder: Encoder, encoded: Encoded, rows: PackedRows, predicted: np.ndarray) -> Batch:
    """The tensors of packed rows, with what must be hidden blanked. `predicted` masks the slots to predict."""
    padding = rows.steps == PADDING
    masked = encoder.options.objective == "masked"
    # The step whose items a slot shows: its own if the objective is masked, else the one before.
    shown = np.maximum(rows.steps - (0 if masked else 1), 0)
    hidden = (padding | predicted) if masked else padding
    features = {}
    for feature in encoder.shape.features:
        values = encoded.features[feature.name][rows.steps if feature.known else shown]
        values[padding if feature.known else hidden] = 0
        features[feature.name] = torch.from_numpy(values)
    members = None
    if encoded.sets:
        members = _members(encoded.tokens, encoded.sets, shown.ravel(), ~hidden.ravel())
        own_tokens = encoder.shape.blank + 1 + np.arange(shown.size).reshape(shown.shape)
    else:
        own_tokens = encoded.tokens[shown]
    tokens = np.where(hidden, encoder.shape.blank, own_tokens)
    slots = np.flatnonzero(predicted)
    return Batch(torch.from_numpy(tokens), torch.from_numpy(rows.positions), features, torch.from_numpy(slots), members)


def _members(tokens: np.ndarray, sets: StepSets, steps: np.ndarray, is_shown: np.ndarray) -> Members:
    rows, sizes, shares = sets.members(steps, is_shown)
    slots = np.arange(len(steps)).repeat(sizes)
    arrays = (tokens[rows], sets.kinds[rows].astype(np.int32), shares, slots, offsets_of(sizes))
    return Members(*map(torch.from_numpy, arrays))


class QueryBatches:
    """Batches that predict the queries' coming events. Each comes with the query index of each prediction."""

    def __init__(self, encoder: Encoder, queries: Queries, slots: int) -> None:
        self.encoder = encoder
        self.encoded, offsets = encoder.encode(queries)
        coming_slot = int(encoder.options.objective == "masked")
        lengths = np.minimum(np.diff(offsets) - 1, encoder.options.max_length) + coming_slot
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
