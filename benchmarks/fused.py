"""The fused matmul ops beside torch.mm with Gloo, and our matmul alone beside torch.mm."""

import argparse
import math
import random
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from harness import compare, duration, print_table, progress, ratio, run_ranks

ALL_REDUCE, SCATTER, GATHER = OPS = (
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "all_gather_matmul",
)
HEADLINE = (16384, 640, 5120)
LAYOUTS = {"w": False, "w.T": True}


@cache
def gloo() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo")


def stock_all_reduce(y: Tensor) -> Tensor:
    dist.all_reduce(y, group=gloo())
    return y


def stock_scatter(y: Tensor) -> Tensor:
    share = y.new_empty(len(y) // dist.get_world_size(), y.shape[1])
    dist.reduce_scatter_single(share, y, group=gloo())
    return share


def stock_gather(x: Tensor) -> Tensor:
    gathered = x.new_empty(len(x) * dist.get_world_size(), x.shape[1])
    dist.all_gather_single(gathered, x.contiguous(), group=gloo())
    return gathered


def random_matrix(rows: int, cols: int, dtype: torch.dtype, transposed: bool = False) -> Tensor:
    if transposed:
        return random_matrix(cols, rows, dtype).t()
    # Drawing a hundred million values would take longer than multiplying them.
    values = torch.randn(min(rows * cols, 100_003)).to(dtype)
    return values.repeat(-(-rows * cols // len(values)))[: rows * cols].view(rows, cols)


@dataclass
class Case:
    """Each rank multiplies [m, k] by [k, n], whatever the op."""

    op: str
    m: int
    k: int
    n: int
    dtype: torch.dtype
    weight_transposed: bool = False
    x_transposed: bool = False

    def __post_init__(self) -> None:
        progress(str(self))
        self.whole = random_matrix(self.m, self.k, self.dtype, self.x_transposed)
        self.x = self.whole[: self.m // dist.get_world_size()] if self.op == GATHER else self.whole
        self.weight = random_matrix(self.k, self.n, self.dtype, self.weight_transposed)
        self.fused = getattr(torch.ops.npu, self.op)

    def __str__(self) -> str:
        layout = f"x{'.T' * self.x_transposed} @ w{'.T' * self.weight_transposed}"
        return f"{self.op} {self.m} x {self.k} x {self.n} {name_of(self.dtype)} {layout}"

    def ours(self) -> object:
        return self.fused(self.x, self.weight)

    def alone(self) -> Tensor:
        return torch.ops.anynpu.matmul(self.whole, self.weight)

    def stock(self) -> Tensor:
        if self.op == GATHER:
            return stock_gather(self.x) @ self.weight
        reduce = stock_scatter if self.op == SCATTER else stock_all_reduce
        return reduce(self.x @ self.weight)

    def forward_calls(self) -> dict[str, Callable[[], object]]:
        return {"stock": self.stock, "ours": self.ours, "alone": self.alone}

    def backward_calls(self) -> dict[str, Callable[[], object]]:
        inputs = [self.x.detach().requires_grad_(), self.weight.detach().requires_grad_()]
        y = self.fused(*inputs)
        y = y[0] if self.op == GATHER else y
        whole_grad = random_matrix(self.m, self.n, self.dtype)
        grad = whole_grad[: len(y)]

        def stock() -> object:
            whole = stock_gather(grad) if self.op == SCATTER else grad
            grad_x = whole @ self.weight.t()
            return stock_scatter(grad_x) if self.op == GATHER else grad_x, self.whole.t() @ whole

        def alone() -> object:
            matmul = torch.ops.anynpu.matmul
            return matmul(whole_grad, self.weight.t()), matmul(self.whole.t(), whole_grad)

        return {
            "stock": stock,
            "ours": lambda: torch.autograd.grad(y, inputs, grad, retain_graph=True),
            "alone": alone,
        }


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def peak_mib(call: Callable[[], object]) -> str:
    """How far the call raises this process's resident memory, its output included."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    call()
    return f"{(peak() - before) / 1024:.0f}"


TIME_COLUMNS = ["stock", "anynpu", "speed-up", "our matmul alone", "time over that"]


def time_cells(t: dict[str, float]) -> list[str]:
    times = [duration(t["stock"]), duration(t["ours"]), ratio(t["stock"], t["ours"])]
    return [*times, duration(t["alone"]), ratio(t["ours"], t["alone"])]


def stock_prefers_transposed(dtype: torch.dtype) -> bool:
    """In float16, one weight layout makes stock many times slower than the other."""
    cases = {name: Case(ALL_REDUCE, 64, *HEADLINE[1:], dtype, t) for name, t in LAYOUTS.items()}
    times = compare({name: case.stock for name, case in cases.items()}, 1)
    return LAYOUTS[min(times, key=times.__getitem__)]


def headline(options: argparse.Namespace) -> None:
    rows = []
    for dtype in options.dtypes or (torch.bfloat16, torch.float32, torch.float16):
        transposed = dtype == torch.float16 and stock_prefers_transposed(dtype)
        case = Case(ALL_REDUCE, *HEADLINE, dtype, transposed)
        rows.append([name_of(dtype), *time_cells(compare(case.forward_calls(), options.rounds))])
    title = "{}, M={}, K={}, N={}".format(ALL_REDUCE, *HEADLINE)
    print_table(title, ["dtype", *TIME_COLUMNS], rows)


def memory(dtype: torch.dtype) -> None:
    """Needs fresh ranks, which have no freed output to reuse."""
    gloo()
    case = Case(ALL_REDUCE, *HEADLINE, dtype)
    row = [case.m * case.n * dtype.itemsize >> 20, peak_mib(case.stock), peak_mib(case.ours)]
    print_table(f"Peak memory of {case}, in MiB", ["output", "stock", "anynpu"], [row])


def sequence(options: argparse.Namespace) -> None:
    rows = []
    for dtype in options.dtypes or (torch.bfloat16, torch.float32):
        for op in options.ops or (SCATTER, GATHER):
            case = Case(op, *HEADLINE, dtype)
            for name, calls in (("forward", case.forward_calls), ("backward", case.backward_calls)):
                rows.append(
                    [op, name_of(dtype), name, *time_cells(compare(calls(), options.rounds))]
                )
    title = "Sequence parallel, M={}, K={}, N={}".format(*HEADLINE)
    print_table(title, ["op", "dtype", "pass", *TIME_COLUMNS], rows)


def decode(options: argparse.Namespace) -> None:
    rows = []
    for dtype in options.dtypes or (torch.bfloat16, torch.float32):
        for m, k, n in ((1, 384, 768), (1, 640, 5120), (8, 640, 5120), (8, 4096, 4096)):
            for layout, transposed in LAYOUTS.items():
                case = Case(ALL_REDUCE, m, k, n, dtype, transposed)
                times = compare(case.forward_calls(), options.rounds)
                rows.append([f"{m} x {k} x {n}", name_of(dtype), layout, *time_cells(times)])
    print_table(f"{ALL_REDUCE}, decode", ["M x K x N", "dtype", "weight", *TIME_COLUMNS], rows)


def random_cases(options: argparse.Namespace, ops: tuple[str, ...]) -> Callable[[], Case]:
    draw = random.Random(options.seed)
    dtypes = options.dtypes or (torch.bfloat16, torch.float32, torch.float16, torch.float64)

    def next_case() -> Case:
        op, dtype = draw.choice(ops), draw.choice(dtypes)
        most = 2e7 if dtype == torch.float16 else 1e9
        while math.prod(shape := [round(2 ** draw.uniform(0, 13)) for _ in range(3)]) > most:
            pass
        if op != ALL_REDUCE:
            shape[0] += -shape[0] % dist.get_world_size()
        return Case(op, *shape, dtype, draw.random() < 0.5, draw.random() < 0.25)

    return next_case


def print_worst(title: str, results: list[tuple[str, dict[str, float]]]) -> None:
    results.sort(key=lambda result: result[1]["stock"] / result[1]["ours"])
    median = statistics.median(t["stock"] / t["ours"] for _, t in results)
    rows = [
        [case, duration(t["stock"]), duration(t["ours"]), ratio(t["stock"], t["ours"])]
        for case, t in results[:8]
    ]
    title = f"{title}: the worst of {len(results)} random shapes (median speed-up {median:.2f}x)"
    print_table(title, ["case", *TIME_COLUMNS[:3]], rows)


def sweep(options: argparse.Namespace) -> None:
    next_case = random_cases(options, options.ops or OPS)
    results = []
    for _ in range(options.cases):
        case = next_case()
        calls = {"stock": case.stock, "ours": case.ours}
        results.append((str(case), compare(calls, options.rounds, 0.003)))
    print_worst("Fused ops", results)


def matmul(options: argparse.Namespace) -> None:
    next_case = random_cases(options, (ALL_REDUCE,))
    results = []
    for _ in range(options.cases):
        case = next_case()
        calls = {"stock": lambda case=case: case.x @ case.weight, "ours": case.alone}
        results.append(
            (str(case).removeprefix(f"{ALL_REDUCE} "), compare(calls, options.rounds, 0.002))
        )
    print_worst("Our matmul alone beside torch.mm", results)


SECTIONS = {section.__name__: section for section in (headline, sequence, decode, sweep, matmul)}


def main(options: argparse.Namespace) -> None:
    gloo()
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--ops", nargs="+", choices=OPS)
    parser.add_argument("--dtypes", nargs="+", type=lambda name: getattr(torch, name))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", type=int, default=80, help="random shapes to draw")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    run_ranks(main, arguments.ranks, arguments, threads=arguments.threads)
    if "headline" in (arguments.sections or SECTIONS):
        run_ranks(memory, arguments.ranks, torch.bfloat16, threads=arguments.threads)
