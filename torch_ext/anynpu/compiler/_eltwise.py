"""Folds a device graph's chains of add, mul and maximum into one eltwise.

Inductor already fuses such chains on the CPU.
"""

import math

import torch
from torch import fx

from .. import _C
from ..compat.device import device_type
from ._nodes import aten, emit, erase_unused, operands, surely_equal, value

_MOST_INPUTS = 32  # bounds how many tensors are kept alive for one op
_MODES = {
    aten.add.Tensor: "sum",
    aten.sub.Tensor: "sum",
    aten.mul.Tensor: "prod",
    aten.maximum.default: "max",
}

Terms = list[tuple[fx.Node, float]]


def is_device_float(node: object) -> bool:
    """Whether it is a tensor that eltwise and the graph form take."""
    tensor = value(node)
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.device.type == device_type()
        and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and tensor.layout == torch.strided
        and tensor.dim() <= 8
    )


def _is_like(node: object, result: torch.Tensor) -> bool:
    return (
        is_device_float(node)
        and value(node).dtype == result.dtype
        and surely_equal(tuple(value(node).shape), tuple(result.shape))
    )


def as_eltwise(node: fx.Node) -> tuple[str, Terms] | None:
    """The node's mode and weighted inputs, if it is an elementwise op with no broadcasting."""
    if node.op != "call_function" or not is_device_float(node) or not value(node).is_contiguous():
        return None
    args = operands(node)
    if node.target is torch.ops.npu.eltwise.default:
        given = {**dict(zip(("xs", "mode", "coeffs"), args, strict=False)), **node.kwargs}
        inputs, mode = given["xs"], given.get("mode", "sum")
        weights = given.get("coeffs") or [1] * len(inputs)
    elif node.target is aten.mul.Tensor and isinstance(args[1], int | float):
        inputs, mode, weights = args[:1], "sum", args[1:]
    elif node.target in _MODES:
        inputs, mode, weights = args, _MODES[node.target], [1, node.kwargs.get("alpha", 1)]
    else:
        return None
    if not all(_is_like(source, value(node)) for source in inputs):
        return None
    if not all(isinstance(weight, int | float) and math.isfinite(weight) for weight in weights):
        return None
    if node.target is aten.sub.Tensor:
        weights = [1, -weights[1]]
    return mode, [(source, float(weight)) for source, weight in zip(inputs, weights, strict=True)]


def _flatten(mode: str, terms: Terms) -> tuple[Terms, list[fx.Node]]:
    """Replaces terms by their own terms; returns them and the nodes that were opened.

    The order of evaluation stays: only the first term opens into several, and only with weight 1.
    """
    opened: list[fx.Node] = []
    flat: Terms = []
    pending = terms[::-1]
    while pending:
        node, weight = pending.pop()
        inner = as_eltwise(node) if len(node.users) == 1 and node not in opened else None
        if inner is not None and inner[0] == mode:
            count = len(inner[1])
            leads = not flat and weight == 1 and len(pending) + count <= _MOST_INPUTS
            if leads or (count == 1 and abs(weight) == 1):
                opened.append(node)
                pending += [(source, weight * factor) for source, factor in reversed(inner[1])]
                continue
        flat.append((node, weight))
    return flat, opened


def fold_eltwise(graph: fx.Graph) -> None:
    for node in reversed(list(graph.nodes)):
        found = as_eltwise(node) if node.users else None  # an erased node has none
        if found is None:
            continue
        mode = found[0]
        terms, opened = _flatten(*found)
        if not opened or not _C.folds_eltwise(
            value(node).device, value(node).dtype, mode, len(terms)
        ):
            continue
        inputs, weights = map(list, zip(*terms, strict=True))
        with graph.inserting_before(node):
            eltwise = torch.ops.npu.eltwise.default
            folded = emit(graph, eltwise, inputs, mode, weights if mode == "sum" else [])
        node.replace_all_uses_with(folded)
        erase_unused(sorted([*opened, node]))
