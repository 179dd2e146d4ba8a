"""MLP-SMF: dense layers over the latest stops and the coming one's context, under a tied head."""

import torch
from torch import Tensor, nn

from datamodules.batches import Batch
from datamodules.encoder import Shape
from zoo.networks.base import Network
from zoo.networks.config import MlpConfig
from zoo.networks.cpu_layers import BatchNorm, Dropout
from zoo.networks.embeddings import FeatureVectors


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), BatchNorm(outputs), nn.PReLU())


class MlpSmf(Network[MlpConfig]):
    def __init__(self, config: MlpConfig, shape: Shape) -> None:
        super().__init__(config, shape)
        self.context = FeatureVectors([f for f in self.features if f.known], self.items, config.width)
        self.described = FeatureVectors([f for f in self.features if not f.known], self.items, config.width)
        n_vectors = config.lags * (1 + bool(self.described.features)) + bool(self.context.features)
        self.first = block(n_vectors * config.width, config.hidden)
        self.second = block(config.hidden, config.hidden)
        self.third = block(config.hidden, config.width)
        self.dropout = Dropout(config.dropout)

    def encode(self, batch: Batch) -> Tensor:
        lags, exists = batch.lags(self.config.lags)
        parts = [self.items(batch.tokens.flatten()[lags].masked_fill(~exists, self.shape.blank)).flatten(1)]
        if described := self.described(batch.features):
            parts.append(
                (nn.functional.embedding(lags, sum(described[1:], described[0])) * exists[..., None]).flatten(1)
            )
        if context := self.context(batch.features, batch.slots):
            parts.append(sum(context[1:], context[0]))
        hidden = self.dropout(self.first(torch.cat(parts, dim=1)))
        hidden = self.dropout(hidden + self.second(hidden))
        return self.dropout(self.third(hidden))
