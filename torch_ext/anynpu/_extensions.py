"""Works on the device of a vendor's own PyTorch extension."""

import ctypes
import os
from dataclasses import dataclass

import torch

from . import _C


@dataclass(frozen=True)
class _Extension:
    package: str
    plugin: str | None = None
    # For releases whose streams have no native_handle: a library and a C++ method in it that
    # returns the SDK's stream, of a class that holds nothing but a c10::Stream.
    stream_method: tuple[str, str] | None = None
    # The rest is as in DeviceOwner, in bridge.h.
    emulated_dtypes: tuple[torch.dtype, ...] = ()
    layout_op: str = ""
    plain_layouts: tuple[int, ...] = ()
    layout_remedy: str = ""


# By the name of their device.
_EXTENSIONS = {
    "npu": _Extension(
        "torch_npu",
        "ascend",
        layout_op="npu::get_npu_format",
        plain_layouts=(0, 1, 2, 30),  # NCHW, NHWC, ND, NCDHW
        layout_remedy="convert it with torch_npu.npu_format_cast(tensor, 2)",
    ),
    "mlu": _Extension(
        "torch_mlu",
        "cambricon",
        stream_method=("libtorch_mlu.so", "_ZNK9torch_mlu9MLUStream6streamEv"),
        emulated_dtypes=(torch.float64, torch.complex128),
    ),
}


def adopt(device: torch.device) -> None:
    """Lets the configured plugin serve the device, if it drives the same hardware."""
    extension = _EXTENSIONS.get(device.type, _Extension(f"the '{device.type}' extension"))
    _check_plugin(extension)
    _C.serve_device(
        extension.package,
        _stream_function(extension, device),
        extension.emulated_dtypes,
        extension.layout_op,
        extension.plain_layouts,
        extension.layout_remedy,
    )


def _check_plugin(extension: _Extension) -> None:
    name, origin, _ = _C.chosen_plugin()
    if extension.plugin:
        fits = name == extension.plugin
    else:
        is_for_another = any(name == other.plugin for other in _EXTENSIONS.values())
        fits = not is_for_another and not _C.plugin().host_memory
    if not fits:
        wanted = f"the plugin '{extension.plugin}'" if extension.plugin else "its hardware's plugin"
        raise RuntimeError(
            f"{extension.package} owns PyTorch's device, but {origin} chooses the plugin "
            f"'{name}'. Choose {wanted}, or keep the extension from loading "
            "(TORCH_DEVICE_BACKEND_AUTOLOAD=0)."
        )
    _C.plugin()


def _stream_function(extension: _Extension, device: torch.device) -> int:
    """The address of what gives a stream's SDK handle, or 0 where PyTorch can ask for it."""
    try:
        _ = torch.accelerator.current_stream(device).native_handle  # type: ignore[attr-defined]
    except RuntimeError as missing:
        problem = f"{extension.package} does not give its streams' native handles"
        if extension.stream_method is None:
            raise RuntimeError(problem) from missing
        library, symbol = extension.stream_method
        try:
            method = ctypes.CDLL(library, os.RTLD_NOLOAD)[symbol]
        except (OSError, AttributeError) as error:
            raise RuntimeError(f"{problem}, and {library} has no {symbol}") from error
        return ctypes.cast(method, ctypes.c_void_p).value or 0
    return 0
