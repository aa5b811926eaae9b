"""The backend never hangs and never lies: failing peers, signals, forks and exits."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from collective_cases import Case
from process_facts import private_mib, resources
from ranks import launch, run_ranks

# Far below the groups' timeout, and far above what a busy machine needs.
PROMPTLY = 30

WAITS = {
    "blocking": lambda: dist.all_reduce(torch.ones(4)),
    "work": lambda: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    "future": lambda: dist.all_reduce(torch.ones(4), async_op=True).get_future().wait(),
    "new_group": dist.new_group,
    "receive": lambda: dist.recv(torch.ones(4), 1),
    "fused": lambda: torch.ops.npu.matmul_all_reduce(torch.ones(2, 2), torch.ones(2, 2)),
}


def _leave(how):
    if how == "destroys":
        dist.destroy_process_group()
        return
    if how == "leaves a child" and os.fork() == 0:
        time.sleep(3)
        os._exit(0)
    if how == "exits":
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def _peer_leaves(rank, size, how, wait):
    dist.barrier()
    if rank == 1:
        time.sleep(0.05)
        return _leave(how)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="rank 1"):
        WAITS[wait]()
    assert time.monotonic() - start < PROMPTLY
    with pytest.raises(RuntimeError, match="rank 1"):
        dist.barrier()
    return "raised"


@pytest.mark.parametrize(
    ("how", "wait"),
    [
        *(("is killed", wait) for wait in WAITS),
        ("exits", "blocking"),
        ("destroys", "blocking"),
        ("destroys", "receive"),
        ("leaves a child", "work"),
    ],
)
def test_waiting_ranks_name_the_one_that_left(how, wait):
    outcomes = launch(_peer_leaves, 3, how, wait)
    assert [outcome.value for outcome in outcomes] == ["raised", None, "raised"], outcomes


def _peer_stops(rank, size):
    pids = [None] * size
    dist.all_gather_object(pids, os.getpid())
    torch.ops.npu.matmul_all_reduce(torch.ones(2, 2), torch.ones(2, 2))
    side = dist.new_group()
    if rank == 1:
        return dist.barrier(side)
    os.kill(pids[1], signal.SIGSTOP)
    try:
        dist.set_timeout(timedelta(seconds=1))
        before = time.process_time()
        with pytest.raises(
            dist.DistBackendError, match=r"(?s)timed out.*rank 1.*matmul_all_reduce"
        ):
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        assert time.process_time() - before < 0.2, "a long wait must not spin"
    finally:
        os.kill(pids[1], signal.SIGCONT)
    dist.barrier(side)


def test_a_stopped_rank_is_named_in_the_timeout():
    run_ranks(_peer_stops, 2)


def _disagreements(rank, size):
    ones = torch.ones(2)
    x, weight = torch.ones(2 + rank, 2), torch.ones(2, 2)
    cases = {
        r"\[1\].*\[2\]": lambda g: dist.all_reduce(torch.ones(rank + 1), group=g),
        r"\[0\].*\[1\]": lambda g: dist.all_reduce(torch.ones(rank), group=g),
        "float32.*int32": lambda g: dist.all_reduce(ones.int() if rank else ones, group=g),
        "broadcast.*all_reduce": lambda g: (
            dist.all_reduce(ones, group=g) if rank else dist.broadcast(ones, 0, g)
        ),
        "SUM.*MAX": lambda g: dist.all_reduce(ones, ReduceOp.MAX if rank else ReduceOp.SUM, g),
        "root 0.*root 1": lambda g: dist.broadcast(ones, rank, g, async_op=True).wait(),
        "all_to_all": lambda g: dist.all_to_all_single(
            torch.ones(3 + rank), torch.ones(3), [1 + 2 * rank, 2 - rank], [1 + rank, 2 - rank], g
        ),
        "matmul_all_reduce": lambda g: torch.ops.npu.matmul_all_reduce(
            x, weight, None, g.group_name
        ),
    }
    for text, call in cases.items():
        group = dist.new_group()
        with pytest.raises(dist.DistBackendError, match=text) as raised:
            call(group)
        raised.match("rank 0")
        raised.match("rank 1")

    if rank == 0:
        dist.send(torch.ones(3), 1)
    else:
        with pytest.raises(dist.DistBackendError, match=r"rank 0 sent float32\[3\].*\[2\]"):
            dist.recv(ones, 0)


def test_ranks_that_disagree_say_who_asked_for_what():
    run_ranks(_disagreements, 2)


def _interrupts(rank, size):
    def behind_the_worker(group):
        work = dist.barrier(group, async_op=True)
        time.sleep(0.05)
        work.wait()

    waits = [
        lambda group: dist.all_reduce(torch.ones(1), group=group),
        lambda group: dist.barrier(group, async_op=True).wait(),
        behind_the_worker,
        lambda group: dist.recv(torch.ones(1), 1, group),
        lambda group: torch.ops.npu.matmul_all_reduce(
            torch.ones(1, 1), torch.ones(1, 1), None, group.group_name
        ),
    ]
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for wait in waits:
        group = dist.new_group()
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                wait(group)
        dist.barrier()

    # A handler that cleans up, as for SIGTERM, runs in the middle of the collective.
    def clean_up(*_):
        dist.destroy_process_group(group)
        sys.exit(3)

    signal.signal(signal.SIGALRM, clean_up)
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(SystemExit):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            dist.barrier(group)
    dist.barrier()

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            dist.new_group()
    dist.barrier()


def test_signals_interrupt_waits():
    run_ranks(_interrupts, 2)


def _starts_again(rank, size, path):
    store = dist.FileStore(path, -1)

    def start(seconds=120):
        timeout = timedelta(seconds=seconds)
        dist.init_process_group("anynpu", store=store, rank=rank, world_size=size, timeout=timeout)

    for _ in range(3):
        start()
        Case("all_reduce").run()
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(torch.ones(rank + 1))
        dist.destroy_process_group()

    # Each rank in turn comes alone, gives up and leaves its keys behind.
    for alone in range(size):
        if rank == alone:
            with pytest.raises(dist.DistBackendError, match=f"waiting for rank {1 - rank} to join"):
                start(0.1)
            store.set(f"gave up {rank}", "")
        store.wait([f"gave up {alone}"])
    start()
    assert torch.ops.npu.matmul_all_reduce(torch.ones(1, 1), torch.ones(1, 1)) == 2
    dist.destroy_process_group()
    with pytest.raises(RuntimeError):
        dist.init_process_group(
            "anynpu", store=dist.HashStore(), rank=1, world_size=2, timeout=timedelta(seconds=0.01)
        )


def test_init_works_again_on_the_same_store(tmp_path):
    run_ranks(_starts_again, 2, str(tmp_path / "store"), backend=None)


def _unfinished_at_destroy(rank, size):
    value = torch.ones(3)
    group = dist.new_group()
    if rank == 0:
        # Nobody answers the receive; the slow peer still gets its all_reduce.
        receive = dist.irecv(torch.ones(1), 1, group)
        dist.all_reduce(value, group=group, async_op=True)
        dist.destroy_process_group(group)
        with pytest.raises(dist.DistBackendError):
            receive.wait()
        with pytest.raises(dist.DistBackendError, match="has been destroyed"):
            group.allreduce([value])
    else:
        time.sleep(0.2)
        dist.all_reduce(value, group=group)
    assert value.eq(2).all()

    group = dist.new_group()
    if rank == 0:
        threading.Timer(0.1, group.abort).start()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.barrier(group)
    dist.barrier()


def test_destroy_and_abort_with_unfinished_work():
    run_ranks(_unfinished_at_destroy, 2)


def _monitored(rank, size):
    dist.monitored_barrier()
    side = dist.new_group()
    if rank != 1:
        text = ["Ranks 1 failed to pass", None, "Rank 2 successfully reached"][rank]
        with pytest.raises(RuntimeError, match=text):
            dist.monitored_barrier(timeout=timedelta(seconds=1), wait_all_ranks=True)
    dist.barrier(side)


def test_monitored_barrier_names_the_missing_rank():
    run_ranks(_monitored, 3)


def _in_forked_child():
    with pytest.raises(RuntimeError, match="forked child"):
        dist.barrier()
    dist.destroy_process_group()


def _forks(rank, size):
    pending = dist.irecv(inbox := torch.zeros(1), 1 - rank)
    loader = torch.utils.data.DataLoader(range(8), num_workers=2, multiprocessing_context="fork")
    for batch in loader:
        dist.all_reduce(batch, async_op=True).get_future().wait()
    child = multiprocessing.get_context("fork").Process(target=_in_forked_child)
    child.start()
    child.join()
    assert child.exitcode == 0
    dist.send(torch.ones(1), 1 - rank)
    pending.wait()
    assert inbox == 1
    Case("all_reduce").run()


def test_forked_children_do_no_harm():
    run_ranks(_forks, 2)


# Forks real interpreters, which finalize as multiprocessing's children do not.
EXITS = """
import os, sys, torch, torch.distributed as dist

