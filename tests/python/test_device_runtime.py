"""Enabling the device, and its memory, streams, generators, autocast and files."""

import io
import itertools
import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from on_device import SIMULATED, on_device, plugin_env
from ranks import run_alone

MIB = 2**20
# Long enough that the host gets far ahead of a simulated stream.
LATE = {"ANYNPU_SIM_LAG_MS": 30}


def enable_twice(rank, size):
    import anynpu

    assert not hasattr(torch, "npu") and not torch.accelerator.is_available()
    device = anynpu.enable_device()
    torch.npu.set_device(0)
    assert anynpu.enable_device() == device == torch.empty(1, device="npu").device
    assert torch.accelerator.current_accelerator().type == "npu"
    assert torch.accelerator.device_count() == torch.npu.device_count() == 8
    in_thread = []
    thread = threading.Thread(target=lambda: in_thread.append(torch.ones(1).npu().device))
    thread.start()
    thread.join()
    assert in_thread == [device]
    return device.index


@pytest.mark.parametrize(("local_rank", "index"), [(3, 3), (9, 1)])
def test_enable_device_is_opt_in_and_follows_the_local_rank(local_rank, index):
    assert run_alone(enable_twice, env={"LOCAL_RANK": local_rank}) == index


def seed_then_enable(rank, size, seed):
    import anynpu

    torch.manual_seed(seed)
    torch.rand(3)
    anynpu.enable_device()
    early = [torch.rand(4, device=device).tolist() for device in ("npu:0", "npu:1")]
    assert torch.npu.initial_seed() == seed % 2**64
    torch.manual_seed(seed)
    assert early == [torch.rand(4, device=device).tolist() for device in ("npu:0", "npu:1")]


@pytest.mark.parametrize("seed", [0, -3])
def test_a_seed_may_be_set_before_the_device_is_enabled(seed):
    run_alone(seed_then_enable, seed)


def enable_refused(rank, size, message, after_backward=False):
    import anynpu

    x = torch.ones(1, requires_grad=True)
    if after_backward:
        x.backward()
    with pytest.raises((RuntimeError, ValueError), match=message):
        anynpu.enable_device()
    assert not hasattr(torch, "npu") and not torch.accelerator.is_available()
    x.backward()


def test_a_refused_enable_device_says_why_and_changes_nothing():
    run_alone(enable_refused, "too late", True)
    run_alone(enable_refused, "LOCAL_RANK is 'x'", env={"LOCAL_RANK": "x"})
    run_alone(enable_refused, "nonesuch", env={"ANYNPU_PLUGIN": "nonesuch"})


@on_device()
def test_devices(plugin):
    x = torch.arange(6.0, device="npu")
    with torch.npu.device("npu:1"):
        assert torch.npu.current_device() == 1
        y = x.to("npu")
        assert (x.sin().device.index, y.sin().device.index) == (0, 1)
    assert torch.npu.current_device() == 0
    assert (y + y).tolist() == [0, 2, 4, 6, 8, 10]
    for other in (y, x.cpu()):
        for op in (torch.add, torch.div):
            with pytest.raises(RuntimeError, match="same device"):
                op(x, other)
    with pytest.raises(RuntimeError, match="no device npu:99"):
        torch.ones(1, device="npu:99")
    with pytest.raises(ValueError, match="expected an npu device"):
        torch.npu.set_device("cpu")
    assert torch.npu.get_device_properties().total_memory >= torch.npu.mem_get_info()[0] > 0


@on_device(["cpu"])
def test_moving_a_module_keeps_its_parameters(plugin):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    for device in ("npu", "cpu"):
        model.to(device).zero_grad()
        model(torch.ones(2, device=device)).sum().backward()
        assert model[0].weight is model[1].weight is weight
        assert weight.grad.device.type == device


@on_device()
def test_memory_statistics_cover_every_route(plugin):
    x = torch.ones(MIB, device="npu")
    results = [x + x, x.sin()]
    assert 12 * MIB <= torch.npu.memory_allocated() < 12 * MIB + 4096
    del x, results
    assert torch.accelerator.memory_allocated() == 0
    assert torch.npu.memory_reserved() >= torch.npu.max_memory_allocated() >= 12 * MIB
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    assert torch.npu.max_memory_reserved() == 0

    with pytest.raises(torch.OutOfMemoryError, match="tried to allocate"):
        torch.empty(2**50, device="npu")
    assert torch.npu.memory_stats()["num_ooms"] == 1
    assert torch.ones(3, device="npu").sum().item() == 3


