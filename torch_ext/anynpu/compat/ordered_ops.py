"""Tells PyTorch's compilers that an op communicates, which no public interface can say.

A rank that dropped an unused call, or ran two in another order, would leave its peers waiting.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode, _is_compiling

# The ops that declare_communicating() was given.
communicating_ops: list[Any] = []


def declare_communicating(library: torch.library.Library, ops: tuple[Any, ...]) -> None:
    """Holds under any compile backend, for as long as the library lives."""
    communicating_ops.extend(ops)

    # Importing Inductor takes seconds, so the lowerings wait until it traces one of the ops.
    def trace(mode: FunctionalTensorMode, *call: Any) -> Any:
        if "torch._inductor.compile_fx" in sys.modules:
            lower_as_collectives(ops)
        return mode.__torch_dispatch__(*call)

    for op in ops:
        library._register_effectful_op(op.name(), EffectType.ORDERED)
        torch.library.register_torch_dispatch(op, FunctionalTensorMode, trace)
        torch.library.register_torch_dispatch(op, _CachingTorchDispatchMode, _save_in_checkpoint)


@functools.cache
def lower_as_collectives(ops: tuple[Any, ...]) -> None:
    """Inductor keeps collectives in order, but moves other ops, even those with an effect."""
    from torch._inductor import ir
    from torch._inductor.lowering import register_lowering

    def lower(op: Any, *args: Any, **kwargs: Any) -> Any:
        result = ir._CollectiveKernel.create(op, *args, **kwargs)
        return tree_map_only(ir.IRNode, ir.TensorBox.create, result)

    for op in ops:
        register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))


def _save_in_checkpoint(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The partitioner can't copy an op with an ordered effect into the backward graph."""
    policy: Callable[..., Any] = mode.policy_fn
    if _is_compiling(op, args, kwargs):
        mode.policy_fn = lambda *_, **__: CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        mode.policy_fn = policy
