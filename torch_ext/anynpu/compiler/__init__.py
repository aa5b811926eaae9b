"""The torch.compile backend "anynpu".

CPU graphs go to Inductor with our pass inside it. On a device, supported regions go to the
plugin's graph engine and the rest runs eagerly.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import (
    CustomGraphPass,
    get_custom_graph_passes,
    get_hash_for_files,
)

from .._inductor import register_lowerings
from ._eltwise import fold_eltwise
from ._fusion import fusable_groups, fuse_collectives
from ._matmul import use_plugin_matmul
from ._nodes import value
from ._partition import drop_copies_of_other_pass, partition_keeping_collectives
from ._random import replay_on_device
from ._recompute import recomputing_only_for_gradients, repeat_fused_ops_in_checkpoints
from ._regions import outline_regions


class _InductorPass(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        register_lowerings()
        drop_copies_of_other_pass(graph)
        fuse_collectives(graph)
        use_plugin_matmul(graph)

    def uuid(self) -> bytes:
        # Inductor's cache knows a group by name only, and the name may be Gloo's in the next run.
        sources = tuple(sorted(str(file) for file in Path(__file__).parent.glob("*.py")))
        groups = repr(sorted(fusable_groups("cpu"))).encode()
        return hashlib.sha256(get_hash_for_files(sources) + groups).digest()


def _compile_for_device(module: fx.GraphModule, _inputs: Sequence[Any]) -> Any:
    drop_copies_of_other_pass(module.graph)
    replay_on_device(module.graph)
    fuse_collectives(module.graph)
    fold_eltwise(module.graph)
    outline_regions(module)
    module.recompile()
    return make_boxed_func(module.forward)


def _uses_device(module: fx.GraphModule) -> bool:
    device_type = torch._C._get_privateuse1_backend_name()
    values = (node.meta.get("example_value", value(node)) for node in module.graph.nodes)
    return any(isinstance(v, torch.Tensor) and v.device.type == device_type for v in values)


def _compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]
) -> Any:
    key = "post_grad_custom_post_pass"
    passes = [*get_custom_graph_passes(patches.get(key, getattr(config, key))), _InductorPass()]
    return compile_fx(module, inputs, config_patches={**patches, key: passes})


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
            compiled = aot_autograd(
                fw_compiler=_compile_for_device, partition_fn=partition_keeping_collectives
            )(module, inputs)
        else:
            patches = {**list_mode_options(mode or "default"), **(options or {})}
            compiled = _compile_with_inductor(module, inputs, patches)
    return compiled
