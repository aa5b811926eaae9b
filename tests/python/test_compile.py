"""torch.compile(backend="anynpu") gives what eager mode gives, through the fused ops."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

import anynpu
from ranks import PLUGIN_CONFIGS, run_alone, run_ranks

FUSED = ("matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul")


def calls(name):
    return sum(anynpu.stats().get(name, {}).values())


def compiled_run(function, *args, **options):
    """The compiled result, and the fused ops that it took."""
    anynpu.reset_stats()
    result = torch.compile(function, backend="anynpu", fullgraph=True, **options)(*args)
    return result, {name: calls(name) for name in FUSED if calls(name)}


def check_patterns(rank, size, device):
    world = dist.group.WORLD
    gloo = dist.new_group(backend="gloo") if device == "cpu" else None
    torch.manual_seed(rank)
    x, w, b = torch.randn(2, 4, 3), torch.randn(3, 6), torch.randn(6)
    x, w, b = x.to(device), w.to(device), b.to(device)

    def patterns(x, w, b):
        shared = x @ w
        results = [
            funcol.all_reduce(nn.functional.linear(x, w.t(), b), "sum", world),
            funcol.all_reduce(x[0] @ w, "avg", world),
            funcol.all_reduce(x[1] @ w, "max", world),
            funcol.all_reduce(shared, "sum", world),
            funcol.reduce_scatter_single((x * 2) @ w, "avg", 0, world),
            funcol.reduce_scatter_single((x * 3) @ w, "sum", 1, world),
            funcol.reduce_scatter_single((x * 4) @ w, "sum", 2, world),
            funcol.reduce_scatter_single(x[:, 0] @ w, "sum", 1, world),
            funcol.all_gather_single(x, 0, world) @ w,
            funcol.all_gather_single(x * 5, 1, world) @ w,
            funcol.all_gather_single(x * 6, 2, world) @ w.t(),
        ]
        if gloo is not None:
            results.append(funcol.all_reduce((x * 7) @ w, "sum", gloo))
        return [funcol.wait_tensor(result) for result in results], shared

    result, fused = compiled_run(patterns, x, w, b)
    assert_close(result, patterns(x, w, b), atol=1e-4, rtol=1e-4)
    assert fused == {"matmul_all_reduce": 2, "matmul_reduce_scatter": 2, "all_gather_matmul": 2}


def check_order(rank, size, device, backend):
    """One rank ignores a fused op's result; it still runs, and before the next collective."""

    def step(x, w, other):
        y = torch.ops.npu.matmul_all_reduce(x, w)
        total = funcol.wait_tensor(funcol.all_reduce(other, "sum", dist.group.WORLD))
        z = torch.ops.npu.matmul_reduce_scatter(x[:4, :3], 2 * w[:3, :6])
        return (total, z, y.sum()) if rank == 0 else (total, z)

    x, w = torch.ones(256, 3, device=device), torch.ones(3, 256, device=device)
    other = torch.full((100_000,), rank + 1.0, device=device)
    torch._dynamo.reset()
    torch._inductor.config.fx_graph_cache = False  # a cached graph would hide a change of order
    total, z, *y = torch.compile(step, backend=backend, fullgraph=True)(x, w, other)
    assert_close(total.cpu(), torch.full((100_000,), 3.0))
    assert_close(z.cpu(), torch.full((2, 6), 12.0))
    assert [value.item() for value in y] == ([6.0 * 256 * 256] if rank == 0 else [])


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 12)
        self.down = nn.Linear(12, 8)

    def forward(self, x):
        return self.down(self.up(self.norm(x)).relu())


