"""Small tools for reading and editing an ATen graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..compat.tracing import call_on_fake_tensors

aten = torch.ops.aten


def value(node: object) -> Any:
    """The fake tensor or symbolic number that stands for a node's result."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def operands(node: fx.Node) -> tuple[Any, ...]:
    return node.args


def calls(node: object, *targets: object) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def surely_equal(a: Any, b: Any) -> bool:
    """Compares sizes or shapes without adding a guard."""
    return bool(statically_known_true(sym_eq(a, b)))


def has_columns(tensor: torch.Tensor) -> bool:
    """Whether its last dim is known not to be empty, without adding a guard."""
    return statically_known_true(tensor.shape[-1] > 0)


def emit(graph: fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a call at the graph's insertion point, with the value that later passes expect."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), value)
    node.meta["val"] = call_on_fake_tensors(target, fake_args, fake_kwargs)
    return node


def size_of(tensor: fx.Node, dim: int) -> int | fx.Node:
    size = value(tensor).shape[dim]
    if isinstance(size, int):
        return size
    return emit(tensor.graph, aten.sym_size.int, tensor, dim % value(tensor).dim())


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erases those of the nodes that nothing else reads. They come in graph order."""
    for node in reversed(list(nodes)):
        if not node.users:
            node.graph.erase_node(node)


def linear_parts(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    """x, weight and bias, if the node is `x @ weight + bias` with a bias per column or none."""
    if calls(node, aten.mm.default):
        (x, weight), bias = operands(node), None
    elif calls(node, aten.addmm.default) and all(scale == 1 for scale in node.kwargs.values()):
        bias, x, weight = operands(node)
        if not surely_equal(tuple(value(bias).shape), tuple(value(weight).shape[1:])):
            return None
    else:
        return None
    floats = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
    dense = all(value(source).layout == torch.strided for source in node.all_input_nodes)
    return (x, weight, bias) if dense and value(node).dtype in floats else None
