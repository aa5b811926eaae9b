"""The torch.compile backend "anynpu".

CPU graphs go to Inductor with our pass inside it. On a device, supported regions go to the
plugin's graph engine and the rest runs eagerly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._fused import FUSED_OPS, FUSED_OVERLOADS
from ..compat.compilers import InductorPass, compile_to_eager, compile_with_inductor
from ..compat.device import device_type
from ..compat.ordered_ops import lower_as_collectives
from ..compat.recompute import recomputing_only_for_gradients, repeat_fused_ops_in_checkpoints
from ._eltwise import fold_eltwise
from ._fusion import fusable_groups, fuse_collectives
from ._matmul import use_plugin_matmul
from ._nodes import value
from ._random import replay_on_device
from ._regions import outline_regions

# What fuse_collectives() puts in place of a matmul and its collective.
_OFFERS = tuple(getattr(torch.ops.anynpu, f"offer_{name}").default for name in FUSED_OPS)


def _rewrite_for_cpu(graph: fx.Graph) -> None:
    lower_as_collectives(FUSED_OVERLOADS)
    lower_as_collectives(_OFFERS)
    for op in _OFFERS:
        fx.node.has_side_effect(op)
    fuse_collectives(graph)
    use_plugin_matmul(graph)


def _cpu_cache_key() -> str:
    # Inductor's cache knows a group by name only, and the name may be Gloo's in the next run.
    return repr(sorted(fusable_groups("cpu")))


def _rewrite_for_device(module: fx.GraphModule) -> None:
    replay_on_device(module.graph)
    fuse_collectives(module.graph)
    fold_eltwise(module.graph)
    outline_regions(module)


def _uses_device(module: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value", value(node)) for node in module.graph.nodes)
    return any(isinstance(v, torch.Tensor) and v.device.type == device_type() for v in values)


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, and apply to CPU graphs."""
    repeat_fused_ops_in_checkpoints(module)
    compiled: Callable[..., Any]
    with recomputing_only_for_gradients(module):
        if _uses_device(module):
            compiled = compile_to_eager(module, inputs, _rewrite_for_device)
        else:
            last_pass = InductorPass(_rewrite_for_cpu, _cpu_cache_key)
            compiled = compile_with_inductor(module, inputs, last_pass, mode, options)
    return compiled
