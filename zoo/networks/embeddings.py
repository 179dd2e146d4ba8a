"""The tables that turn tokens and side features into vectors."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from datamodules.batches import Members
from datamodules.encoder import InputFeature, Shape
from datamodules.kinds import count_kinds

INITIAL_DEVIATION = 0.02

_set_vectors: ContextVar[Tensor | None] = ContextVar("the vectors of a batch's sets", default=None)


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

    @contextmanager
    def with_sets(self, vectors: Tensor | None) -> Iterator[None]:
        """Inside the block, and on this thread alone, the tokens that follow the blank have these vectors."""
        token = _set_vectors.set(vectors)
        try:
            yield
        finally:
            _set_vectors.reset(token)

    def forward(self, tokens: Tensor | slice) -> Tensor:
        sets = _set_vectors.get()
        if sets is None or isinstance(tokens, slice):
            return self._of_items(tokens)
        n_plain = self.rows.num_embeddings
        of_sets = nn.functional.embedding((tokens - n_plain).clamp(min=0), sets)
        return torch.where((tokens >= n_plain)[..., None], of_sets, self._of_items(tokens.clamp(max=n_plain - 1)))

    def _of_items(self, tokens: Tensor | slice) -> Tensor:
        rows = self.rows.weight[tokens] if isinstance(tokens, slice) else self.rows(tokens)
        if not self.projection:
            return rows
        return rows + self.projection(self.content[tokens])


class SetVectors(nn.Module):
    """Pools the events of each slot. The sum has no order, and is scaled to be as long as one item's vector."""

    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__()
        # A factor, and not only a shift, so that the sum still tells which item had which kind.
        self.by_kind = nn.Parameter(torch.zeros(count_kinds(shape.types), 2 * width)) if shape.marks else None

    def forward(self, members: Members, items: ItemVectors) -> Tensor:
        vectors = items(members.tokens)
        if self.by_kind is not None:
            factors, shifts = nn.functional.embedding(members.kinds, self.by_kind).chunk(2, dim=1)
            vectors = vectors * (1 + factors) + shifts
        n_slots = len(members.bounds) - 1
        lengths = members.shares.new_zeros(n_slots).index_add_(0, members.slots, members.shares**2).sqrt()
        weighted = vectors * (members.shares / lengths[members.slots])[:, None]
        return weighted.new_zeros(n_slots, weighted.shape[1]).index_add(0, members.slots, weighted)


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
