"""How much of the shorter of link and compute the composed matmul_all_reduce hides. Simulated.

The Cambricon simulator stretches each matmul and each collective to a set speed. Both are slow
enough that the host's own arithmetic fits inside the delays.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist

import harness

CONFIG = Path(__file__).resolve().parents[1] / "build" / "configs" / "cambricon-sim.yaml"
ROWS, COLUMNS = 2048, 256
GFLOPS, LINK_GBPS, LINK_US = 0.25, 0.016, 20
# The depth of the matmul sets how its time compares with the link's.
DEPTHS = (8, 32, 96)


def measure(device: torch.device, depth: int) -> list[str]:
    x = torch.randn(ROWS, depth).to(device)
    weight = torch.randn(depth, COLUMNS).to(device)
    product = torch.zeros(ROWS, COLUMNS, device=device)
    steps = {
        "compute": lambda: x @ weight,
        "link": lambda: dist.all_reduce(product),
        "in turn": lambda: dist.all_reduce(x @ weight),
        "fused": lambda: torch.ops.npu.matmul_all_reduce(x, weight),
    }
    seconds = harness.compare(
        {name: lambda step=step: (step(), torch.npu.synchronize()) for name, step in steps.items()},
        rounds=3,
    )
    hidden = (seconds["in turn"] - seconds["fused"]) / min(seconds["compute"], seconds["link"])
    return [str(depth), *map(harness.duration, seconds.values()), f"{hidden:.0%}"]


def main() -> None:
    import anynpu

    device = anynpu.enable_device()
    harness.print_table(
        f"Simulated: matmul_all_reduce of float32 [{ROWS}, K] @ [K, {COLUMNS}] on 2 ranks",
        ["K", "matmul", "all_reduce", "one after the other", "composed", "hidden"],
        [measure(device, depth) for depth in DEPTHS],
    )


if __name__ == "__main__":
    os.environ.update(
        ANYNPU_CONFIG=str(CONFIG),
        ANYNPU_SIM_LAG_MS="0",  # holding work back is for finding missing waits
        ANYNPU_SIM_COMPUTE_GFLOPS=str(GFLOPS),
        ANYNPU_SIM_LINK_GBPS=str(LINK_GBPS),
        ANYNPU_SIM_LINK_US=str(LINK_US),
    )
    harness.run_ranks(main, 2)
