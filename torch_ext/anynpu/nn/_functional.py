"""Tensor-parallel linear maps on plain local tensors, with the unsplit model's gradients."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._fused import Group, group_name
from ..compat.distributed import functional_collectives as _collectives
from ..compat.distributed import resolve_group

_ops = torch.ops.npu


@dataclass(frozen=True)
class Place:
    """This rank's place in a group. It holds the group by name, so layers can be copied."""

    group: str
    rank: int
    size: int

    @staticmethod
    def within(group: Group) -> "Place":
        name = group_name(group)
        resolved = resolve_group(name)
        return Place(str(name or resolved.group_name), resolved.rank(), resolved.size())

    def longest_share(self, length: int) -> int:
        return -(-length // self.size)

    def share_length(self, length: int) -> int:
        longest = self.longest_share(length)
        return max(0, min(longest, length - self.rank * longest))

    def share(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's part along `dim`, cut as DTensor's Shard cuts it."""
        length = tensor.shape[dim]
        start = min(self.rank * self.longest_share(length), length)
        return tensor.narrow(dim, start, self.share_length(length))


def _gather_features(share: Tensor, features: int, place: Place) -> Tensor:
    missing = place.longest_share(features) - share.shape[-1]
    padded = torch.nn.functional.pad(share, (0, missing)) if missing else share.contiguous()
    shares: Tensor = _collectives.wait_tensor.default(
        _collectives.all_gather_into_tensor.default(padded.unsqueeze(0), place.size, place.group)
    )
    whole = shares.movedim(0, -2).flatten(-2)
    return (whole if whole.shape[-1] == features else whole[..., :features]).contiguous()


class _GatherFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, features: int, place: Place) -> Tensor:
        ctx.place = place
        # Not a view, so that the caller may change it in place.
        return _gather_features(share, features, place).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.place.share(grad, -1), None, None


class _SplitFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, place: Place) -> Tensor:
        ctx.features, ctx.place = whole.shape[-1], place
        return place.share(whole, -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gather_features(grad, ctx.features, ctx.place), None


class _ReplicatedInputLinear(torch.autograd.Function):
    """Each rank holds only a term of the input's gradient, so the backward pass sums them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.group = group
        return local_linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        # Under autocast, the gradient has the dtype that the forward pass computed in.
        grad_x = _ops.matmul_all_reduce.default(grad, weight.to(grad.dtype), None, ctx.group)
        rows = grad.unsqueeze(0).flatten(0, -2)
        grad_weight = grad_bias = None
        if ctx.needs_input_grad[1]:
            inputs = x.to(grad.dtype).unsqueeze(0).flatten(0, -2)
            grad_weight = torch.ops.anynpu.matmul.default(rows.t(), inputs)
        if ctx.needs_input_grad[2]:
            grad_bias = torch.ops.anynpu.matmul.default(rows.new_ones(rows.shape[0]), rows)
        return grad_x, grad_weight, grad_bias, None


def _is_differentiated(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def gather_features(share: Tensor, features: int, place: Place) -> Tensor:
    """Joins the ranks' shares of the last dim."""
    if not _is_differentiated(share):
        return _gather_features(share, features, place)
    whole: Tensor = _GatherFeatures.apply(share, features, place)
    return whole


def split_features(whole: Tensor, place: Place) -> Tensor:
    """This rank's share of the last dim of a tensor that is equal on all ranks."""
    if not _is_differentiated(whole):
        return place.share(whole, -1)
    share: Tensor = _SplitFeatures.apply(whole, place)
    return share


def local_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.anynpu.matmul.default(x, weight.t(), bias)
    return y


def _check_sequence_dim(x: Tensor, dim: int) -> None:
    if not -x.ndim <= dim < x.ndim or dim % x.ndim == x.ndim - 1:
        raise ValueError(
            f"the sequence dim is {dim} and the input has shape {list(x.shape)}; "
            "expected a dim before the features"
        )


def column_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, place: Place, sequence_dim: int | None
) -> Tensor:
    """This rank's output features, from an input that is whole or split along `sequence_dim`."""
    y: Tensor
    if sequence_dim is not None:
        _check_sequence_dim(x, sequence_dim)
        rows = x.movedim(sequence_dim, 0)
        y = _ops.all_gather_matmul.default(rows, weight.t(), bias, place.group)[0]
        return y.movedim(0, sequence_dim).contiguous()
    if not _is_differentiated(x):
        return local_linear(x, weight, bias)
    y = _ReplicatedInputLinear.apply(x, weight, bias, place.group)
    return y


def row_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, place: Place, sequence_dim: int | None
) -> Tensor:
    """The output, whole or split along `sequence_dim`, from this rank's input features."""
    y: Tensor
    if sequence_dim is None:
        y = _ops.matmul_all_reduce.default(x, weight.t(), bias, place.group)
        return y
    _check_sequence_dim(x, sequence_dim)
    rows = x.movedim(sequence_dim, 0)
    length = rows.shape[0]
    # The op gives every rank the same number of rows.
    missing = place.longest_share(length) * place.size - length
    if missing:
        rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
    y = _ops.matmul_reduce_scatter.default(rows, weight.t(), bias, place.group)
    if missing:
        y = y[: place.share_length(length)]
    return y.movedim(0, sequence_dim).contiguous()
