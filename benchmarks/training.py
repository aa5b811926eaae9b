"""Training steps, asynchronous calls and start-up, beside Gloo.

python benchmarks/training.py [--ranks 2] [steps] [calls] [start]
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable

import torch
import torch._dynamo  # each rank would import it
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness import compare, duration, print_table, progress, ratio, run_ranks

LAYERS, WIDTH, TOKENS = 6, 512, 64


def groups() -> dict[str, dist.ProcessGroup]:
    return {"gloo": dist.new_group(backend="gloo"), "anynpu": dist.group.WORLD}


def with_fsdp(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def with_ddp(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    return DistributedDataParallel(model, process_group=group)


def transformer() -> nn.Sequential:
    layers = [nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0) for _ in range(LAYERS)]
    return nn.Sequential(*layers)


def training_step(model: nn.Module) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    tokens = torch.randn(TOKENS, 1, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        model(tokens).square().mean().backward()
        optimizer.step()

    step()  # DDP rebuilds its buckets after the first
    return step


def steps() -> None:
    backends = groups()
    alone = training_step(transformer())
    rows = []
    for name, wrap in (("FSDP2", with_fsdp), ("DDP", with_ddp)):
        progress(name)
        calls = {key: training_step(wrap(transformer(), group)) for key, group in backends.items()}
        gloo, ours, local = compare({**calls, "alone": alone}, rounds=7).values()
        rows.append([name, *map(duration, (gloo, ours, local)), ratio(gloo, ours)])
    print_table(
        f"A step of a {LAYERS}-layer, {WIDTH}-wide transformer on {TOKENS} tokens per rank, "
        f"{dist.get_world_size()} ranks",
        ["Library", "Gloo", "anynpu", "Plain model", "vs Gloo"],
        rows,
    )


def ways_to_call(tensor: torch.Tensor, group: dist.ProcessGroup) -> dict[str, Callable[[], object]]:
    def start() -> dist.Work:
        return dist.all_reduce(tensor, group=group, async_op=True)

    return {
        "blocking": lambda: dist.all_reduce(tensor, group=group),
        "async, wait": lambda: start().wait(),
        "async, future": lambda: start().get_future().wait(),
        "16 async, wait": lambda: [work.wait() for work in [start() for _ in range(16)]],
        "functional": lambda: functional.all_reduce(tensor, "sum", group).wait(),
    }


def calls() -> None:
    backends = groups()
    rows = []
    for label, count in (("4 B", 1), ("64 KiB", 1 << 14), ("4 MiB", 1 << 20)):
        ways = {key: ways_to_call(torch.zeros(count), group) for key, group in backends.items()}
        for way in ways["gloo"]:
            progress(f"{label}, {way}")
            gloo, ours = compare({key: ways[key][way] for key in ways}).values()
            rows.append([label, way, duration(gloo), duration(ours), ratio(gloo, ours)])
    print_table(
        f"all_reduce of float32, {dist.get_world_size()} ranks",
        ["Size", "Call", "Gloo", "anynpu", "vs Gloo"],
        rows,
    )


def start_up(folder: str) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    files = iter(range(10**6))

    def new_group(backend: str) -> Callable[[], None]:
        def once() -> None:
            group = dist.new_group(backend=backend)
            dist.barrier(group)  # Gloo fails a peer that is still connecting
            dist.destroy_process_group(group)

        return once

    def init(backend: str) -> Callable[[], None]:
        def again() -> None:
            dist.destroy_process_group()
            store = dist.FileStore(f"{folder}/{next(files)}", size)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
            dist.barrier()

        return again

    rows = []
    for name, make in (("new_group", new_group), ("init_process_group", init)):
        times = compare({key: make(key) for key in ("gloo", "anynpu")}, round_seconds=0.05)
        rows.append([name, *map(duration, times.values()), ratio(*times.values())])
    print_table(
        f"With a barrier and destroy, {size} ranks", ["Call", "Gloo", "anynpu", "vs Gloo"], rows
    )


IMPORTS = """
import time
start = time.perf_counter()
import torch.distributed
middle = time.perf_counter()
import anynpu
print(middle - start, time.perf_counter() - middle)
"""


def imports() -> None:
    times = subprocess.check_output([sys.executable, "-c", IMPORTS], text=True).split()
    print_table("Import", ["torch", "then anynpu"], [[duration(float(t)) for t in times]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("parts", nargs="*", help="steps, calls or start; by default all")
    arguments = parser.parse_args()
    parts = arguments.parts or ["steps", "calls", "start"]
    for part in (steps, calls):
        if part.__name__ in parts:
            run_ranks(part, arguments.ranks)
    if "start" in parts:
        with tempfile.TemporaryDirectory() as folder:
            run_ranks(start_up, arguments.ranks, folder)
        imports()
