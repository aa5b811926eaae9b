"""torch.nn.functional.rms_norm on the device gives the CPU's values and gradients."""

import itertools

import pytest
import torch
from torch.nn.functional import rms_norm

from ranks import BUILD, ROOT, run_alone

OPS = ("rms_norm", "rms_norm_backward")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The input's shape, and how many of its last dims are normalised.
SHAPES = [((5, 33), 1), ((2, 3, 4, 6), 2), ((7,), 1), ((0, 8), 1), ((3, 0, 2, 4), 2), ((3, 0), 1)]


def step(x, weight, grad, shape, eps):
    leaves = [t.detach().requires_grad_() for t in (x, weight) if t is not None]
    y = rms_norm(leaves[0], shape, *leaves[1:], eps=eps)
    return [y, *torch.autograd.grad(y, leaves, grad)]


def _compare(rank, size, folder):
    """Returns the dtypes whose forward and backward are each one call of the plugin."""
    import anynpu

    torch.manual_seed(0)
    native = []
    for dtype in (*FLOATS, torch.float64):
        tolerance = 8 * torch.finfo(dtype).eps
        for (shape, dims), has_weight, eps in itertools.product(SHAPES, (True, False), (None, 0.1)):
            x = torch.randn(shape[::-1]).to(dtype).permute(*range(len(shape))[::-1])
            grad = torch.randn_like(x)
            weight = torch.randn(shape[-dims:]).to(dtype) if has_weight else None
            tensors = (x, weight, grad)
            expected = step(*tensors, shape[-dims:], eps)
            on_device = [t if t is None else t.npu() for t in tensors]
            torch.full((4096,), torch.nan, device="npu")  # what the outputs' memory held before
            got = step(*on_device, shape[-dims:], eps)
            torch.testing.assert_close(
                got, expected, rtol=tolerance, atol=tolerance, check_device=False
            )

        layer = torch.nn.RMSNorm(8, dtype=dtype, device="npu")
        x = torch.randn(4, 8).to(dtype).npu()
        anynpu.reset_stats()
        layer(x).backward(x)
        stats = anynpu.stats()
        if all(stats.get(op, {}).get("native") == 1 for op in OPS):
            assert not any(counts["host"] for counts in stats.values()), stats
            native.append(dtype)

    x = torch.randn(3, 4, dtype=torch.float64, device="npu", requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda t: rms_norm(t, [4]), x)
    layer, x = torch.nn.RMSNorm(4, device="npu"), x.detach().float()
    with anynpu.dump(folder):
        layer(x).backward(x)
    eager, layer.weight.grad = layer.weight.grad, None
    torch.compile(layer, backend="aot_eager")(x).backward(x)
    torch.testing.assert_close(layer.weight.grad, eager)
    return tuple(native)


def _replay(rank, size, folder):
    from anynpu.__main__ import main

    return main(["replay", str(folder)])


@pytest.mark.parametrize(
    ("config", "settings", "native"),
    [
        (ROOT / "configs/cpu.yaml", {}, ()),
        (BUILD / "configs/ascend-sim.yaml", {}, FLOATS),
        (BUILD / "configs/ascend-sim-cann8.yaml", {"CHIP": "910"}, ()),
        (BUILD / "configs/cambricon-sim.yaml", {}, FLOATS),
        (BUILD / "configs/cambricon-toolkit3-sim.yaml", {"CHIP": "MLU370"}, FLOATS[:2]),
        (BUILD / "configs/cambricon-sim.yaml", {"CNNL_SAVES_RMS": 1}, ()),
    ],
    ids=["cpu", "A2", "910", "MLU590", "MLU370", "saves-rms"],
)
def test_rms_norm_matches_the_cpu_and_replays_there(config, settings, native, tmp_path):
    env = {"ANYNPU_CONFIG": config} | {f"ANYNPU_SIM_{k}": v for k, v in settings.items()}
    assert run_alone(_compare, tmp_path, env=env, device=True) == native
    if native:
        calls = (tmp_path / "rank0/calls.jsonl").read_text()
        assert all(f'"{op}"' in calls for op in OPS)
        assert run_alone(_replay, tmp_path) == 0
