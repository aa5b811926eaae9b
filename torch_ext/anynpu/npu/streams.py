"""Streams and events: PyTorch's generic classes, with `torch.cuda`'s signatures."""

from typing import Any

import torch

from anynpu.npu._index import DeviceLike, index_of


class Stream(torch.Stream):
    """A stream from the device's pool. A negative priority is a high one."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("npu", index_of(device)), priority=priority)


class Event(torch.Event):
    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        if interprocess:
            raise NotImplementedError("npu events cannot be shared between processes")
        return super().__new__(cls, "npu", enable_timing=enable_timing, blocking=blocking)


def current_stream(device: DeviceLike = None) -> Stream:
    found = torch.accelerator.current_stream(index_of(device))
    return Stream(
        stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type
    )


def default_stream(device: DeviceLike = None) -> Stream:
    found = current_stream(device)
    return Stream(stream_id=0, device_index=found.device_index, device_type=found.device_type)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """Makes a stream and its device current inside a `with` block. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._before: list[torch.Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            current = torch.accelerator.current_stream
            self._before = [current(self.stream.device_index), current()]
            set_stream(self.stream)

    def __exit__(self, *exception: Any) -> None:
        for stream in self._before:
            set_stream(stream)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
