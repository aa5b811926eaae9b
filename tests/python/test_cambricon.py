"""What the conformance suite can't see of the Cambricon plugin: start-up, failures and leaks."""

import gc
import os
import re
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import simulator
from ranks import BUILD, ROOT, run_alone, run_ranks

CONFIGS = {
    3: BUILD / "configs" / "cambricon-toolkit3-sim.yaml",
    4: BUILD / "configs" / "cambricon-sim.yaml",
}
FAULTS = {
    "cnrt": (632015, "a driver call failed"),
    "cncl": (1, "internal error"),
    "cnnl": (6, "CNNL_STATUS_EXECUTION_FAILED"),
}
CANNOT_FAIL = {
    "cnrtGetErrorStr",
    "cnrtGetLastError",
    "cnclGetErrorStr",
    "cnnlGetErrorString",
    "cnnlGetLibVersion",
}


def env(toolkit=4, **settings):
    variables = {f"ANYNPU_SIM_{name.upper()}": value for name, value in settings.items()}
    return {"ANYNPU_CONFIG": CONFIGS[toolkit], **variables}


# ---- Start-up ----


def _start(rank, size):
    import anynpu

    try:
        anynpu.enable_device()
    except RuntimeError as error:
        return str(error)
    return anynpu.plugin().description


def test_a_missing_sdk_names_the_library_the_places_and_the_setting(tmp_path):
    variables = {"ANYNPU_CONFIG": ROOT / "configs" / "cambricon.yaml", "NEUWARE_HOME": tmp_path}
    message = run_alone(_start, env=variables)
    for part in (
        "could not load libcnrt.so",
        f"{tmp_path}/lib64/libcnrt.so",
        "the system's library path",
        "/usr/local/neuware/lib64",
        "plugins.cambricon.options.sdk_path",
        "NEUWARE_HOME",
    ):
        assert part in message


@pytest.mark.parametrize(
    ("cncl", "expected"),
    [
        ("libcncl.so", r"CNRT: 6\.2\.0 .*\nCNCL: 1\.18\.0 .*\nCNNL: 1\.21\.0 "),
        (None, r"could not load libcncl.so. Tried:\n.*lib64/libcncl.so"),
        ("libcnnl.so", r"cnclGetLibVersion is missing from .*libcncl.so: the SDK may be too old"),
        ("../../../configs/cambricon-sim.yaml", r"found .*libcncl.so but could not load it"),
    ],
)
def test_neuware_home_finds_the_sdk_and_a_broken_one_is_explained(cncl, expected, tmp_path):
    (tmp_path / "lib64").mkdir()
    intact = {name: f"lib{name}.so" for name in ("cndev", "cndrv", "cnrt", "cnnl")}
    for name, target in {**intact, "cncl": cncl}.items():
        if target:
            (tmp_path / f"lib64/lib{name}.so").symlink_to(BUILD / "sim/neuware3/lib64" / target)
    outcome = run_alone(_start, env={"ANYNPU_PLUGIN": "cambricon", "NEUWARE_HOME": tmp_path})
    assert re.search(expected, outcome), outcome


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"cnrt_major": 4}, "is CNRT 4.2.0; expected 6 or later"),
        ({"devices": 0}, "CNRT sees no MLU"),
        ({"cnnl_renumber": "tf32"}, "wrong answer to a known float32 matmul on device 0"),
        ({"cnnl_renumber": "add"}, "wrong answer to a known float32 add on device 0"),
    ],
)
def test_an_unfit_sdk_does_not_start(settings, expected):
    assert expected in run_alone(_start, env=env(**settings))


def _routes(rank, size):
    import anynpu

    def route(name, call, expected):
        anynpu.reset_stats()
        torch.testing.assert_close(call().cpu(), expected, rtol=0, atol=0, equal_nan=True)
        return max(anynpu.stats()[name].items(), key=lambda item: item[1])[0]

    def reduced(values, op):
        dist.all_reduce(tensor := values.npu(), op)
        return tensor

    # In the half types, adding the ones in turn would lose them.
    halves = [torch.tensor([value], dtype=torch.float16) for value in (2048, 1, 1, 2050)]
    row = torch.tensor([[256, 1, 1]], dtype=torch.bfloat16)
    ones = torch.ones(3, 1, dtype=torch.bfloat16)
    holes = torch.tensor([torch.nan, 5]).roll(rank)
    big = torch.tensor([2**60 + 1])
    return [
        route("eltwise", lambda: anynpu.eltwise([x.npu() for x in halves[:3]]), halves[3]),
        route("matmul", lambda: row.npu() @ ones.npu(), row.new_tensor([[258]])),
        route("all_reduce", lambda: reduced(holes, dist.ReduceOp.MAX), holes * torch.nan),
        route("all_reduce", lambda: reduced(big, dist.ReduceOp.SUM), 2 * big),
    ]


