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
    """Three dense layers over the latest items, their features, and what is known of the coming event."""

    def __init__(self, config: MlpConfig, shape: Shape) -> None:
        super().__init__(config, shape)
        known = [feature for feature in self.features if feature.known]
        past_only = [feature for feature in self.features if not feature.known]
        self.context = FeatureVectors(known, self.items, config.width)
        self.described = FeatureVectors(past_only, self.items, config.width)
        vectors_per_lag = 2 if past_only else 1
        n_vectors = config.lags * vectors_per_lag + bool(known)
        self.first = block(n_vectors * config.width, config.hidden)
        self.second = block(config.hidden, config.hidden)
        self.third = block(config.hidden, config.width)
        self.dropout = Dropout(config.dropout)

    def encode(self, batch: Batch) -> Tensor:
        lags, exists = batch.lags(self.config.lags)
        tokens = batch.tokens.flatten()[lags].masked_fill(~exists, self.shape.blank)
        parts = [self.items(tokens).flatten(1)]
        past_features = self.described(batch.features)
        if past_features:
            by_lag = nn.functional.embedding(lags, _sum(past_features)) * exists[..., None]
            parts.append(by_lag.flatten(1))
        known_features = self.context(batch.features, batch.slots)
        if known_features:
            parts.append(_sum(known_features))
        hidden = self.dropout(self.first(torch.cat(parts, dim=1)))
        hidden = self.dropout(hidden + self.second(hidden))
        return self.dropout(self.third(hidden))


def _sum(vectors: list[Tensor]) -> Tensor:
    return sum(vectors[1:], vectors[0])
