"""Streams and events: PyTorch's generic classes, with `torch.cuda`'s functions around them."""

from typing import Any

import torch

from anynpu.npu._index import DeviceLike, index_of

Stream = torch.Stream
Event = torch.Event


def current_stream(device: DeviceLike = None) -> Stream:
    return torch.accelerator.current_stream(index_of(device))


def default_stream(device: DeviceLike = None) -> Stream:
    found = current_stream(device)
    return Stream(stream_id=0, device_index=found.device_index, device_type=found.device_type)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """Makes a stream and its device current inside a `with` block. None changes nothing."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._before: list[Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before = [current_stream(self.stream.device_index), current_stream()]
            set_stream(self.stream)

    def __exit__(self, *exception: Any) -> None:
        for stream in self._before:
            set_stream(stream)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)
