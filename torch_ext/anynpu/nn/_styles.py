"""PyTorch's tensor-parallel styles, with a forward pass on the fused ops.

Parameters are DTensors, placed as PyTorch places them. The forward pass works on their local
tensors, because DTensor's dispatch takes longer than a small product does.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, parallel
from torch.distributed.tensor import distribute_module as distribute

from . import _functional as functional
from ._linear import is_plain_linear

_FEATURES = Shard(-1)


@dataclass(frozen=True)
class _Plan:
    mesh: DeviceMesh
    place: functional.Place
    input_dim: int | None  # the dim that is split between ranks, or None for a whole tensor
    output_dim: int | None
    use_local_output: bool

    def wrap(self, y: Tensor, features: int) -> Tensor:
        if self.use_local_output:
            return y
        shape = [*y.shape[:-1], features]
        if self.output_dim is not None and self.output_dim != -1:
            shape[self.output_dim] *= self.place.size
        whole = y.new_empty(shape, device="meta")
        layout = Replicate() if self.output_dim is None else Shard(self.output_dim % y.ndim)
        return DTensor.from_local(y, self.mesh, [layout], shape=whole.shape, stride=whole.stride())


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _splits_sequence_evenly(x: DTensor) -> bool:
    layout = x.placements[0]
    if type(layout) is not Shard:
        return False
    return layout.dim % x.ndim != x.ndim - 1 and x.shape[layout.dim] % x.device_mesh.size() == 0


def _colwise_forward(module: nn.Linear, plan: _Plan, input: Tensor) -> Tensor:
    weight, bias = _local(module.weight), _local(module.bias)
    if not isinstance(input, DTensor):
        y = functional.column_linear(input, weight, bias, plan.place, plan.input_dim)
    elif _splits_sequence_evenly(input):
        dim = _split_dim(input.placements[0])
        y = functional.column_linear(input.to_local(), weight, bias, plan.place, dim)
    else:
        # Layers that share this input add up their terms of its gradient before one reduction.
        whole = input.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        y = functional.local_linear(whole, weight, bias)
    if plan.output_dim is None:
        y = functional.gather_features(y, module.out_features, plan.place)
    return plan.wrap(y, module.out_features)


def _rowwise_forward(module: nn.Linear, plan: _Plan, input: Tensor) -> Tensor:
    if isinstance(input, DTensor):
        input = input.redistribute(placements=[Shard(input.ndim - 1)]).to_local()
    elif plan.input_dim is None:
        input = functional.split_features(input, plan.place)
    weight, bias = _local(module.weight), _local(module.bias)
    y = functional.row_linear(input, weight, bias, plan.place, plan.output_dim)
    return plan.wrap(y, module.out_features)


def _split_dim(layout: Placement) -> int | None:
    return layout.dim if isinstance(layout, Shard) else None


def _can_fuse(module: nn.Module, features: Placement, sequence: Placement) -> bool:
    """`features` is the layout on the side where the weight is split, `sequence` the other."""
    return (
        is_plain_linear(module)
        and features in (_FEATURES, Replicate())
        and type(sequence) in (Shard, Replicate)
        and sequence != _FEATURES
    )


def _plan(style: "ColwiseParallel | RowwiseParallel", mesh: DeviceMesh) -> _Plan:
    return _Plan(
        mesh,
        functional.Place.within(mesh),
        _split_dim(style.input_layouts[0]),
        _split_dim(style.output_layouts[0]),
        style.use_local_output,
    )


class ColwiseParallel(parallel.ColwiseParallel):
    """Takes the arguments of PyTorch's style, which also serves what this one can't fuse."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not _can_fuse(module, self.output_layouts[0], self.input_layouts[0]):
            return super()._apply(module, device_mesh)
        module.forward = partial(_colwise_forward, module, _plan(self, device_mesh))  # type: ignore[arg-type]
        return distribute(module, device_mesh, self._partition_linear_fn)


class RowwiseParallel(parallel.RowwiseParallel):
    """Takes the arguments of PyTorch's style, which also serves what this one can't fuse."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not _can_fuse(module, self.input_layouts[0], self.output_layouts[0]):
            return super()._apply(module, device_mesh)
        module.forward = partial(_rowwise_forward, module, _plan(self, device_mesh))  # type: ignore[arg-type]
        return distribute(module, device_mesh, self._partition_linear_fn)
