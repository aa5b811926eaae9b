"""Turns on the accelerator device."""

import os
import threading

import torch

from . import _C, _backend, _extensions
from .compat.device import UNCLAIMED_DEVICE, device_type, register_device_module

_lock = threading.Lock()
_enabled: torch.device | None = None


def enable_device() -> torch.device:
    """Returns this rank's accelerator device and makes it current.

    The first call registers the configured plugin as PyTorch's `npu` device, which cannot be
    undone. If a vendor's extension has registered a device already, that one is used instead.
    """
    global _enabled
    with _lock:
        if _enabled is None:
            owner = device_type()
            _enabled = _register_npu() if owner == UNCLAIMED_DEVICE else _foreign_device(owner)
            _backend.register()  # under the device's name
        torch.get_device_module(_enabled).set_device(_enabled.index)
        return _enabled


def is_enabled() -> bool:
    return _enabled is not None


def _index_for_rank(device_count: int) -> int:
    """Ranks share devices in turn when there are fewer devices than ranks."""
    if device_count == 0:
        raise RuntimeError("anynpu.enable_device() found no device")
    local_rank = os.environ.get("LOCAL_RANK", "0")
    if not local_rank.isdecimal():
        raise ValueError(f"LOCAL_RANK is {local_rank!r}; expected a number from 0 up")
    return int(local_rank) % device_count


def _foreign_device(name: str) -> torch.device:
    device = torch.device(name, _index_for_rank(torch.get_device_module(name).device_count()))
    _extensions.adopt(device)
    return device


def _register_npu() -> torch.device:
    from anynpu import _device, npu

    if _device.autograd_has_started():
        raise RuntimeError(
            "anynpu.enable_device() was called too late: a backward pass has already run, and "
            "autograd does not look for devices again. Call it at the start of the program."
        )
    index = _index_for_rank(_device.device_count())
    _device.install(index)
    _C.serve_device("anynpu")
    torch.utils.rename_privateuse1_backend("npu")
    register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # An earlier torch.manual_seed() counts. Without one, the CPU's seed is random too.
    npu.manual_seed_all(torch.initial_seed())
    if _device.has_host_memory():
        # Autograd's device thread would start a second OpenMP team on the same cores.
        torch.autograd.set_multithreading_enabled(False)
    return torch.device("npu", index)
