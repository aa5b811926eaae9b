"""PyTorch's tensor-parallel styles, with a forward pass on the fused ops.

Parameters are DTensors, placed as PyTorch places them. The forward pass works on their local
tensors, because DTensor's dispatch takes longer than a small product does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, parallel

from ..compat.styles import StyleWithOwnForward
from . import _functional as functional
from ._linear import is_plain_linear

_FEATURES = Shard(-1)
# The layouts of a weight and a bias.
_COLWISE = (Shard(0), Shard(0))
_ROWWISE = (Shard(1), Replicate())


@dataclass(frozen=True)
class _Plan:
    mesh: DeviceMesh
    place: functional.Place
    input_dim: int | None  # the dim that is split between ranks, or None for a whole tensor
    output_dim: int | None
    use_local_output: bool

    def wrap(self, y: Tensor, rows_like: Tensor, features: int) -> Tensor:
        """The whole output has the leading dims of `rows_like`."""
        if self.use_local_output:
            return y
        whole = y.new_empty([*rows_like.shape[:-1], features], device="meta")
        layout = Replicate() if self.output_dim is None else Shard(self.output_dim % y.ndim)
        return DTensor.from_local(y, self.mesh, [layout], shape=whole.shape, stride=whole.stride())

    def check_mesh(self, name: str, tensor: DTensor) -> None:
        if tensor.device_mesh != self.mesh:
            raise ValueError(
                f"the {name} of a split Linear is on {tensor.device_mesh}; expected {self.mesh}"
            )

    def local(self, name: str, tensor: Tensor, layout: Placement) -> Tensor:
        """This rank's part in `layout`. A tie or an assignment may have brought another layout."""
        if not isinstance(tensor, DTensor):
            raise TypeError(
                f"the {name} of a split Linear is a plain tensor; expected a DTensor. Split the "
                "module that it is tied to as well, or use distribute_tensor"
            )
        self.check_mesh(name, tensor)
        if tensor.placements[0] != layout:
            tensor = tensor.redistribute(placements=[layout])
        return tensor.to_local()

    def parameters(
        self, weight: Tensor, bias: Tensor | None, layouts: tuple[Placement, Placement]
    ) -> tuple[Tensor, Tensor | None]:
        local_weight = self.local("weight", weight, layouts[0])
        if bias is None:
            return local_weight, None
        local_bias = self.local("bias", bias, layouts[1])
        _check_features("bias", bias, weight.shape[0])
        return local_weight, local_bias


def _check_features(name: str, tensor: Tensor, features: int) -> None:
    if tensor.shape[-1] != features:
        raise ValueError(
            f"the {name} of a split Linear has shape {list(tensor.shape)}; "
            f"expected {features} features"
        )


def _is_feature_dim(dim: int | None, x: Tensor) -> bool:
    return dim is not None and dim in (-1, x.ndim - 1)


def _splits_sequence_evenly(x: DTensor) -> bool:
    layout = x.placements[0]
    if type(layout) is not Shard:
        return False
    return layout.dim % x.ndim != x.ndim - 1 and x.shape[layout.dim] % x.device_mesh.size() == 0


def _colwise_forward(module: nn.Linear, plan: _Plan, input: Tensor) -> Tensor:
    whole_weight = module.weight
    weight, bias = plan.parameters(whole_weight, module.bias, _COLWISE)
    out_features, in_features = whole_weight.shape
    if isinstance(input, DTensor):
        y = _colwise_on_dtensor(input, weight, bias, plan)
    elif _is_feature_dim(plan.input_dim, input):
        _check_features("input", input, plan.place.share_length(in_features))
        whole = functional.gather_features(input, in_features, plan.place)
        y = functional.column_linear(whole, weight, bias, plan.place, None)
    else:
        y = functional.column_linear(input, weight, bias, plan.place, plan.input_dim)
    if plan.output_dim is None:
        y = functional.gather_features(y, out_features, plan.place)
    return plan.wrap(y, y, out_features)


def _colwise_on_dtensor(x: DTensor, weight: Tensor, bias: Tensor | None, plan: _Plan) -> Tensor:
    plan.check_mesh("input", x)
    if _splits_sequence_evenly(x):
        dim = _split_dim(x.placements[0])
        return functional.column_linear(x.to_local(), weight, bias, plan.place, dim)
    # Layers that share this input add up their terms of its gradient before one reduction.
    whole = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
    return functional.local_linear(whole, weight, bias)


def _rowwise_forward(module: nn.Linear, plan: _Plan, input: Tensor) -> Tensor:
    whole_weight = module.weight
    weight, bias = plan.parameters(whole_weight, module.bias, _ROWWISE)
    out_features, in_features = whole_weight.shape
    if isinstance(input, DTensor):
        _check_features("input", input, in_features)
        input = plan.local("input", input, Shard(input.ndim - 1))
    elif plan.input_dim is None:
        _check_features("input", input, in_features)
        input = functional.split_features(input, plan.place)
    if _is_feature_dim(plan.output_dim, input):
        whole = functional.row_linear(input, weight, bias, plan.place, None)
        y = functional.split_features(whole, plan.place).contiguous()
    else:
        y = functional.row_linear(input, weight, bias, plan.place, plan.output_dim)
    return plan.wrap(y, input, out_features)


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


class ColwiseParallel(StyleWithOwnForward, parallel.ColwiseParallel):
    """Takes the arguments of PyTorch's style, which also serves what this one can't fuse."""

    def own_forward(self, module: nn.Linear, mesh: DeviceMesh) -> Callable[..., Tensor] | None:
        if not _can_fuse(module, self.output_layouts[0], self.input_layouts[0]):
            return None
        return partial(_colwise_forward, module, _plan(self, mesh))


class RowwiseParallel(StyleWithOwnForward, parallel.RowwiseParallel):
    """Takes the arguments of PyTorch's style, which also serves what this one can't fuse."""

    def own_forward(self, module: nn.Linear, mesh: DeviceMesh) -> Callable[..., Tensor] | None:
        if not _can_fuse(module, self.input_layouts[0], self.output_layouts[0]):
            return None
        return partial(_rowwise_forward, module, _plan(self, mesh))
