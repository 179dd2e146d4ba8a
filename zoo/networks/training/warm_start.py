"""A network for more events and items, which starts from what an earlier one learned."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from datamodules.encoder import Encoder
from datamodules.events import Events
from datamodules.utils import disk
from zoo.networks.base import Network
from zoo.networks.embeddings import ItemVectors, RowTable

RIDGE = 1e-4


def can_carry_over(earlier: Network, network: Network) -> bool:
    """Whether they differ only in their items' tables and content. A plugin may have other tables that grow."""
    shapes = [{name: tensor.shape for name, tensor in _other_tensors(each)} for each in (earlier, network)]
    return shapes[0] == shapes[1]


@torch.no_grad()
def carry_over(earlier: Network, earlier_encoder: Encoder, network: Network, encoder: Encoder) -> None:
    """Gives the network, which has its content already, the earlier one's weights."""
    tokens, earlier_tokens = _shared_tokens(earlier_encoder, encoder)
    is_trained = (earlier_tokens < earlier.shape.n_trained) | (earlier_tokens >= earlier.shape.n_classes)
    for (_, tensor), (_, learned) in zip(_other_tensors(network), _other_tensors(earlier), strict=True):
        tensor.copy_(learned)
    for name, module in network.named_modules():
        if isinstance(module, RowTable):
            learned = earlier.get_parameter(f"{name}.weight").cpu()
            module.weight[tokens[is_trained]] = learned[earlier_tokens[is_trained]]
    for name, module in network.named_modules():
        if isinstance(module, ItemVectors):
            vectors = earlier.get_submodule(name)(slice(None)).cpu()[earlier_tokens]
            _match_vectors(module, tokens, vectors, is_trained)


@torch.no_grad()
def place_new_items(earlier: Encoder, network: Network, encoder: Encoder, events: Events) -> None:
    """Starts each newly trained item at the mean of the known items that stand next to it in sequences.

    A short training could not carry it there from a random start.
    """
    is_known = np.zeros(events.n_items, bool)
    is_known[earlier.classes[: earlier.shape.n_trained]] = True
    is_new = ~is_known & (encoder.tokens[: events.n_items] < encoder.shape.n_trained)
    pairs = disk.joined(_neighbours(piece, is_new, is_known) for piece in events.pieces())
    tokens, neighbours = torch.from_numpy(encoder.tokens[pairs]).long().T
    placed, places, counts = tokens.unique(return_inverse=True, return_counts=True)
    for table in network.modules():
        if isinstance(table, RowTable):
            sums = torch.zeros(len(placed), table.embedding_dim).index_add_(0, places, table.weight[neighbours])
            table.weight[placed] = sums / counts[:, None]


def _other_tensors(network: Network) -> Iterator[tuple[str, Tensor]]:
    """The weights and buffers that do not depend on the items, by name."""
    of_items = [name for name, module in network.named_modules() if isinstance(module, ItemVectors | RowTable)]
    for name, tensor in (*network.named_parameters(), *network.named_buffers()):
        if not any(name.startswith(f"{module}.") for module in of_items):
            yield name, tensor


def _neighbours(events: Events, is_new: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """A row of a new and a known item for each time that they are adjacent."""
    rows = np.flatnonzero(events.positions)
    pairs = np.stack([events.items[rows - 1], events.items[rows]], axis=1)
    pairs = np.concatenate([pairs, pairs[:, ::-1]])
    return pairs[is_new[pairs[:, 0]] & is_known[pairs[:, 1]]]


def _shared_tokens(earlier: Encoder, encoder: Encoder) -> tuple[Tensor, Tensor]:
    """The tokens that both encoders have, as the later and as the earlier one numbers them."""
    tokens = encoder.tokens[earlier.classes]
    is_kept = tokens < encoder.shape.n_classes
    later = np.append(tokens[is_kept], [encoder.shape.rare, encoder.shape.blank])
    before = np.append(np.flatnonzero(is_kept), [earlier.shape.rare, earlier.shape.blank])
    return torch.from_numpy(later), torch.from_numpy(before)


def _match_vectors(items: ItemVectors, tokens: Tensor, vectors: Tensor, is_trained: Tensor) -> None:
    """Makes the tokens' vectors what they were, although a longer item table gives content other axes.

    The projection is fitted to the part that was content's. What it misses goes into the trained items' own rows.
    """
    if items.projection:
        content = items.content[tokens]
        projected = vectors - items.rows.weight[tokens] * is_trained[:, None]
        gram = (content.T @ content).double() + RIDGE * torch.eye(content.shape[1])
        items.projection.weight.copy_(torch.linalg.solve(gram, (content.T @ projected).double()).T)
    trained = tokens[is_trained]
    items.rows.weight[trained] += vectors[is_trained] - items(trained)
