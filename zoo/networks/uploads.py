"""A batch's way to a GPU: one copy from pinned memory, for which the host does not wait."""

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def upload[Nested](value: Nested, device: torch.device) -> Nested:
    """The same nest of tuples and dicts, with its tensors on the device, where they are views of one buffer."""
    if device.type == "cpu":
        return value
    leaves, structure = pytree.tree_flatten(value)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    places.sort(key=lambda place: -leaves[place].itemsize)  # the widest types first, so that each is aligned
    parts = [leaves[place].numpy().ravel().view(np.uint8) for place in places]
    sizes = [len(part) for part in parts]
    pinned = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.concatenate(parts, out=pinned.numpy())
    buffer = pinned.to(device, non_blocking=True)
    for place, part in zip(places, buffer.split(sizes), strict=True):
        leaves[place] = part.view(leaves[place].dtype).view(leaves[place].shape)
    return pytree.tree_unflatten(leaves, structure)
