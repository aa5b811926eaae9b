"""Compiled ranks whose graphs differ, and communication inside compiled checkpoints."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import anynpu
from on_device import on_device
from random_graphs import all_reduce, gather, reduce_scatter
from ranks import run_ranks


def counted(function, *args):
    """The result, and how often each kind of communication took place."""
    anynpu.reset_stats()
    result = function(*args)
    kinds = ("all_reduce", "reduce_scatter", "all_gather")
    stats = {name: sum(routes.values()) for name, routes in anynpu.stats().items()}
    return result, {name: n for name, n in stats.items() if any(kind in name for kind in kinds)}


def compiled(function, backend="anynpu"):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


def check_differing_graphs(rank, size, device):
    """Returns what was communicated with all ranks compiled."""
    torch.manual_seed(rank)
    inputs = [torch.randn(shape).to(device) for shape in ((4, 3), (3, 6), (6,), (4, 6))]

    def step(x, w, b, residual):
        partial = (2 * x) @ w
        depth = 1 if rank == 0 else 3
        unused = all_reduce((6 * x) @ w, "sum")
        return [
            all_reduce(nn.functional.linear(x, w.t(), b if rank == 0 else None), "sum"),
            reduce_scatter(nn.functional.linear(5 * x, w.t(), b), 0),
            all_reduce((3 * x) @ w + residual if rank == 0 else (3 * x) @ w, "sum"),
            all_reduce(partial, "sum"),
            partial.sum() if rank == 1 else unused,
            all_reduce(x[:, :depth] @ w[:depth], "avg"),
            all_reduce((x[:, : 3 * rank] @ w[: 3 * rank]).view(2, -1, 6), "sum"),
            gather(x, 0) @ w if rank == 0 else gather(x, 0).tanh(),
            gather(4 * x, 0) @ w,
        ]

    expected, plain = counted(step, *inputs)
    ours = compiled(step)
    # As when rank 1 has run out of recompiles.
    result, calls = counted(ours if rank == 0 else step, *inputs)
    assert_close(result, expected)
    assert calls == plain
    result, calls = counted(ours, *inputs)
    assert_close(result, expected)
    assert sum(calls.values()) == sum(plain.values())
    return calls


def check_overlap_with_another_group():
    """Rank 1 joins the first reduction only once the second has ended."""
    world, other = dist.group.WORLD.group_name, dist.new_group().group_name
    c10d = torch.ops._c10d_functional

    def overlapped(x):
        first = c10d.all_reduce(x @ x, "sum", world)
        second = c10d.wait_tensor(c10d.all_reduce(x, "sum", other))
        return c10d.wait_tensor(first), second

    def in_turn(x):
        second = c10d.wait_tensor(c10d.all_reduce(x, "sum", other))
        return c10d.wait_tensor(c10d.all_reduce(x @ x, "sum", world)), second

    x = torch.ones(3, 3, device="npu")
    assert_close((in_turn if dist.get_rank() else compiled(overlapped))(x), (6 * x, 2 * x))


def check_eager_peer_under_the_debug_wrapper():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)

    def step(x):
        return funcol.wait_tensor(funcol.all_reduce(x @ x, "sum", group))

    x = torch.ones(3, 3, device="npu")
    assert_close((step if dist.get_rank() else compiled(step))(x), 6 * x)


def check_training_neither_drops_nor_repeats_collectives():
    def forward(x, w):
        all_reduce(x.detach(), "sum")  # unread here, but a peer may need it
        return gather(reduce_scatter(x @ w, 1), 1)

    inputs = [torch.randn(shape).to("npu").requires_grad_() for shape in ((2, 4), (4, 6))]
    ours, eager = (
        counted(lambda f: torch.autograd.grad(f(*inputs).sum(), inputs), function)
        for function in (compiled(forward), forward)
    )
    assert_close(ours[0], eager[0])
    assert sum(ours[1].values()) == sum(eager[1].values())


def check_checkpoint(rank, device, backend):
    """The same gradients, communication and saved tensors as an eager checkpoint has."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8), nn.Tanh()).to(device)
    plan = {
        "0": anynpu.nn.ColwiseParallel(input_layouts=Shard(1)),
        "2": anynpu.nn.RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model, init_device_mesh(device, (2,)), plan)
    torch.manual_seed(rank)
    x = torch.randn(1, 50, 8).to(device).requires_grad_()
    w = torch.randn(8, 8).to(device).requires_grad_()

    def block(x, w):
        anynpu.matmul_all_reduce(x, 2 * w)  # unused, but the peers expect it
        return anynpu.matmul_all_reduce(model(x), w).sin()

    def forward(x, w):
        return checkpoint(block, x, w, use_reentrant=False)

    def step(function):
        saved = []

        def pack(tensor):
            saved.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = function(x, w)
        gradients = torch.autograd.grad(y.sum(), [x, w, *model.parameters()])
        local = [g.to_local() if hasattr(g, "to_local") else g for g in gradients]
        return [y, *local], max(saved)

    (expected, largest_saved), eager_calls = counted(step, forward)
    ours = compiled(forward, backend)
    if backend != "anynpu":  # it keeps the fused ops' results
        assert_close(step(ours)[0], expected, atol=1e-4, rtol=1e-4)
        return
    for function in (ours if rank == 0 else forward, ours):
        (result, largest), calls = counted(step, function)
        assert_close(result, expected, atol=1e-4, rtol=1e-4)
        assert (calls, largest) == (eager_calls, largest_saved)


