"""Makes a compiled checkpoint keep the fused ops' results, under any backend.

PyTorch leaves it to the partitioner to copy a checkpoint's nodes into the backward graph, and that
can't copy an op with an ordered effect.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode, _is_compiling

from ._fused import FUSED_OVERLOADS


def _record(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    policy: Callable[..., Any] = mode.policy_fn
    if _is_compiling(op, args, kwargs):
        mode.policy_fn = lambda *_, **__: CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        mode.policy_fn = policy


for _op in FUSED_OVERLOADS:
    torch.library.register_torch_dispatch(_op, _CachingTorchDispatchMode, _record)
