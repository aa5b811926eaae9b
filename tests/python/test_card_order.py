"""A card's calls wait for nothing that they need not, and complete in any order, as on the CPU."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError

import simulator
from on_device import SIMULATED, on_device, plugin_env
from ranks import run_ranks

LARGE = 1 << 16  # float32 values that go over the device's link


def full(count, value, dtype=torch.float32):
    return torch.full((count,), value, dtype=dtype).npu()


@on_device(SIMULATED, ranks=2)
def test_no_call_waits_for_a_rank_that_has_not_come(plugin):
    import anynpu

    rank, side = dist.get_rank(), dist.new_group(backend="gloo")
    for dtype, depths in [
        (torch.float32, (256, 256)),
        (torch.bfloat16, (256, 256)),
        (torch.bfloat16, (256, 512)),
    ]:
        depth = depths[rank]
        x, weight = full(4 * depth, 1, dtype).view(4, -1), full(depth * 2, 1, dtype).view(-1, 2)
        total, own, parts = full(4, 1.0), full(4, rank), [full(4, 9), full(4, 9)]
        anynpu.reset_stats()
        if rank == 1:
            dist.barrier(side)
        products = [anynpu.matmul_all_reduce(x, weight), anynpu.matmul_reduce_scatter(x, weight)]
        dist.all_reduce(total)
        dist.gather(own, parts if rank == 0 else None)
        dist.scatter(own, parts[::-1] if rank == 0 else None)
        if rank == 0:
            dist.barrier(side)
        assert all(product.cpu().eq(sum(depths)).all() for product in products)
        assert (total.tolist(), own.tolist()) == ([2] * 4, [1 - rank] * 4)
        is_native = plugin == "ascend" and dtype == torch.bfloat16 and len(set(depths)) == 1
        routes = {"native": int(is_native), "composed": int(not is_native), "host": 0}
        assert anynpu.stats()["matmul_all_reduce"] == routes


@on_device(SIMULATED, ranks=2)
def test_messages_pass_collectives_and_need_no_timing(plugin):
    import anynpu

    rank = dist.get_rank()
    for count in (4, LARGE):
        inbox, total = full(count, 0), full(4, 1)
        if rank == 0:
            work = dist.irecv(inbox, 1)
            dist.all_reduce(total)
            work.wait()
            assert inbox.cpu().eq(7).all()
        else:
            dist.all_reduce(total)
            dist.send(full(count, 7), 0)
        assert total.tolist() == [2] * 4

        for pause in (lambda work: time.sleep(0.3), lambda work: work.is_completed()):
            receive = dist.irecv(inbox := full(count, 0), 1 - rank)
            pause(receive)
            dist.isend(full(count, rank + 1), 1 - rank).wait()
            receive.wait()
            assert inbox.cpu().eq(2 - rank).all()

    # As on the CPU, a small send needs no receive, and a tagged one may be shorter than it.
    for count, spare, tag in [(16384, 0, 0), (0, 0, 0), (5, 1, 1), (0, 3, 1)]:
        dist.send(full(count, rank + 1), 1 - rank, tag=tag)
        dist.recv(inbox := full(count + spare, 9), 1 - rank, tag=tag)
        assert inbox.tolist() == [2 - rank] * count + [9] * spare

    anynpu.reset_stats()
    inboxes = [full(LARGE, 0) for _ in range(3)]
    batch = [dist.P2POp(dist.irecv, inbox, 1 - rank) for inbox in inboxes]
    batch += [dist.P2POp(dist.isend, full(LARGE, value), 1 - rank) for value in range(3)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert [inbox.cpu().unique().item() for inbox in inboxes] == [0, 1, 2]
    assert anynpu.stats()["send"] == {"native": 3, "composed": 0, "host": 0}


def _root_leaves_early(rank, size):
    value = full(4, rank)
    if rank == 1:
        time.sleep(5.5)  # longer than work that nobody waited for is given
    dist.broadcast(value, 0)
    return dist.destroy_process_group() if rank == 0 else value.tolist()


def test_a_blocking_call_outlives_the_destroy_that_follows_it():
    plugin = SIMULATED[0]
    assert run_ranks(_root_leaves_early, 2, env=plugin_env(plugin), device=True)[1] == [0] * 4


def _waits_for_the_departed_and_the_living(rank, size, count):
    side = dist.new_group([0, 1], backend="gloo")
    if rank == 2:
        return
    if rank == 0:
        batch = [dist.P2POp(dist.irecv, full(count, 0), peer) for peer in (1, 2)]
        with pytest.raises(DistBackendError, match="rank 2 has left"):
            for work in dist.batch_isend_irecv(batch):
                work.wait()
    dist.barrier(side)


@pytest.mark.parametrize("plugin", SIMULATED)
def test_a_batch_fails_with_the_rank_that_has_left(plugin):
    env = plugin_env(plugin, ANYNPU_SIM_SILENT_PEER_LOSS=1)
    run_ranks(_waits_for_the_departed_and_the_living, 3, LARGE, env=env, device=True, limit=100)


@on_device(SIMULATED, ranks=2)
def test_a_call_makes_no_more_sdk_calls_when_more_are_in_flight(plugin):
    rank, side = dist.get_rank(), dist.new_group(backend="gloo")
    total = full(1, 0.0)
    if rank == 1:
        dist.barrier(side)
    dist.all_reduce(total)
    counts = []
    for _ in range(3):
        before = simulator.calls()
        for _ in range(100):
            dist.all_reduce(total)
        counts.append(sum(simulator.calls().values()) - sum(before.values()))
    if rank == 0:
        dist.barrier(side)
        assert counts[2] < 1.5 * counts[0]
    assert total.item() == 0
