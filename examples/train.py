"""Trains a small Hugging Face Llama with FSDP2 on the device that the config chooses.

    torchrun --standalone --nproc-per-node 2 examples/train.py

Set ANYNPU_CONFIG to move it to other hardware. The model learns this file, byte by byte.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import anynpu

BATCH_PER_RANK = 4
LENGTH = 64


def sharded_model(device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(device: torch.device, steps: int) -> list[float]:
    """Returns each step's loss, averaged over the ranks."""
    model = sharded_model(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH, 1)
    sampler = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        rows = torch.randint(len(windows), (BATCH_PER_RANK,), generator=sampler)
        batch = windows[rows].to(device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
        if dist.get_rank() == 0:
            elapsed = 1000 * (time.perf_counter() - start)
            print(f"step {step:3}/{steps}  loss {losses[-1]:.4f}  {elapsed:5.0f} ms", flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--plain-cpu", action="store_true", help="use CPU tensors and Gloo")
    options = parser.parse_args()

    device = torch.device("cpu") if options.plain_cpu else anynpu.enable_device()
    dist.init_process_group("gloo" if options.plain_cpu else "anynpu")
    if dist.get_rank() == 0:
        served_by = "stock PyTorch" if options.plain_cpu else f"plugin {anynpu.plugin().name}"
        print(f"Training on {dist.get_world_size()} ranks of {device.type} ({served_by})")
    train(device, options.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
