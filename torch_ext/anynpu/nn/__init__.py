"""Layers and tensor-parallel styles that use the fused and MX ops."""

from ._mx import MXLinear
from ._parallel import ColumnParallelLinear, RowParallelLinear
from ._styles import ColwiseParallel, RowwiseParallel

__all__ = [
    "ColumnParallelLinear",
    "ColwiseParallel",
    "MXLinear",
    "RowParallelLinear",
    "RowwiseParallel",
]
