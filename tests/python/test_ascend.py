"""The ascend plugin on the simulated CANN: starting, sharing ACL, and each chip's routes."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist

import simulator
from cann import Cann, cann_env, library_folder
from ranks import BUILD, run_alone, run_ranks

CODE = 424242


def config_env(folder, **options):
    options = {"sdk_path": library_folder(9).parent, **options}
    config = {"plugin": "ascend", "plugins": {"ascend": {"options": options}}}
    (folder / "config.yaml").write_text(json.dumps(config, default=str))
    return {"ANYNPU_CONFIG": folder / "config.yaml"}


def _start(rank, size):
    import anynpu

    try:
        return anynpu.plugin().description
    except (RuntimeError, ValueError) as error:
        return f"error: {error}"


def route(name, call):
    """The one route that the call's ops of that name took."""
    import anynpu

    anynpu.reset_stats()
    call()
    (taken,) = (route for route, count in anynpu.stats()[name].items() if count)
    return taken


def small_integers(*shape, seed):
    """Their products and sums are exact in every float type."""
    values = torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed))
    return values.double()


# ---- Starting ----


@pytest.mark.parametrize(
    ("version", "parts"),
    [(8, ["CANN: 8.1", "libascendcl.so", "libopapi.so", "op by op"]),
     (9, ["CANN: 9.1", "libacl_rt.so", "libopapi_nn.so", "libanynpu_ge.so"])],
)  # fmt: skip
def test_layouts(version, parts):
    description = run_alone(_start, env=cann_env(version=version))
    for part in [*parts, "Ascend910B3 (A2)", "started by: anynpu"]:
        assert part in description


def test_the_sdk_is_found_through_the_environment():
    env = {"ANYNPU_PLUGIN": "ascend", "ASCEND_HOME_PATH": library_folder(8).parent}
    assert "cann8" in run_alone(_start, env=env)


def test_a_missing_library_is_named_with_the_places_and_the_setting(tmp_path):
    env = config_env(tmp_path, sdk_path=tmp_path)
    message = run_alone(_start, env=env)
    for part in ["error", f"{tmp_path}/lib64/libascendcl.so", "plugins.ascend.options.sdk_path"]:
        assert part in message

    shutil.copytree(library_folder(8), tmp_path / "lib64", ignore=lambda *_: ["libhccl.so"])
    assert "could not load libhccl.so" in run_alone(_start, env=env)


def test_what_cannot_work_is_refused(tmp_path):
    assert "the chip is Ascend310P3" in run_alone(_start, env=cann_env("Ascend310P3"))
    assert "no device" in run_alone(_start, env={**cann_env(), "ANYNPU_SIM_DEVICES": 0})
    assert "no file" in run_alone(_start, env=config_env(tmp_path, acl_json="typo.json"))


def _live_after_start(rank, size):
    _start(rank, size)
    return simulator.live()


def test_acl_json_reaches_acl(tmp_path):
    (tmp_path / "acl.json").write_text("{}")
    live = run_alone(_live_after_start, env=config_env(tmp_path, acl_json="acl.json"))
    assert live[f"settings from {tmp_path}/acl.json"] == 1


def _graph_route():
    from anynpu import _C

    graph = _C.Graph()
    x, w = graph.input(), graph.input()
    graph.output(graph.eltwise([graph.matmul(x, w), x], "sum", [3.0, -2.0]))
    inputs = [torch.full((1, 1), 1 + 2**-20, device="npu"), torch.ones(1, 1, device="npu")]
    results = []
    taken = route("graph", lambda: results.extend(graph.run(inputs)))
    assert results[0].item() == 1 + 2**-20  # float32 is not lowered
    return taken


def is_on(getter):
    """Reads the deterministic switch of the process, or of the current context."""
    value = np.full(1, -1, np.int64)
    assert getattr(Cann(), getter)(0, value) == 0
    return value[0] == 1


