"""Core's reference, which known answers and conformance trust, gives what ATen gives."""

import ast
import functools
import subprocess

import torch

from ranks import BUILD

FOLDS = {"SUM": torch.add, "PRODUCT": torch.mul, "MAX": torch.maximum, "MIN": torch.minimum}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
FP4 = torch.cat([FP4, -FP4])
BYTES = ("float4_e2m1fn_x2", "float8_e8m0fnu")


def tensor(dtype, shape, values):
    exact = torch.tensor([float(value) for value in values], dtype=torch.float64).view(shape)
    return exact.to(torch.uint8 if dtype in BYTES else getattr(torch, dtype))


def dequantize(data, scale):
    if data.dtype == torch.uint8:
        data = FP4[torch.stack([data & 15, data >> 4], -1).flatten(1).long()]
    return data.double() * scale.view(torch.float8_e8m0fnu).double().repeat_interleave(32, 1)


def quantize(x, packed):
    blocks = x.double().unflatten(1, (-1, 32))
    exponent = blocks.abs().amax(-1).log2().floor() - (2 if packed else 8)
    scaled = (blocks / 2 ** exponent[..., None]).flatten(1)
    if not packed:
        return scaled.clamp(-448, 448).to(torch.float8_e4m3fn), exponent + 127
    # Even codes come first, so that they win a tie.
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    codes = order[(scaled.abs()[..., None] - FP4[order]).abs().argmin(-1)] + 8 * scaled.signbit()
    return codes[:, 0::2] + 16 * codes[:, 1::2], exponent + 127


def by_aten(op, reduce, scalars, xs, like):
    wide = [x.double() for x in xs]
    match op:
        case "copy":
            return xs
        case "fill":
            return [torch.full(like.shape, scalars[0], dtype=torch.float64)]
        case "eltwise":
            terms = [x * weight for x, weight in zip(wide, scalars or [1] * len(xs), strict=True)]
            return [functools.reduce(FOLDS[reduce], terms)]
        case "matmul" if len(xs) == 2:
            return [wide[0] @ wide[1]]
        case "matmul":
            alpha, beta = scalars or (1, 1)
            return [torch.addmm(wide[2], wide[0], wide[1], alpha=alpha, beta=beta)]
        case "mx_quantize":
            return quantize(xs[0], like.dtype == torch.uint8)
        case "mx_dequantize":
            return [dequantize(*xs)]
        case "mx_matmul":
            return [dequantize(*xs[:2]) @ dequantize(*xs[2:]).T]
        case "rms_norm":
            return torch._fused_rms_norm(wide[0], wide[1].shape, wide[1], scalars[0])
        case "rms_norm_backward":
            grad, x, rstd, weight = wide
            eps = (rstd**-2 - x.square().mean(1, keepdim=True)).unique().item()
            leaves = [x.requires_grad_(), weight.requires_grad_()]
            return torch.autograd.grad(torch.rms_norm(x, weight.shape, weight, eps), leaves, grad)
    raise AssertionError(f"{op} has no counterpart in this test")


def test_the_reference_agrees_with_aten_on_every_sample():
    lines = subprocess.check_output([BUILD / "tests/core/print_samples"], text=True).splitlines()
    assert len(lines) > 60
    for line in lines:
        op, reduce, scalars, inputs, outputs = ast.literal_eval(line)
        ours = [tensor(*output) for output in outputs]
        theirs = by_aten(op, reduce, scalars, [tensor(*x) for x in inputs], ours[0])
        for got, expected in zip(ours, theirs, strict=True):
            torch.testing.assert_close(
                got.double(),
                expected.to(got.dtype).double(),
                rtol=0,
                atol=0,
                equal_nan=True,
                msg=line,
            )
