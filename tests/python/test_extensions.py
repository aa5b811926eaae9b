"""anynpu beside a vendor's extension, played by tests/stand_in_extension."""

import contextlib
import re
import types

import pytest
import torch
import torch.distributed as dist

from on_device import plugin_env
from ranks import BUILD, run_alone, run_ranks

PLUGINS = {"npu": "ascend", "mlu": "cambricon"}


def load_extension(name, has_native_handle=None):
    torch.ops.load_library(BUILD / "sim" / "libtorch_mlu.so")
    torch.ops.stand_in.start(name != "mlu" if has_native_handle is None else has_native_handle)
    torch.utils.rename_privateuse1_backend(name)
    module = types.ModuleType(name)
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 2
    module.set_device = torch.accelerator.set_device_index
    module.current_device = torch.accelerator.current_device_index
    torch._register_device_module(name, module)


@contextlib.contextmanager
def on_new_stream(device):
    before = torch.accelerator.current_stream()
    stream = torch.Stream(torch.ops.stand_in.new_stream_id(), device.index, before.device_type)
    torch.accelerator.set_stream(stream)
    yield
    torch.accelerator.set_stream(before)


def numbers(seed, *shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).float()


def check_ops_and_collectives(rank, device):
    x = numbers(rank, 6, 4).to(device)
    assert torch.ops.stand_in.queued() > 0  # the upload has not reached the device's stream
    y = torch.ops.npu.eltwise([x, x], "sum", [2.0, 1.0])
    assert y.device == device
    assert torch.equal(y.cpu(), 3 * numbers(rank, 6, 4))

    total = numbers(0, 6, 4) + numbers(1, 6, 4)
    for is_async in (False, True):
        x = numbers(rank, 6, 4).to(device)
        work = dist.all_reduce(x, async_op=is_async)
        if is_async:
            work.wait()
        assert torch.equal(x.cpu(), total)

    x = numbers(rank, 6, 4).to(device)
    dist.all_reduce(x.t())  # through a dense copy, which the extension makes
    assert torch.equal(x.cpu(), total)

    x = numbers(rank, 5).to(device)
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
    assert torch.equal(x.cpu(), numbers(0, 5))

    x = numbers(rank, 6, 4).to(device).requires_grad_()
    weight, bias = numbers(2 + rank, 4, 3).to(device), numbers(4, 3).to(device)
    y = torch.ops.npu.matmul_all_reduce(x, weight, bias, chunks=2)
    expected = sum(numbers(r, 6, 4) @ numbers(2 + r, 4, 3) for r in range(2)) + numbers(4, 3)
    assert torch.equal(y.detach().cpu(), expected)
    y.backward(numbers(5, 6, 3).to(device))
    assert torch.equal(x.grad.cpu(), numbers(5, 6, 3) @ numbers(2 + rank, 4, 3).T)


def check_refusals(rank, device):
    if device.type == "npu":
        x = torch.ones(4, 4).to(device)
        torch.ops.stand_in.set_layout(x, 29)
        refusal = pytest.raises(ValueError, match=r"private layout 29.*npu_format_cast")
    else:
        x = torch.ones(4, 4, dtype=torch.float64).to(device)
        refusal = pytest.raises(TypeError, match="torch_mlu stores float64 with half of its bits")
    for call in (
        lambda: torch.ops.npu.eltwise([x, x]),
        lambda: torch.ops.npu.eltwise([x[::2], x[1::2]]),
        lambda: torch.ops.npu.matmul_all_reduce(x, x),
        lambda: dist.all_reduce(x),
        lambda: dist.isend(x, 1 - rank),
    ):
        with refusal:
            call()


def _work_beside(rank, size, name, store):
    import anynpu

    load_extension(name)
    device = anynpu.enable_device()
    assert device == torch.device(name, rank)
    assert torch.accelerator.current_device_index() == rank
    dist.init_process_group("anynpu", init_method=f"file://{store}", rank=rank, world_size=size)
    check_ops_and_collectives(rank, device)
    check_refusals(rank, device)  # and the group lives on
    with on_new_stream(device):
        check_ops_and_collectives(rank, device)
    assert anynpu.stats()["all_reduce"]["host"] == 0


@pytest.mark.parametrize("name", PLUGINS)
def test_ops_and_backend_work_on_the_extensions_tensors_and_streams(name, tmp_path):
    # No work runs by itself, so work on a wrong stream has not run when its result is read.
    env = plugin_env(PLUGINS[name], ANYNPU_SIM_LAG_MS=60_000)
    run_ranks(_work_beside, 2, name, tmp_path / "store", env=env, backend=None)


def _enable_beside(rank, size, name, has_native_handle):
    import anynpu

    load_extension(name, has_native_handle)
    try:
        return str(anynpu.enable_device())
    except RuntimeError as error:
        x = torch.empty(4, device=name)
        with pytest.raises(ValueError, match=r"call anynpu.enable_device\(\) first"):
            torch.ops.npu.eltwise([x, x])
        return str(error)


@pytest.mark.parametrize(
    ("name", "plugin", "has_native_handle", "expected"),
    [
        ("npu", "cpu", True, r"torch_npu owns.*cpu.yaml:\d+ chooses the plugin 'cpu'.*'ascend'"),
        ("npu", "cambricon", True, "torch_npu owns.*'cambricon'. Choose the plugin 'ascend'"),
        ("mlu", "ascend", False, "torch_mlu owns.*'ascend'. Choose the plugin 'cambricon'"),
        ("other", "cpu", True, "the 'other' extension owns.*its hardware's plugin"),
        ("other", "ascend", True, "the 'other' extension owns.*its hardware's plugin"),
        ("npu", "ascend", False, "torch_npu does not give its streams' native handles"),
        ("mlu", "cambricon", True, "^mlu:0$"),
    ],
)
def test_the_plugin_must_match_the_extension(name, plugin, has_native_handle, expected):
    outcome = run_alone(_enable_beside, name, has_native_handle, env=plugin_env(plugin))
    assert re.search(expected, outcome), outcome
