"""Registers the torch.distributed backend "anynpu"."""

import atexit
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import _C
from .compat.device import UNCLAIMED_DEVICE, device_type
from .compat.distributed import declare_own_flight_recorder

NAME = "anynpu"


def register() -> None:
    """Registers the backend for the CPU and PrivateUse1.

    Called again once that device has its name, it becomes the device's default, unless it has one.
    """
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", device_type()])
    if dist.Backend.default_device_backend_map.get(UNCLAIMED_DEVICE) == NAME:
        del dist.Backend.default_device_backend_map[UNCLAIMED_DEVICE]
    declare_own_flight_recorder(NAME)


def _create(options: Any, _backend_options: object) -> Any:
    return _C.create_backend(options)


def make_gloo(store: dist.Store, prefix: str, rank: int, size: int, timeout: timedelta) -> object:
    """Makes what carries data between islands. Not every build of torch has its C++ headers."""
    return dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, timeout)


atexit.register(_C.prepare_for_exit)
