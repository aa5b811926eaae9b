"""One PyTorch program on Ascend, Cambricon or CPUs, chosen by a YAML file.

Importing this package registers the ops in torch.ops.npu and the backend "anynpu".
"""

import importlib
from types import ModuleType

from .compat import (
    version as _version,  # noqa: F401 - checks torch before the native libraries load
)

# isort: split
from . import _backend
from ._C import Plugin, configure, plugin, reset_stats, stats
from ._dump import dump
from ._enable import enable_device
from ._fused import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from ._local import eltwise, mx_dequantize, mx_matmul, mx_quantize

__all__ = [
    "Plugin",
    "all_gather_matmul",
    "configure",
    "dump",
    "eltwise",
    "enable_device",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "mx_dequantize",
    "mx_matmul",
    "mx_quantize",
    "plugin",
    "reset_stats",
    "stats",
]

_backend.register()


def __getattr__(name: str) -> ModuleType:
    # anynpu.nn imports DTensor, which takes long.
    if name == "nn":
        return importlib.import_module(".nn", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
