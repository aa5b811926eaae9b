"""The ops that need no peers."""

from collections.abc import Sequence

import torch
from torch import Tensor


def eltwise(xs: Sequence[Tensor], mode: str = "sum", coeffs: Sequence[float] = ()) -> Tensor:
    """The "sum" (weighted by `coeffs`), "prod" or "max" of tensors of one shape, in one pass."""
    y: Tensor = torch.ops.npu.eltwise.default(xs, mode, coeffs)
    return y


def mx_quantize(x: Tensor, format: str = "mxfp4") -> tuple[Tensor, Tensor]:
    """Data in "mxfp4" or "mxfp8", and a scale for every 32 values along the last dim."""
    data, scale = torch.ops.npu.mx_quantize.default(x, format)
    return data, scale


def mx_dequantize(data: Tensor, scale: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """The values that `data` and `scale` hold, by default in bfloat16."""
    y: Tensor = torch.ops.npu.mx_dequantize.default(data, scale, out_dtype)
    return y


def mx_matmul(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`a @ b.T + bias`, by default in bfloat16; a holds `[..., K]` values and b `[N, K]`."""
    y: Tensor = torch.ops.npu.mx_matmul.default(a, a_scale, b, b_scale, bias, out_dtype)
    return y
