"""GRU-MS-SMF: a GRU over the latest stops, under a multi-stage head."""

import torch
from torch import Tensor, nn

from datamodules.batches import Batch
from datamodules.encoder import Shape
from zoo.networks.base import Network
from zoo.networks.config import GruConfig
from zoo.networks.cpu_layers import BatchNorm, Dropout
from zoo.networks.embeddings import FeatureVectors
from zoo.networks.heads import MultiStageHead, SoftmaxHead


def block(inputs: int, outputs: int, dropout: float) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), BatchNorm(outputs), nn.ReLU(), Dropout(dropout))


class Gru(nn.Module):
    """A GRU that computes each event's input gates once, however many of the overlapping windows hold the event."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 3 * width)
        self.from_state = nn.Linear(width, 3 * width)
        nn.init.orthogonal_(self.from_state.weight)

    def forward(self, inputs: Tensor, steps: Tensor) -> Tensor:
        """The last state of each row of `steps`, which lists rows of `inputs`, oldest first."""
        width = inputs.shape[1]
        gates = self.from_input(inputs)
        state = gates.new_zeros(len(steps), width)
        recurrent = self.from_state.bias.to(gates.dtype)
        for index, rows in enumerate(steps.T):
            if index:  # the first state is zero, which leaves only the bias
                recurrent = self.from_state(state)
            input_gates, input_new = gates.index_select(0, rows).split([2 * width, width], dim=-1)
            state_gates, state_new = recurrent.split([2 * width, width], dim=-1)
            reset, keep = torch.sigmoid(input_gates + state_gates).chunk(2, dim=-1)
            new_state = torch.tanh(torch.addcmul(input_new, reset, state_new))
            state = torch.lerp(new_state, state, keep)
        return state


class GruMsSmf(Network[GruConfig]):
    """A GRU over the latest items, then dense layers that also read the side features."""

    def __init__(self, config: GruConfig, shape: Shape) -> None:
        super().__init__(config, shape, None if config.tied else config.hidden)
        self.entry = Dropout(config.dropout)
        self.gru = Gru(config.width)
        self.gru.from_state.weight.requires_grad = config.lags > 1  # DDP refuses weights that get no gradient
        self.side = FeatureVectors(self.features, self.items)
        self.first = block(config.width + self.side.total_width, config.hidden, config.dropout)
        self.second = block(config.hidden, config.hidden, config.dropout)
        self.exit = nn.Linear(config.hidden, config.width) if config.tied else nn.Identity()
        if config.shortlist and isinstance(self.head, SoftmaxHead):
            self.head = MultiStageHead(self.head, self.items, config.shortlist)
            self.branch = nn.Sequential(
                block(config.hidden, config.hidden, config.dropout), nn.Linear(config.hidden, config.width)
            )
            self.shortcut = nn.Linear(config.hidden, config.width)

    def encode(self, batch: Batch) -> Tensor:
        lags, exists = batch.lags(self.config.lags)
        tokens = nn.functional.pad(batch.tokens.flatten(), (0, 1), value=self.shape.blank)
        blank_slot = len(tokens) - 1  # just added, for the lags that do not exist
        oldest_first = lags.masked_fill(~exists, blank_slot).flip(1)
        state = self.gru(self.entry(self.items(tokens)), oldest_first)
        first = self.first(torch.cat([state, *self.side(batch.features, batch.slots)], dim=1))
        second = self.second(first)
        rerank_inputs = [self.branch(first), self.shortcut(second)] if self.config.shortlist else []
        return torch.cat([self.exit(second), *rerank_inputs], dim=1)
