"""Makes a checkpoint repeat its fused ops in the backward pass, as it does in eager mode.

The partitioner can't copy them, so it would keep their results: that costs the memory that the
checkpoint should save, and a peer in eager mode would wait for the repeated ops in vain. So such a
checkpoint's function is traced a second time, at the point where eager mode runs it again.
PyTorch has no hook for that, so this builds on the inner parts of its selective checkpoint.
"""

from collections import defaultdict, deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch import config
from torch._higher_order_ops.wrap import tag_activation_checkpoint, uid
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode, checkpoint

from .ordered_ops import communicating_ops

_FUSED = (*communicating_ops, *(op.overloadpacket for op in communicating_ops))


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    return [
        args[index] if index < len(args) else kwargs[argument.name]
        for index, argument in enumerate(op._schema.arguments)
        if argument.is_write
    ]


def _policy(_context: Any, op: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
    # What the backward graph does not read is not saved even so.
    return CheckpointPolicy.MUST_SAVE if op in _FUSED else CheckpointPolicy.PREFER_RECOMPUTE


class _WithSavedTensorHooks(TorchDispatchMode):
    """Turns on the hooks that start a checkpoint's second run. They are off while compiling."""

    def __enter__(self) -> Any:
        self._were_off = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        torch._C._autograd._saved_tensors_hooks_set_tracing(self._were_off)


class _FirstRun(_WithSavedTensorHooks, _CachingTorchDispatchMode):
    """Marks the nodes for the partitioner, and notes what the random ops gave."""

    def __init__(self) -> None:
        super().__init__(_policy, defaultdict(dict), next(uid))
        self.drawn: deque[Any] = deque()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if _is_random(op):
            self.drawn.append(
                tree_map_only(Tensor, torch.clone, (result, _written(op, args, kwargs)))
            )
        return result


class _SecondRun(_WithSavedTensorHooks):
    """Takes random results from the first run, which only the partitioner can repeat."""

    def __init__(self, first: _FirstRun) -> None:
        super().__init__()
        self._drawn = first.drawn

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_random(op):
            return op(*args, **(kwargs or {}))
        result, values = self._drawn.popleft()
        written = _written(op, args, kwargs)
        for tensor, value in zip(written, values, strict=True):
            tensor.copy_(value)
        return written[0] if op._schema.returns[0].is_write else result


def _checkpoint_traced_twice(body: fx.GraphModule, *args: Any, early_stop: bool) -> Any:
    first = _FirstRun()
    with fx.traceback.preserve_node_meta():
        return checkpoint(
            lambda *inputs: fx.Interpreter(body).run(*inputs),
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (first, _SecondRun(first)),
            early_stop=early_stop,
        )


def _targets(body: fx.GraphModule) -> list[Any]:
    graphs = (module.graph for module in body.modules() if isinstance(module, fx.GraphModule))
    return [node.target for graph in graphs for node in graph.nodes]


def _is_traced_twice(body: fx.GraphModule) -> bool:
    """Not if it is selective, or holds an op such as cond, which knows only PyTorch's modes."""
    targets = _targets(body)
    higher = {target.name() for target in targets if isinstance(target, HigherOrderOperator)}
    return (
        any(target in _FUSED for target in targets)
        and higher <= {"autograd_function_apply"}
        and "_checkpoint_context_fn" not in body.meta
    )


def repeat_fused_ops_in_checkpoints(module: fx.GraphModule) -> None:
    """Takes Dynamo's graph."""
    for node in module.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        body: Any = node.args[0]
        if not _is_traced_twice(getattr(module, body.target)):
            continue
        early_stop = node.kwargs.get("early_stop", True) and not node.kwargs.get("use_reentrant")
        with module.graph.inserting_before(node):
            traced_twice = module.graph.call_function(
                _checkpoint_traced_twice, node.args, {"early_stop": early_stop}
            )
        node.replace_all_uses_with(traced_twice, propagate_meta=True)
        module.graph.erase_node(node)
        module.recompile()


def recomputing_only_for_gradients(module: fx.GraphModule) -> AbstractContextManager[Any]:
    """Turns off, where it has no work, a pass that refuses random ops in a checkpoint."""
    if torch.autograd.grad in _targets(module):
        return nullcontext()
    patch: AbstractContextManager[Any] = config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False)
    return patch
