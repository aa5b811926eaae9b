"""Tells Inductor that the fused ops communicate.

Its scheduler keeps collectives in order, but moves other ops as it likes, even those with an
ordered effect. Importing Inductor takes seconds, so this waits until it meets one of the ops.
"""

import functools
import sys
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import tree_map_only

from ._fused import FUSED_OPS, FUSED_OVERLOADS

# What the compile backend puts in place of a matmul and its collective.
_OFFERS = [getattr(torch.ops.anynpu, f"offer_{name}").default for name in FUSED_OPS]


@functools.cache
def register_lowerings() -> None:
    from torch._inductor import ir
    from torch._inductor.lowering import register_lowering

    def lower(op: Any, *args: Any, **kwargs: Any) -> Any:
        result = ir._CollectiveKernel.create(op, *args, **kwargs)
        return tree_map_only(ir.IRNode, ir.TensorBox.create, result)

    for op in _OFFERS:
        torch.fx.node.has_side_effect(op)
    for op in (*FUSED_OVERLOADS, *_OFFERS):
        register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))


def _trace(mode: FunctionalTensorMode, *call: Any) -> Any:
    if "torch._inductor.compile_fx" in sys.modules:
        register_lowerings()
    return mode.__torch_dispatch__(*call)


for _op in FUSED_OVERLOADS:
    torch.library.register_torch_dispatch(_op, FunctionalTensorMode, _trace)