def check_selective_checkpoint(device):
    """A fused op that the policy saves is not repeated."""
    x = torch.ones(2, 2, device=device, requires_grad=True)

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.npu.matmul_all_reduce.default])

    def forward(x):
        def block(x):
            return anynpu.matmul_all_reduce(x, x).sin()

        return checkpoint(block, x, use_reentrant=False, context_fn=contexts)

    ours, eager = (
        counted(lambda f: torch.autograd.grad(f(x).sum(), x), function)
        for function in (compiled(forward), forward)
    )
    assert_close(ours[0], eager[0])
    assert ours[1] == eager[1] == {"matmul_all_reduce": 1}


def check_nested_and_reentrant_checkpoints():
    def inner(x):
        return anynpu.matmul_all_reduce(x.cos(), x).sin()

    def outer(x):
        return checkpoint(inner, inner(x), use_reentrant=False).sin()

    def forward(x):
        return checkpoint(inner, checkpoint(outer, x, use_reentrant=False), use_reentrant=True)

    results = []
    for function in (compiled(forward), forward):
        x = torch.full((2, 2), 0.3, device="npu", requires_grad=True)
        function(x).sum().backward()
        results.append(x.grad)
    assert_close(*results)


def check_random_ops_in_checkpoints():
    def noisy(x):
        noise = torch.rand(x.shape, device=x.device)
        noise += torch.empty_like(noise).uniform_()
        return nn.functional.dropout(x * noise, 0.5).square()

    def noisy_and_fused(x):
        return noisy(anynpu.matmul_all_reduce(x, x))

    def forward(x):
        return sum(checkpoint(block, x, use_reentrant=False) for block in (noisy, noisy_and_fused))

    x = torch.ones(8, 8, device="npu", requires_grad=True)
    results = []
    for function in (compiled(forward), forward):
        torch.manual_seed(0)
        y = function(x)
        results.append([y, *torch.autograd.grad(y.sum(), x), torch.rand(4, device="npu")])
    assert_close(*results)
    torch.manual_seed(0)
    assert_close(compiled(forward)(x.detach()), results[0][0])


def check_inside_inductor(rank, size):
    fused = {"matmul_all_reduce": 2, "matmul_reduce_scatter": 1, "all_gather_matmul": 1}
    assert check_differing_graphs(rank, size, "cpu") == {**fused, "all_reduce": 4, "all_gather": 1}
    check_checkpoint(rank, "cpu", "anynpu")


def test_differing_graphs_and_checkpoints_inside_inductor():
    run_ranks(check_inside_inductor, 2)


@on_device(ranks=2)
def test_differing_graphs_and_checkpoints_on_the_device(plugin):
    rank = dist.get_rank()
    check_differing_graphs(rank, 2, "npu")
    check_checkpoint(rank, "npu", "anynpu")
    check_random_ops_in_checkpoints()
    if plugin == "cpu":  # the rest is the same under every plugin
        check_checkpoint(rank, "npu", "aot_eager")
        check_selective_checkpoint("npu")
        check_nested_and_reentrant_checkpoints()
        check_training_neither_drops_nor_repeats_collectives()
        check_overlap_with_another_group()
        check_eager_peer_under_the_debug_wrapper()


def test_graphs_may_differ_between_hosts(tmp_path):
    configs = [tmp_path / f"{host}.yaml" for host in "ab"]
    for config in configs:
        config.write_text(f"plugins: {{cpu: {{options: {{host_id: {config.stem}}}}}}}")
    env = [{"ANYNPU_CONFIG": config} for config in configs]
    for calls in run_ranks(check_differing_graphs, 2, "npu", device=True, env=env):
        assert calls["matmul_reduce_scatter"] == 1
