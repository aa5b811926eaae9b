"""torch.ops.npu.eltwise, against float64 arithmetic."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anynpu
from on_device import on_device

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
MODES = [("sum", False), ("sum", True), ("prod", False), ("max", False)]


def reference(xs, mode, coeffs=()):
    stack = torch.stack([x.double() for x in xs], dim=-1)
    if coeffs:
        stack = stack * torch.tensor(coeffs, dtype=torch.float64)
    return {"sum": torch.sum, "prod": torch.prod, "max": torch.amax}[mode](stack, dim=-1)


def weights(count, weighted):
    return [[1.0, -0.75, 2.5, 0.1][i % 4] for i in range(count)] if weighted else []


def assert_rounded_once(got, expected):
    unit = max(torch.finfo(got.dtype).eps * 0.51, 3e-6)
    torch.testing.assert_close(got.double(), expected, rtol=unit, atol=1e-5, equal_nan=True)


def laid_out(shape, dtype, layout):
    if layout == "reversed":
        return torch.randn(shape[::-1]).to(dtype).permute(tuple(reversed(range(len(shape)))))
    if layout == "gaps":
        return torch.randn(*shape, 2).to(dtype)[..., 1]
    if layout == "broadcast":
        return torch.randn(shape[1:]).to(dtype).expand(shape)
    return torch.randn(shape).to(dtype)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    shape=st.one_of(
        st.lists(st.integers(0, 33), max_size=3),
        st.lists(st.integers(1, 2), min_size=7, max_size=10),
        st.sampled_from([[70_001], [300, 257]]),
    ),
    layouts=st.lists(
        st.sampled_from(["plain", "reversed", "gaps", "broadcast"]), min_size=1, max_size=9
    ),
    dtype=st.sampled_from([*DTYPES, torch.float64]),
    mode=st.sampled_from(MODES),
)
def test_any_shape_and_layout(shape, layouts, dtype, mode):
    torch.manual_seed(0)
    xs = [laid_out(shape, dtype, layout) for layout in layouts]
    before = [x.clone() for x in xs]
    coeffs = weights(len(xs), mode[1])
    y = anynpu.eltwise(xs, mode[0], coeffs)
    assert y.dtype == dtype
    assert y.stride() == anynpu.eltwise([x.to("meta") for x in before], mode[0], coeffs).stride()
    assert_rounded_once(y, reference(xs, mode[0], coeffs))
    assert all(map(torch.equal, xs, before))


def test_half_types_accumulate_in_float32():
    xs = [torch.ones(3, dtype=torch.bfloat16)] * 1000
    assert anynpu.eltwise(xs).tolist() == [1000] * 3
    big, small = torch.tensor([1024.0]).half(), torch.tensor([1 / 1024]).half()
    assert anynpu.eltwise([big, big, small], "prod").item() == 1024


@pytest.mark.parametrize("dtype", DTYPES)
def test_max_propagates_nan_from_any_input(dtype):
    xs = torch.eye(3, dtype=dtype)
    assert anynpu.eltwise(list(xs.masked_fill(xs == 1, torch.nan)), "max").isnan().all()


def test_channels_last_is_kept():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert anynpu.eltwise([x, x]).stride() == x.stride()


def test_lazy_negation_counts():
    x = torch.tensor([1 + 2j]).conj().imag
    assert anynpu.eltwise([x, x]).item() == -4


@pytest.mark.parametrize("count", [1, 3, 10])
@pytest.mark.parametrize(("mode", "weighted"), MODES)
def test_first_and_second_derivatives(mode, weighted, count):
    torch.manual_seed(0)
    xs = [torch.randn(2, dtype=torch.float64, requires_grad=i != 1) for i in range(count)]
    coeffs = weights(count, weighted)
    assert torch.autograd.gradcheck(lambda *xs: anynpu.eltwise(xs, mode, coeffs), xs)
    assert torch.autograd.gradgradcheck(lambda *xs: anynpu.eltwise(xs, mode, coeffs), xs)


def check_gradients(device, dtype, count):
    """Small integers make zeros and ties, and keep the arithmetic exact."""
    for mode, weighted in MODES:
        values = torch.randint(-2, 3, (count, 5, 9)).to(dtype)
        xs = [x.to(device, copy=True).requires_grad_() for x in values]
        wide = [x.double().requires_grad_() for x in values]
        grad = torch.randn(5, 9).to(dtype)
        coeffs = weights(count, weighted)
        y, expected = anynpu.eltwise(xs, mode, coeffs), reference(wide, mode, coeffs)
        y.backward(grad.to(device))
        expected.backward(grad.double())
        assert_rounded_once(y.detach().cpu(), expected.detach())
        for x, other in zip(xs, wide, strict=True):
            assert_rounded_once(x.grad.cpu(), other.grad)


@pytest.mark.parametrize("count", [4, 11])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_with_zeros_and_ties(dtype, count):
    torch.manual_seed(0)
    check_gradients("cpu", dtype, count)


@pytest.mark.parametrize(("mode", "weighted"), MODES)
def test_opcheck(mode, weighted):
    xs = [torch.randn(3, 4).t().requires_grad_(), torch.randn(4, 3), torch.randn(4, 3)]
    xs[2].requires_grad_()
    torch.library.opcheck(torch.ops.npu.eltwise.default, (xs, mode, weights(3, weighted)))


@pytest.mark.parametrize(
    ("xs", "options", "error", "message"),
    [
        ([], {}, ValueError, "xs is empty"),
        ([torch.ones(2), torch.ones(3)], {}, ValueError, r"xs\[1\] has shape \[3\]"),
        ([torch.ones(2), torch.ones(2).half()], {}, TypeError, r"xs\[1\] has dtype float16"),
        ([torch.ones(2), torch.ones(2, device="meta")], {}, ValueError, r"xs\[1\] is on device"),
        ([torch.ones(2).int()], {}, TypeError, r"xs\[0\] has dtype int32"),
        ([torch.ones(2)], {"mode": "min"}, ValueError, "mode is 'min'"),
        ([torch.ones(2)], {"coeffs": [1, 2]}, ValueError, "coeffs has 2 values"),
        ([torch.ones(2)], {"mode": "max", "coeffs": [1]}, ValueError, "coeffs with mode 'max'"),
    ],
)
def test_errors_name_the_argument(xs, options, error, message):
    with pytest.raises(error, match=message):
        anynpu.eltwise(xs, **options)


@on_device()
def test_on_the_device(plugin):
    torch.manual_seed(0)
    for dtype in DTYPES:
        check_gradients("npu", dtype, 3)
        a, b = torch.randn(2, 40, 40).to(dtype)
        views = [lambda x: x, lambda x: x.t(), lambda x: x[1].expand(40, 40)]
        for first in views:
            for mode, weighted in MODES:
                call = functools.partial(anynpu.eltwise, mode=mode, coeffs=weights(4, weighted))
                y = call([first(a.to("npu")), *(view(b.to("npu")) for view in views)])
                xs = [first(a), *(view(b) for view in views)]
                assert_rounded_once(y.cpu(), reference(xs, mode, weights(4, weighted)))
    anynpu.reset_stats()
    anynpu.eltwise([a.to("npu")] * 5)
    routes = anynpu.stats()["eltwise"]
    assert routes["native"] + routes["composed"] == 1
