"""The MX ops beside PyTorch's bfloat16 matmul and eager (de)quantising, on 2 threads."""

import argparse

import torch
from torch import Tensor

import anynpu
from harness import compare, duration, print_table, progress, ratio

SHAPES = [
    (2040, 8100, 8192),
    *((m, 8100, 8192) for m in (1, 2, 3, 4, 16, 64)),
    (1, 1536, 576),
    (333, 1111, 2080),
    (4096, 4096, 128),
    (7, 96, 64),
]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
PAIRS = [(low, high) for high in E2M1 for low in E2M1]


def eager_dequantize(data: Tensor, scale: Tensor) -> Tensor:
    if data.dtype == torch.float8_e4m3fn:
        values = data.bfloat16()
    else:  # one look-up gives both values of a byte
        table = torch.tensor(PAIRS, dtype=torch.bfloat16).view(torch.int32).flatten()
        values = table.index_select(0, data.view(torch.uint8).flatten().int()).view(torch.bfloat16)
    return values.view(*scale.shape, 32).mul_(scale.bfloat16()[..., None]).flatten(-2)


def eager_quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.unflatten(-1, (-1, 32))
    peak = blocks.abs().amax(-1, keepdim=True)
    scale = ((peak.view(torch.int16) >> 7) - 8).clamp_(min=0).byte().view(torch.float8_e8m0fnu)
    return (blocks / scale.bfloat16()).clamp_(-448, 448).to(torch.float8_e4m3fn), scale


def time_matmul(x: Tensor, weight: Tensor, formats: tuple[str, str]) -> list[str]:
    shape = f"{len(x)} x {len(weight)} x {x.shape[1]}"
    progress(f"{formats} {shape}")
    a, b = anynpu.mx_quantize(x, formats[0]), anynpu.mx_quantize(weight, formats[1])
    left, right = eager_dequantize(*a), eager_dequantize(*b)
    times = compare(
        {
            "ours": lambda: anynpu.mx_matmul(*a, *b),
            "bfloat16": lambda: left @ right.T,
            "dequantise": lambda: eager_dequantize(*a) @ eager_dequantize(*b).T,
        },
        rounds=3,
    )
    ours = times["ours"]
    gains = [ratio(times[peer], ours) for peer in ("bfloat16", "dequantise")]
    return [" x ".join(formats), shape, *map(duration, times.values()), *gains]


def time_conversions(x: Tensor) -> list[list[str]]:
    rows = []
    for format in ("mxfp4", "mxfp8"):
        quantized = anynpu.mx_quantize(x, format)
        times = compare(
            {
                "quantise": lambda format=format: anynpu.mx_quantize(x, format),
                "eager quantise": lambda: eager_quantize_fp8(x),
                "dequantise": lambda quantized=quantized: anynpu.mx_dequantize(*quantized),
                "eager dequantise": lambda quantized=quantized: eager_dequantize(*quantized),
            },
            rounds=3,
        )
        for op in ("quantise", "dequantise"):
            ours, eager = times[op], times[f"eager {op}"]
            rows.append([op, format, duration(ours), duration(eager), ratio(eager, ours)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("M", "N", "K"))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    shapes = arguments.shape or SHAPES
    weights = {
        (n, k): torch.randn(n, k).bfloat16() for n, k in {shape[1:] for shape in map(tuple, shapes)}
    }
    print_table(
        "mx_matmul, bfloat16 out",
        [
            "a x b",
            "M x N x K",
            "anynpu",
            "bfloat16 matmul",
            "with dequantising",
            "gain",
            "gain with it",
        ],
        [
            time_matmul(torch.randn(m, k).bfloat16(), weights[n, k], formats)
            for formats in [("mxfp4", "mxfp4"), ("mxfp8", "mxfp8"), ("mxfp8", "mxfp4")]
            for m, n, k in shapes
        ],
    )
    print_table(
        "Conversions of bfloat16 [2040, 8192]; eager PyTorch quantises to MXFP8 in both rows",
        ["op", "format", "anynpu", "eager", "gain"],
        time_conversions(torch.randn(2040, 8192).bfloat16()),
    )


if __name__ == "__main__":
    main()
