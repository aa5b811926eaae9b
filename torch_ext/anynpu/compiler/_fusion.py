"""Rewrites a matmul and the collective beside it into one op that offers to fuse them.

If a peer does not offer the same at run time, that op makes the plain collective, so the ranks'
graphs may differ. It takes the collective's place in the graph, so the order of communication
stays. The pass runs after autograd has made the backward graph, so gradients stay too.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from ..compat.distributed import functional_collectives as _c10d
from ..compat.distributed import open_groups
from ..compat.tracing import is_operator, to_copy
from ._nodes import aten, calls, emit, erase_unused, linear_parts, operands, size_of, value
from ._rows import Rearrangement

_AFTER_MATMUL: dict[object, Callable[..., Any]] = {
    _c10d.all_reduce.default: torch.ops.anynpu.offer_matmul_all_reduce.default,
    _c10d.reduce_scatter_tensor.default: torch.ops.anynpu.offer_matmul_reduce_scatter.default,
}
_BEFORE_MATMUL = torch.ops.anynpu.offer_all_gather_matmul.default
# What may be computed earlier than the graph has it, to have a weight ready for the fused op.
_HOISTABLE = (to_copy, aten.sym_size.int, torch.ops.prims.convert_element_type.default)


def fusable_groups(device_type: str) -> set[str]:
    """The names of the groups whose backend for that kind of device is ours."""
    return {
        name
        for group, name in open_groups().items()
        if f"{device_type}:anynpu" in dist.get_backend_config(group).split(",")
    }


def _may_reach_peers_outside(group: str, node: fx.Node) -> bool:
    if not is_operator(node.target):
        return False
    is_local = getattr(node.target, "namespace", None) in ("aten", "prims")
    return not (is_local or calls(node, _c10d.wait_tensor.default) or group in node.args)


def _wait_of(collective: fx.Node) -> fx.Node | None:
    """The collective's wait, if the collective can be fused at all."""
    group = operands(collective)[-1]
    if not isinstance(group, str) or group not in fusable_groups(value(collective).device.type):
        return None
    users = list(collective.users)
    if len(users) != 1 or not calls(users[0], _c10d.wait_tensor.default):
        return None
    # The fused op waits for its peers at once, so nothing that they may need comes before the wait.
    node = collective.next
    while node is not users[0]:
        if _may_reach_peers_outside(group, node):
            return None
        node = node.next
    return node


def _fuse_reduction(collective: fx.Node, wait: fx.Node) -> None:
    partial, reduce_op, *_, group = operands(collective)
    rows = Rearrangement.ending_at(partial)
    parts = linear_parts(rows.source) if rows and rows.is_read_only_by(collective) else None
    if rows is None or parts is None or reduce_op not in ("sum", "avg"):
        return
    x, weight, bias = parts
    if not rows.applies_to(x):
        return
    graph = collective.graph
    with graph.inserting_before(collective):
        x = rows.apply(x, size_of(x, 1))
        fused = emit(graph, _AFTER_MATMUL[collective.target], x, weight, bias, group, reduce_op)
    wait.replace_all_uses_with(fused)
    erase_unused([rows.source, *rows.steps, collective, wait])


def _hoist(nodes: list[fx.Node], before: fx.Node) -> bool:
    """Moves what the nodes need to before a point, if that is only views and casts."""
    late: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node < before or node in late:
            continue
        if not (calls(node, *_HOISTABLE) or getattr(node.target, "is_view", False)):
            return False
        late.add(node)
        pending += node.all_input_nodes
    for node in sorted(late):
        before.prepend(node)
    return True


def _fuse_gather(collective: fx.Node, wait: fx.Node, matmul: fx.Node, rows: Rearrangement) -> None:
    parts = linear_parts(matmul)
    assert parts is not None
    _, weight, bias = parts
    needed = [weight] if bias is None else [weight, bias]
    if not rows.applies_to(weight) or not _hoist(needed, collective):
        return
    shard, _, group = operands(collective)
    graph = collective.graph
    with graph.inserting_before(collective):
        fused = emit(graph, _BEFORE_MATMUL, shard, weight, bias, group)
        product = emit(graph, operator.getitem, fused, 0)
        gathered = emit(graph, operator.getitem, fused, 1)
    with graph.inserting_before(matmul):
        product = rows.apply(product, size_of(weight, 1))
        if not value(product).is_contiguous():
            product = emit(
                graph, aten.clone.default, product, memory_format=torch.contiguous_format
            )
    matmul.replace_all_uses_with(product)
    wait.replace_all_uses_with(gathered)
    erase_unused([collective, wait, *rows.steps, matmul])


def _drop_repeated_waits(graph: fx.Graph) -> None:
    """Tracing adds a wait to a collective that the program waits for too."""
    for wait in graph.find_nodes(op="call_function", target=_c10d.wait_tensor.default):
        if calls(operands(wait)[0], _c10d.wait_tensor.default):
            wait.replace_all_uses_with(operands(wait)[0])
            graph.erase_node(wait)


def fuse_collectives(graph: fx.Graph) -> None:
    _drop_repeated_waits(graph)
    for collective in [node for node in graph.nodes if calls(node, *_AFTER_MATMUL)]:
        if wait := _wait_of(collective):
            _fuse_reduction(collective, wait)

    # The first matmul on a gathered tensor is fused; the others read what it gathered.
    for matmul in [node for node in graph.nodes if linear_parts(node)]:
        rows = Rearrangement.ending_at(operands(matmul)[-2])
        if rows is None or not calls(rows.source, _c10d.wait_tensor.default):
            continue
        collective = operands(rows.source)[0]
        if calls(collective, _c10d.all_gather_into_tensor.default) and _wait_of(collective):
            _fuse_gather(collective, rows.source, matmul, rows)