def test_what_the_sdk_gets_wrong_or_lacks_takes_another_route():
    best = run_ranks(_routes, 2, env=env(), device=True)
    assert best == [["composed", "native", "native", "native"]] * 2
    least = env(3, chip="MLU370", drop_nan=1, cnnl_mixed=0)
    assert (
        run_ranks(_routes, 2, env=least, device=True) == [["host", "host", "composed", "host"]] * 2
    )


def _variant_routes(rank, size, failing_call=None):
    """The variants of kernels that are not native. All give the CPU's result."""
    import anynpu

    with simulator.injected(failing_call or "none", FAULTS["cnnl"][0], times=-1):
        anynpu.enable_device()
    extremes = torch.tensor([1, 65504, torch.inf, -torch.inf])
    matrix = torch.arange(4.0).view(2, 2)
    cases = {
        "widen": ("copy", torch.Tensor.float, extremes.half()),
        "narrow": ("copy", torch.Tensor.half, 2 * extremes),
        "half matmul": ("matmul", lambda x: x @ x, matrix.half()),
        "matmul": ("matmul", lambda x: x @ x, matrix),
        "matmul with bias": ("matmul", lambda x: x.addmm(x, x), matrix),
        "product": ("eltwise", lambda x: anynpu.eltwise([x, x], "prod"), matrix),
    }
    left_out = set()
    for name, (op, function, x) in cases.items():
        on_card = x.npu()
        anynpu.reset_stats()
        result = function(on_card)
        if not anynpu.stats().get(op, {}).get("native"):
            left_out.add(name)
        assert torch.equal(result.cpu(), function(x)), name
    return left_out


@pytest.mark.parametrize(
    ("variables", "failing_call", "left_out"),
    [
        (env(3, chip="MLU370"), None, set()),
        (env(3, chip="MLU370", cnnl_renumber="cast"), None, {"widen"}),
        (env(cnnl_renumber="beta"), "cnnlMulN", {"matmul with bias", "product"}),
    ],
)
def test_only_the_variant_that_fails_is_left_out(variables, failing_call, left_out):
    assert run_alone(_variant_routes, failing_call, env=variables) == left_out


def _copy_far_apart(rank, size):
    corners = torch.empty(2**31 + 8, dtype=torch.uint8, device="npu").as_strided((2, 3), (2**31, 2))
    values = torch.arange(6, dtype=torch.uint8).view(2, 3)
    corners.copy_(values.npu())
    assert torch.equal(corners.contiguous().cpu(), values)


def test_a_strided_copy_may_span_more_than_int_max_on_the_mlu300():
    run_alone(_copy_far_apart, env=env(3, chip="MLU370"), device=True)


# ---- Queued communication ----


def _run_ahead_then_lose_a_peer(rank, size):
    x = torch.full((4,), rank + 1.0, device="npu")
    if rank == 1:  # stays behind while rank 0 queues many calls
        dist.recv(torch.zeros(1), 0)
    for _ in range(300):
        dist.all_reduce(x, dist.ReduceOp.MAX)
    if rank == 0:
        dist.send(torch.zeros(1), 1)
    for _ in range(1200):  # more calls than the card has notifiers
        dist.all_reduce(x, dist.ReduceOp.MAX)
    assert x.tolist() == [2] * 4

    group = dist.new_group()
    if rank == 0:
        group.set_timeout(timedelta(milliseconds=200))
        dist.all_reduce(x, group=group)
        with pytest.raises(RuntimeError, match="all_reduce timed out"):
            x.cpu()  # must not hand out what the collective never wrote
    dist.all_reduce(x := torch.ones(1, device="npu"))
    assert x.item() == 2


def test_work_that_timed_out_is_not_read_as_a_result():
    run_ranks(_run_ahead_then_lose_a_peer, 2, env=env(silent_peer_loss=1), device=True)


# ---- Injected errors ----


def failure_of(step, call):
    """What Python sees when the step's first such call fails: an exception or a warning."""
    code, _ = FAULTS[call[:4]]
    stderr = os.dup(2)
    skip = 1 if call == "cnrtGetLibVersion" else 0  # the first call only looks for an old CNRT
    with tempfile.TemporaryFile("w+") as log, simulator.injected(call, code, skip):
        os.dup2(log.fileno(), 2)
        try:
            step()
            raised = ""
        except RuntimeError as error:
            raised = str(error)
        finally:
            gc.collect(0)
            os.dup2(stderr, 2)
        log.seek(0)
        return raised, log.read()