@on_device()
def test_storage_resizes_and_keeps_its_contents(plugin):
    x = torch.arange(4.0, device="npu")
    assert x.resize_(1000)[:4].tolist() == [0, 1, 2, 3]
    x.untyped_storage().resize_(0)
    assert torch.npu.memory_allocated() == 0
    x.untyped_storage().resize_(4000)
    assert x.fill_(2).sum().item() == 2000


@on_device(ANYNPU_SIM_LAG_MS=0)
def test_any_tensor_can_be_cloned_lazily(plugin):
    @torch.library.custom_op("device_test::borrowed", mutates_args=[], device_types="cpu")
    def borrowed(x: torch.Tensor) -> torch.Tensor:
        return torch.frombuffer(bytearray(x.nbytes), dtype=x.dtype).view_as(x).copy_(x)

    producers = [
        lambda x: x + x,
        lambda x: x.sin().T[1:],
        lambda x: torch.histogramdd(x, [2, 2]).bin_edges[0],
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.ops.npu.eltwise([x, x]),
        lambda x: x[:0].clone(),
        borrowed,
    ]
    writes = [torch.Tensor.neg_, torch.Tensor.zero_, lambda t: t.resize_(99).zero_()]
    for produce, write, device in itertools.product(producers, writes, ("npu:0", "npu:1")):
        original = produce(torch.arange(6.0, device=device).view(3, 2))
        values = original.tolist()
        first, second = original._lazy_clone(), original._lazy_clone()
        assert first.tolist() == values and first.stride() == original.stride()
        write(first)
        assert original.tolist() == values
        write(original)
        assert second.tolist() == values
        assert write(second).tolist() == first.tolist() == original.tolist()
        for tensor in (original, first, second):
            assert tensor.untyped_storage().device == tensor.device == original.device
    pinned = torch.ones(3).pin_memory()
    assert pinned._lazy_clone().neg_().is_pinned() and pinned.tolist() == [1, 1, 1]


@on_device(**LATE)
def test_streams_and_events_order_work(plugin):
    side = torch.npu.Stream(priority=-1)
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    x = torch.full((1000,), 2.0, device="npu")
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        assert torch.accelerator.current_stream() == side != torch.npu.default_stream()
        y = x * x
        end.record()
    assert torch.npu.current_stream() == torch.npu.default_stream()
    end.wait()
    assert (y + y).sum().item() == 8000
    end.synchronize()
    assert end.query() and start.elapsed_time(end) >= 0
    torch.accelerator.synchronize()
    assert side.query()
    assert side.native_handle not in (0, torch.npu.current_stream().native_handle)

    other = torch.npu.Stream("npu:1")
    for wait in (end.wait, lambda stream: stream.wait_stream(side)):
        pinned = torch.zeros(1000, pin_memory=True)
        with side:
            pinned.copy_(y + y, non_blocking=True)
            end.record()
        wait(other)
        other.synchronize()
        assert pinned.eq(8).all()


@on_device(SIMULATED, ANYNPU_SIM_LAG_MS=300)
def test_memory_outlives_the_streams_that_use_it(plugin):
    side = torch.npu.Stream()
    x = torch.ones(1000, device="npu")
    pinned = torch.full((1000,), 3.0).pin_memory()
    torch.npu.synchronize()
    with side:
        y = x + pinned.to("npu", non_blocking=True)
        back = torch.empty(1000, pin_memory=True).copy_(y, non_blocking=True)
    x.record_stream(side)
    del x, pinned
    scribbles = torch.zeros(1000, device="npu"), torch.zeros(1000, pin_memory=True)
    torch.npu.synchronize()
    assert back.is_pinned() and back.eq(4).all() and not scribbles[1].any()


