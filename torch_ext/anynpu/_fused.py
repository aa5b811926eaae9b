"""The fused matmul ops, taking a process group or device mesh where the ops take a name."""

from typing import TypeAlias

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from .compat.distributed import mesh_group_name
from .compat.ordered_ops import declare_communicating

Group: TypeAlias = ProcessGroup | DeviceMesh | str | None

FUSED_OPS = ("matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul")
FUSED_OVERLOADS = tuple(getattr(torch.ops.npu, name).default for name in FUSED_OPS)

_library = torch.library.Library("npu", "FRAGMENT")
declare_communicating(_library, FUSED_OVERLOADS)


def group_name(group: Group) -> str:
    """The name by which the ops in `torch.ops.npu` know the group."""
    if group is None:
        return ""
    if isinstance(group, str):
        return group
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group is a {group.ndim}-D DeviceMesh; expected a 1-D one")
        return mesh_group_name(group)
    if isinstance(group, ProcessGroup):
        return group.group_name
    raise TypeError(
        f"group is {group!r}; expected a ProcessGroup that holds this rank, or a 1-D DeviceMesh"
    )


def matmul_all_reduce(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: Group = None,
    reduce_op: str = "sum",
    chunks: int = 0,
) -> Tensor:
    """`reduce(x @ weight) + bias` on every rank, for x `[..., K]` and weight `[K, N]`."""
    op = torch.ops.npu.matmul_all_reduce.default
    y: Tensor = op(x, weight, bias, group_name(group), reduce_op, chunks)
    return y


def matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: Group = None,
    reduce_op: str = "sum",
    chunks: int = 0,
) -> Tensor:
    """This rank's share along dim 0 of `reduce(x @ weight) + bias`."""
    op = torch.ops.npu.matmul_reduce_scatter.default
    y: Tensor = op(x, weight, bias, group_name(group), reduce_op, chunks)
    return y


def all_gather_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, group: Group = None, chunks: int = 0
) -> tuple[Tensor, Tensor]:
    """`gathered @ weight + bias` and `gathered`, which is all ranks' x along dim 0."""
    op = torch.ops.npu.all_gather_matmul.default
    y, gathered = op(x, weight, bias, group_name(group), chunks)
    return y, gathered
