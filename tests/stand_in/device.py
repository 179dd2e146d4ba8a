"""A stand-in for a GPU, on which a CPU build of torch computes real numbers.

Its tensors live on torch's spare device type, and each hides a CPU tensor. Like CUDA it refuses to mix devices, and
casts by CUDA's autocast lists. It keeps a ledger of what a GPU would be asked to do, and of when the host would wait.
torch cannot forget a device, so only a process of its own may import this module.
"""

import re
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

NAME = "standin"
SIZED_BY_VALUES = {"_local_scalar_dense", "nonzero", "_unique2", "masked_select", "bincount", "equal", "_coalesce"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
WITHOUT_KERNEL = re.compile(r"(new_)?empty.*|_unsafe_view|_sparse_coo_tensor.*|is_coalesced|(sparse|dense)_dim|_nnz")


class Ledger:
    """Counts by operation."""

    def __init__(self):
        self.kernels = Counter()
        self.uploads = Counter()
        self.waits = Counter()


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
DEVICE = torch.device(NAME, 0)


class Remote(torch.Tensor):
    """A tensor on the stand-in."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, hidden):
        form = {"dtype": hidden.dtype, "layout": hidden.layout, "device": DEVICE}
        if not hidden.is_sparse:
            form |= {"strides": hidden.stride(), "storage_offset": hidden.storage_offset()}
        remote = cls._make_wrapper_subclass(cls, hidden.shape, **form)
        remote.hidden = hidden
        return remote

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise RuntimeError("The stand-in works only inside `with StandIn()`.")

    def tolist(self):
        return self.cpu().tolist()


class StandIn(TorchDispatchMode):
    """Inside this block the device works, and its work is entered in `ledger`."""

    def __init__(self):
        super().__init__()
        self.ledger = Ledger()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = _tensors_in((args, kwargs))
        remotes = {id(tensor.hidden): tensor for tensor in tensors if isinstance(tensor, Remote)}
        destination = args[0].device if operation._opname == "copy_" else kwargs.get("device")
        ends_there = destination.type == NAME if destination else bool(remotes)
        if not remotes and not ends_there:
            return operation(*args, **kwargs)

        if operation._opname in ("copy_", "_to_copy") and not (ends_there and len(remotes) == len(tensors)):
            is_async = ends_there and (kwargs.get("non_blocking") or any(args[2:]))
            (self.ledger.uploads if is_async else self.ledger.waits)[operation._opname] += 1
        else:
            self._enter(operation, args, tensors)

        args, kwargs = pytree.tree_map_only(Remote, lambda remote: remote.hidden, (args, kwargs))
        result = operation(*args, **kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
        if not ends_there:
            return result
        in_place = remotes if operation._schema.is_mutable else {}
        return pytree.tree_map_only(
            torch.Tensor, lambda tensor: in_place[id(tensor)] if id(tensor) in in_place else Remote(tensor), result
        )

    def _enter(self, operation, args, tensors):
        name = operation._opname
        on_host = [tensor for tensor in tensors if not isinstance(tensor, Remote)]
        if name in INDEXING and isinstance(args[0], Remote):
            # CUDA fetches indices and values from the host by itself, and counts a mask's hits there.
            waits = bool(on_host) or any(index.dtype == torch.bool for index in _tensors_in(args[1]))
        elif any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"{operation} got tensors of both the CPU and the stand-in.")
        else:
            waits = name in SIZED_BY_VALUES
        if waits:
            self.ledger.waits[name] += 1
        if not operation.is_view and not WITHOUT_KERNEL.fullmatch(name):
            self.ledger.kernels[name] += 1


def _tensors_in(nest):
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        """The CPU's would refuse any other device."""


def trainer_options():
    """What puts a Lightning Trainer on the stand-in, in bf16."""
    plugins = [MixedPrecision("bf16-mixed", NAME)]
    return {"accelerator": _Accelerator(), "strategy": SingleDeviceStrategy(DEVICE), "plugins": plugins}


def _autocast(operation, cuda_list, *args, **kwargs):
    """Calls the operation with the floats that CUDA would give it."""
    types = {tensor.dtype for tensor in _tensors_in(args)}
    is_narrow = cuda_list == "LOWER_PRECISION_FP" or (cuda_list == "PROMOTE" and torch.float32 not in types)

    def cast(tensor):
        is_cast = tensor.dtype in (torch.float32, torch.bfloat16)
        return tensor.to(torch.bfloat16 if is_narrow else torch.float32) if is_cast else tensor

    with torch.autocast(NAME, enabled=False):
        args, kwargs = pytree.tree_map_only(Remote, cast, (args, kwargs))
        return operation(*args, **kwargs)


@contextmanager
def installed():
    """Gives the stand-in CUDA's autocast, from the lists in torch's header, and yields the running `StandIn`."""
    key = "AutocastPrivateUse1"
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    listed, unlisted = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    unlisted.fallback(torch.library.fallthrough_kernel, key)
    lists = r"#define AT_FORALL_(LOWER_PRECISION_FP|FP32|FP32_SET_OPT_DTYPE|PROMOTE)\(_\)(.*)"
    for cuda_list, entries in re.findall(lists, header):
        for entry in re.findall(r"_\((.*?)\)", entries):
            name, _, overload = entry.partition(", ")
            operation = getattr(getattr(torch.ops.aten, name), overload or "default")
            listed.impl(operation, partial(_autocast, operation, cuda_list), key)
    torch._C._set_only_lift_cpu_tensors(True)  # else `torch.tensor(..., device=...)` would go round the mode
    with torch.autograd.set_multithreading_enabled(False), StandIn() as stand_in:
        yield stand_in
