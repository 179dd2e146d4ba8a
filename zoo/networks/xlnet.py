"""XLNet-SMF: Hugging Face's XLNet over event vectors, under a session-based matrix factorisation head."""

import torch
import transformers
from torch import Tensor, nn

from datamodules.batches import Batch
from datamodules.encoder import Shape
from zoo.networks.base import Network
from zoo.networks.config import XLNetConfig
from zoo.networks.cpu_layers import Dropout
from zoo.networks.embeddings import FeatureVectors

UNUSED = ("word_embedding.weight", "mask_emb", "r_s_bias", "seg_embed")


class XLNetSmf(Network[XLNetConfig]):
    """XLNet over the sum of each event's item vector and a projection of its side features."""

    def __init__(self, config: XLNetConfig, shape: Shape) -> None:
        super().__init__(config, shape)
        width = config.width
        self.side = FeatureVectors(self.features, self.items)
        self.join = nn.Linear(self.side.total_width, width, bias=False) if self.features else None
        self.entry = nn.Sequential(nn.LayerNorm(width), Dropout(config.dropout))
        self.xlnet = _build_xlnet(config)
        self.exit = nn.Linear(width, width)
        nn.init.eye_(self.exit.weight)
        nn.init.zeros_(self.exit.bias)

    def encode(self, batch: Batch) -> Tensor:
        states = self.items(batch.tokens)
        if self.config.objective == "masked":
            # A masked slot also gets the vector of the slot before it, so that attention need not learn to find it.
            follows = (batch.tokens == self.shape.blank) & (batch.positions > 0)
            states = states + states.roll(1, dims=1) * follows[..., None]
        if self.join:
            states = states + self.join(self._side_vectors(batch)).view(states.shape)
        # One mask holds padding, packing and causality: XLNet's own causal mode fails on padded batches.
        hidden = ~batch.visible(causal=self.config.objective == "causal")
        output = self.xlnet(inputs_embeds=self.entry(states), perm_mask=hidden.float(), use_mems=False)
        return self.exit(output.last_hidden_state.flatten(0, 1).index_select(0, batch.slots))

    def _side_vectors(self, batch: Batch) -> Tensor:
        return torch.cat(self.side(batch.features), dim=1)


def _build_xlnet(config: XLNetConfig) -> nn.Module:
    """Hugging Face's XLNet without a vocabulary, with faster dropout, and with its unused weights frozen."""
    sizes = {
        "d_model": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "d_inner": config.width * config.expansion,
    }
    no_words = {"vocab_size": 1, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    xlnet = transformers.XLNetModel(transformers.XLNetConfig(**sizes, **no_words, dropout=config.block_dropout))
    xlnet.dropout = nn.Identity()  # it would also drop the position codes, row by row, at great cost
    for layer in xlnet.layer:
        layer.rel_attn.dropout = layer.ff.dropout = Dropout(config.block_dropout)
    for name, weight in xlnet.named_parameters():
        weight.requires_grad = not name.endswith(UNUSED)  # DDP refuses weights that get no gradient
    return xlnet
