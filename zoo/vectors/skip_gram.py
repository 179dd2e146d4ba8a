"""Skip-gram with negative sampling, a whole walk at a time."""

import numpy as np
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional

from datamodules.graph.datamodule import NEGATIVES_PER_WALK
from zoo.vectors.config import GraphEmbeddingConfig

MAX_VISITS = 4.0
"""The pairs of a node that is expected more often than this in a batch are weighed down, as word2vec thins them."""


class SkipGram(LightningModule):
    """Skip-gram that scores all the pairs of a walk, and the negatives that they share, in one matrix product."""

    labels: Tensor
    pair_weights: Tensor
    damping: Tensor

    def __init__(self, config: GraphEmbeddingConfig, visits: np.ndarray, seed: int = 0) -> None:
        """`visits` is how often each node is expected in a batch: `WalkData.visits()`."""
        super().__init__()
        self.config = config
        shape = (len(visits), config.width)
        generator = torch.Generator().manual_seed(seed)
        self.centres = nn.Parameter((torch.rand(shape, generator=generator) - 0.5) / config.width)
        self.contexts = nn.Parameter(torch.zeros(shape))

        positive, negative = _pair_weights(config)
        labels = torch.cat([torch.ones_like(positive), torch.zeros_like(negative)], dim=1)
        damping = torch.from_numpy(MAX_VISITS / visits.clip(min=MAX_VISITS)).float()
        self.register_buffer("labels", labels, persistent=False)
        self.register_buffer("pair_weights", torch.cat([positive, negative], dim=1), persistent=False)
        self.register_buffer("damping", damping, persistent=False)

    def forward(self, walks: Tensor, negatives: Tensor, sparse: bool = False) -> Tensor:
        """The loss, summed over the walks' pairs."""
        others = torch.cat([walks, negatives], dim=1)
        centres = functional.embedding(walks, self.centres, sparse=sparse)
        logits = centres @ functional.embedding(others, self.contexts, sparse=sparse).mT
        weights = self.pair_weights * self.damping[walks][:, :, None] * self.damping[others][:, None, :]
        labels = self.labels.expand_as(logits)
        return functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        # DDP averages gradients, where the sum is wanted, and needs them dense.
        n_devices = self.trainer.world_size
        return self(*batch, sparse=n_devices == 1) * n_devices

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.SGD(self.parameters(), self.config.learning_rate, foreach=False)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def vectors(self) -> np.ndarray:
        return self.centres.detach().cpu().numpy()


def _pair_weights(config: GraphEmbeddingConfig) -> tuple[Tensor, Tensor]:
    """For each position of a walk, the weights of its pairs with the other positions, and with the negatives."""
    positions = torch.arange(config.walk_length)
    distances = (positions[:, None] - positions).abs()
    # The probability that a window of random size reaches so far.
    in_window = ((config.window + 1 - distances) / config.window).clamp(min=0)
    positive = in_window * (distances > 0)
    # Each positive pair calls for `config.negatives` negative ones, spread over those that the walk shares.
    n_pairs = positive.sum(1, keepdim=True)
    negative = n_pairs.expand(-1, NEGATIVES_PER_WALK) * config.negatives / NEGATIVES_PER_WALK
    return positive, negative