def _settings_made(rank, size, beside_owner):
    import anynpu

    if beside_owner:
        assert Cann().aclInit(None) == 0
        assert Cann().aclrtSetDevice(0) == 0
    anynpu.enable_device()
    for device in [1, 0] * 10:
        torch.ones(1, device=f"npu:{device}")
    assert _graph_route() == ("composed" if beside_owner else "native")
    dist.init_process_group("anynpu", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device="npu"))
    dist.destroy_process_group()

    calls = simulator.calls()
    assert calls["aclrtSetDevice"] == 2 + beside_owner  # one reference for each device
    assert not any("Finalize" in name or "Reset" in name for name in calls)
    switches = {name for name in ("aclrtGetSysParamOpt", "aclrtCtxGetSysParamOpt") if is_on(name)}
    return switches | {"HcclSetConfig", "aclrtSetStreamFailureMode"} & set(calls)


def test_settings_of_the_whole_process_belong_to_whoever_started_acl(tmp_path):
    assert len(run_alone(_settings_made, False, env=cann_env())) == 4
    assert run_alone(_settings_made, True, env=cann_env()) == set()
    env = config_env(tmp_path, deterministic=False, ge_library=BUILD / "sim" / "libanynpu_ge.so")
    assert run_alone(_settings_made, False, env=env) == {"aclrtSetStreamFailureMode"}


def _dump(rank, size, folder):
    import anynpu

    x = torch.ones(2, 2, device="npu")
    with anynpu.dump(folder):
        x @ x
    x * x
    assert simulator.live().get("argument dump", 0) == 0


@pytest.mark.parametrize("version", [8, 9])
def test_the_sdk_dumps_arguments_beside_ours(version, tmp_path):
    run_alone(_dump, tmp_path, env=cann_env(version=version), device=True)
    ops = {json.loads(path.read_text())["op_type"] for path in tmp_path.glob("*/ascend/*.json")}
    assert ops == {"Matmul"}


# ---- Routes ----


def fused_route(name, dtype=torch.float16, k=256, group=None, **options):
    import anynpu

    rank, size = dist.get_rank(), dist.get_world_size()
    ks = k if isinstance(k, list) else [k] * size
    xs = [small_integers(2 * size, ks[r], seed=r) for r in range(size)]
    ws = [small_integers(3, ks[r], seed=10 + r).T for r in range(size)]
    bias = torch.tensor([10.0, -20.0, 30.0]).double()
    if name == "all_gather_matmul":
        expected = torch.cat(xs) @ ws[rank]
    else:
        expected = sum(x @ w for x, w in zip(xs, ws, strict=True)) / (size if options else 1)
        expected = expected if name == "matmul_all_reduce" else expected.chunk(size)[rank]

    def call():
        inputs = (tensor.to(dtype).to("npu") for tensor in (xs[rank], ws[rank], bias))
        result = getattr(anynpu, name)(*inputs, group=group, **options)
        y = result[0] if name == "all_gather_matmul" else result
        assert torch.equal(y.cpu().double(), expected + bias)

    return route(name, call)


def all_reduce_route(dtype, op=dist.ReduceOp.SUM):
    x = torch.tensor([dist.get_rank() + 2], dtype=dtype).to("npu")
    taken = route("all_reduce", lambda: dist.all_reduce(x, op))
    assert x.item() == {dist.ReduceOp.SUM: 5, dist.ReduceOp.PRODUCT: 6, dist.ReduceOp.MAX: 3}[op]
    return taken


def matmul_route(dtype):
    x = small_integers(4, 4, seed=0)
    on_device = x.to(dtype).to("npu")
    results = []
    taken = route("aten::mm", lambda: results.append(on_device @ on_device))
    assert torch.equal(results[0].cpu().double(), x @ x)
    return taken


