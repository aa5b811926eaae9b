"""PrivateUse1's name, module and generators, for which PyTorch has no public functions."""

from typing import Any

import torch

UNCLAIMED_DEVICE = "privateuseone"


def device_type() -> str:
    """The name that PrivateUse1 has now."""
    return torch._C._get_privateuse1_backend_name()


def register_device_module(name: str, module: Any) -> None:
    # torch.utils.checkpoint replays the device's random numbers only when this is set.
    module._initialized = True
    torch._register_device_module(name, module)


def default_generator(index: int) -> torch.Generator:
    return torch._C._accelerator_getDefaultGenerator(index)
