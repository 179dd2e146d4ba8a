"""SASRec (Kang and McAuley, 2018): causal self-attention, with pre-norm blocks and a tied output."""

import torch
from torch import Tensor, nn

from datamodules.batches import Batch
from datamodules.encoder import Shape
from zoo.networks.base import Network
from zoo.networks.config import SasRecConfig
from zoo.networks.embeddings import INITIAL_DEVIATION, FeatureVectors, table
from zoo.networks.layers import Dropout, attend, compute_type


class Block(nn.Module):
    def __init__(self, config: SasRecConfig) -> None:
        super().__init__()
        width, inner = config.width, config.width * config.expansion
        self.heads = config.heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), Dropout(config.dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width), Dropout(config.dropout)
        )

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        queries, keys, values = self.project(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = attend(queries, keys, values, bias)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class SasRec(Network[SasRecConfig]):
    def __init__(self, config: SasRecConfig, shape: Shape) -> None:
        super().__init__(config, shape)
        self.positions = table(config.max_length, config.width)
        self.side = FeatureVectors(self.features, self.items, config.width)
        self.entry = nn.Sequential(nn.LayerNorm(config.width), Dropout(config.dropout))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=INITIAL_DEVIATION)
                nn.init.zeros_(layer.bias)

    def encode(self, batch: Batch) -> Tensor:
        states = self.items(batch.tokens) + self.positions(batch.positions)
        for vectors in self.side(batch.features):
            states = states + vectors.view(states.shape)
        states = self.entry(states)
        bias = (batch.visible(causal=True)[:, None].to(compute_type(states)) - 1) * 1e9
        for block in self.blocks:
            states = block(states, bias)
        return self.norm(torch.index_select(states.flatten(0, 1), 0, batch.slots))