def mx_routes(format, k):
    """Three blocks in a row need the padding that aclnn's scale layout has."""
    torch.manual_seed(k)
    x = torch.randn(5, k) * 2.0 ** torch.randint(-3, 4, (5, k // 32)).repeat_interleave(32, 1)
    expected = torch.ops.npu.mx_quantize(x, format)
    results = []
    quantize = route(
        "mx_quantize", lambda: results.extend(torch.ops.npu.mx_quantize(x.to("npu"), format))
    )
    for result, reference in zip(results, expected, strict=True):
        assert torch.equal(result.cpu().view(torch.uint8), reference.view(torch.uint8))
    a = torch.ops.npu.mx_dequantize(*expected, torch.float32).double()
    bias = torch.arange(5.0)

    def multiply():
        y = torch.ops.npu.mx_matmul(*results, *results, bias.to("npu"), torch.float32)
        torch.testing.assert_close(y.cpu(), (a @ a.T + bias).float(), atol=1e-2, rtol=1e-5)

    return {quantize, route("mx_matmul", multiply)}


def _native(rank, size):
    ranks = list(range(size))
    (mx,) = mx_routes("mxfp4", 96) | mx_routes("mxfp8", 96) | mx_routes("mxfp4", 128)
    routes = {
        "float32 sum": all_reduce_route(torch.float32),
        "int64 product": all_reduce_route(torch.int64, dist.ReduceOp.PRODUCT),
        "bfloat16 sum": all_reduce_route(torch.bfloat16),
        "bfloat16 product": all_reduce_route(torch.bfloat16, dist.ReduceOp.PRODUCT),
        "float64 sum": all_reduce_route(torch.float64),
        "uint8 sum": all_reduce_route(torch.uint8),
        "float32 max": all_reduce_route(torch.float32, dist.ReduceOp.MAX),
        "float16 matmul": matmul_route(torch.float16),
        "float32 matmul": matmul_route(torch.float32),
        "mx": mx,
        "all-reduce": fused_route("matmul_all_reduce", k=7),
        "all-reduce, bfloat16": fused_route("matmul_all_reduce", torch.bfloat16),
        "all-reduce, float32": fused_route("matmul_all_reduce", torch.float32),
        "all-reduce, avg": fused_route("matmul_all_reduce", reduce_op="avg"),
        "all-reduce, unequal k": fused_route("matmul_all_reduce", k=[256, 512]),
        "scatter": fused_route("matmul_reduce_scatter"),
        "scatter, k = 255": fused_route("matmul_reduce_scatter", k=255),
        "gather": fused_route("all_gather_matmul"),
        "gather, k = 255": fused_route("all_gather_matmul", k=255),
        "gather, k = 65535": fused_route("all_gather_matmul", k=65535),
        "gather, second group": fused_route("all_gather_matmul", group=dist.new_group(ranks)),
    }
    return {name for name, taken in routes.items() if taken == "native"}


ON_910 = {"float32 sum", "int64 product", "float16 matmul"}
SINCE_A2 = ON_910 | {"bfloat16 sum", "float32 matmul", "scatter", "gather"}
ALL_REDUCE = {"all-reduce", "all-reduce, bfloat16"}
ON_950 = SINCE_A2 | ALL_REDUCE | {"gather, second group", "float64 sum"}


@pytest.mark.parametrize(
    ("chip", "version", "expected"),
    [
        ("910", 8, ON_910),
        ("A2", 8, SINCE_A2 | ALL_REDUCE),
        ("A3", 9, SINCE_A2 | {"gather, second group"}),
        ("950", 9, ON_950 | {"mx"}),
        ("950", 8, ON_950),
    ],
)
def test_native_routes(chip, version, expected):
    assert run_ranks(_native, 2, env=cann_env(chip, version), device=True) == [expected] * 2


def _extreme_values(rank, size):
    import anynpu

    def ones(value):
        return torch.full((1, 1), value, dtype=torch.float16, device="npu")

    for alpha, x in ((1e5, 0.5), (2**-24, 4096)):
        result = ones(0).addmm(ones(x), ones(x), alpha=alpha, beta=0).item()
        assert result == torch.tensor(alpha * x * x).half().item()

    weight = ones(256 if rank == 0 else -255)
    y = anynpu.matmul_all_reduce(ones(512), weight, reduce_op="avg")
    assert y.item() == 512 * (256 - 255) / 2

    for dtype in (torch.float32, torch.complex128):
        assert not torch.zeros(1000, dtype=dtype, device="npu").cpu().any()
    assert "aclrtMemsetAsync" not in simulator.calls()


def test_float16_is_rounded_once_and_zeros_are_made_on_the_card():
    run_ranks(_extreme_values, 2, env=cann_env(), device=True)


def _fused_all_reduce(rank, size):
    return fused_route("matmul_all_reduce")


def test_fused_ops_need_a_power_of_two_ranks_and_every_ranks_consent(tmp_path):
    assert run_ranks(_fused_all_reduce, 3, env=cann_env(), device=True) == ["composed"] * 3
    envs = [cann_env(), config_env(tmp_path, fused_ops=False)]
    assert run_ranks(_fused_all_reduce, 2, env=envs, device=True) == ["composed"] * 2


def _overlapping_groups(rank, size):
    import anynpu

    groups = [dist.new_group([0, 1]), dist.new_group([1, 2])]
    x = torch.ones(1, 1, dtype=torch.float16, device="npu")

    def on(index):
        def call():
            assert anynpu.matmul_all_reduce(x, x, group=groups[index]).item() == 2

        return route("matmul_all_reduce", call) if rank - index in (0, 1) else None

    routes = [on(0), on(1)]
    if rank < 2:
        dist.destroy_process_group(groups[0])
    return [*routes, on(1)]


def test_an_a2_lends_its_fused_ops_to_one_group_at_a_time():
    assert run_ranks(_overlapping_groups, 3, env=cann_env(), device=True) == [
        ["native", None, None],
        ["native", "composed", "native"],
        [None, "composed", "native"],
    ]


def _mixed_chips(rank, size):
    x = torch.tensor([rank + 1.0], device="npu")
    dist.all_reduce(x)
    return x.item()


def test_chips_of_two_generations_work_together():
    envs = [cann_env("A2"), cann_env("950"), cann_env("A2", 8)]
    assert run_ranks(_mixed_chips, 3, env=envs, device=True) == [6] * 3


# ---- Errors ----


def fails_with_code(name, action):
    returns_null = name.startswith("aclCreate") or name == "aclrtGetSocName"
    outcome = "returned null" if returns_null else f"failed with code {CODE}"
    pattern = f"{name} {outcome}.*{name}: injected failure"
    with simulator.injected(name, CODE), pytest.raises(RuntimeError, match=pattern):
        action()


def _first_calls(rank, size):
    import anynpu

    for name in ["aclInit", "aclrtGetDeviceCount", "aclrtGetSocName"]:
        fails_with_code(name, anynpu.plugin)
    assert "started by: anynpu" in anynpu.plugin().description
    anynpu.enable_device()
    for device, name in enumerate(["aclrtSetDevice", "aclrtCtxSetSysParamOpt"], 1):
        fails_with_code(name, lambda device=device: torch.ones(1, device=f"npu:{device}"))
        assert torch.ones(1, device=f"npu:{device}").item() == 1
    torch.npu.set_device(0)
    fails_with_code("aclrtMalloc", lambda: torch.empty(1 << 26, device="npu"))
    fails_with_code("aclrtMallocHost", lambda: torch.empty(1 << 20, pin_memory=True))
    fails_with_code("aclrtGetMemInfo", torch.npu.mem_get_info)
    fails_with_code("aclrtSynchronizeDeviceWithTimeout", torch.npu.synchronize)
    for name in ["GEInitialize", "AddGraphWithCopy", "RunGraphWithStreamAsync"]:
        fails_with_code(name, _graph_route)
    assert _graph_route() == "native"

    with simulator.settings(memory_mib=64), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 28, device="npu")


def test_a_failed_start_can_be_tried_again():
    run_alone(_first_calls, env=cann_env())


def _start_with_failing_kernels(rank, size):
    import anynpu

    fails_with_code("aclnnMatmul", anynpu.enable_device)
    with simulator.injected("aclnnMinimum", CODE, times=-1):
        anynpu.enable_device()
    x = torch.tensor([1.0, 2.0], device="npu")
    anynpu.reset_stats()
    assert [x.minimum(-x).tolist(), x.maximum(-x).tolist()] == [[-1, -2], [1, 2]]
    assert anynpu.stats()["aten::minimum"]["host"] == anynpu.stats()["aten::maximum"]["native"] == 1


def test_known_answers_refuse_the_card_or_leave_one_kernel_out():
    run_alone(_start_with_failing_kernels, env=cann_env())


def _failed_dumps(rank, size, folder):
    import anynpu

    with open(folder / "stderr", "w") as file:
        os.dup2(file.fileno(), 2)
    for name in ["aclopStartDumpArgs", "aclopStopDumpArgs"]:
        with simulator.injected(name, CODE), anynpu.dump(folder / name):
            assert torch.ones(1, device="npu").item() == 1
        assert f"{name} failed with code {CODE}" in (folder / "stderr").read_text()


def test_a_failure_of_the_sdks_dump_is_a_warning(tmp_path):
    run_alone(_failed_dumps, tmp_path, env=cann_env(), device=True)


def _each_call(rank, size):
    import anynpu

    x = torch.ones(256, 256, dtype=torch.float16, device="npu")
    pair = torch.cat([x, x])
    ops = torch.ops.npu
    actions = [
        lambda group: (x + x, x * x, x.maximum(x), x @ x, x.addmm(x, x), x.T.float()),
        lambda group: ops.mx_matmul(*ops.mx_quantize(x[:2]), *ops.mx_quantize(x[:2])),
        lambda group: dist.all_reduce(x.clone(), group=group),
        lambda group: dist.reduce(x.clone(), 0, group=group),
        lambda group: dist.broadcast(x, 0, group=group),
        lambda group: dist.all_gather_into_tensor(pair, x, group=group),
        lambda group: dist.reduce_scatter_tensor(x.clone(), pair, group=group),
        lambda group: dist.all_to_all_single(x.clone(), x, group=group),
        lambda group: (dist.send, dist.recv)[rank](pair, 1 - rank, group=group),
        lambda group: anynpu.matmul_all_reduce(x[:2], x, group=group),
        lambda group: anynpu.matmul_reduce_scatter(x[:2], x, group=group),
        lambda group: anynpu.all_gather_matmul(x[:2], x, group=group),
    ]

    def in_new_group(action):
        dist.all_reduce(torch.ones(1))  # neither rank runs ahead of the other's injection
        group = dist.new_group([0, 1])
        try:
            x.fill_(1), pair.fill_(1)  # an earlier failure may have taken them
            action(group)
            x[0, 0].item()
        finally:
            dist.destroy_process_group(group)

    # The C++ tests have the calls that are made in the background or while releasing.
    prefixes = ("aclnn", "aclCreate", "Hccl")
    tried = {"HcclCommDestroy", "HcclGetCommAsyncError"}
    for action in actions:
        before = simulator.calls()
        in_new_group(action)
        live = simulator.live()
        names = {name for name, count in simulator.calls().items() if count > before.get(name, 0)}
        agreed = [{name for name in names if name.startswith(prefixes)}]
        dist.broadcast_object_list(agreed, device="cpu")
        for name in sorted(agreed[0] - tried):
            fails_with_code(name, lambda action=action: in_new_group(action))
            for kind in ["aclTensor", "aclScalar", "aclIntArray", "aclOpExecutor", "communicator"]:
                assert simulator.live().get(kind, 0) == live.get(kind, 0), (name, kind)
        tried |= agreed[0]
    return tried


def test_errors_reach_python_with_the_code_and_text():
    tried = run_ranks(_each_call, 2, env=cann_env("950"), device=True)[0]
    assert {"aclnnQuantMatmulV5", "aclnnMatmulAllReduce", "HcclBatchSendRecv"} <= tried