def releases(call):
    return re.search("Destroy|Free|Abort", call)


def check_failures(step, calls, settle=lambda: None):
    for call in calls:
        settle()
        before = simulator.live()
        raised, logged = failure_of(step, call)
        expected = "{} failed with code {}: {}".format(call, *FAULTS[call[:4]])
        assert raised or releases(call), call  # nobody can catch an error from clean-up
        reports = [raised + (logged if releases(call) else "")]
        if dist.is_initialized():  # a rank may hear of its peer's failure before it meets its own
            reports *= dist.get_world_size()
            dist.all_gather_object(reports, reports[0])
        assert expected in "".join(reports), (call, reports)
        settle()
        assert releases(call) or simulator.live() == before, call
    return set(calls)


def calls_of(step):
    before = simulator.calls()
    step()
    return [call for call, count in simulator.calls().items() if count != before.get(call)]


def use_device():
    import anynpu

    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    x = torch.ones(4, 4).pin_memory().npu(non_blocking=True)
    y = anynpu.eltwise([x @ x.T, x.T.contiguous()], "max")
    y = anynpu.eltwise([anynpu.eltwise([y, y], "prod"), torch.zeros_like(y)])
    end.record()
    start.wait()
    end.synchronize()
    assert [end.query(), start.elapsed_time(end) >= 0] == [True, True]
    torch.npu.current_stream().query()
    torch.npu.mem_get_info()
    torch.npu.synchronize()
    assert y.minimum(y).half().float().tolist() == [[16] * 4] * 4
    with torch.autograd.set_multithreading_enabled(False):
        torch.nn.functional.rms_norm(x.requires_grad_(), [4]).backward(y)
    del x, y, start, end
    empty_caches()


def empty_caches():
    gc.collect(0)
    torch.npu.synchronize()
    torch.npu.empty_cache()
    torch.accelerator.empty_host_cache()


def _fail_local_calls(rank, size):
    import anynpu

    failed = check_failures(
        anynpu.plugin, ["cnrtGetLibVersion", "cnclGetLibVersion", "cnrtGetDeviceCount"]
    ) | check_failures(
        anynpu.enable_device,
        ["cnrtSetDevice", "cnrtQueueCreate", "cnnlCreate"],
    )
    with simulator.settings(cnnl_renumber="add"):
        failed |= check_failures(anynpu.enable_device, ["cnrtQueueDestroy"])
    anynpu.enable_device()
    failed |= check_failures(
        lambda: torch.npu.Stream(priority=-1).synchronize(),
        ["cnrtDeviceGetQueuePriorityRange", "cnrtQueueCreateWithPriority"],
    )
    use_device()
    return failed | check_failures(use_device, calls_of(use_device), empty_caches)


def use_group():
    group = dist.new_group()
    try:
        x, both = torch.ones(1 << 16, device="npu"), torch.ones(2 << 16, device="npu")
        peer = 1 - dist.get_rank()
        dist.broadcast(x, 0, group)
        dist.reduce(x, 0, group=group)
        dist.all_gather_single(both, x, group)
        dist.reduce_scatter_single(x, both, group=group)
        swap = [
            dist.P2POp(dist.isend, x, peer, group),
            dist.P2POp(dist.irecv, both[: len(x)], peer, group),
        ]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        torch.npu.synchronize()
    finally:
        dist.destroy_process_group(group)


def _fail_group_calls(rank, size):
    for _ in range(64):  # the pool of streams would look like a leak while it fills
        torch.npu.Stream(priority=-1).synchronize()
    use_group()
    calls = {call for call in calls_of(use_group) if "cncl" in call}
    calls = sorted({"cnclGetCliqueId", "cnrtMemcpy", *calls})

    def settle():
        empty_caches()
        dist.all_reduce(torch.ones(1))

    failed = check_failures(use_group, calls, settle)
    with simulator.injected("cnclBroadcast", 1, times=-1):
        return failed | check_failures(use_group, ["cnclAbortComm"], settle)


def test_an_error_in_any_call_reaches_python_and_leaks_nothing():
    failed = run_ranks(_fail_group_calls, 2, env=env(), device=True)[0]
    for variables in (env(3, chip="MLU370"), env(4)):
        failed |= run_alone(_fail_local_calls, env=variables)
    rows = re.findall(
        r"\), *\\?\s*(cn[\w, ]+)\)", (ROOT / "plugins/cambricon/sdk/declarations.h").read_text()
    )
    assert len(rows) > 60
    assert {row for row in rows if not failed & set(row.split(", "))} == CANNOT_FAIL
