"""Gives a CPU graph's remaining matmuls to the cpu plugin's GEMM."""

import torch
from torch import fx

from ._nodes import emit, linear_parts, value


def use_plugin_matmul(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        parts = linear_parts(node)
        if parts is None or not value(node).is_cpu:
            continue
        with graph.inserting_before(node):
            node.replace_all_uses_with(emit(graph, torch.ops.anynpu.matmul.default, *parts))
        graph.erase_node(node)
