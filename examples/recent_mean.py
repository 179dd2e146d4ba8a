"""A network of your own: python cli.py fit --plugin examples/recent_mean.py --model examples/recent_mean.yaml"""

import torch
from torch import Tensor, nn

from datamodules.batches import Batch
from datamodules.encoder import Shape
from zoo.networks.base import Network
from zoo.networks.config import NetworkConfig


class RecentMean(Network["RecentMeanConfig"]):
    """A learned weighted mean of the latest items' vectors."""

    def __init__(self, config: "RecentMeanConfig", shape: Shape) -> None:
        super().__init__(config, shape)
        self.weights = nn.Parameter(torch.ones(config.lags))
        self.exit = nn.Sequential(nn.Linear(config.width, config.width), nn.LayerNorm(config.width))

    def encode(self, batch: Batch) -> Tensor:
        slots, exists = batch.lags(self.config.lags)
        vectors = self.items(batch.tokens.flatten()[slots])
        weights = self.weights * exists  # 0 where the history is shorter than `lags`
        weighted_sum = (vectors * weights[..., None]).sum(dim=1)
        return self.exit(weighted_sum)


class RecentMeanConfig(NetworkConfig):
    """The options that a spec of the kind `recent_mean` may set."""

    network = RecentMean
    kind: str = "recent_mean"
    lags: int = 3
    """How many of the latest items count."""
