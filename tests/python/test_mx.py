"""The MX ops, against ml_dtypes and float64 arithmetic."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anynpu
from on_device import on_device
from ranks import run_alone

ELEMENTS = {"mxfp4": ml_dtypes.float4_e2m1fn, "mxfp8": ml_dtypes.float8_e4m3fn}
DATA_DTYPES = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
formats = st.sampled_from(list(ELEMENTS))
quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def as_bytes(tensor):
    return tensor.view(torch.uint8).cpu().numpy()


def reference_quantize(x, format):
    info = ml_dtypes.finfo(ELEMENTS[format])
    blocks = x.double().unflatten(-1, (x.shape[-1] // 32, 32)).numpy()
    peak = np.abs(blocks).max(-1, keepdims=True)
    exponent = np.frexp(np.clip(peak, 2.0**-200, 2.0**128))[1] - 1 - (info.maxexp - 1)
    exponent = np.maximum(exponent, -127)
    scaled = np.clip(np.ldexp(blocks, -exponent), float(info.min), float(info.max))
    codes = np.where(np.isnan(peak), 0, scaled).astype(ELEMENTS[format]).view(np.uint8)
    codes = codes.reshape(x.shape)
    if format == "mxfp4":
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return codes, np.where(np.isnan(peak), 255, exponent + 127)[..., 0].astype(np.uint8)


def reference_values(data, scale):
    codes, format = as_bytes(data), "mxfp8"
    if data.dtype != torch.float8_e4m3fn:
        pairs = np.stack([codes & 15, codes >> 4], -1)
        codes, format = pairs.reshape(*codes.shape[:-1], 2 * codes.shape[-1]), "mxfp4"
    scales = as_bytes(scale).view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    return torch.from_numpy(codes.view(ELEMENTS[format]).astype(np.float64) * scales.repeat(32, -1))


def random_operand(format, rows, blocks, low=120, high=134):
    width = 16 if format == "mxfp4" else 32
    data = torch.randint(0, 256, (*rows, blocks * width), dtype=torch.uint8)
    if format == "mxfp8":
        data[data % 128 == 127] = 0
    scale = torch.randint(low, high + 1, (*rows, blocks), dtype=torch.uint8)
    return data.view(DATA_DTYPES[format]), scale.view(torch.float8_e8m0fnu)


def check_quantize(x, format, device="cpu"):
    data, scale = anynpu.mx_quantize(x.to(device), format)
    assert (data.dtype, scale.dtype) == (DATA_DTYPES[format], torch.float8_e8m0fnu)
    expected_data, expected_scale = reference_quantize(x, format)
    np.testing.assert_array_equal(as_bytes(scale), expected_scale, strict=True)
    np.testing.assert_array_equal(as_bytes(data), expected_data, strict=True)


def check_matmul(a, b, bias=None, dtype=torch.float32, device="cpu"):
    operands = [None if t is None else t.to(device) for t in (*a, *b, bias)]
    y = anynpu.mx_matmul(*operands, dtype).cpu()
    left, right = reference_values(*a), reference_values(*b)
    offset = 0 if bias is None else bias.double()
    expected = left @ right.T + offset
    bound = 2e-6 * (left.abs() @ right.abs().T + abs(offset))
    assert (y.dtype, y.shape) == (dtype, expected.shape)
    assert torch.equal(y.isnan(), expected.isnan())
    inside = (y >= (expected - bound).to(dtype)) & (y <= (expected + bound).to(dtype))
    assert (inside | y.isnan()).all()


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_quantize_every_half_value(dtype, format):
    torch.manual_seed(0)
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    for x in (values, values[torch.randperm(2**16)], values.view(32, 16, 128).transpose(0, 2)):
        check_quantize(x, format)


@quick
@given(
    format=formats,
    rows=st.lists(st.integers(0, 5), max_size=3),
    blocks=st.integers(0, 40),
    exponent=st.integers(-160, 130),
    special=st.sampled_from([0.0, -0.0, 1e-45, 3.4e38, float("inf"), float("-inf"), float("nan")]),
)
def test_quantize_float32(format, rows, blocks, exponent, special):
    torch.manual_seed(0)
    x = (torch.randn(*rows, blocks * 32, dtype=torch.float64) * 2.0**exponent).float()
    check_quantize(x.masked_fill(torch.rand(x.shape) < 0.01, special), format)


def test_quantize_known_values():
    x = torch.zeros(2, 32)
    x[0, :8] = torch.tensor([7.9, -0.5, 0.25, 0.75, 1.25, 2.5, 3.5, 5.0])
    data, scale = anynpu.mx_quantize(x.requires_grad_())
    assert as_bytes(scale).tolist() == [[127], [0]]
    assert as_bytes(data)[0, :4].tolist() == [0x97, 0x20, 0x42, 0x66]
    assert not data.requires_grad


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("dtype", [None, *DTYPES])
def test_dequantize_every_code_with_every_scale(dtype, format):
    every = torch.arange(256, dtype=torch.uint8)
    data = every.expand(256, 256).view(DATA_DTYPES[format])
    scale = every[:, None].expand(256, 16 if format == "mxfp4" else 8)
    expected = reference_values(data, scale).to(dtype or torch.bfloat16)
    y = anynpu.mx_dequantize(data, scale, dtype)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@quick
@given(
    a_format=formats,
    b_format=formats,
    rows=st.one_of(st.lists(st.integers(0, 6), max_size=2), st.tuples(st.integers(1, 70))),
    n=st.integers(0, 130),
    blocks=st.integers(0, 70),
    bias=st.sampled_from([None, *DTYPES]),
    dtype=st.sampled_from(DTYPES),
)
def test_matmul_of_any_shape(a_format, b_format, rows, n, blocks, bias, dtype):
    torch.manual_seed(0)
    a, b = random_operand(a_format, rows, blocks), random_operand(b_format, [n], blocks, 110, 120)
    check_matmul(a, b, bias and torch.randn(n, 2).to(bias)[:, 0], dtype)


@quick
@given(
    a_format=formats,
    b_format=formats,
    m=st.sampled_from([1, 4, 17]),
    blocks=st.sampled_from([1, 2, 19]),
    a_range=st.tuples(st.integers(0, 255), st.integers(0, 255)).map(sorted),
    b_range=st.tuples(st.integers(0, 255), st.integers(0, 255)).map(sorted),
)
def test_matmul_with_any_scales(a_format, b_format, m, blocks, a_range, b_range):
    torch.manual_seed(0)
    a = random_operand(a_format, [m], blocks, *a_range)
    check_matmul(a, random_operand(b_format, [9], blocks, *b_range))


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize(("m", "n", "blocks"), [(1030, 1600, 2), (520, 50, 140), (3, 1601, 257)])
def test_matmul_of_many_tiles_with_unusual_rows(format, m, n, blocks):
    torch.manual_seed(0)
    a, b = random_operand(format, [m], blocks), random_operand(format, [n], blocks)
    check_matmul(a, b, torch.randn(n))
    for data, scale in (a, b):
        as_bytes(data)[0, :32] = as_bytes(scale)[0, :1] = 0
        as_bytes(scale)[1, -1] = 255
    as_bytes(b[1])[-1, 0] = 3
    check_matmul(a, b, torch.randn(n))


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize(
    ("a_scales", "b_scales", "expected"),
    [
        ([134], [127], 128),
        ([127], [255], float("nan")),
        ([254], [0], 1),
        ([254, 0], [0, 254], 2),
        ([215, 127], [127, 215], 2.0**89),
        ([216, 127], [127, 216], 2.0**90),
        ([0], [105], 2.0**-149),
        ([254], [128], float("inf")),
    ],
)
def test_matmul_of_ones_with_extreme_scales(format, m, a_scales, b_scales, expected):
    def ones(rows, scales):
        data = torch.zeros(rows, len(scales), 16 if format == "mxfp4" else 32, dtype=torch.uint8)
        data[..., 0] = 0x02 if format == "mxfp4" else 0x38
        return data.flatten(1).view(DATA_DTYPES[format]), torch.tensor([scales] * rows).byte()

    y = anynpu.mx_matmul(*ones(m, a_scales), *ones(1, b_scales), None, torch.float32)
    np.testing.assert_array_equal(y, np.full((m, 1), expected))


def deep_products(rank, size):
    torch.manual_seed(0)
    for format in ELEMENTS:
        check_matmul(random_operand(format, [200], 140), random_operand("mxfp4", [300], 140))


def test_matmul_on_onednn(tmp_path):
    (tmp_path / "config.yaml").write_text("plugins: {cpu: {options: {onednn: true}}}")
    run_alone(deep_products, env={"ANYNPU_CONFIG": tmp_path / "config.yaml"})


def test_matmul_takes_strided_bytes_and_nan_codes():
    torch.manual_seed(0)
    a = [t.view(torch.uint8).t().contiguous().t() for t in random_operand("mxfp4", [5], 3)]
    b = [t[::2] for t in random_operand("mxfp8", [14], 3)]
    as_bytes(b[0])[3, 40] = 0xFF
    check_matmul(a, b)
    assert anynpu.mx_matmul(*a, *b).dtype == torch.bfloat16


@pytest.mark.parametrize("format", ELEMENTS)
def test_opcheck(format):
    a, b = random_operand(format, [2, 3], 2), random_operand(format, [5], 2)
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(torch.ops.npu.mx_quantize.default, (torch.randn(3, 64), format))
    # The schema check does arithmetic on the inputs, which torch has for bytes but not for these.
    if format == "mxfp4":
        a, b = ([t.view(torch.uint8) for t in operand] for operand in (a, b))
        checks.append("test_schema")
    torch.library.opcheck(torch.ops.npu.mx_dequantize.default, tuple(a), test_utils=checks)
    arguments = (*a, *b, torch.randn(5), torch.float32)
    torch.library.opcheck(torch.ops.npu.mx_matmul.default, arguments, test_utils=checks)


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = anynpu.nn.MXLinear(torch.nn.Linear(64, 64), input_format="mxfp8")

    def forward(self, x):
        rounded = anynpu.mx_dequantize(*anynpu.mx_quantize(x), torch.float32)
        return anynpu.eltwise([self.layer(x), rounded, x], "sum", [1.0, 2.0, -1.0])


def test_inductor_and_export_take_symbolic_shapes():
    model = EveryOp()
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, dynamic=True)
    rows = torch.export.Dim("rows")
    exported = torch.export.export(model, (torch.randn(3, 64),), dynamic_shapes=[{0: rows}])
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(5, 64), torch.randn(17, 64)):
            assert torch.equal(compiled(x), model(x))
            assert torch.equal(exported.module()(x), model(x))


DATA, SCALE = torch.zeros(2, 32, dtype=torch.uint8), torch.zeros(2, 2, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("op", "arguments", "error", "message"),
    [
        ("mx_quantize", [torch.ones(33)], ValueError, "x has shape .* multiple of 32"),
        ("mx_quantize", [torch.ones(())], ValueError, "x has shape"),
        ("mx_quantize", [torch.ones(32).double()], TypeError, "x has dtype float64"),
        ("mx_quantize", [torch.ones(32), "fp4"], ValueError, "format is 'fp4'"),
        ("mx_dequantize", [DATA.float(), SCALE], TypeError, "data has dtype"),
        ("mx_dequantize", [DATA[:, :20], SCALE], ValueError, "data has shape"),
        ("mx_dequantize", [DATA, SCALE.float()], TypeError, "scale has dtype"),
        ("mx_dequantize", [DATA, SCALE[:1]], ValueError, "scale has shape"),
        ("mx_dequantize", [DATA, SCALE, torch.int8], TypeError, "out_dtype is int8"),
        ("mx_matmul", [DATA, SCALE[:, :1], DATA, SCALE], ValueError, "a_scale has shape"),
        ("mx_matmul", [DATA, SCALE, DATA, SCALE.to("meta")], ValueError, "b_scale is on device"),
        ("mx_matmul", [DATA, SCALE, DATA[0], SCALE[0]], ValueError, "b has shape"),
        ("mx_matmul", [DATA, SCALE, DATA[:, :16], SCALE[:, :1]], ValueError, "b has shape"),
        ("mx_matmul", [DATA, SCALE, DATA, SCALE, torch.ones(3)], ValueError, "bias has shape"),
        ("mx_matmul", [DATA, SCALE, DATA, SCALE, SCALE[0]], TypeError, "bias has dtype"),
    ],
)
def test_errors_name_the_argument(op, arguments, error, message):
    with pytest.raises(error, match=f"{op}: {message}"):
        getattr(anynpu, op)(*arguments)


def check_on_the_device():
    torch.manual_seed(0)
    for format in ELEMENTS:
        for blocks in (3, 4):
            for dtype in DTYPES:
                check_quantize(torch.randn(2, 3, blocks * 32).to(dtype), format, "npu")
            a = random_operand(format, [5], blocks)
            y = anynpu.mx_dequantize(*(t.to("npu") for t in a), torch.float32)
            assert torch.equal(y.cpu().double(), reference_values(*a))
            for other in ELEMENTS:
                b = random_operand(other, [7], blocks)
                check_matmul(a, b, torch.randn(7), torch.float32, "npu")
                check_matmul(a, b, None, torch.bfloat16, "npu")


@on_device()
def test_on_the_device(plugin):
    check_on_the_device()


@on_device(["ascend"], ANYNPU_SIM_CHIP="950")
def test_on_a_chip_with_mx_instructions(plugin):
    check_on_the_device()
    assert all(anynpu.stats()[op]["native"] > 0 for op in ("mx_quantize", "mx_matmul"))
