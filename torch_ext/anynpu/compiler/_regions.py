"""Moves runs of supported device ops into graphs for the plugin."""

import operator
from collections.abc import Callable

import torch
from torch import fx

from .. import _C
from ._eltwise import as_eltwise, is_device_float
from ._nodes import aten, calls, erase_unused, linear_parts, operands, value


class Region(torch.nn.Module):
    def __init__(self, graph: _C.Graph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self.graph.run(inputs)


def _is_supported(node: fx.Node) -> bool:
    if as_eltwise(node):
        return True
    plain_add = calls(node, aten.add.Tensor) and node.kwargs.get("alpha", 1) == 1
    return (
        (plain_add or linear_parts(node) is not None)
        and all(is_device_float(source) for source in (node, *node.args))
        and all(value(source).dtype == value(node).dtype for source in node.args)
        and value(node).is_contiguous()
    )


def _describe(graph: _C.Graph, node: fx.Node, read: Callable[[fx.Node], int]) -> int:
    if parts := linear_parts(node):
        x, weight, bias = parts
        product = graph.matmul(read(x), read(weight))
        return product if bias is None else graph.add(product, read(bias))
    if found := as_eltwise(node):
        mode, terms = found
        weights = [weight for _, weight in terms]
        inputs = [read(source) for source, _ in terms]
        return graph.eltwise(inputs, mode, weights if set(weights) != {1} else [])
    return graph.add(*map(read, operands(node)))


def _outline(module: fx.GraphModule, members: list[fx.Node], before: fx.Node) -> None:
    graph = _C.Graph()
    inputs: list[fx.Node] = []
    values: dict[fx.Node, int] = {}

    def read(node: fx.Node) -> int:
        if node not in values:
            inputs.append(node)
            values[node] = graph.input()
        return values[node]

    for node in members:
        values[node] = _describe(graph, node, read)
    inside = set(members)
    outputs = [node for node in members if not inside.issuperset(node.users)]
    if not outputs:
        return
    name = f"region_{members[0].name}"
    module.add_module(name, Region(graph))
    with module.graph.inserting_before(before):
        results = module.graph.call_module(name, tuple(inputs))
        for index, node in enumerate(outputs):
            graph.output(values[node])
            result = module.graph.call_function(operator.getitem, (results, index))
            result.meta = node.meta
            node.replace_all_uses_with(result, lambda user: user not in inside)
    erase_unused(members)


def outline_regions(module: fx.GraphModule) -> None:
    """A region stays open until something else needs one of its results. No other op moves."""
    members: dict[fx.Node, None] = {}
    for node in list(module.graph.nodes):
        supported = _is_supported(node)
        if supported:
            ends = bool(members) and value(node).device != value(next(iter(members))).device
        else:
            ends = node.is_impure() or any(source in members for source in node.all_input_nodes)
        if ends:
            # A lone op reaches the plugin by itself, at less cost.
            if len(members) > 1:
                _outline(module, list(members), node)
            members = {}
        if supported:
            members[node] = None
