"""Process groups by name. Compiled graphs and our ops know a group in no other way."""

from typing import Any

import torch
from torch.distributed import ProcessGroup, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

# The ops that stand for collectives in a traced graph. Their public wrappers cost more per call.
functional_collectives = torch.ops._c10d_functional


def mesh_group_name(mesh: DeviceMesh) -> str:
    """Without the search for the group that mesh.get_group() makes on every call."""
    return mesh._dim_group_names[0]


def resolve_group(name: Any) -> ProcessGroup:
    """An empty name means the default group."""
    if not name:
        return distributed_c10d._get_default_group()
    return distributed_c10d._resolve_process_group(name)


def open_groups() -> dict[ProcessGroup, Any]:
    """The groups that hold this rank, with their names."""
    return distributed_c10d._world.pg_names


def declare_own_flight_recorder(backend: str) -> None:
    """Otherwise PyTorch 2.16 attaches a flight recorder of its own to every group, unasked."""
    getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(backend)
