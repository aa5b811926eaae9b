"""What the layers that are made from an nn.Linear share."""

import torch
from torch import Tensor, nn


def is_plain_linear(module: nn.Module) -> bool:
    """False also for a subclass whose own forward would be lost."""
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def copy_parameter(values: Tensor, like: Tensor) -> nn.Parameter:
    copy = values.detach().clone(memory_format=torch.contiguous_format)
    return nn.Parameter(copy, like.requires_grad)


class FromLinear(nn.Module):
    """Keeps the sizes of the whole layer."""

    bias: nn.Parameter | None

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        if not is_plain_linear(linear):
            raise TypeError(f"linear is a {type(linear).__name__}; expected an nn.Linear")
        self.out_features, self.in_features = linear.weight.shape
        self.train(linear.training)

    def copy_bias(self, bias: Tensor | None, values: Tensor | None = None) -> None:
        """Registers a copy of the bias, or of `values` if only a part of it is kept."""
        kept = None if bias is None else copy_parameter(bias if values is None else values, bias)
        self.register_parameter("bias", kept)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )
