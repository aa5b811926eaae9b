"""Compares the npu device with the CPU over PyTorch's OpInfo database.

Each sample runs forward, backward, in place and with out=, in float32 where the op has it.
`make opinfo` runs everything on the configured plugin; op names as arguments select some.
"""

import random
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

# The device has its own generator and memory, so only shapes and dtypes can agree.
UNPREDICTABLE = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like", "uniform"),
    *("pca_lowrank", "svd_lowrank", "nn.functional.rrelu", "nn.functional.alpha_dropout"),
    *("nn.functional.dropout", "nn.functional.dropout2d", "nn.functional.dropout3d"),
    *("nn.functional.feature_alpha_dropout", "nn.functional.fractional_max_pool2d"),
    "nn.functional.fractional_max_pool3d",
}


class WrongValue(Exception):
    pass


def full_name(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def place(value, device):
    """A copy on the device that keeps a tensor's strides, offset and lazy flags."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        data = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).to(device, copy=True)
        moved = torch.empty(0, dtype=value.dtype, device=device)
        moved.set_(data.untyped_storage(), value.storage_offset(), value.shape, value.stride())
        torch._C._set_conj(moved, value.is_conj())
        torch._C._set_neg(moved, value.is_neg())
        return moved.requires_grad_(value.requires_grad)
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    return value


def call(op, variant, sample, device):
    """Returns everything that the call computes or changes."""
    first, args, kwargs = tree_map(
        lambda value: value if isinstance(value, torch.Size) else place(value, device),
        (sample.input, sample.args, sample.kwargs),
        is_leaf=lambda value: isinstance(value, torch.Size),
    )
    if op.name == "tensor_split" and isinstance(args[0], torch.Tensor):
        args = sample.args  # PyTorch wants these indices on the CPU
    inputs = [t for t in tree_leaves((first, args, kwargs)) if isinstance(t, torch.Tensor)]
    with torch.set_grad_enabled(variant == "backward"):
        function = op.inplace_variant if variant == "in place" else op
        result = function(first, *args, **kwargs)
        if variant == "out":
            out = tree_map(lambda tensor: tensor.new_empty(0), result)
            op(first, *args, **kwargs, out=tuple(out) if isinstance(out, tuple) else out)
            result = out
        gradients = gradients_of(sample.output_process_fn_grad(result), inputs)
    return tree_leaves((result, gradients, inputs))


def gradients_of(result, inputs):
    outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.grad_fn]
    inputs = [t for t in inputs if t.requires_grad]
    if not outputs or not inputs:
        return []
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(t.shape, dtype=t.dtype, generator=generator).to(t.device) for t in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def compare(actual, expected, values):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert not values or ours == theirs or ours != ours, f"{ours} is not {theirs}"
        elif values:
            # Matmul sums in another order, so allow for the size of the terms.
            scale = 1.0
            if theirs.is_floating_point() and theirs.layout == torch.strided and theirs.numel():
                scale = max(scale, theirs.detach().float().nan_to_num(0, 0, 0).abs().max().item())
            tolerance = (
                {"rtol": 1e-4, "atol": 1e-4 * scale} if theirs.dtype == torch.float32 else {}
            )
            torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True, **tolerance)
        else:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def is_predictable(op, sample):
    if op.name == "nn.functional.multi_head_attention_forward":
        return not any(isinstance(arg, float) and arg > 0 for arg in sample.args)
    return op.name not in UNPREDICTABLE and not sample.kwargs.get("dropout_p")


def check(op, device, most_samples):
    """Returns the number of calls compared, which is 0 if the CPU cannot run the op."""
    supported = op.supported_dtypes("cpu")
    dtypes = [t for t in (torch.float32, torch.int64, torch.complex64) if t in supported]
    if not dtypes:
        return 0
    differentiable = op.supports_autograd and dtypes[0] in op.supported_backward_dtypes("cpu")
    differentiable &= dtypes[0] != torch.int64
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtypes[0], requires_grad=differentiable))
    if most_samples is not None and len(samples) > most_samples:
        samples = random.Random(0).sample(samples, most_samples)
    variants = ["backward" if differentiable else "forward"]
    variants += ["in place"] * bool(op.inplace_variant) + ["out"] * bool(op.supports_out)
    calls = 0
    for sample in samples:
        for variant in variants:
            try:
                expected = call(op, variant, sample, "cpu")
            except Exception:
                continue  # such as an in-place call that would broadcast its target
            actual = call(op, variant, sample, device)
            try:
                compare(actual, expected, is_predictable(op, sample))
            except AssertionError as error:
                raise WrongValue(f"{variant}: {error}; {sample.summary()}") from error
            calls += 1
    return calls


def run(device, select, most_samples=None, progress=lambda name: None):
    """Returns the names that passed, and by name the errors of those that did not."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    passed, failed = [], {}
    for op in select(op_db):
        progress(full_name(op))
        try:
            if check(op, device, most_samples):
                passed.append(full_name(op))
        except Exception as error:
            failed[full_name(op)] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return passed, failed


def main(names):
    import anynpu

    passed, failed = run(
        anynpu.enable_device(),
        lambda ops: [op for op in ops if not names or full_name(op) in names],
        progress=lambda name: print(f"\r\x1b[K{name}", end="", file=sys.stderr, flush=True),
    )
    print(file=sys.stderr)
    for name, error in failed.items():
        print(f"{name}: {error}")
    wrong = sum(error.startswith("WrongValue") for error in failed.values())
    total = len(passed) + len(failed)
    print(f"{len(passed)} of {total} ops pass, {len(failed) - wrong} raise, {wrong} are wrong")
    return wrong == 0 and len(passed) >= 0.98 * total


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
