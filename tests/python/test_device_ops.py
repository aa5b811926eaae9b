"""ATen ops on the device give what they give on the CPU, by whichever route."""

import copy
import itertools
import os
import random
import tempfile
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import opinfo
from on_device import SIMULATED, on_device
from ranks import run_alone

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool, torch.complex64]
# docs/device.md lists these.
SPARSE_OPS = {"sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"}
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@on_device(ANYNPU_SIM_LAG_MS=0)
def test_opinfo_sample(plugin):
    def select(ops):
        return random.Random(plugin).sample(ops, 120)

    passed, failed = opinfo.run(torch.device("npu"), select, most_samples=3)
    assert len(passed) >= 110
    assert set(failed) <= SPARSE_OPS, failed
    assert all(error.startswith("NotImplementedError") for error in failed.values())


def strided(rng, shape, dtype, may_broadcast=False):
    """Small whole numbers, so that any order of arithmetic is exact, in a random layout."""
    shape = [1 if may_broadcast and rng.random() < 0.2 else extent for extent in shape]
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    outer = [shape[dim] * step + step - 1 for dim, step in zip(order, steps, strict=True)]
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    base = torch.randint(-3, 4, outer, generator=generator).to(dtype)
    if dtype.is_complex:
        base = base * (1 + 2j)
    view = base[tuple(slice(step - 1, None, step) for step in steps)]
    view = view.permute([list(order).index(dim) for dim in range(len(shape))])
    return view.conj() if rng.random() < 0.3 else view


def assert_as_on_cpu(function, *operands):
    """The result, its layout and all bytes of the operands' storage agree, or both calls raise."""
    ours = [opinfo.place(operand, "npu") for operand in operands]
    try:
        expected = function(*operands)
    except (RuntimeError, TypeError):
        with pytest.raises((RuntimeError, TypeError)):
            function(*ours)
        return
    actual = function(*ours)
    assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert actual.stride() == expected.stride()
    for after, reference in zip(ours, operands, strict=True):
        if isinstance(reference, torch.Tensor):
            whole = [t.new_empty(0).set_(t.untyped_storage()) for t in (after, reference)]
            assert_close(whole[0].cpu(), whole[1], rtol=0, atol=0, equal_nan=True)


ELEMENTWISE = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    torch.minimum,
    torch.Tensor.add_,
    torch.Tensor.mul_,
    torch.Tensor.copy_,
    torch.Tensor.div_,
    lambda a, b: torch.add(a, b, alpha=2),
    lambda a, b: a.sub_(b, alpha=0.5),
    lambda a, b: torch.mul(b, b, out=a),
    lambda a, b: torch.add(a, b, out=a.new_empty(0)),
    lambda a, b: a * 1.5,
    lambda a, b: a + 2,
    lambda a, b: a * torch.tensor(3),
    lambda a, b: a.add_(a),
    lambda a, b: a.fill_(3),
    lambda a, b: a.zero_(),
    lambda a, b: a.copy_(b.cpu()),
    lambda a, b: a.cpu().clone().copy_(b),
    lambda a, b: a.copy_(b._neg_view() if b.is_floating_point() else b),
    lambda a, b: a.to(b.dtype, copy=True),
]


@on_device(ANYNPU_SIM_LAG_MS=0)
def test_elementwise_ops_in_any_layout(plugin):
    @seeded
    @given(st.integers(), st.lists(st.integers(0, 5), max_size=4), st.sampled_from(DTYPES))
    def check(seed, shape, dtype):
        rng = random.Random(seed)
        for function in rng.sample(ELEMENTWISE, 5):
            other = dtype if rng.random() < 0.7 else rng.choice(FLOATS)
            if not dtype.is_signed:
                other = dtype  # converting a negative float is undefined
            a, b = strided(rng, shape, dtype), strided(rng, shape, other, may_broadcast=True)
            assert_as_on_cpu(function, a, b)

    check()
    rng = random.Random(0)
    for function in ELEMENTWISE:
        assert_as_on_cpu(function, *(strided(rng, [2] * 10, torch.float32) for _ in range(2)))