@on_device(SIMULATED, **LATE)
def test_non_blocking_copies_never_show_stale_data(plugin):
    def into(target):
        return lambda host: target.copy_(host, non_blocking=True)

    uploads = [
        lambda host: host.to("npu", non_blocking=True),
        lambda host: host.to("npu", torch.bfloat16, non_blocking=True),
        into(torch.empty(4, 3, device="npu").T),
        into(torch.empty(4, 6, device="npu").T[::2]),
        into(torch.empty(2, 3, 4, device="npu")),
    ]
    downloads = [
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: torch.empty(3, 4, pin_memory=True).copy_(x, non_blocking=True),
    ]
    for start, (download, upload) in enumerate(itertools.product(downloads, uploads)):
        x = torch.arange(start, start + 12.0).view(3, 4)
        assert upload(download(x.npu())).cpu().eq(x).all()
    for source in (x.npu(), x.repeat(1, 2).npu()[:, 4:]):
        back = (source + source).to("cpu", non_blocking=True)
        assert back.equal(x + x) and back.is_pinned()


@on_device(**LATE)
def test_pageable_memory_may_be_reused_after_a_non_blocking_copy(plugin):
    host = torch.ones(1000)
    x = host.to("npu", non_blocking=True)
    host.zero_()
    assert x.sum().item() == 1000 and not host.is_pinned()
    loader = torch.utils.data.DataLoader(
        range(4), batch_size=2, pin_memory=True, num_workers=1, multiprocessing_context="fork"
    )
    assert [(batch.is_pinned(), batch.npu().sum().item()) for batch in loader] == [(1, 1), (1, 5)]
    torch.accelerator.empty_host_cache()


def draw(rank, size):
    torch.manual_seed(5)
    cpu_state = torch.get_rng_state()
    state = torch.npu.get_rng_state()
    assert state.view(torch.int64).tolist() == [5, 0]

    def numbers():
        ones = torch.ones(4000, device="npu")
        return torch.stack(
            [
                torch.randn_like(ones),
                torch.rand_like(ones),
                ones.bernoulli(0.3),
                torch.dropout(ones, 0.25, True),
                torch.randperm(4000, device="npu"),
            ]
        ).cpu()

    first, second = numbers(), numbers()
    assert (first != second).any(1).all()
    assert_close(first[:4].mean(1), torch.tensor([0, 0.5, 0.3, 1]), atol=0.06, rtol=0)
    torch.npu.set_rng_state(state)
    assert numbers().equal(first)
    own = torch.Generator("npu").manual_seed(5)
    assert torch.randn(4000, device="npu", generator=own).cpu().equal(first[0])
    assert torch.get_rng_state().equal(cpu_state)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(1, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="16 bytes"):
        torch.npu.set_rng_state(cpu_state)

    x = torch.ones(100, device="npu", requires_grad=True)
    y = checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False)
    y.sum().backward()
    assert x.grad.equal(y)
    return first.tolist()


def test_random_numbers_depend_on_the_seed_and_offset_alone():
    runs = [run_alone(draw, env=plugin_env(name), device=True) for name in ("cpu", *SIMULATED)]
    assert all(run == runs[0] for run in runs)


@on_device()
def test_autocast_and_gradient_scaling(plugin):
    layer = torch.nn.Linear(8, 8).npu()
    x = torch.randn(4, 8, device="npu")
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("npu", dtype):
            y = layer(x)
            dtypes = [t.dtype for t in (y, y.relu(), y.softmax(1), y.exp(), y.atan2(x), y.norm())]
            assert x.cpu().mm(x.cpu().T).dtype == torch.float32
        assert dtypes == [dtype] * 2 + [torch.float32] * 4
        assert_close(y.float(), layer(x), atol=0.05, rtol=0.05)

    scaler = torch.amp.GradScaler("npu", init_scale=4)
    scaler.scale(y.float().sum()).backward()
    bias = layer.bias.detach().clone()
    scaler.step(torch.optim.SGD(layer.parameters(), lr=1))
    scaler.update()
    assert_close(layer.bias, bias - 4)


@on_device()
def test_save_and_load_keep_the_device_and_shared_storage(plugin):
    x = torch.arange(12.0, device="npu:1").view(3, 4)
    file = io.BytesIO()
    torch.save([x, x[:, 1]], file)
    for target in (None, "cpu", "npu:2"):
        whole, column = torch.load(io.BytesIO(file.getvalue()), map_location=target)
        assert whole.device == torch.device(target or "npu:1")
        whole += 1
        assert column.tolist() == [2, 6, 10]