def rank_main(rank, round):
    store = dist.FileStore(f"{sys.argv[1]}/{round}", 2)
    dist.init_process_group("anynpu", store=store, rank=rank, world_size=2)
    work = dist.all_reduce(torch.ones(10 ** (round + 2)), async_op=True)
    if round % 2:
        work.get_future().then(lambda future: future.value()[0].sum())
        dist.irecv(torch.ones(1), 1 - rank)
    sys.exit(0)

assert "anynpu" not in sys.modules, "the entry point must find the backend"
for round in range(4):
    children = [os.fork() or rank_main(rank, round) for rank in range(2)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
"""


def test_exit_without_destroy_is_clean(tmp_path):
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", EXITS, tmp_path]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")


def _leaks(rank, size):
    def cycle():
        group = dist.new_group()
        for form in ("all_reduce", "tagged_messages"):
            Case(form, count=100_000, group=group).run(async_op=True)
        dist.destroy_process_group(group)

    cycle()
    before = resources()
    for _ in range(20):
        cycle()
    assert resources() == before

    data = torch.zeros(10**6)
    for i in range(1000):
        if i == 100:
            warm = private_mib()
        dist.all_reduce(data[i:])
    for _ in range(20_000):
        dist.all_reduce(torch.zeros(1), async_op=True).wait()
    assert private_mib() - warm < 2


def test_nothing_leaks():
    run_ranks(_leaks, 2)


def _all_killed(rank, size):
    dist.all_reduce(torch.ones(10**6))
    os.kill(os.getpid(), signal.SIGKILL)


def test_killed_ranks_leave_no_segment():
    assert [outcome.exit_code for outcome in launch(_all_killed, 2)] == [-signal.SIGKILL] * 2
    assert not [name for name in os.listdir("/dev/shm") if "anynpu" in name]
