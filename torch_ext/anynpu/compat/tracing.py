"""What a pass over AOTAutograd's graphs must know of them. None of it has a public name."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.utils._pytree import tree_leaves

__all__ = ["run_and_save_rng_state", "run_with_rng_state", "tree_leaves"]

# What Tensor.to() and the reshape inside a matmul become.
to_copy = torch.ops.aten._to_copy.default
unsafe_view = torch.ops.aten._unsafe_view.default


def is_operator(target: object) -> bool:
    """Whether it is an op, plain or higher-order, and no Python function."""
    return isinstance(target, torch._ops.OperatorBase)


def call_on_fake_tensors(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    mode = detect_fake_mode([args, kwargs])
    assert mode is not None
    with mode, enable_python_dispatcher():
        return target(*args, **kwargs)
