"""The fused matmul ops against the unsharded float64 model, on CPU tensors and on each plugin."""

import itertools
import random
import resource

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh

import anynpu
from on_device import plugin_env
from ranks import PLUGIN_CONFIGS, launch, run_alone, run_ranks

ALL_REDUCE, SCATTER, GATHER = OPS = (
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "all_gather_matmul",
)
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
LAYOUTS = (
    lambda t: t,
    lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    lambda t: torch.stack([t, t], -1)[..., 1],
    lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    lambda t: (-t)._neg_view(),
)


def integers(seed, *shape, most=3):
    """Small integers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-most, most + 1, shape, generator=generator, dtype=torch.float64)


def shards(op, size, lead, k, n, most=3):
    """Every rank's x, weight and bias. K, or for the gather N, differs between ranks."""
    for rank in range(size):
        own_k, own_n = (k, n + rank % 2) if op == GATHER else (k + rank % 2, n)
        yield (
            integers(rank, *lead, own_k, most=most),
            integers(100 + rank, own_k, own_n, most=most),
            integers(200 + (rank if op == GATHER else 0), own_n, most=most),
        )


def model(op, inputs, with_bias=True, reduce_op="sum"):
    """Every rank's outputs, from all ranks' inputs."""
    if op == GATHER:
        gathered = torch.cat([x for x, _, _ in inputs])
        return [(gathered @ w + with_bias * bias, gathered) for _, w, bias in inputs]
    y = sum(x @ w for x, w, _ in inputs) / (len(inputs) if reduce_op == "avg" else 1)
    y = y + with_bias * inputs[0][2]
    parts = y.tensor_split(len(inputs)) if op == SCATTER else [y] * len(inputs)
    return [(part,) for part in parts]


def call(op, *args, **options):
    result = getattr(anynpu, op)(*args, **options)
    return result if op == GATHER else (result,)


def assert_exact(actual, expected, dtype, case=""):
    torch.testing.assert_close(
        actual.cpu(), expected.to(dtype), rtol=0, atol=0, msg=lambda text: f"{case}: {text}"
    )


