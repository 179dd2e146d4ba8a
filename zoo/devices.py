"""The one place that chooses where networks compute. torch is loaded only when a device is asked for."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Literal

from datamodules.errors import UsageError
from datamodules.utils.terminal import say

if TYPE_CHECKING:
    import torch

Accelerator = Literal["auto", "cpu", "gpu"]

_accelerator: ContextVar[Accelerator] = ContextVar("accelerator", default="auto")


@contextmanager
def using_accelerator(accelerator: Accelerator) -> Iterator[None]:
    """Sets where the networks go that are trained or loaded inside the block."""
    token = _accelerator.set(accelerator)
    try:
        yield
    finally:
        _accelerator.reset(token)


def accelerator() -> Accelerator:
    """What `using_accelerator` set."""
    return _accelerator.get()


def gpu_count() -> int:
    """How many GPUs networks may use."""
    if accelerator() == "cpu":
        return 0
    import torch

    fault = gpu_fault()
    count = 0 if fault else torch.cuda.device_count()
    if accelerator() == "gpu" and not count:
        raise UsageError(f"--accelerator gpu: {fault or 'torch sees no GPU.'} See `nextstop doctor`.")
    if fault:
        _say_once(f"Using the CPU: {fault} See `nextstop doctor`.")
    return count


def chosen_device() -> "torch.device":
    """This process's current GPU, or else the CPU."""
    import torch

    return torch.device("cuda", torch.cuda.current_device()) if gpu_count() else torch.device("cpu")


def has_native_bf16(device: "torch.device") -> bool:
    """Whether the hardware computes in bf16. Where it is only emulated, fp32 is faster."""
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def describe(device: "torch.device") -> str:
    """Such as `NVIDIA H200, bf16`."""
    import torch

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{name}, {'bf16' if has_native_bf16(device) else 'fp32'}"


@cache
def gpu_fault() -> str | None:
    """Why the GPUs that are visible cannot be used. None if they can, or if there are none."""
    import torch

    if not torch.cuda.device_count():
        return None
    with warnings.catch_warnings(action="ignore"):
        try:
            capability = torch.cuda.get_device_capability()
        except RuntimeError as error:  # such as a driver that is too old
            return f"a GPU is visible, but CUDA does not start: {str(error).partition('. ')[0].strip('.')}."
        oldest = min(_capability(name) for name in torch.cuda.get_arch_list())
    if capability < oldest:
        return f"torch {torch.__version__} has no code for a GPU as old as the {torch.cuda.get_device_name()}."
    return None


def _capability(architecture: str) -> tuple[int, int]:
    """`sm_90a` gives (9, 0). The architectures of other makers count as the oldest."""
    digits = "".join(filter(str.isdigit, architecture)) if architecture.startswith(("sm_", "compute_")) else "0"
    return divmod(int(digits), 10)


_say_once = cache(say)
