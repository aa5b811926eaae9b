"""Tells Inductor that the fused ops communicate, so it keeps them in order with collectives."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch.utils._pytree import tree_map_only

from .._fused import FUSED_OPS


def _register(op: torch._ops.OpOverload) -> None:
    @register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any, **kwargs: Any) -> Any:
        result = ir._CollectiveKernel.create(op, *args, **kwargs)
        return tree_map_only(ir.IRNode, ir.TensorBox.create, result)


for _name in FUSED_OPS:
    _register(getattr(torch.ops.npu, _name).default)
