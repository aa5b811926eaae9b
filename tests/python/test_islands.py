"""Ranks on several hosts, joined by Gloo, and ranks of several vendors."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranks import BUILD, PLUGIN_CONFIGS, launch, run_ranks

# The promise is 2 s; the rest is for a machine that is busy with other work.
PROMPTLY = 10


@pytest.fixture
def hosts(tmp_path):
    """hosts("aab") gives the environments of two ranks on one host and a third on another."""

    def environments(names):
        for name in names:
            config = f"plugins: {{cpu: {{options: {{host_id: {name}}}}}}}"
            (tmp_path / f"{name}.yaml").write_text(config)
        return [{"ANYNPU_CONFIG": tmp_path / f"{name}.yaml"} for name in names]

    return environments


def data(rank, count, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank)).to(dtype)


def check_collectives(rank, size):
    for count in (0, 5, 30_001, 1_000_003):
        inputs = [data(r, count * size, torch.bfloat16) for r in range(size)]
        exact = sum(x.double() for x in inputs)
        total = inputs[rank].clone()
        dist.all_reduce(total)
        torch.testing.assert_close(total.double(), exact, rtol=2**-8, atol=1e-6)

        share = torch.empty(count, dtype=torch.bfloat16)
        dist.reduce_scatter_single(share, inputs[rank], dist.ReduceOp.AVG)
        mean = exact.view(size, count)[rank] / size
        torch.testing.assert_close(share.double(), mean, rtol=2**-8, atol=1e-6)

        totals = torch.empty(size * count * size, dtype=torch.bfloat16)
        dist.all_gather_single(totals, total)
        assert torch.equal(totals, total.repeat(size))

        swapped = torch.empty_like(total)
        dist.all_to_all_single(swapped, inputs[rank])
        assert torch.equal(swapped, torch.cat([x.view(size, count)[rank] for x in inputs]))

        dist.broadcast(swapped, size - 1)
        assert torch.equal(swapped, torch.cat([x.view(size, count)[-1] for x in inputs]))

    names = [None] * size if rank == 1 else None
    dist.gather_object("r" * 50_000 * rank, names, dst=1)
    assert rank != 1 or names == ["r" * 50_000 * r for r in range(size)]


def check_fused_ops(rank, size):
    xs = [data(r, 60 * size * 33).view(-1, 33) for r in range(size)]
    ws = [data(10 + r, 33 * 700).view(33, -1) for r in range(size)]
    bias = data(20, 700)
    expected = (sum(x.double() @ w.double() for x, w in zip(xs, ws, strict=True)) + bias).float()
    close = {"rtol": 1e-5, "atol": 1e-4}
    for chunks in (0, 3):
        arguments = (xs[rank], ws[rank], bias)
        y = torch.ops.npu.matmul_all_reduce(*arguments, chunks=chunks)
        torch.testing.assert_close(y, expected, **close)
        y = torch.ops.npu.matmul_reduce_scatter(*arguments, chunks=chunks)
        torch.testing.assert_close(y, expected.chunk(size)[rank], **close)
        y, gathered = torch.ops.npu.all_gather_matmul(*arguments, chunks=chunks)
        assert torch.equal(gathered, torch.cat(xs))
        torch.testing.assert_close(y, gathered @ ws[rank] + bias, **close)


def check_half_products_round_once(rank, size):
    for rows, columns, op in ((401, 700, "sum"), (2, 140_000, "avg")):
        xs = [data(r, rows * 5).view(rows, 5).mul(8).round() for r in range(size)]
        w, bias = data(9, 5 * columns).view(5, -1).mul(8).round(), data(20, columns).round()
        total = sum(x @ w for x in xs)  # exact
        expected = (total / size if op == "avg" else total) + bias
        operands = (t.bfloat16() for t in (xs[rank], w, bias))
        y = torch.ops.npu.matmul_all_reduce(*operands, reduce_op=op)
        assert torch.equal(y, expected.bfloat16())


def check_large_messages_that_cross(rank, size):
    if rank not in (0, size - 1):
        return
    peer = size - 1 - rank
    counts = [2**18, 2**16, 2**20, 1] * 6  # more than the frames that a rank listens for
    received = [torch.empty(count) for count in counts]
    works = [dist.isend(data(rank + i, n), peer, tag=i) for i, n in enumerate(counts)]
    works += [dist.irecv(t, peer, tag=i) for i, t in reversed(list(enumerate(received)))]
    for work in works:
        work.wait()
    assert all(torch.equal(t, data(peer + i, len(t))) for i, t in enumerate(received))


def check_messages(rank, size):
    last = size - 1
    if rank in (0, last):
        peer = last - rank
        big = dist.isend(torch.full((2**24,), float(rank)), peer, tag=1000)
        sends = [dist.isend(torch.tensor([i]), peer, tag=i) for i in range(1000)]
        for i in reversed(range(1000)):
            dist.recv(one := torch.tensor([-1]), peer, tag=i)
            assert one.item() == i
        dist.recv(received := torch.empty(2**24), peer, tag=1000)
        assert received.eq(peer).all()
        for work in (big, *sends):
            work.wait()
    if rank == 0:
        for _ in range(1, size):
            source = dist.recv(one := torch.tensor([-1]), tag=2000)
            assert one.item() == source
    else:
        dist.send(torch.tensor([rank]), 0, tag=2000)


def everything(rank, size):
    import anynpu

    check_collectives(rank, size)
    assert anynpu.stats()["all_reduce"] == {"native": 0, "composed": 4, "host": 0}
    check_fused_ops(rank, size)
    check_half_products_round_once(rank, size)
    check_messages(rank, size)
    check_large_messages_that_cross(rank, size)
    works = [dist.all_reduce(torch.tensor([i + rank]), async_op=True) for i in range(100)]
    sums = [work.get_future().wait()[0].item() for work in works]
    assert sums == [size * i + sum(range(size)) for i in range(100)]

    ends = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        dist.all_reduce(one := torch.ones(1), group=ends)
        assert one.item() == 2


@pytest.mark.parametrize("names", ["aab", "abab"])
def test_everything_works_between_hosts(hosts, names):
    run_ranks(everything, len(names), env=hosts(names))


def resources():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def disagree(rank, size):
    cases = {
        r"rank 2 asked for all_reduce\(float32\[300000\], SUM\)": lambda group: dist.all_reduce(
            torch.ones(100_000 * (rank + 1)), group=group
        ),
        r"rank 2 asked for barrier": lambda group: (
            dist.barrier(group) if rank == 2 else dist.broadcast(torch.ones(1), 0, group)
        ),
        r"rank 0 sent float32\[90000\].*too small": lambda group: [
            lambda: dist.send(torch.ones(90_000), 2, group),
            lambda: dist.barrier(group),
            lambda: dist.recv(torch.ones(50_000), 0, group),
        ][rank](),
    }
    dist.barrier()
    before = resources()
    for message, call in cases.items():
        group = dist.new_group()
        dist.barrier()
        with pytest.raises(RuntimeError, match=message):
            call(group)
        dist.destroy_process_group(group)
        del group
    dist.all_reduce(one := torch.ones(1))
    assert one.item() == size
    assert resources() == before


def test_mismatches_raise_on_all_ranks_and_leak_nothing(hosts):
    run_ranks(disagree, 3, env=hosts("aab"))


def lose_last_rank(rank, size, how, waits_in):
    """Returns the error and how long it took."""
    dist.barrier()
    if rank == size - 1:
        if how == "destroy":
            return None
        if how == "fork":
            parent = os.getppid()
            if os.fork() == 0:
                os.closerange(0, 3)
                while Path(f"/proc/{parent}").exists() and not waits_in.exists():
                    time.sleep(0.1)
                os._exit(0)
        if how == "mid-message":
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
            while True:
                dist.all_reduce(torch.ones(2**23))
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError) as error:
        while True:
            start = time.monotonic()
            if rank == 1 and how != "mid-message":
                dist.recv(torch.ones(1), size - 1)
            else:
                dist.all_reduce(torch.ones(2**23))
    waits_in.touch()
    return str(error.value), time.monotonic() - start


@pytest.mark.parametrize("how", ["kill", "destroy", "fork", "mid-message"])
def test_a_lost_rank_is_named_promptly(hosts, tmp_path, how):
    outcomes = launch(lose_last_rank, 3, how, tmp_path / "noticed", env=hosts("aab"), limit=100)
    for outcome in outcomes[:2]:
        assert (outcome.exit_code, outcome.error) == (0, None)
        message, seconds = outcome.value
        assert "rank 2 has" in message
        assert seconds < PROMPTLY


def stop_last_rank(rank, size):
    pids = [None] * size
    dist.all_gather_object(pids, os.getpid())
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=2))
    dist.barrier()
    if rank == size - 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        cpu = time.process_time()
        with pytest.raises(RuntimeError, match=r"(?s)waiting for rank 3\n.*#1 all_reduce"):
            dist.all_reduce(torch.ones(1), group=group)
        assert time.process_time() - cpu < 0.3
        dist.barrier(others := dist.new_group([0, 1, 2], use_local_synchronization=True))
        dist.destroy_process_group(others)
        os.kill(pids[-1], signal.SIGCONT)
    dist.barrier()


def test_a_timeout_names_the_stopped_rank_and_waiting_is_idle(hosts):
    run_ranks(stop_last_rank, 4, env=hosts("aabb"))


def press_ctrl_c(rank, size):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for wait in (dist.barrier, lambda group: dist.recv(torch.ones(1), 1, group)):
        group = dist.new_group()
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                wait(group)
        else:
            with pytest.raises(RuntimeError, match=r"rank 0 .*interrupted"):
                dist.recv(torch.ones(1), 0, group, tag=1)


def test_ctrl_c_ends_a_wait(hosts):
    run_ranks(press_ctrl_c, 2, env=hosts("ab"))


PROGRAM = """
import sys, time, torch, torch.distributed as dist, anynpu
rank = int(sys.argv[1])
dist.init_process_group("anynpu", init_method=sys.argv[2], rank=rank, world_size=3)
dist.all_reduce(values := torch.full((2**20,), rank + 1.0))
assert values.eq(6).all()
assert anynpu.stats()["all_reduce"]["composed"] == 1
# Each leaves without destroying the group, while rank 0 still has messages to take.
if rank == 0:
    assert {dist.recv(values), dist.recv(values)} == {1, 2}
    assert values.eq(6).all()
