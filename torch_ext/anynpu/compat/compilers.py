"""Runs a pass of ours inside Inductor or after AOTAutograd, both of which are private packages.

Each collective stays in the pass, forward or backward, in which the program makes it. PyTorch's
partitioners assume that all ranks compile the same graph. So one drops a collective that this rank
does not read, and both copy some into the other pass, where no peer expects them.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import (
    CustomGraphPass,
    get_custom_graph_passes,
    get_hash_for_files,
)


class InductorPass(CustomGraphPass):
    """`cache_key` gives all that `rewrite` depends on, beside the graph and anynpu's sources."""

    def __init__(self, rewrite: Callable[[fx.Graph], None], cache_key: Callable[[], str]) -> None:
        self.rewrite = rewrite
        self.cache_key = cache_key

    def __call__(self, graph: fx.Graph) -> None:
        _drop_copies_of_other_pass(graph)
        self.rewrite(graph)

    def uuid(self) -> bytes:
        package = Path(__file__).resolve().parents[1]
        sources = tuple(sorted(str(file) for file in package.rglob("*.py")))
        return hashlib.sha256(get_hash_for_files(sources) + self.cache_key().encode()).digest()


def compile_with_inductor(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    last_pass: InductorPass,
    mode: str | None,
    options: dict[str, Any] | None,
) -> Any:
    patches = {**list_mode_options(mode or "default"), **(options or {})}
    key = "post_grad_custom_post_pass"
    passes = [*get_custom_graph_passes(patches.get(key, getattr(config, key))), last_pass]
    return compile_fx(module, inputs, config_patches={**patches, key: passes})


def compile_to_eager(
    module: fx.GraphModule, inputs: Sequence[Any], rewrite: Callable[[fx.GraphModule], None]
) -> Any:
    """Rewrites the forward and the backward graph, whose nodes then run one by one."""

    def compile_pass(traced: fx.GraphModule, _inputs: Sequence[Any]) -> Any:
        _drop_copies_of_other_pass(traced.graph)
        rewrite(traced)
        traced.recompile()
        return make_boxed_func(traced.forward)

    backend = aot_autograd(fw_compiler=compile_pass, partition_fn=_partition_keeping_collectives)
    return backend(module, inputs)


def _partition_keeping_collectives(*args: Any, **kwargs: Any) -> Any:
    """The default partitioner, without its removal of unread collectives."""
    with mock.patch.object(partitioners, "is_not_collective", lambda _node: True):
        return partitioners.default_partition(*args, **kwargs)


def _drop_copies_of_other_pass(graph: fx.Graph) -> None:
    """Only those that nothing reads: a checkpoint's backward needs the others."""
    inputs = graph.find_nodes(op="placeholder")
    is_backward = any(node.name.startswith("tangents") for node in inputs)
    other_pass = "is_forward" if is_backward else "is_backward"
    for node in reversed(graph.nodes):
        is_copy = node.op == "call_function" and node.meta.get("partitioner_tag") == other_pass
        if is_copy and not node.users:
            graph.erase_node(node)
