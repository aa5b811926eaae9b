"""Reads a dump's folders and matches the ranks' records of each call."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

_FORMAT_VERSION = 1


class DumpError(Exception):
    """The dump is missing, damaged or too new."""


class Tensors(NamedTuple):
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


@dataclass
class Part:
    """One process's record of a call."""

    folder: Path
    origin: str
    rank: int
    record: dict[str, Any]

    def load_tensors(self) -> Tensors:
        file = self.folder / Path(self.record["tensors"]).name
        try:
            stored = safetensors.torch.load_file(file)
        except safetensors.SafetensorError as error:
            raise DumpError(f"{file}: {error}") from error
        inputs, outputs = (
            [stored[f"{role}{i}"] for i in range(len(self.record[f"{role}s"]))]
            for role in ("input", "output")
        )
        return Tensors(inputs, outputs)


@dataclass
class Call:
    size: int
    parts: list[Part]  # in the group's rank order

    @property
    def is_whole(self) -> bool:
        return len(self.parts) == self.size and all("tensors" in part.record for part in self.parts)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def from_bytes(data: bytearray, like: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(data, dtype=like.dtype).reshape(like.shape) if data else like[:0]


def _read_lines(file: Path) -> Iterator[tuple[str, Any]]:
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield f"{file}:{number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                # A job that was killed may leave half of its last line.
                if line.endswith(b"\n"):
                    raise DumpError(f"{file}:{number}: not JSON: {error}") from error


def _read_process(file: Path) -> Iterator[Part]:
    lines = _read_lines(file)
    origin, header = next(lines, (None, None))
    if origin is None:
        return
    if not isinstance(header, dict) or header.get("format") != "anynpu-dump":
        raise DumpError(f"{origin}: expected the header of an anynpu dump")
    if header.get("version") != _FORMAT_VERSION:
        raise DumpError(
            f"{origin}: the format version is {header.get('version')}; expected {_FORMAT_VERSION}"
        )
    for origin, record in lines:
        yield Part(file.parent, origin, header.get("rank", 0), record)


def read_dump(folder: Path) -> list[Call]:
    """The calls in a dump, or in one process's folder, oldest first."""
    files = sorted([*folder.glob("calls.jsonl"), *folder.glob("*/calls.jsonl")])
    if not files:
        raise DumpError(f"{folder}: no dump here; expected rank*/calls.jsonl")
    sizes: dict[object, int] = {}
    parts: dict[object, dict[int, Part]] = {}
    times: dict[object, float] = {}
    for part in (part for file in files for part in _read_process(file)):
        try:
            record = part.record
            record["scalars"] = [float(scalar) for scalar in record["scalars"]]
            group = record.get("group")
            key = (group["id"], group["sequence"]) if group else part.origin
            sizes[key] = len(group["ranks"]) if group else 1
            parts.setdefault(key, {})[int(group["rank"]) if group else 0] = part
            times[key] = max(times.get(key, 0), float(record["time"]))
        except (KeyError, TypeError, ValueError) as error:
            raise DumpError(f"{part.origin}: not a call's record: {error!r}") from error
    return [
        Call(sizes[key], [part for _, part in sorted(parts[key].items())])
        for key in sorted(parts, key=times.__getitem__)
    ]
