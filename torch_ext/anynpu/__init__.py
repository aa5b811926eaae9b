"""One PyTorch program on Ascend, Cambricon or CPUs, chosen by a YAML file.

Importing this package registers the ops in torch.ops.npu and the backend "anynpu".
"""

from . import _torch_version  # noqa: F401 - must pass before the native libraries load

# isort: split
from ._C import Plugin, configure, plugin, reset_stats, stats
from ._dump import dump
from ._enable import enable_device

__all__ = [
    "Plugin",
    "configure",
    "dump",
    "enable_device",
    "plugin",
    "reset_stats",
    "stats",
]
