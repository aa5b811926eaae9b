"""Measures how far a rerun's output is from the recorded one."""

import math
from dataclasses import dataclass
from typing import Any

import torch

# A few roundings of each type. float32's is well below what TF32 or HF32 loses.
_TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float8_e4m3fn: 2e-1,
    torch.float8_e5m2: 3e-1,
}
_MATMULS = {"matmul", "matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"}
_FOLDS = {"eltwise", "all_reduce", "reduce", "reduce_scatter"}
_EXACT = {"copy", "fill", "mx_quantize", "mx_dequantize"}
_EXACT |= {"broadcast", "all_gather", "gather", "scatter", "all_to_all"}


@dataclass
class Difference:
    error: float
    tolerance: float

    @property
    def fails(self) -> bool:
        return not self.error <= self.tolerance

    @property
    def severity(self) -> tuple[bool, float, float]:
        return self.fails, self.error, self.tolerance


def _largest(tensor: torch.Tensor) -> float:
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0


def _largest_term(record: dict[str, Any], inputs: list[torch.Tensor]) -> float:
    """Rounding errors follow the terms of a sum, even where the terms cancel."""
    scalars = record["scalars"]
    if record["name"] in _MATMULS:
        x, weight = (tensor.double().nan_to_num(0, 0, 0).abs() for tensor in inputs[:2])
        term = x.mean() * weight.mean() * math.sqrt(x.shape[-1]) * abs(scalars[0] if scalars else 1)
        return _largest(term)
    if record["name"] in _FOLDS and record["reduce"] in ("SUM", "AVG"):
        weights = scalars if scalars and record["reduce"] == "SUM" else [1] * len(inputs)
        terms = (abs(weight) * _largest(x) for x, weight in zip(inputs, weights, strict=True))
        return max(filter(math.isfinite, terms), default=0)
    return 0


def compare(
    record: dict[str, Any],
    inputs: list[torch.Tensor],
    recorded: torch.Tensor,
    rerun: torch.Tensor,
    tolerance: float | None,
) -> Difference:
    """The largest difference, relative to the largest value. What only moves data is exact."""
    rounds = record["name"] not in _EXACT and recorded.is_floating_point()
    if tolerance is None or not rounds:
        tolerance = _TOLERANCES[recorded.dtype] if rounds else 0
    if recorded.numel() == 0:
        return Difference(0, tolerance)
    if not recorded.is_floating_point():
        return Difference(0 if torch.equal(recorded, rerun) else math.inf, tolerance)
    a, b = recorded.double(), rerun.double()
    equal = (a == b) | (a.isnan() & b.isnan())
    gap = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(equal, 0).max().item()
    scale = max(_largest(a), _largest(b), _largest_term(record, inputs))
    return Difference(gap / max(scale, torch.finfo(recorded.dtype).tiny), tolerance)