else:
    time.sleep(2 * (2 - rank))
    dist.send(values, 0)
"""


def run_programs(commands, environments):
    with contextlib.ExitStack() as stack:
        processes = []
        for command, environment in zip(commands, environments, strict=True):
            process = subprocess.Popen(
                command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        endings = [(process.communicate(timeout=300)[1], process.wait()) for process in processes]
    assert [code for _, code in endings] == [0] * len(commands), endings


def test_exit_without_destroy_counts_as_leaving(hosts, tmp_path):
    store = f"file://{tmp_path}/store"
    commands = [[sys.executable, "-c", PROGRAM, str(rank), store] for rank in range(3)]
    run_programs(commands, [{**env, "GLOO_SOCKET_IFNAME": "lo"} for env in hosts("aab")])


@pytest.fixture
def network_namespaces():
    """Two linked ones, each with its own /dev/shm. Gives the commands that enter them."""
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs iproute2 and util-linux")
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    with contextlib.ExitStack() as stack:
        # Each lives until its holder's input closes, so none can be left behind.
        hold = ["unshare", "--net", "--mount", "sh", "-ec", "mount -t tmpfs x /dev/shm; echo; cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [stack.enter_context(subprocess.Popen(hold, **pipes)) for _ in range(2)]
        assert [holder.stdout.readline() for holder in holders] == [b"\n"] * 2
        enter = [["nsenter", "--net", "--mount", "-t", str(holder.pid)] for holder in holders]
        link = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        if subprocess.run(enter[0] + link.split()).returncode:
            pytest.skip("the kernel has no veth")
        for number, prefix in enumerate(enter, 1):
            steps = (
                f"ip addr add 192.0.2.{number}/24 dev wire; ip link set wire up; ip link set lo up"
            )
            subprocess.run([*prefix, "sh", "-ec", steps], check=True)
        yield enter


def test_hosts_are_told_apart_by_themselves(network_namespaces, tmp_path):
    program = [sys.executable, "-c", PROGRAM]
    commands = [
        [*network_namespaces[rank // 2], *program, str(rank), f"file://{tmp_path}/store"]
        for rank in range(3)
    ]
    run_programs(commands, [{"GLOO_SOCKET_IFNAME": "wire"}] * 3)


def train_together(rank, size):
    """Returns the bits of each step's gradients and of a fused op's result."""
    import anynpu

    assert anynpu.plugin().name == list(PLUGIN_CONFIGS)[rank]

    def new_model():
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)
        return torch.nn.Sequential(*layers)

    def train(model, device, rows):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        gradients = []
        for step in range(4):
            x = data(step, 12 * 16).view(12, 16)[rows].to(device)
            (model(x) - x[:, :4]).square().mean().backward()
            gradients.extend(weight.grad.cpu().flatten().clone() for weight in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        return torch.cat(gradients)

    shared = torch.nn.parallel.DistributedDataParallel(new_model().to("npu"))
    gradients = train(shared, "npu", slice(4 * rank, 4 * rank + 4))
    torch.testing.assert_close(gradients, train(new_model(), "cpu", slice(None)))

    xs = [data(r, 8 * 16, torch.bfloat16).view(8, 16) for r in range(size)]
    bias = data(9, 8, torch.bfloat16)
    x = xs[rank].to("npu")
    y = torch.ops.npu.matmul_all_reduce(x, x.T, bias.to("npu"), reduce_op="avg", chunks=2).cpu()
    expected = sum(x.float() @ x.float().T for x in xs) / size + bias
    torch.testing.assert_close(y.float(), expected, rtol=2**-6, atol=0.1)

    token = torch.tensor([rank], device="npu")
    sent = dist.isend(token, (rank + 1) % size)
    assert dist.recv(received := torch.empty_like(token)) == received.item() == (rank - 1) % size
    sent.wait()
    return gradients.view(torch.int32).tolist(), y.view(torch.int16).tolist()


def test_three_vendors_train_together_and_get_the_same_bits():
    environments = [{"ANYNPU_CONFIG": config} for config in PLUGIN_CONFIGS.values()]
    results = run_ranks(train_together, 3, env=environments, device=True)
    assert results[0] == results[1] == results[2]


def leave_during_device_work(rank, size):
    dist.all_reduce(one := torch.ones(1, device="npu"))
    assert one.item() == size
    if rank == 0:
        with pytest.raises(RuntimeError, match="rank 1 has left"):
            dist.all_reduce(one, async_op=True).wait(timedelta(seconds=60))


@pytest.mark.parametrize("plugin", ["ascend", "cambricon"])
def test_a_rank_that_leaves_is_noticed_where_the_sdk_is_silent(plugin):
    environment = {"ANYNPU_CONFIG": PLUGIN_CONFIGS[plugin], "ANYNPU_SIM_SILENT_PEER_LOSS": 1}
    run_ranks(leave_during_device_work, 2, env=environment, device=True)


def connections():
    established = "01"
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[3] == established}
    count = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            count += os.readlink(link) in sockets
    return count


def break_a_group(rank, size):
    before = connections()
    group = dist.new_group()
    dist.barrier(group)
    assert connections() == before + 2
    dist.barrier()
    with pytest.raises(dist.DistBackendError, match="disagree"):
        dist.all_reduce(torch.ones(1 + rank), group=group)
    deadline = time.monotonic() + PROMPTLY
    while connections() != before:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    dist.barrier()


def test_a_broken_group_closes_the_connections_of_every_interface(hosts):
    environments = [{**env, "GLOO_SOCKET_IFNAME": "lo,lo"} for env in hosts("ab")]
    run_ranks(break_a_group, 2, env=environments)


def share_connections(rank, size):
    def check_both(group):
        for device in ("cpu", "npu"):
            dist.all_reduce(one := torch.ones(1, device=device), group=group)
            assert one.item() == size

    before = connections()
    check_both(group := dist.new_group())
    assert connections() == before + 1
    dist.barrier()

    # Closing the device's side must not cut off what the CPU's side has yet to do.
    work = dist.all_reduce(values := torch.ones(2**22), group=group, async_op=True)
    if rank == 1:
        dist.destroy_process_group(group)
    work.wait()
    assert values.eq(size).all()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="rank 1 has left the group"):
            dist.all_reduce(values, group=group)

    for first, second in (("cpu", "npu"), ("npu", "cpu")):
        check_both(group := dist.new_group())
        dist.barrier()
        with pytest.raises(RuntimeError, match="disagree"):
            dist.all_reduce(values := torch.ones(1 + rank, device=first), group=group)
            values.cpu()
        deadline = time.monotonic() + PROMPTLY
        while connections() != before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        with pytest.raises(RuntimeError, match="disagree"):
            check = torch.ones(1, device=second)
            dist.all_reduce(check, group=group)
            check.cpu()
    check_both(None)


def devices_on_hosts(plugins, tmp_path):
    environments = []
    for rank, plugin in enumerate(plugins):
        config = PLUGIN_CONFIGS[plugin].read_text().replace("../", f"{BUILD}/")
        path = tmp_path / f"{rank}.yaml"
        path.write_text(f"{config}  cpu: {{options: {{host_id: host{rank}}}}}\n")
        environments.append({"ANYNPU_CONFIG": path, "GLOO_SOCKET_IFNAME": "lo"})
    return environments


@pytest.mark.parametrize("other", ["ascend", "cambricon"])
def test_cpu_and_device_tensors_share_connections_and_failures(other, tmp_path):
    run_ranks(share_connections, 2, env=devices_on_hosts(["ascend", other], tmp_path), device=True)


def die_during_device_work(rank, size):
    dist.all_reduce(one := torch.ones(1, device="npu"))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for call in (lambda: dist.all_reduce(one), dist.barrier, dist.new_group):
        with pytest.raises(RuntimeError, match="rank 1 has exited"):
            call()


def test_a_death_seen_on_the_device_side_is_known_on_the_cpu_side(tmp_path):
    environments = devices_on_hosts(["ascend", "cambricon"], tmp_path)
    survivor, _ = launch(die_during_device_work, 2, env=environments, device=True)
    assert not survivor.error and survivor.exit_code == 0, survivor.error
