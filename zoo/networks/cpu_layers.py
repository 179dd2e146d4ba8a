"""torch's own layers, mended where they are slow on a CPU or fail on a tiny batch."""

import torch
from torch import Tensor, nn

HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_PRODUCTS = 2**22


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`nn.functional.linear`, through oneDNN for large fp32 products that need no gradient.

    torch gives fp32 products to MKL, which leaves AMD's AVX-512 idle. oneDNN is three times as fast there.
    """
    if weight.is_mkldnn or (_suits_onednn(weight) and inputs.numel() * len(weight) >= MIN_PRODUCTS):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


def packed(weight: Tensor, rows: int) -> Tensor:
    """The weight in the layout that `linear` reads fastest, for many products with inputs of about `rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows) if _suits_onednn(weight) else weight


def _suits_onednn(weight: Tensor) -> bool:
    return HAS_AVX512 and weight.is_cpu and not torch.is_grad_enabled() and compute_type(weight) == torch.float32


class Linear(nn.Linear):
    """`nn.Linear` that uses the faster `linear` when no gradient is needed."""

    def forward(self, values: Tensor) -> Tensor:
        return linear(values, self.weight, self.bias)


class Dropout(nn.Dropout):
    """Dropout that is seven times as fast on a CPU.

    torch draws a float for each element, on one core. This cuts four 16-bit draws from each random 64-bit integer.
    """

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not self.p or values.device.type != "cpu":
            return super().forward(values)
        n_integers = (values.numel() + 3) // 4
        bits = torch.empty(n_integers, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: values.numel()].view(values.shape)
        lowest_kept = min(round(self.p * 2**16), 2**16 - 1) - 2**15
        highest_dropped = lowest_kept - 1
        # Clamping to these two neighbours and subtracting the lower gives a mask of 0 and 1, in place.
        keep = draws.clamp_(max(highest_dropped, -(2**15)), lowest_kept).sub_(highest_dropped)
        return values * keep.to(values.dtype) * (1 / (1 - self.p))


class BatchNorm(nn.BatchNorm1d):
    """Batch norm that uses its running statistics for a batch of one example, which has no variance."""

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
    scale = queries.shape[-1] ** -0.5
    attention = torch.add(bias, queries @ keys.mT, alpha=scale).softmax(dim=-1)
    return attention @ values
