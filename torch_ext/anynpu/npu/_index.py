"""The ways in which callers name a device."""

import torch

DeviceLike = torch.device | str | int | None


def index_of(device: DeviceLike) -> int:
    """None, -1 and a device without an index all mean the current device."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"expected an npu device, but got {device}")
        device = device.index
    return torch.accelerator.current_device_index() if device is None or device < 0 else device
