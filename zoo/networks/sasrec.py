"""SASRec (Kang and McAuley, 2018): causal self-attention, with pre-norm blocks and a tied output."""

from torch import Tensor, nn

from datamodules.batches import Batch
from datamodules.encoder import Shape
from zoo.networks.base import Network
from zoo.networks.config import SasRecConfig
from zoo.networks.cpu_layers import Dropout, Linear, attend, compute_type
from zoo.networks.embeddings import INITIAL_DEVIATION, FeatureVectors, table


class Block(nn.Module):
    """A pre-norm transformer block: self-attention, then a feed-forward layer, each with a residual connection."""

    def __init__(self, config: SasRecConfig) -> None:
        super().__init__()
        width = config.width
        inner = config.width * config.expansion
        self.heads = config.heads
        self.project = nn.Sequential(nn.LayerNorm(width), Linear(width, 3 * width))
        self.merge = nn.Sequential(Linear(width, width), Dropout(config.dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), Linear(width, inner), nn.GELU(), Linear(inner, width), Dropout(config.dropout)
        )

    def forward(self, states: Tensor, bias: Tensor, slots: Tensor | None = None) -> Tensor:
        """The new states: all in their rows, or only those of these flat slots."""
        projected = self.project(states).unflatten(2, (3, self.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)  # each rows x heads x slots x head width
        attended = attend(queries, keys, values, bias).transpose(1, 2).flatten(2)
        if slots is not None:
            states = states.flatten(0, 1).index_select(0, slots)
            attended = attended.flatten(0, 1).index_select(0, slots)
        states = states + self.merge(attended)
        return states + self.feed_forward(states)


class SasRec(Network[SasRecConfig]):
    """Transformer blocks over the sum of each event's item, position and feature vectors."""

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
        # 0 where a slot may look at another, and -1e9 where it may not.
        bias = (batch.visible(causal=True)[:, None].to(compute_type(states)) - 1) * 1e9
        *earlier, last = self.blocks
        for block in earlier:
            states = block(states, bias)
        return self.norm(last(states, bias, batch.slots))
