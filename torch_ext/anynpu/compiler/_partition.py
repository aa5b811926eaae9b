"""Keeps each collective in the pass, forward or backward, in which the program makes it.

PyTorch's partitioners assume that all ranks compile the same graph. So one drops a collective that
this rank does not read, and both copy some into the other pass, where no peer expects them.
"""

from typing import Any
from unittest import mock

from torch import fx
from torch._functorch import partitioners


def partition_keeping_collectives(*args: Any, **kwargs: Any) -> Any:
    """The default partitioner, without its removal of unread collectives."""
    with mock.patch.object(partitioners, "is_not_collective", lambda _node: True):
        return partitioners.default_partition(*args, **kwargs)


def drop_copies_of_other_pass(graph: fx.Graph) -> None:
    """Only those that nothing reads: a checkpoint's backward needs the others."""
    inputs = graph.find_nodes(op="placeholder")
    is_backward = any(node.name.startswith("tangents") for node in inputs)
    other_pass = "is_forward" if is_backward else "is_backward"
    for node in reversed(graph.nodes):
        is_copy = node.op == "call_function" and node.meta.get("partitioner_tag") == other_pass
        if is_copy and not node.users:
            graph.erase_node(node)
