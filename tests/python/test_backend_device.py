"""The backend on device tensors, under every plugin."""

import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import parallel_training as training
import simulator
from collective_cases import FORMS, Case, every_case
from on_device import SIMULATED, plugin_env
from ranks import PLUGIN_CONFIGS, run_ranks


def _run(function, size, plugin, *args, **options):
    return run_ranks(function, size, *args, env=plugin_env(plugin), device=True, **options)


def _matrix(rank, size):
    for case in every_case(counts=[0, 1, 7, 130], device="npu"):
        case.run(async_op=case.seed % 3 == 0)


@pytest.mark.parametrize("plugin", PLUGIN_CONFIGS)
def test_every_form_dtype_and_reduce_op(plugin):
    _run(_matrix, 3, plugin)


def _each_form(rank, size):
    import anynpu

    device = anynpu.enable_device()
    for seed, form in enumerate(FORMS):
        Case(form, count=1001, layout="stepped", seed=seed, device=device).run(async_op=seed % 2)
        Case(form, seed=seed).run()
    gathered = [None] * size if rank == 0 else None
    dist.gather_object(rank, gathered)
    assert rank or gathered == list(range(size))


def test_ranks_with_different_plugins():
    plugins = ["ascend", "cpu", "cambricon", "ascend"]
    run_ranks(_each_form, 4, env=list(map(plugin_env, plugins)), device=True)


@pytest.mark.parametrize("plugin", ["cpu", "ascend"])
def test_device_enabled_after_init(plugin):
    run_ranks(_each_form, 2, env=plugin_env(plugin))


def _streams(rank, size):
    side = dist.new_group(backend="gloo")
    value = torch.full((1000,), rank + 1.0).npu()
    alive = weakref.ref(dropped := torch.ones(1000).npu())
    if rank == 1:
        dist.barrier(side)
    # None of this may block rank 0's host, as rank 1 has not started.
    work = dist.all_reduce(value, async_op=True)
    dist.all_reduce(dropped, async_op=True)
    del dropped
    doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    work.wait()
    tripled = value * 3
    if rank == 0:
        assert not work.is_completed()
        assert alive() is not None
        dist.barrier(side)
    assert tripled.cpu().eq(9).all()
    assert doubled.wait().cpu().eq(6).all()
    work.wait(timedelta(seconds=100))
    assert work.is_completed()
    dist.barrier(device_ids=[torch.npu.current_device()])
    while alive() is not None:
        time.sleep(0.01)

    # The collective comes after a slow producer, and a consumer on another stream after it.
    with simulator.settings(lag_ms=5):
        with torch.npu.stream(torch.npu.Stream()):
            produced = torch.ones(1000, device="npu") * (rank + 1)
            work = dist.all_reduce(produced[::2], async_op=True)
        work.wait()
        assert produced.cpu().tolist() == [3, rank + 1] * 500

    for receive_first in (False, True):
        inbox = torch.zeros(1 << 16, device="npu")
        calls = [(dist.isend, torch.full_like(inbox, rank + 1)), (dist.irecv, inbox)]
        for work in [call(t, 1 - rank) for call, t in calls[:: -1 if receive_first else 1]]:
            work.wait()
        assert inbox.cpu().eq(2 - rank).all()

    # A send that nobody waits for still goes.
    if rank == 1:
        dist.isend(value, 0)
    else:
        dist.recv(inbox[:1000], 1)
        assert inbox[:1000].cpu().eq(3).all()
    dist.barrier(side)

    with pytest.raises(ValueError, match="tensors are on both"):
        dist.all_gather_single(torch.ones(2), value[:1])
    with pytest.raises(ValueError, match="this process group serves npu"):
        dist.all_reduce(torch.ones(1, device="npu:5"))


@pytest.mark.parametrize("plugin", SIMULATED)
def test_stream_semantics(plugin):
    _run(_streams, 2, plugin)


def _messages_after_a_departure(rank, size):
    value = torch.full([4], float(rank)).npu()
    dist.barrier()
    if rank == 2:
        return dist.destroy_process_group()
    if rank == 1:
        time.sleep(2)  # longer than a rank waits for one that has left
        dist.send(value, 0)
        return value.cpu()
    dist.recv(value, 1)
    assert value.tolist() == [1] * 4
    with pytest.raises(RuntimeError):
        dist.recv(value, 2)
        value.cpu()
    with pytest.raises(RuntimeError, match="rank 2 has left"):
        dist.recv(value, 2)


@pytest.mark.parametrize("plugin", SIMULATED)
def test_only_messages_with_a_rank_that_has_left_fail(plugin):
    env = plugin_env(plugin, ANYNPU_SIM_SILENT_PEER_LOSS=1)
    run_ranks(_messages_after_a_departure, 3, env=env, device=True)


def _bound_device(rank, size, path):
    device = torch.device("npu", torch.npu.current_device())
    dist.init_process_group(
        store=dist.FileStore(path, size), rank=rank, world_size=size, device_id=device
    )
    assert dist.group.WORLD._get_backend(device).name() == "anynpu"
    mesh = init_device_mesh("npu", (2, 2))
    groups = [*mesh.get_all_groups(), dist.split_group(split_ranks=[[0, 1, 3]])]
    for group in (*groups, dist.new_group([1, 2])):
        if isinstance(group, dist.ProcessGroup):
            Case("all_gather", group=group, device=device).run()
    dist.barrier()


@pytest.mark.parametrize("plugin", ["cpu", "cambricon"])
def test_a_bound_device_splits_its_groups(plugin, tmp_path):
    _run(_bound_device, 4, plugin, str(tmp_path / "store"), backend=None)


def _trains(rank, size):
    device = torch.device("npu", torch.npu.current_device())
    training.ddp(device)
    training.pipeline(device)


@pytest.mark.parametrize("plugin", PLUGIN_CONFIGS)
def test_hooks_and_pipelines_match_one_process(plugin):
    _run(_trains, 3, plugin)