def check_forward(op, lead, k, n, dtype, seed, device="cpu", most=3, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
    if op == SCATTER:
        lead = (lead[0] * size, *lead[1:])
    with_bias = shared.random() < 0.5
    # Dividing by other sizes is not exact.
    averages = op != GATHER and size in (1, 2, 4, 8) and shared.random() < 0.3
    options = {"reduce_op": "avg"} if averages else {}
    inputs = list(shards(op, size, lead, k, n, most))
    layouts = [own.choice([LAYOUTS[0], own.choice(LAYOUTS)]) for _ in range(3)]
    args = [lay(t.to(device, dtype)) for lay, t in zip(layouts, inputs[rank], strict=True)]
    args = args if with_bias else args[:2]
    outputs = call(op, *args, group=group, chunks=shared.choice([0, 0, 1, 3]), **options)
    case = (op, lead, k, n, dtype, seed)
    for actual, expected in zip(
        outputs, model(op, inputs, with_bias, **options)[rank], strict=True
    ):
        assert actual.is_contiguous()
        assert_exact(actual, expected, dtype, case)
    for arg, original in zip(args, inputs[rank], strict=False):
        assert_exact(arg, original, dtype, case)


def check_gradients(op, dtype, device="cpu", needs=(True, True, True), uses=(0,), **options):
    rank, size = dist.get_rank(), dist.get_world_size()
    inputs = [[t.requires_grad_() for t in own] for own in shards(op, size, (size, 3), 5, 4, 1)]
    args = [t.detach().to(device, dtype) for t in inputs[rank]]
    args[1] = LAYOUTS[rank % 2](args[1])
    args = [t.requires_grad_(need) for t, need in zip(args, needs, strict=True)]

    def loss(outputs, owner):
        factors = [integers(owner + i, *y.shape, most=1) for i, y in enumerate(outputs)]
        return sum(
            (outputs[i] * factors[i].to(outputs[i].dtype).to(outputs[i].device)).sum() for i in uses
        )

    # A replicated output enters the model's loss once.
    owners = range(1 if op == ALL_REDUCE else size)
    expected = model(op, inputs, **options)
    sum(loss(expected[owner], owner) for owner in owners).backward()
    loss(call(op, *args, **options), 0 if op == ALL_REDUCE else rank).backward()
    references = [*inputs[rank][:2], inputs[rank if op == GATHER else 0][2]]
    for arg, reference in zip(args, references, strict=True):
        if not arg.requires_grad or reference.grad is None:
            assert arg.grad is None
        else:
            assert_exact(arg.grad, reference.grad, dtype, (op, needs, uses))


def check_known_values(device):
    def full(value, *shape):
        return torch.full(shape, value, device=device)

    one = full(1.0, 1, 1)
    assert torch.ops.npu.matmul_all_reduce(one, one, full(10.0, 1)).item() == 12
    x = full(1.0, 1, 1).requires_grad_()
    torch.ops.npu.matmul_all_reduce(x, full(3.0, 1, 1)).sum().backward()
    assert x.grad.item() == 3
    y = torch.ops.npu.matmul_reduce_scatter(full(1.0, 4, 3), full(2.0, 3, 6))
    assert y.tolist() == [[12.0] * 6] * 2


def check_autocast(device):
    x = torch.ones(2, 3, device=device, requires_grad=True)
    weight = torch.ones(3, 4, device=device, requires_grad=True)
    for op, dtype in itertools.product(OPS, (torch.bfloat16, torch.float16)):
        with torch.autocast(x.device.type, dtype):
            y = call(op, x.to(dtype), weight, torch.ones(4, device=device))[0]
        assert y.dtype == dtype
        assert y.cpu().unique().tolist() == [4 if op == GATHER else 7]
        grads = torch.autograd.grad(y.sum(), (x, weight))
        assert [grad.dtype for grad in grads] == [torch.float32] * 2


def small_shapes(rank, size):
    extent = st.sampled_from([0, 1, 2, 3, 7, 16, 33, 70])

    # Ranks must draw the same examples, so nothing may depend on a rank's own failure or timing.
    @settings(
        max_examples=300 // size,
        derandomize=True,
        deadline=None,
        database=None,
        phases=["generate"],
    )
    @given(
        st.sampled_from(OPS),
        st.lists(st.integers(0, 9), min_size=1, max_size=3).map(tuple),
        extent,
        extent,
        st.sampled_from(DTYPES),
        st.integers(0, 999),
    )
    def check(op, lead, k, n, dtype, seed):
        check_forward(op, lead, k, n, dtype, seed)

    check()
    check_forward(ALL_REDUCE, (), 70, 33, torch.float32, 0)
    check_forward(ALL_REDUCE, (1,) * 9 + (2,), 3, 5, torch.float32, 0)


def many_tiles(rank, size):
    torch.set_num_threads(1 + rank % 2)
    shapes = [(1000, 9, 1100), (3, 5, 100_001), (70_001, 2, 5), (390, 700, 70), (2, 140_000, 3)]
    dtypes = itertools.cycle(DTYPES)
    for seed, (op, (m, k, n)) in enumerate(itertools.product(OPS, shapes)):
        if size > 4 and k > 1000:
            continue
        rows = m if op == ALL_REDUCE else max(1, 2 * m // size)
        check_forward(op, (rows,), k, n, next(dtypes), seed)


def forward_and_backward(rank, size):
    small_shapes(rank, size)
    many_tiles(rank, size)
    for op in OPS:
        check_gradients(op, torch.float64)
    stats = anynpu.stats()
    assert all(stats[op]["native"] > 0 == stats[op]["composed"] + stats[op]["host"] for op in OPS)

    torch.manual_seed(rank)
    x, weight = torch.randn(300, 90), torch.randn(90, 70)
    y = anynpu.matmul_all_reduce(x, weight, reduce_op="avg")
    assert torch.equal(y, anynpu.matmul_all_reduce(x, weight, reduce_op="avg"))
    return y.numpy().tobytes(), (x.double() @ weight.double()).numpy()


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_values_on_cpu_tensors(size):
    results, partials = zip(*run_ranks(forward_and_backward, size), strict=True)
    assert len(set(results)) == 1
    y = torch.frombuffer(bytearray(results[0]), dtype=torch.float32).view(300, 70)
    exact = torch.from_numpy(sum(partials) / size)
    torch.testing.assert_close(y.double(), exact, rtol=0, atol=3e-5)


def autograd_and_numerics(rank, size):
    check_known_values("cpu")
    check_autocast("cpu")
    for op, needs in itertools.product(OPS, itertools.product((False, True), repeat=3)):
        if any(needs):
            check_gradients(op, torch.bfloat16, needs=needs)
    for op in (ALL_REDUCE, SCATTER):
        check_gradients(op, torch.float32, reduce_op="avg")
    for uses in ((0, 1), (1,)):
        check_gradients(GATHER, torch.float32, uses=uses)

    x = torch.ones(2, 2, requires_grad=True)
    y = anynpu.matmul_all_reduce(x, torch.ones(2, 2))
    anynpu.reset_stats()
    y.sum().backward(retain_graph=True)
    assert [op for op, routes in anynpu.stats().items() if any(routes.values())] == ["matmul"]
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)

    # Partial products overflow float16, and lose their last bits in bfloat16.
    for dtype, big in ((torch.float16, 60000), (torch.bfloat16, 256)):
        x = torch.tensor([[big, big, 1] if rank == 0 else [-big, -big, 0]] * 2, dtype=dtype)
        for op in (ALL_REDUCE, SCATTER):
            assert call(op, x, torch.ones(3, 1, dtype=dtype))[0].unique().item() == 1

    x = torch.tensor([[1.0], [torch.inf], [torch.nan]], dtype=torch.bfloat16)
    y = anynpu.matmul_all_reduce(x, torch.ones(1, 1, dtype=x.dtype))
    torch.testing.assert_close(y, 2 * x, equal_nan=True)

    weight = torch.ones(8, 64)
    for value in (1, 2):
        weight.data.fill_(value)
        assert anynpu.matmul_all_reduce(torch.ones(999, 8), weight).unique().item() == 16 * value


def test_autograd_and_numerics():
    run_ranks(autograd_and_numerics, 2)


def on_the_device(rank, size):
    device = anynpu.enable_device()
    shapes = [((4, 2), 256, 32), ((3,), 5, 7), ((0,), 4, 3), ((2,), 0, 3), ((2,), 4, 0)]
    for seed, (op, shape, dtype) in enumerate(itertools.product(OPS, shapes, DTYPES)):
        check_forward(op, *shape, dtype, seed, device, most=1)
    for op in OPS:
        check_gradients(op, torch.float32, device)
        check_gradients(op, torch.float16, device, needs=(False, True, False))
    check_gradients(GATHER, torch.float32, device, uses=(0, 1))
    check_known_values(device)
    check_autocast(device)
    with pytest.raises(ValueError, match="weight is on device cpu; expected npu"):
        anynpu.matmul_all_reduce(torch.ones(2, 2, device=device), torch.ones(2, 2))


@pytest.mark.parametrize("plugin", PLUGIN_CONFIGS)
def test_on_the_device(plugin):
    run_ranks(on_the_device, 2, env=plugin_env(plugin), device=True)


def on_onednn(rank, size):
    for seed, (op, dtype) in enumerate(itertools.product(OPS, DTYPES)):
        check_forward(op, (450,), 130, 200, dtype, seed)
    a, b = (integers(seed, 256, 4096, most=1).float() for seed in range(2))
    operands = (*anynpu.mx_quantize(a, "mxfp8"), *anynpu.mx_quantize(b, "mxfp8"))
    assert torch.equal(anynpu.mx_matmul(*operands, out_dtype=torch.float32), a @ b.t())
    x = torch.full((256, 256), 1 + 2**-20)
    assert torch.equal(torch.ops.anynpu.matmul(x, torch.eye(256)), x)


def test_on_onednn(tmp_path):
    config = tmp_path / "onednn.yaml"
    config.write_text("plugins: {cpu: {options: {onednn: true}}}")
    run_ranks(on_onednn, 2, env={"ANYNPU_CONFIG": config, "ONEDNN_DEFAULT_FPMATH_MODE": "BF16"})


def subgroups(rank, size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    for op, name in itertools.product(OPS, mesh.mesh_dim_names):
        check_forward(op, (3,), 5, 7, torch.float32, 0, group=mesh.get_group(name))
    x, one = torch.full((1, 1), float(rank)), torch.ones(1, 1)
    assert anynpu.matmul_all_reduce(x, one, group=mesh["data"]).item() == [2, 4][rank % 2]
    with pytest.raises(ValueError, match="group is a 2-D DeviceMesh"):
        anynpu.matmul_all_reduce(x, one, group=mesh)
    pair = dist.new_group([1, 3])
    if rank % 2:
        assert anynpu.all_gather_matmul(x, one, group=pair)[0].tolist() == [[1], [3]]
    else:
        with pytest.raises(TypeError, match="that holds this rank"):
            anynpu.all_gather_matmul(x, one, group=pair)


def test_subgroups_and_meshes():
    run_ranks(subgroups, 4)


def bad_input(rank, size):
    x, weight = torch.ones(4, 3), torch.ones(3, 5)
    cases = [
        (TypeError, "x has dtype int64; expected one of float32", (x.long(), weight.long()), {}),
        (TypeError, "weight has dtype float16; expected float32", (x, weight.half()), {}),
        (TypeError, "bias has dtype float64", (x, weight, weight[0].double()), {}),
        (ValueError, r"x has shape \[\]; expected at least", (x[0, 0], weight), {}),
        (ValueError, r"weight has shape \[5\]; expected 2-D", (x, weight[0]), {}),
        (ValueError, r"weight has shape \[5, 3\]; expected \[3, 3\]", (x, weight.t()), {}),
        (ValueError, r"bias has shape \[3\]; expected \[5\]", (x, weight, x[0]), {}),
        (ValueError, "weight is on device meta; expected cpu", (x, weight.to("meta")), {}),
        (ValueError, "chunks is -1", (x, weight), {"chunks": -1}),
        (Exception, "nowhere", (x, weight), {"group": "nowhere"}),
        (Exception, "gloo", (x, weight), {"group": dist.new_group(backend="gloo")}),
    ]
    for op, (error, text, args, options) in itertools.product(OPS, cases):
        with pytest.raises(error, match=text):
            call(op, *args, **options)
    with pytest.raises(ValueError, match="reduce_op is 'max'; expected one of sum, avg"):
        anynpu.matmul_all_reduce(x, weight, reduce_op="max")
    with pytest.raises(ValueError, match="expected dim 0 to be a multiple of 2"):
        anynpu.matmul_reduce_scatter(x[:3], weight)
    assert anynpu.matmul_all_reduce(x, weight).unique().item() == 6

    for op, mine in [
        (ALL_REDUCE, (torch.ones(4 + 5000 * rank, 3), weight)),
        (ALL_REDUCE, (torch.ones(4 * rank, 3), weight)),
        (SCATTER, (x, torch.ones(3, 5 + rank))),
        (GATHER, (torch.ones(4, 3 + rank), torch.ones(3 + rank, 5))),
        (GATHER, (x.to(DTYPES[rank]), weight.to(DTYPES[rank]))),
        (OPS[rank], (x, weight)),
    ]:
        with pytest.raises(RuntimeError, match=r"rank 0 asked for .*rank 1 asked for"):
            call(op, *mine, group=dist.new_group())


def test_bad_input_and_disagreement():
    run_ranks(bad_input, 2)


def without_a_group(rank, size):
    for op in OPS:
        with pytest.raises(Exception, match="init_process_group"):
            call(op, torch.ones(2, 2), torch.ones(2, 2))


def test_without_a_group():
    run_alone(without_a_group)


def peer_leaves(rank, size):
    if rank == 0:
        anynpu.matmul_all_reduce(torch.ones(5000, 8), torch.ones(8, 500))


def test_a_peer_that_leaves_is_named():
    assert "rank 1" in launch(peer_leaves, 2)[0].error


def extra_memory(rank, size):
    def peak_mib():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    x = torch.ones(1, 8, dtype=torch.bfloat16).expand(32768, 8)
    weight = torch.ones(8, 2048, dtype=torch.bfloat16)
    anynpu.matmul_all_reduce(x[:1024], weight)
    before = peak_mib()
    y = anynpu.matmul_all_reduce(x, weight)
    assert peak_mib() - before < y.nbytes / 2**20 + 16


def test_extra_memory_does_not_grow_with_rows():
    run_ranks(extra_memory, 2)


def reused_outputs(rank, size):
    def product(value):
        return torch.ops.anynpu.matmul(torch.full((4096, 1), value), torch.ones(1, 2100))

    first, second = product(1.0), product(2.0)
    address = first.data_ptr()
    del first
    third, fourth = product(3.0), product(4.0)
    assert third.data_ptr() == address
    fourth.resize_(5000, 2100)
    for value, y in enumerate((second, third, fourth[:4096]), 2):
        assert y.min() == y.max() == value


def test_large_outputs_are_reused_once_freed():
    run_alone(reused_outputs)


def tracing(rank, size):
    for op in OPS:
        args = [t.float().requires_grad_() for t in list(shards(op, size, (4, 3), 5, 6))[rank]]
        torch.library.opcheck(getattr(torch.ops.npu, op).default, args)
    torch.library.opcheck(torch.ops.anynpu.matmul.default, args)

    class Block(torch.nn.Module):
        def forward(self, x, weight):
            y, gathered = anynpu.all_gather_matmul(x, weight, group=dist.group.WORLD)
            return anynpu.matmul_reduce_scatter(y + gathered, weight.t())

    weight = integers(rank, 4, 4).float()
    rows = {"x": {0: torch.export.Dim("rows")}, "weight": None}
    exported = torch.export.export(Block(), (torch.ones(3, 4), weight), dynamic_shapes=rows)
    x = integers(rank, 7, 4).float()
    assert torch.equal(exported.module()(x, weight), Block()(x, weight))
    assert torch.equal(exported.run_decompositions().module()(x, weight), Block()(x, weight))


def test_opcheck_and_export():
    run_ranks(tracing, 2)
