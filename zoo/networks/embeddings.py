"""The tables that turn tokens and side features into vectors."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from datamodules.encoder import InputFeature, Shape

INITIAL_DEVIATION = 0.02


def table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.randn(rows, width) * INITIAL_DEVIATION, freeze=False)


class RowTable(nn.Embedding):
    """A row a token. Under the sampled softmax, a step updates only the rows that it touched."""

    def __init__(self, shape: Shape, width: int, deviation: float = INITIAL_DEVIATION) -> None:
        weights = torch.randn(shape.blank + 1, width) * deviation
        weights[shape.n_trained : shape.n_classes] = 0  # never trained: such an item is its content alone
        super().__init__(len(weights), width, _weight=weights)


class ItemVectors(nn.Module):
    """An item's own row plus a projection of its content, if it has any."""

    content: Tensor

    def __init__(self, shape: Shape, width: int, content_scale: float | None) -> None:
        super().__init__()
        self.rows, self.content_scale = RowTable(shape, width), content_scale
        projected = 0 if content_scale else shape.content_width
        self.register_buffer("content", torch.zeros(shape.blank + 1, projected))
        self.projection = nn.Linear(projected, width, bias=False) if projected else None
        if self.projection:
            # Content starts out louder than an item's own row, so that the network comes to rely on it.
            nn.init.normal_(self.projection.weight, std=3 * INITIAL_DEVIATION)

    @torch.no_grad()
    def set_content(self, content: Tensor) -> None:
        width = self.rows.embedding_dim
        if self.projection:
            self.content.copy_(content)
        elif self.content_scale and content.shape[1]:
            if content.shape[1] > width:
                content = content @ torch.linalg.eigh(content.T @ content).eigenvectors[:, -width:]
            described = content.any(dim=1)
            self.rows.weight[described, : content.shape[1]] = content[described] * self.content_scale

    def forward(self, tokens: Tensor | slice) -> Tensor:
        own = self.rows.weight[tokens] if isinstance(tokens, slice) else self.rows(tokens)
        return own + self.projection(self.content[tokens]) if self.projection else own


class FeatureVectors(nn.Module):
    """Embeds side features. With a `width` all get that size; otherwise a table is as wide as its rows' root."""

    def __init__(self, features: list[InputFeature], items: ItemVectors, width: int | None = None) -> None:
        super().__init__()
        self.features = features
        self.embed_items = items.forward  # shared, so not a child of this module
        self.layers = nn.ModuleList()
        self.total_width = 0
        for feature in features:
            layer: nn.Module
            if feature.kind == "categorical":
                layer = table(feature.size, size := width or max(2, min(64, math.ceil(math.sqrt(feature.size)))))
            elif feature.kind == "item":
                layer, size = nn.Identity(), items.rows.embedding_dim
            else:
                layer, size = (number_branch(feature.size, width), width) if width else (Scaled(), feature.size)
            self.layers.append(layer)
            self.total_width += size

    def forward(self, values: Mapping[str, Tensor], slots: Tensor | slice = slice(None)) -> list[Tensor]:
        """One tensor for each feature, with a row for each of these flat slots."""
        return [
            (self.embed_items if feature.kind == "item" else layer)(values[feature.name].flatten(0, 1)[slots])
            for feature, layer in zip(self.features, self.layers, strict=True)
        ]


class Scaled(nn.Module):
    """Brings standardised numbers to the size of fresh embeddings, which they would otherwise drown."""

    def forward(self, values: Tensor) -> Tensor:
        return values * INITIAL_DEVIATION


def number_branch(size: int, width: int) -> nn.Module:
    """The numbers are standardised already, so a bias does the work of a batch norm here."""
    return nn.Sequential(nn.Linear(size, width), nn.ReLU(), Scaled())