def tiny_batched_products(rank, size):
    rows = torch.tensor([[300, 0], [2**-12, 2**-13], [torch.nan, 1], [257, 3], [-torch.inf, 1]])
    for dtype in FLOATS:
        x = rows.to(dtype).view(-1, 1, 2)
        expected = (x.double() @ x.double().mT).to(dtype)
        assert_close(torch.bmm(x.npu(), x.npu().mT).cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_tiny_batched_products_round_once_and_keep_special_values():
    run_alone(tiny_batched_products, device=True)


@on_device(ANYNPU_SIM_LAG_MS=0)
def test_matrix_products_in_any_layout(plugin):
    @seeded
    @given(st.integers(), st.tuples(*[st.integers(0, 9)] * 3), st.sampled_from(DTYPES[:5]))
    def check(seed, sizes, dtype):
        rng = random.Random(seed)
        m, k, n = sizes
        x, w, out = (strided(rng, shape, dtype) for shape in ([m, k], [k, n], [m, n]))
        bias = strided(rng, rng.choice([[], [n], [m, n]]), dtype, may_broadcast=True)
        scales = {"alpha": rng.choice([1, 1, 2, 0]), "beta": rng.choice([1, 1, -1, 0])}
        assert_as_on_cpu(torch.mm, x, w)
        assert_as_on_cpu(lambda *t: torch.addmm(*t, **scales), bias, x, w)
        assert_as_on_cpu(lambda x, w, out: torch.mm(x, w, out=out), x, w, out)
        assert_as_on_cpu(torch.bmm, strided(rng, [3, m, k], dtype), w.expand(3, k, n))

    check()


@on_device()
def test_special_values(plugin):
    nan, inf = float("nan"), float("inf")
    for dtype in FLOATS:
        a = torch.tensor([nan, 1, inf, -inf, 0, -0.0], dtype=dtype)
        for function in (torch.maximum, torch.minimum, torch.add, torch.mul):
            assert_as_on_cpu(function, a[:, None].repeat(1, 6), a.repeat(6, 1))
        assert_as_on_cpu(lambda t: (t[4:] * -1.0).signbit(), a)
        assert_as_on_cpu(lambda t: torch.add(t, t.flip(0), alpha=0), a)
        ones = torch.ones(6, 6, dtype=dtype)
        assert_as_on_cpu(lambda bias, x: torch.addmm(bias, x, x, beta=0), a, ones)
    assert_as_on_cpu(lambda t: t * 65536.0, torch.tensor([2.0**-10], dtype=torch.float16))
    assert_as_on_cpu(lambda t: t * t + t, torch.tensor([2**31 + 1]))
    assert_as_on_cpu(lambda t: t.fill_(300), torch.zeros(2, dtype=torch.int8))


WITH_A_NUMBER = [
    lambda t, s: t + s,
    lambda t, s: t - s,
    lambda t, s: s - t,
    lambda t, s: t.add_(s),
    lambda t, s: t * s,
    lambda t, s: torch.mul(t, s, out=t),
    lambda t, s: t.add(t, alpha=s),
    lambda t, s: t.sub(2, alpha=s),
    lambda t, s: t.fill_(s),
    lambda t, s: t[0, :1].fill_(s),
    lambda t, s: t.addmm(t, t, alpha=s),
    lambda t, s: t.addmm(t, t, beta=s),
]


@on_device(ANYNPU_SIM_LAG_MS=0)
def test_numbers_out_of_range_give_what_the_cpu_gives(plugin):
    # Those in range are powers of two, so that no result depends on where it is rounded.
    numbers = [1e39, -1e39, 1e-50, 2.0**-30, 2.0**17, 2**40, 2**63, torch.inf, torch.nan, True]
    matrices = [[[0, 2**-10], [1, -1]], [[torch.inf, 1], [1, 1]]]
    for dtype, number, function in itertools.product(DTYPES, numbers, WITH_A_NUMBER):
        if dtype == torch.float64 and abs(number) in (1e39, 1e-50):
            continue
        for matrix in matrices if dtype.is_floating_point else [[[0, 1], [1, 1]]]:
            assert_as_on_cpu(partial(function, s=number), torch.tensor(matrix, dtype=dtype))

    x = torch.tensor([0, 2**-10, 1, -1])
    for dtype, number in itertools.product(FLOATS[:3], numbers[:5]):
        pair = [x.to(dtype), torch.ones(4, dtype=dtype)]
        actual = torch.ops.npu.eltwise([t.npu() for t in pair], coeffs=[number, 1])
        assert_close(actual.cpu(), (pair[0].float() * number + 1).to(dtype), equal_nan=True)


@on_device()
def test_overlap_is_refused_as_on_the_cpu(plugin):
    x = torch.arange(8.0, device="npu")
    for function in (torch.Tensor.add_, torch.Tensor.div_, torch.Tensor.copy_):
        with pytest.raises(RuntimeError, match="single memory location"):
            function(x[1:], x[:-1])
        with pytest.raises(RuntimeError, match="single memory location"):
            function(x[:1].expand(8), x.clone())
    assert x.tolist() == list(range(8))


@on_device()
def test_routes_are_counted(plugin):
    import anynpu

    x = torch.ones(16, 16, device="npu")
    anynpu.reset_stats()
    results = [x @ x, x.addmm(x, x), x.add(x, alpha=2), x * x, x.maximum(x), x.clone().fill_(2)]
    results.append(x.neg())
    stats = anynpu.stats()
    for name in ("mm", "addmm", "add", "mul", "maximum", "copy_", "fill_"):
        assert stats[f"aten::{name}"]["native"] + stats[f"aten::{name}"]["composed"] == 1, name
    assert stats["aten::neg"] == {"native": 0, "composed": 0, "host": 1}
    assert [t[3, 3].item() for t in results] == [16, 17, 3, 1, 1, 2, -1]


@on_device()
def test_the_first_trip_through_the_host_is_logged(plugin):
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        torch.ones(2, device="npu").sin().cos()
        log.seek(0)
        lines = log.read().splitlines()
    assert len(lines) == (plugin in SIMULATED)
    assert all("aten::sin" in line and "anynpu.stats()" in line for line in lines)


@on_device(ANYNPU_SIM_LAG_MS=0)
def test_layers_train_as_on_the_cpu(plugin):
    torch.manual_seed(0)
    cases = [
        (nn.LSTM(6, 5, num_layers=2, bidirectional=True), (4, 3, 6)),
        (nn.GRU(6, 5, bias=False), (4, 3, 6)),
        (
            nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Mish(), nn.MaxPool2d(2)),
            (2, 3, 8, 8),
        ),
        (nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), (2, 5, 8)),
    ]
    for reference, shape in cases:
        x = torch.randn(shape)
        seen = []
        for module, device in ((copy.deepcopy(reference).npu(), "npu"), (reference, "cpu")):
            optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, fused=True)
            for _ in range(2):
                y = module(x.to(device))
                (y[0] if isinstance(y, tuple) else y).sin().mean().backward()
                optimizer.step()
            with torch.inference_mode():
                seen.append((module.state_dict(), module.eval()(x.to(device))))
        assert_close(*seen, check_device=False)


@on_device()
def test_an_encoder_infers_on_padded_batches(plugin):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[2], [4]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        actual = encoder.npu()(x.npu(), src_key_padding_mask=padding.npu()).cpu()
    assert_close(actual[~padding], expected[~padding])


@on_device()
def test_other_libraries_ops_fall_back_too(plugin):
    kept = torch.arange(3.0)

    @torch.library.custom_op("device_test::double_", mutates_args=["x"], device_types="cpu")
    def double_(x: torch.Tensor) -> torch.Tensor:
        x *= 2
        return kept

    x = torch.ones(3, device="npu")
    result = double_(x)
    assert result.is_npu and (x + result).tolist() == [2, 3, 4]
    del result
    torch.npu.empty_cache()
    assert kept.tolist() == [0, 1, 2]
