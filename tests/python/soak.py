"""Long seeded runs on 4 ranks that check every value.

python tests/python/soak.py [--seconds 600] [--kills 200] [--seed 0]
"""

import argparse
import contextlib
import itertools
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from collective_cases import random_case
from process_facts import heap_mib, private_mib, resources
from ranks import launch, run_ranks

RANKS = 4
MEMBERS = [[0, 1, 2, 3], [0, 1], [1, 2, 3], [0, 3], [2]]


def _fused_op(rng, group):
    """Small whole numbers make every product and sum exact."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    m, k, n = size * rng.randint(1, 40), rng.randint(1, 8), rng.randint(1, 200)
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    generator = torch.Generator().manual_seed(rng.randrange(2**30))
    x, weight, bias = (
        torch.randint(-2, 3, shape, generator=generator).double()
        for shape in ((size, m, k), (size, k, n), (n,))
    )
    arguments = (x[rank].to(dtype), weight[rank].to(dtype), bias.to(dtype), group.group_name)
    total = (x @ weight).sum(0) + bias
    match rng.randrange(3):
        case 0:
            got, expected = torch.ops.npu.matmul_all_reduce(*arguments), total
        case 1:
            got, expected = torch.ops.npu.matmul_reduce_scatter(*arguments), total.chunk(size)[rank]
        case _:
            got = torch.ops.npu.all_gather_matmul(*arguments)[0]
            expected = x.flatten(0, 1) @ weight[rank] + bias
    assert torch.equal(got.double(), expected), f"a fused op of {dtype}, M={m}, K={k}, N={n}"


def _burst(seed, groups):
    """Some calls on these groups, a few at a time in flight; returns how many this rank made."""
    plan, own = random.Random(seed), random.Random(hash((seed, dist.get_rank())))
    flying, calls = [], 0

    def land():
        own.shuffle(flying)
        while flying:
            case, works = flying.pop()
            for work in works:
                work.get_future().wait() if own.random() < 0.3 else work.wait()
            case.check()

    for _ in range(30):
        group, rng = plan.choice(groups), random.Random(plan.random())
        if group is None:
            continue
        calls += 1
        if own.random() < 0.05:
            time.sleep(own.random() * 0.004)
        if rng.random() < 0.1:
            _fused_op(rng, group)
            continue
        case = random_case(rng, largest=100_000, group=group)
        flying.append((case, case.start(async_op=own.random() < 0.6)))
        if own.random() < 0.3:
            land()
    land()
    return calls


def _new_groups(lists):
    groups = [dist.new_group(members) for members in lists]
    return [
        g if dist.get_rank() in members else None for g, members in zip(groups, lists, strict=True)
    ]


def _mix_rank(rank, size, seconds, seed):
    rng = random.Random(seed)
    lasting = [_new_groups(MEMBERS), _new_groups(MEMBERS)]
    end = time.monotonic() + seconds
    memory, held, calls = [], [], 0
    with ThreadPoolExecutor(1) as other_thread:
        for step in itertools.count():
            # Seldom, because the store keeps a few keys of every group.
            members = sorted(rng.sample(range(size), rng.randint(1, size)))
            fresh = _new_groups([members]) if step % 16 == 0 else [None]
            theirs = other_thread.submit(_burst, rng.random(), lasting[1])
            calls += _burst(rng.random(), lasting[0] + fresh) + theirs.result()
            if fresh[0]:
                dist.destroy_process_group(fresh[0])
            if step % 2 == 0:
                memory.append((heap_mib(), private_mib()))
                held.append(resources())
            is_over = torch.tensor(time.monotonic() > end and len(memory) >= 4)
            dist.broadcast(is_over, 0)
            if is_over:
                break
    quarter = len(memory) // 4
    before, after = (
        torch.tensor(memory[i * quarter :][:quarter]).median(0).values.tolist() for i in (2, 3)
    )
    return calls, before, after, held[2 * quarter], held[-1]


def mix(seconds, seed):
    """Random collectives, fused ops, groups, threads and delays."""
    results = run_ranks(_mix_rank, RANKS, seconds, seed, limit=seconds + 600)
    # Until then, the heap is still finding its size and threads are still starting.
    is_warm = results[0][0] >= 10_000
    for rank, (calls, before, after, held_before, held_after) in enumerate(results):
        print(
            f"rank {rank}: {calls} calls; from the third quarter to the last, the heap went from "
            f"{before[0]:.1f} to {after[0]:.1f} MiB and private memory "
            f"from {before[1]:.0f} to {after[1]:.0f}"
        )
        assert after[0] - before[0] < (4 if is_warm else 32)
        assert after[1] - before[1] < 64
        assert held_after["shared mappings"] == held_before["shared mappings"]
        assert held_after == held_before or not is_warm


def _kill_rank(rank, size, seed):
    rng = random.Random(seed)
    groups = [dist.group.WORLD, *_new_groups(MEMBERS[1:3])]
    victim, delay = rng.randrange(size), rng.uniform(0.0001, 0.15)
    # Futures turn every error into a RuntimeError. A wrong value is an AssertionError.
    with contextlib.suppress(RuntimeError):
        dist.barrier()
        if rank == victim:
            # With no handler, the kernel ends the process at once, wherever it is.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, delay)
        for burst in itertools.count():
            _burst(hash((seed, burst)), groups)
    return "raised"


def kill(rounds, seed):
    """A rank dies at a random moment; the others must raise, and return no wrong value before."""
    for round_ in range(rounds):
        outcomes = launch(_kill_rank, RANKS, hash((seed, round_)), group_timeout=600, limit=150)
        endings = sorted((outcome.exit_code, outcome.value or "") for outcome in outcomes)
        assert endings == [(-signal.SIGALRM, ""), *[(0, "raised")] * (RANKS - 1)], outcomes
    print(f"{rounds} kills: every other rank raised")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    mix(arguments.seconds, arguments.seed)
    kill(arguments.kills, arguments.seed)
