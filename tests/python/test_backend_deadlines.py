"""What counts toward a timeout, and what ends a wait long before it."""

import os
import subprocess
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from on_device import on_device, plugin_env
from ranks import PLUGIN_CONFIGS, launch, run_ranks


@on_device(ranks=2)
def test_a_messages_timeout_starts_with_its_wait(plugin):
    rank, group = dist.get_rank(), dist.new_group()
    inbox = torch.zeros(4).npu()
    if rank == 0:
        group.set_timeout(timedelta(seconds=1))
        work = dist.irecv(inbox, 1, group)
        time.sleep(1.3)
    dist.barrier()
    if rank == 1:
        dist.send(inbox + 1, 0, group)
    dist.barrier()
    if rank == 0:
        work.wait()
        assert inbox.tolist() == [1] * 4

    for wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.2))
        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out after 200 ms waiting for rank 1"):
                wait(dist.irecv(inbox, 1, group))
        dist.barrier()


@on_device(["cambricon"], ranks=2)
def test_a_batch_shares_the_time_that_its_wait_is_given(plugin):
    rank = dist.get_rank()
    boxes = [torch.zeros(1).npu() for _ in range(8)]
    dist.barrier()
    if rank == 0:
        (work,) = dist.batch_isend_irecv([dist.P2POp(dist.irecv, box, 1) for box in boxes])
        dist.barrier()
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(seconds=0.4))
        work.wait()
    else:
        dist.barrier()
        for box in boxes:
            time.sleep(0.2)
            dist.send(box, 0)


def _all_are_stopped(rank, size):
    total, inbox = torch.ones(4).npu(), torch.zeros(4).npu()
    pids = [None] * size
    dist.all_gather_object(pids, os.getpid())
    dist.all_reduce(total)
    assert total.tolist() == [2] * 4
    dist.set_timeout(timedelta(seconds=2))
    if rank == 0:
        answer = dist.irecv(inbox, 1).get_future()
    else:
        time.sleep(0.1)
        both = " ".join(map(str, pids))
        scheduler = (
            f"kill -STOP {both}; sleep 2.2; kill -CONT {pids[0]}; sleep 0.2; kill -CONT {both}"
        )
        subprocess.run(scheduler, shell=True, check=True)
    dist.all_reduce(total)
    assert total.tolist() == [4] * 4
    answer.wait() if rank == 0 else dist.send(total, 0)
    assert rank or inbox.tolist() == [4] * 4


@pytest.mark.parametrize("where", ["cpu", "ascend", "two hosts"])
def test_time_in_which_the_whole_job_is_stopped_does_not_count(where, tmp_path):
    environments = [{}, {}]
    for rank in range(2):
        config = tmp_path / f"{rank}.yaml"
        config.write_text(f"plugins: {{cpu: {{options: {{host_id: host{rank}}}}}}}")
        in_plugin = where in PLUGIN_CONFIGS
        environments[rank] = plugin_env(where) if in_plugin else {"ANYNPU_CONFIG": config}
    run_ranks(_all_are_stopped, 2, env=environments, device=True)


def _peer_is_gone(rank, size, how):
    dist.barrier()
    if rank == 1:
        return dist.destroy_process_group() if how == "destroys" else os._exit(0)
    with pytest.raises(dist.DistBackendError, match="a new group can't form: rank 1"):
        dist.new_group(timeout=timedelta(hours=1))
    return "raised"


@pytest.mark.parametrize("how", ["destroys", "exits"])
@pytest.mark.parametrize("host_ids", ["aa", "ab"])
def test_a_new_group_does_not_wait_for_a_rank_that_has_gone(how, host_ids, tmp_path):
    for name in host_ids:
        (tmp_path / name).write_text(f"plugins: {{cpu: {{options: {{host_id: {name}}}}}}}")
    environments = [{"ANYNPU_CONFIG": tmp_path / name} for name in host_ids]
    outcome = launch(_peer_is_gone, 2, how, env=environments, limit=100)[0]
    assert outcome.value == "raised", outcome.error


@on_device(["cpu", "cambricon"], ranks=3)
def test_packed_tensors_and_complex_numbers_are_compared_too(plugin):
    is_odd = dist.get_rank() == 2
    group = dist.new_group()
    tensors = [torch.ones(size).npu() for size in ([3, 2] if is_odd else [2, 3])]
    with pytest.raises(dist.DistBackendError, match=r"sizes \[2, 3\].*rank 2 .*sizes \[3, 2\]"):
        group.allreduce_coalesced(tensors).wait()
        tensors[0].cpu()

    tensor = (torch.ones(4) if is_odd else torch.ones(2, dtype=torch.complex64)).npu()
    for reduce in (
        lambda group: group.allreduce([tensor]).wait(),
        partial(dist.all_reduce, tensor),
    ):
        group = dist.new_group()
        with pytest.raises(dist.DistBackendError, match=r"complex64.*rank 2"):
            reduce(group=group)
            tensor.cpu()
        tensor.fill_(1)
    pairs = torch.ones(2, 2).npu()
    same = torch.view_as_complex(pairs) if is_odd else torch.full([2], 1 + 1j).npu()
    dist.all_reduce(same)
    assert same.tolist() == [3 + 3j] * 2

    group, tensor = dist.new_group(), torch.ones(2, dtype=torch.complex64).npu()
    if dist.get_rank() == 0:
        group.send([tensor], 2, 0).wait()
    if is_odd:
        with pytest.raises(dist.DistBackendError, match=r"sent complex64\[2\].*float32\[4\]"):
            dist.recv(torch.ones(4).npu(), 0, group)