def check_tensor_parallel(rank, size, device, sequence_parallel):
    torch.manual_seed(0)
    reference = Mlp()
    layout = Shard(1) if sequence_parallel else Replicate()
    plan = {
        "up": ColwiseParallel(input_layouts=layout),
        "down": RowwiseParallel(output_layouts=layout),
    }
    if sequence_parallel:
        plan["norm"] = SequenceParallel()
    mesh = init_device_mesh(device, (size,))
    model = parallelize_module(copy.deepcopy(reference).to(device), mesh, plan)
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="anynpu", fullgraph=True)

    def mine(tensor):
        return tensor.chunk(size, 1)[rank] if sequence_parallel else tensor

    for batch in (3, 5, 7):  # the second compiles again, with a dynamic batch
        whole = torch.randn(batch, 4, 8, requires_grad=True)
        weights = torch.randn(batch, 4, 8)
        x = mine(whole).detach().contiguous().to(device).requires_grad_()
        anynpu.reset_stats()
        y = compiled(x)
        y.backward(mine(weights).to(device))
        fused = {name: calls(name) for name in FUSED if calls(name)}
        expected = reference(whole)
        expected.backward(weights)
        assert_close(y.cpu(), mine(expected))
        assert_close(x.grad.cpu(), mine(whole.grad))
        assert fused == dict.fromkeys(FUSED[1:] if sequence_parallel else FUSED[:1], 2)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        assert_close(gradient.cpu(), theirs.grad, atol=1e-4, rtol=1e-4)


def distributed_checks(rank, size, device):
    check_patterns(rank, size, device)
    check_order(rank, size, device, "anynpu")
    for sequence_parallel in (False, True):
        check_tensor_parallel(rank, size, device, sequence_parallel)


def test_fusion_inside_inductor():
    run_ranks(distributed_checks, 2, "cpu")


def test_plain_inductor_keeps_the_order():
    run_ranks(check_order, 2, "cpu", "inductor")


def test_fusion_on_a_device():
    env = {"ANYNPU_CONFIG": PLUGIN_CONFIGS["ascend"]}
    run_ranks(distributed_checks, 2, "npu", device=True, env=env)


def chains(x, w, b, p, q):
    hidden = nn.functional.linear(x, w, b)
    mixed = hidden + 2 * p - q + hidden * p * q
    return torch.maximum(torch.maximum(mixed, p), q).tanh() @ w + x, mixed.t() + 1


def check_regions(rank, size):
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 0.15), (torch.float16, 0.02)):
        torch._dynamo.reset()
        compiled = torch.compile(chains, backend="anynpu", fullgraph=True, dynamic=True)
        torch.manual_seed(0)
        anynpu.reset_stats()
        for rows in (5, 9):
            shapes = [(rows, 6), (4, 6), (4,), (rows, 4), (rows, 4)]
            host = [(torch.randn(shape) / 2).to(dtype) for shape in shapes]
            exact = [tensor.double().requires_grad_() for tensor in host]
            ours = [tensor.to("npu").requires_grad_() for tensor in host]
            results = []
            for function, inputs in ((compiled, ours), (chains, exact)):
                outputs = function(*inputs)
                gradients = torch.autograd.grad(sum(y.sum() for y in outputs), inputs)
                results.append([tensor.cpu().double() for tensor in (*outputs, *gradients)])
            assert_close(*results, atol=tolerance, rtol=tolerance)
        assert calls("graph") >= 4

    def doubled(*tensors):
        return [tensor + tensor for tensor in tensors]

    mixed = [torch.randn(999).to(dtype) for dtype in (torch.bfloat16, torch.float32, torch.float16)]
    results = torch.compile(doubled, backend="anynpu")(*(tensor.to("npu") for tensor in mixed))
    assert_close([result.cpu() for result in results], doubled(*mixed))
    return anynpu.stats()["graph"]


@pytest.mark.parametrize("plugin", PLUGIN_CONFIGS)
def test_regions_run_as_graphs(plugin):
    routes = run_alone(check_regions, device=True, env={"ANYNPU_CONFIG": PLUGIN_CONFIGS[plugin]})
    assert (routes["native"] > 0) == (plugin == "ascend")


def count_eltwise(rank, size):
    def chain(a, b, c, d):
        return a + b - 0.5 * c + d

    inputs = [torch.randn(7, 3) for _ in range(4)]
    on_device = [tensor.to("npu") for tensor in inputs]
    anynpu.reset_stats()
    assert_close(torch.compile(chain, backend="anynpu")(*on_device).cpu(), chain(*inputs))
    return calls("eltwise")


def test_a_chain_becomes_one_eltwise():
    assert run_alone(count_eltwise, device=True) == 1
