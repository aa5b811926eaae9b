"""On a card, whatever depends on failed communication raises, and nothing else does."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, ReduceOp

import simulator
from on_device import SIMULATED, on_device, plugin_env
from ranks import launch, run_ranks


def ones(*shape, dtype=torch.float32):
    return torch.ones(*shape, dtype=dtype).npu()


def poll(query):
    while not query():
        time.sleep(0.001)


def _peer_is_killed(rank, size, path):
    weights = ones(4) * 5
    dist.all_reduce(ones(4))
    torch.npu.synchronize()
    dist.barrier()
    if rank == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    total, pinned = ones(4), torch.zeros(4).pin_memory()
    before = torch.npu.current_stream().record_event()
    work = dist.all_reduce(total, async_op=True)
    work.wait()
    derived = total * 2
    pinned.copy_(derived, non_blocking=True)
    after = torch.npu.current_stream().record_event()

    for _ in range(2):
        for query in (work.is_completed, after.query, torch.npu.current_stream().query):
            with pytest.raises(DistBackendError, match="rank 1"):
                poll(query)
        for wait in (work.wait, after.synchronize, torch.npu.synchronize):
            with pytest.raises(DistBackendError, match="rank 1"):
                wait()
    before.synchronize()

    def check_reads():
        for read in (total.cpu, derived.tolist, total[2:].sum, lambda: derived + 1):
            with pytest.raises(DistBackendError, match="rank 1"):
                read()
        assert weights.tolist() == [5] * 4

    check_reads()
    dist.destroy_process_group()
    check_reads()
    dist.init_process_group("anynpu", store=dist.FileStore(path, 1), rank=0, world_size=1)
    torch.npu.synchronize()
    dist.all_reduce(weights)
    check_reads()
    assert total.copy_(weights).tolist() == [5] * 4
    derived = None
    assert torch.empty(4, device="npu").cpu().shape == (4,)
    return "raised"


@pytest.mark.parametrize("silent", [0, 1])
@pytest.mark.parametrize("plugin", SIMULATED)
def test_wrong_data_raises_however_it_is_read_until_it_is_overwritten(plugin, silent, tmp_path):
    env = plugin_env(plugin, ANYNPU_SIM_SILENT_PEER_LOSS=silent)
    outcome = launch(_peer_is_killed, 2, str(tmp_path / "store"), env=env, device=True)[0]
    assert (outcome.value, outcome.exit_code) == ("raised", 0), outcome.error


def _destroys_before_reading(rank, size):
    total = ones(4)
    dist.barrier()
    if rank == 1:
        os._exit(0)
    with pytest.raises(DistBackendError, match="rank 1"):
        dist.all_reduce(total)
        dist.destroy_process_group()
        total.cpu()
    with pytest.raises(DistBackendError, match="rank 1"):
        total.cpu()
    return "raised"


@pytest.mark.parametrize(
    "env",
    [
        plugin_env("ascend", ANYNPU_SIM_DESTROY_BLOCKS=1),
        plugin_env("ascend", ANYNPU_SIM_CHIP="910"),
        plugin_env("cambricon"),
    ],
    ids=["ascend", "910", "cambricon"],
)
def test_a_destroy_does_not_hide_a_failure(env):
    env = {**env, "ANYNPU_SIM_SILENT_PEER_LOSS": 1}
    outcome = launch(_destroys_before_reading, 2, env=env, device=True, limit=100)[0]
    assert (outcome.value, outcome.exit_code) == ("raised", 0), outcome.error


@on_device(SIMULATED, ranks=2)
def test_ranks_that_disagree_say_who_asked_for_what(plugin):
    import anynpu

    rank = dist.get_rank()

    def reduce(group, ops, dtype=torch.float32):
        dist.all_reduce(tensor := ones(4, dtype=dtype), ops[rank], group)
        return tensor

    def fuse(group, dtype, columns, chunks=(0, 0)):
        x, weight = ones(4, 8, dtype=dtype), ones(8, columns[rank], dtype=dtype)
        return anynpu.matmul_all_reduce(x, weight, group=group, chunks=chunks[rank])

    def split(group):
        output = ones(2 + rank)
        dist.all_to_all_single(output, ones(2), [1, 1] if rank == 0 else [2, 1], group=group)
        return output

    def message(group, sent, received):
        if rank == 0:
            dist.send(sent, 1, group)
            dist.recv(sent, 1, group)
        else:
            dist.recv(received, 0, group)
        return (sent, received)[rank]

    def unequal(group, tensors):
        dist.all_reduce(tensors[rank], group=group)
        return tensors[rank]

    large = 1 << 17
    for call, arguments, text in [
        (reduce, [(ReduceOp.SUM, ReduceOp.AVG)], r"rank 0 .*SUM.*rank 1 .*AVG"),
        (reduce, [(ReduceOp.MIN, ReduceOp.MAX)], r"rank 0 .*MIN.*rank 1 .*MAX"),
        (reduce, [(ReduceOp.MIN, ReduceOp.MAX), torch.int32], r"rank 0 .*MIN.*rank 1 .*MAX"),
        (unequal, [(ones(0), ones(1))], r"float32\[0\].*float32\[1\]"),
        (unequal, [(ones(2, dtype=torch.complex64), ones(4))], "rank 0 .*complex64.*rank 1"),
        (fuse, [torch.float32, (2, 3)], "N=2.*N=3"),
        (fuse, [torch.bfloat16, (2, 3)], "N=2.*N=3"),
        (fuse, [torch.float32, (2, 2), (1, 2)], "chunks=1.*chunks=2"),
        (split, [], r"rank 0 sends float32\[1\] to rank 1, which expects float32\[2\]"),
        (message, [ones(4).bfloat16(), ones(4).half()], r"sent bfloat16\[4\].*float16\[4\]"),
        (message, [ones(large), ones(large).int()], "sent float32.*receive int32"),
        (message, [ones(large), ones(4)], "too small"),
        (message, [ones(0), ones(4)], r"sent float32\[0\].*receive float32\[4\]"),
    ]:
        group = dist.new_group()
        with pytest.raises(DistBackendError, match=f"the ranks disagree.*{text}"):
            call(group, *arguments).cpu()
            torch.npu.synchronize()  # nothing is read of an empty tensor
        dist.destroy_process_group(group)
        dist.all_reduce(total := ones(2))
        assert total.tolist() == [2, 2]


def _spreads_to_another_group(rank, size):
    failing, other = dist.new_group([0, 1]), dist.new_group([1, 2])
    total = ones(4)
    with pytest.raises(DistBackendError):
        if rank < 2:
            dist.all_reduce(total, ReduceOp.AVG if rank else ReduceOp.SUM, failing)
        if rank > 0:
            dist.all_reduce(total, group=other)
        total.cpu()


@pytest.mark.parametrize("plugin", SIMULATED)
def test_a_wrong_result_does_not_reach_the_ranks_of_another_group(plugin):
    run_ranks(_spreads_to_another_group, 3, env=plugin_env(plugin), device=True)


def _stays_away(rank, size):
    side = dist.new_group(backend="gloo")
    if rank == 0:
        dist.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(DistBackendError, match="timed out"):
            for _ in range(100):
                dist.all_reduce(total := torch.ones(4, device="npu"))
            total.cpu()
        with pytest.raises(DistBackendError, match="timed out"):
            dist.all_reduce(ones(4))
    dist.barrier(side)


@pytest.mark.parametrize(
    "obstacle", [{"ANYNPU_SIM_ENQUEUE_BLOCKS": "first"}, {"ANYNPU_SIM_QUEUE_DEPTH": 8}], ids=str
)
@pytest.mark.parametrize("plugin", SIMULATED)
def test_the_deadline_ends_a_call_that_blocks_in_the_sdk(plugin, obstacle):
    run_ranks(_stays_away, 2, env=plugin_env(plugin, **obstacle), device=True, limit=100)


@on_device(SIMULATED, ranks=2)
def test_the_deadline_starts_when_the_work_can_run(plugin):
    group = dist.new_group(timeout=timedelta(seconds=60))
    x = ones(100, 100)
    dist.all_reduce(x, group=group)
    torch.npu.synchronize()
    group.set_timeout(timedelta(seconds=1.5))

    def swap(x, group):
        inbox = torch.empty_like(x)
        peer = 1 - dist.get_rank()
        for work in (dist.irecv(inbox, peer, group), dist.isend(x, peer, group)):
            work.wait()
        x.copy_(inbox)

    identity = torch.eye(100).npu()
    for communicate in (dist.all_reduce, swap):
        with simulator.settings(compute_gflops=0.002):  # a second for each product
            x = x @ identity @ identity
            communicate(x, group=group)
            assert x.cpu().eq(4).all()
