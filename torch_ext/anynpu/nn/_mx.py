"""A linear layer with a frozen weight in an MX format."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .._local import mx_dequantize, mx_matmul, mx_quantize
from ._linear import FromLinear

_DATA_DTYPES = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}
_BLOCK = 32
_BUFFERS = ("weight", "weight_scale")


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
            if value not in _DATA_DTYPES:
                raise ValueError(f"{name} is {value!r}; expected one of {', '.join(_DATA_DTYPES)}")
        if self.in_features % _BLOCK != 0:
            raise ValueError(
                f"linear has {self.in_features} in_features; expected a multiple of {_BLOCK}"
            )
        data, scale = mx_quantize(linear.weight.detach(), format)
        self.register_buffer("weight", self._as_stored("weight", data))
        self.register_buffer("weight_scale", self._as_stored("weight_scale", scale))
        self.copy_bias(linear.bias)

    def _as_stored(self, name: str, value: Tensor) -> Tensor:
        """The bytes of an output of mx_quantize, which a copy or a cast would take as numbers."""
        typed = _DATA_DTYPES[self.format] if name == "weight" else torch.float8_e8m0fnu
        if value.dtype not in (typed, torch.uint8):
            raise TypeError(
                f"the {name} of an {self.format} MXLinear has dtype {value.dtype}; expected "
                f"{typed} or its bytes, as mx_quantize gives them"
            )
        stored = value if value.dtype == torch.uint8 else value.detach().view(torch.uint8)
        # In a Linear's shape, a loader such as from_pretrained would take the bytes for its weight.
        if typed == torch.float8_e4m3fn and stored.ndim == 2 and stored.shape[1] % _BLOCK == 0:
            return stored.view(stored.shape[0], stored.shape[1] // _BLOCK, _BLOCK)
        return stored

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BUFFERS and isinstance(value, Tensor):
            value = self._as_stored(name, value)
        super().__setattr__(name, value)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in _BUFFERS:
            if isinstance(value := state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = self._as_stored(name, value)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if self.format == "mxfp8":
            weight = weight.flatten(1).view(torch.float8_e4m3fn)
        product = _StraightThrough.apply if torch.is_grad_enabled() else _product
        y: Tensor = product(input, weight, self.weight_scale, self.bias, self.input_format)
        return y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}, input_format={self.input_format}"
