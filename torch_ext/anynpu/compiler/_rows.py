"""Finds ops that only rearrange a tensor's rows, and so can move across a matmul.

Sequence parallelism gathers and scatters along dim 1, which a graph spells as a collective on
dim 0 with splits, concatenations and views around it. None of those touches the last dim.
"""

import operator
from dataclasses import dataclass

import torch
from torch import fx

from ..compat.tracing import unsafe_view
from ._nodes import aten, calls, emit, has_columns, operands, surely_equal, value

_RESHAPES = (aten.view.default, aten.reshape.default, unsafe_view)
# The position of the dim argument, which defaults to 0.
_ALONG_A_DIM = {
    aten.cat.default: 1,
    aten.slice.Tensor: 1,
    aten.split.Tensor: 2,
    aten.split_with_sizes.default: 2,
}


def _first_tensor(node: fx.Node) -> torch.Tensor | None:
    result = value(node)
    result = result[0] if isinstance(result, list | tuple) and result else result
    return result if isinstance(result, torch.Tensor) else None


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if _first_tensor(source) is not None]


def _keeps_rows_whole(node: fx.Node) -> bool:
    if calls(node, operator.getitem):
        return _keeps_rows_whole(operands(node)[0]) and operands(node)[0].target in _ALONG_A_DIM
    result = _first_tensor(node)
    if node.op != "call_function" or result is None:
        return False
    for tensor in (result, *map(_first_tensor, _tensor_inputs(node))):
        assert tensor is not None
        if tensor.dim() < 2 or not surely_equal(tensor.shape[-1], result.shape[-1]):
            return False
    # A view of empty rows may have any number of them.
    if not has_columns(result):
        return False
    last = (-1, result.dim() - 1)
    args = operands(node)
    if node.target in _ALONG_A_DIM:
        position = _ALONG_A_DIM[node.target]
        return (args[position] if len(args) > position else node.kwargs.get("dim", 0)) not in last
    if calls(node, aten.permute.default):
        return args[1][-1] in last
    if calls(node, aten.transpose.int):
        return args[1] not in last and args[2] not in last
    return calls(node, aten.clone.default, *_RESHAPES)


@dataclass
class Rearrangement:
    """`result` holds rows of `source`, by way of `steps`, which are in graph order."""

    source: fx.Node
    steps: list[fx.Node]
    result: fx.Node

    @classmethod
    def ending_at(cls, result: fx.Node) -> "Rearrangement | None":
        steps: set[fx.Node] = set()
        sources: set[fx.Node] = set()
        pending = [result]
        while pending:
            node = pending.pop()
            if not _keeps_rows_whole(node):
                sources.add(node)
            elif node not in steps:
                steps.add(node)
                pending += _tensor_inputs(node)
        return cls(sources.pop(), sorted(steps), result) if len(sources) == 1 else None

    def is_read_only_by(self, reader: fx.Node) -> bool:
        inside = {*self.steps, reader}
        return all(user in inside for node in (self.source, *self.steps) for user in node.users)

    def applies_to(self, matrix: fx.Node) -> bool:
        """Whether the steps fit rows as wide as the matrix's: a view can't count empty ones."""
        return not self.steps or has_columns(value(matrix))

    def apply(self, tensor: fx.Node, width: int | fx.Node) -> fx.Node:
        """Repeats the steps on a tensor that has the source's rows and another last dim."""
        copies = {self.source: tensor}
        for step in self.steps:
            args, kwargs = fx.map_arg((step.args, step.kwargs), lambda node: copies.get(node, node))
            target = step.target
            if target in _RESHAPES:
                target, args = aten.reshape.default, (args[0], [*operands(step)[1][:-1], width])
            assert callable(target)
            copies[step] = emit(tensor.graph, target, *args, **kwargs)
        return copies[self.result]
