"""The tables that turn tokens and side features into vectors."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from datamodules.encoder import InputFeature, Shape

INITIAL_DEVIATION = 0.02


def table(rows: int, width: int) -> nn.Embedding:
    """An embedding table that starts from small random values."""
    return nn.Embedding.from_pretrained(torch.randn(rows, width) * INITIAL_DEVIATION, freeze=False)


class RowTable(nn.Embedding):
    """An embedding table with a row for each token. Under the sampled softmax, a step updates only the rows it used."""

    def __init__(self, shape: Shape, width: int, deviation: float = INITIAL_DEVIATION) -> None:
        weights = torch.randn(shape.blank + 1, width) * deviation
        weights[shape.n_trained : shape.n_classes] = 0  # never trained: such an item is its content alone
        super().__init__(len(weights), width, _weight=weights)


class ItemVectors(nn.Module):
    """An item's own row plus a projection of its content, if it has any."""

    content: Tensor

    def __init__(self, shape: Shape, width: int, content_scale: float | None) -> None:
        super().__init__()
        self.rows = RowTable(shape, width)
        self.content_scale = content_scale
        content_width = 0 if content_scale else shape.content_width
        self.register_buffer("content", torch.zeros(shape.blank + 1, content_width))
        self.projection = nn.Linear(content_width, width, bias=False) if content_width else None
        if self.projection:
            # Content starts out larger than an item's own row, so that the network comes to rely on it.
            nn.init.normal_(self.projection.weight, std=3 * INITIAL_DEVIATION)

    @torch.no_grad()
    def set_content(self, content: Tensor) -> None:
        """Stores the items' content for the projection or, with a `content_scale`, starts their rows from it."""
        width = self.rows.embedding_dim
        if self.projection:
            self.content.copy_(content)
        elif self.content_scale and content.shape[1]:
            if content.shape[1] > width:
                main_axes = torch.linalg.eigh(content.T @ content).eigenvectors[:, -width:]
                content = content @ main_axes
            has_content = content.any(dim=1)
            self.rows.weight[has_content, : content.shape[1]] = content[has_content] * self.content_scale

    def forward(self, tokens: Tensor | slice) -> Tensor:
        rows = self.rows.weight[tokens] if isinstance(tokens, slice) else self.rows(tokens)
        if not self.projection:
            return rows
        return rows + self.projection(self.content[tokens])


class FeatureVectors(nn.Module):
    """Embeds side features, each to `width` if that is given, or else to a width that suits the feature."""

    def __init__(self, features: list[InputFeature], items: ItemVectors, width: int | None = None) -> None:
        super().__init__()
        self.features = features
        self.embed_items = items.forward  # shared, so not a child of this module
        self.layers = nn.ModuleList()
        self.total_width = 0
        for feature in features:
            layer, size = _layer_for(feature, width, items.rows.embedding_dim)
            self.layers.append(layer)
            self.total_width += size

    def forward(self, values: Mapping[str, Tensor], slots: Tensor | slice = slice(None)) -> list[Tensor]:
        """One tensor for each feature, with a row for each of these flat slots."""
        vectors = []
        for feature, layer in zip(self.features, self.layers, strict=True):
            embed = self.embed_items if feature.kind == "item" else layer
            by_slot = values[feature.name].flatten(0, 1)
            vectors.append(embed(by_slot[slots]))
        return vectors


def _layer_for(feature: InputFeature, width: int | None, item_width: int) -> tuple[nn.Module, int]:
    """The layer that embeds a feature, and the width of its output."""
    if feature.kind == "categorical":
        root = math.ceil(math.sqrt(feature.size))
        size = width or max(2, min(64, root))
        return table(feature.size, size), size
    if feature.kind == "item":
        return nn.Identity(), item_width
    if width:
        return number_branch(feature.size, width), width
    return Scaled(), feature.size


class Scaled(nn.Module):
    """Brings standardised numbers to the size of fresh embeddings, which they would otherwise drown."""

    def forward(self, values: Tensor) -> Tensor:
        return values * INITIAL_DEVIATION


def number_branch(size: int, width: int) -> nn.Module:
    """Embeds numeric features. They are standardised already, so a bias does the work of a batch norm here."""
    return nn.Sequential(nn.Linear(size, width), nn.ReLU(), Scaled())
