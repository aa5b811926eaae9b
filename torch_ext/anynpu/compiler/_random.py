"""Lets a checkpoint repeat a device's random ops in the backward pass.

PyTorch wraps them in ops that save and restore the generator's state, but only for its own devices.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..compat.device import device_type
from ..compat.tracing import run_and_save_rng_state, run_with_rng_state, tree_leaves
from ._nodes import calls, value


def _run_and_save_state(
    device: torch.device, op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    return torch.get_device_module(device).get_rng_state(device), op(*args, **kwargs)


def _run_with_state(
    device: torch.device, state: Tensor, op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    module = torch.get_device_module(device)
    current = module.get_rng_state(device)
    module.set_rng_state(state, device)
    try:
        return op(*args, **kwargs)
    finally:
        module.set_rng_state(current, device)


_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    run_and_save_rng_state: _run_and_save_state,
    run_with_rng_state: _run_with_state,
}


def replay_on_device(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if not calls(node, *_REPLACEMENTS):
            continue
        tensors = tree_leaves([value(source) for source in node.all_input_nodes])
        given = node.kwargs.get("device")
        devices = [given] if given else [t.device for t in tensors if isinstance(t, Tensor)]
        if device := next((each for each in devices if each.type == device_type()), None):
            node.target = _REPLACEMENTS[node.target]
            node.args = (device, *node.args)
