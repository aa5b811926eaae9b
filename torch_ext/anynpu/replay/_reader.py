"""Reads a dump's folders and matches the ranks' records of each call."""

import bisect
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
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

    @property
    def group_rank(self) -> int:
        group = self.record.get("group")
        return int(group["rank"]) if group else 0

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
    ranks: list[int]  # the global ranks of the group
    parts: list[Part]  # in the group's rank order

    @property
    def gap(self) -> str | None:
        """What keeps the call from being rerun."""
        present = {part.group_rank for part in self.parts}
        if absent := [label for rank, label in enumerate(self.ranks) if rank not in present]:
            return f"{self.parts[0].origin}: no record of this call from ranks {absent}"
        bare = (part for part in self.parts if "tensors" not in part.record)
        return next((f"{part.origin}: recorded without tensors" for part in bare), None)


class Dump(NamedTuple):
    calls: list[Call]  # oldest first
    gaps: list[str]  # signs of calls that are not among them


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def from_bytes(data: bytearray, like: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(data, dtype=like.dtype).reshape(like.shape) if data else like[:0]


def _read_lines(file: Path, gaps: list[str]) -> Iterator[tuple[str, Any]]:
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield f"{file}:{number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                # A job that was killed may leave half of its last line.
                if line.endswith(b"\n"):
                    raise DumpError(f"{file}:{number}: not JSON: {error}") from error
                gaps.append(f"{file}:{number}: the line is cut short")


def _read_process(folder: Path, gaps: list[str]) -> Iterator[Part]:
    file = folder / "calls.jsonl"
    lines = _read_lines(file, gaps) if file.exists() else iter(())
    origin, header = next(lines, (None, None))
    if origin is None:
        gaps.append(f"{file}: missing or empty")
        return
    if not isinstance(header, dict) or header.get("format") != "anynpu-dump":
        raise DumpError(f"{origin}: expected the header of an anynpu dump")
    if header.get("version") != _FORMAT_VERSION:
        raise DumpError(
            f"{origin}: the format version is {header.get('version')}; expected {_FORMAT_VERSION}"
        )
    expected = 0
    for origin, record in lines:
        if not isinstance(record, dict) or not isinstance(record.get("index"), int):
            raise DumpError(f"{origin}: not a call's record: expected an index")
        if record["index"] != expected:
            gaps.append(f"{origin}: this is call {record['index']}; expected call {expected}")
        expected = record["index"] + 1
        yield Part(folder, origin, header.get("rank", 0), record)
    if (folder / "stopped").exists():
        gaps.append(f"{folder}: the dump stopped early, at `max_mib` or for lack of space")
    # A call's tensors are written before its line.
    elif (folder / f"{expected:06}.safetensors").exists() or (folder / "partial").exists():
        gaps.append(f"{file}: call {expected} has tensors but no line")


def read_dump(folder: Path) -> Dump:
    """Reads a dump, or one process's folder."""
    files = [*folder.glob("calls.jsonl"), *folder.glob("*/calls.jsonl")]
    if not files:
        raise DumpError(f"{folder}: no dump here; expected rank*/calls.jsonl")
    processes = sorted(
        {*(file.parent for file in files), *filter(Path.is_dir, folder.glob("rank[0-9]*"))}
    )
    gaps: list[str] = []
    calls: dict[object, Call] = {}
    times: dict[object, float] = {}
    for part in (part for process in processes for part in _read_process(process, gaps)):
        try:
            record = part.record
            record["scalars"] = [float(scalar) for scalar in record["scalars"]]
            group = record.get("group")
            key = (group["id"], group["sequence"]) if group else part.origin
            call = calls.setdefault(key, Call(list(group["ranks"]) if group else [part.rank], []))
            if not 0 <= part.group_rank < len(call.ranks):
                raise ValueError(f"rank {part.group_rank} of {len(call.ranks)}")
            bisect.insort(call.parts, part, key=lambda part: part.group_rank)
            times[key] = max(times.get(key, 0), float(record["time"]))
        except (KeyError, TypeError, ValueError) as error:
            raise DumpError(f"{part.origin}: not a call's record: {error!r}") from error
    for call in calls.values():
        for first, second in pairwise(call.parts):
            if first.group_rank == second.group_rank:
                raise DumpError(f"{second.origin}: repeats the record at {first.origin}")
    return Dump([calls[key] for key in sorted(calls, key=times.__getitem__)], gaps)
