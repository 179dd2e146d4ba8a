"""torch's own layers, mended where they are slow on a CPU or fail on a tiny batch."""

import torch
from torch import Tensor, nn

WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_PRODUCTS = 2**22


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch gives fp32 products to MKL, which leaves AMD's AVX-512 idle. oneDNN is thrice as fast, but has no grad."""
    if weight.is_mkldnn or (_suits_onednn(weight) and inputs.numel() * len(weight) >= MIN_PRODUCTS):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


def packed(weight: Tensor, rows: int) -> Tensor:
    """The weight as `linear` reads it fastest, for many products with about so many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows) if _suits_onednn(weight) else weight


def _suits_onednn(weight: Tensor) -> bool:
    return WIDE_VECTORS and weight.is_cpu and not torch.is_grad_enabled() and compute_type(weight) == torch.float32


class Linear(nn.Linear):
    def forward(self, values: Tensor) -> Tensor:
        return linear(values, self.weight, self.bias)


class Dropout(nn.Dropout):
    """torch draws a float for each element, on one core. Four draws fit in one random integer: seven times as quick."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not self.p or values.device.type != "cpu":
            return super().forward(values)
        bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: values.numel()].view(values.shape)
        lowest_kept = min(round(self.p * 2**16), 2**16 - 1) - 2**15
        keep = draws.clamp_(max(lowest_kept - 1, -(2**15)), lowest_kept).sub_(lowest_kept - 1)
        return values * keep.to(values.dtype) * (1 / (1 - self.p))


class BatchNorm(nn.BatchNorm1d):
    """A step may leave a device with a single example, which has no variance: it uses the running statistics."""

    def forward(self, values: Tensor) -> Tensor:
        if len(values) > 1:
            return super().forward(values)
        return nn.functional.batch_norm(values, self.running_mean, self.running_var, self.weight, self.bias)


def compute_type(values: Tensor) -> torch.dtype:
    """The type in which matrix products of these values are formed right now."""
    device = values.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else values.dtype


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Scaled dot-product attention. In bf16 on a CPU, the fused kernel's backward pass is five times slower."""
    if queries.device.type != "cpu" or queries.dtype != torch.bfloat16:
        return nn.functional.scaled_dot_product_attention(queries, keys, values, bias)
    return torch.add(bias, queries @ keys.mT, alpha=queries.shape[-1] ** -0.5).softmax(dim=-1) @ values
