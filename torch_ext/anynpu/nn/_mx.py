"""A linear layer with a frozen weight in an MX format."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .._local import mx_dequantize, mx_matmul, mx_quantize
from ._linear import FromLinear

_FORMATS = ("mxfp4", "mxfp8")


def _product(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, format: str) -> Tensor:
    return mx_matmul(*mx_quantize(x, format), weight, scale, bias, x.dtype)


class _StraightThrough(torch.autograd.Function):
    """Differentiates as if the input had not been rounded."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, format: str
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return _product(x, weight, scale, bias, format)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, Tensor | None, None]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            weight, scale = ctx.saved_tensors
            grad_x = torch.ops.anynpu.matmul.default(grad, mx_dequantize(weight, scale, grad.dtype))
        if ctx.needs_input_grad[3]:
            grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0)
        return grad_x, None, None, grad_bias, None


class MXLinear(FromLinear):
    """Quantises the weight of `linear` once, and each input as it arrives.

    `input_format` defaults to `format`. The buffers are bytes, so casting the module keeps them.
    """

    weight: Tensor
    weight_scale: Tensor

    def __init__(
        self, linear: nn.Linear, format: str = "mxfp4", *, input_format: str | None = None
    ) -> None:
        super().__init__(linear)
        self.format = format
        self.input_format = format if input_format is None else input_format
        for name, value in (("format", self.format), ("input_format", self.input_format)):
            if value not in _FORMATS:
                raise ValueError(f"{name} is {value!r}; expected one of {', '.join(_FORMATS)}")
        if self.in_features % 32 != 0:
            raise ValueError(
                f"linear has {self.in_features} in_features; expected a multiple of 32"
            )
        data, scale = mx_quantize(linear.weight.detach(), format)
        self.register_buffer("weight", data.view(torch.uint8))
        self.register_buffer("weight_scale", scale.view(torch.uint8))
        self.copy_bias(linear.bias)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight if self.format == "mxfp4" else self.weight.view(torch.float8_e4m3fn)
        product = _StraightThrough.apply if torch.is_grad_enabled() else _product
        y: Tensor = product(input, weight, self.weight_scale, self.bias, self.input_format)
        return y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}, input_format={self.input_format}"
