"""The simulated CANN must punish the mistakes that hardware would."""

import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import simulator
from cann import Cann, library_folder
from ranks import launch, run_alone

UPLOAD, DOWNLOAD, ON_DEVICE = 1, 2, 3
FLOAT, HALF, BFLOAT, FP4, E8M0 = 0, 1, 27, 40, 37
HCCL_INT16, HCCL_INT32, HCCL_INT64, HCCL_UINT8, HCCL_DOUBLE, HCCL_BFLOAT = 1, 2, 5, 7, 10, 11
SUM, PRODUCT = 0, 1
INVALID = 161002


class Session(Cann):
    def __init__(self):
        super().__init__()
        assert self.aclInit(None) == 0
        self.streams = {}
        self.use(0)

    def use(self, device):
        assert self.aclrtSetDevice(device) == 0
        if device not in self.streams:
            self.streams[device] = self.make("aclrtCreateStream")
        self.stream = self.streams[device]

    def upload(self, array):
        data = self.make("aclrtMalloc", array.nbytes, 0)
        assert self.aclrtMemcpy(data, array.nbytes, array, array.nbytes, UPLOAD) == 0
        return data

    def peek(self, data, dtype=np.uint8):
        value = np.zeros(1, dtype)
        assert self.aclrtMemcpy(value, value.nbytes, data, value.nbytes, DOWNLOAD) == 0
        return value[0]

    def wait(self, ms=-1):
        return self.aclrtSynchronizeStreamWithTimeout(self.stream, ms)

    def tensor(self, dtype, *shape, data=None, strides=None):
        dims = np.array(shape)
        count = np.array([1 << 20])
        steps = np.array(strides or [int(np.prod(shape[d + 1 :])) for d in range(len(shape))])
        data = data or self.make("aclrtMalloc", 4 * int(dims.prod()), 0)
        return self.aclCreateTensor(dims, len(shape), dtype, steps, 0, 2, count, 1, data)

    def plan(self, op, *args):
        out = np.zeros(2, np.int64)
        code = getattr(self, f"aclnn{op}GetWorkspaceSize")(*args, out[:1], out[1:])
        self.needed, self.executor = map(int, out)
        return code

    def run(self, op, *args):
        assert self.plan(op, *args) == 0
        self.workspace = self.make("aclrtMalloc", self.needed, 0)
        launch = getattr(self, f"aclnn{op}")
        assert launch(self.workspace, self.needed, self.executor, self.stream) == 0

    def comms(self, size):
        handles = np.zeros(size, np.int64)
        assert self.HcclCommInitAll(size, np.arange(size, dtype=np.int32), handles) == 0
        return handles.tolist()

    def name(self, comm):
        text = ctypes.create_string_buffer(128)
        assert self.HcclGetCommName(comm, text) == 0
        return text.value


def _play(rank, size, body):
    with simulator.settings(on_violation="count", lag_ms=600_000):
        body(Session())
    assert simulator.violations() == []


def play(body, chip="A2"):
    run_alone(_play, body, env={"ANYNPU_SIM_CHIP": chip})


def flagged(text):
    return any(text in violation for violation in simulator.violations())


def contexts_and_owners(cann):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(cann.aclrtMalloc, np.zeros(1), 64, 0).result() == 107002
    data = cann.make("aclrtMalloc", 64, 0)
    event = cann.make("aclrtCreateEventExWithFlag", 1)
    cann.make("aclrtCreateContext", 0)
    assert cann.aclrtMemcpyAsync(data, 8, data + 8, 8, ON_DEVICE, cann.stream) == 107003
    assert cann.aclrtRecordEvent(event, cann.stream) == 107003
    assert cann.aclrtStreamWaitEvent(cann.stream, event) == 107003

    assert cann.aclrtSetDevice(8) == 107001
    assert cann.aclrtSetDevice(0) == 0
    cann.aclrtResetDeviceForce(0)
    assert flagged("its other users")
    assert cann.aclInit(None) == 100002
    cann.aclFinalize()
    assert flagged("its other users")
    assert cann.aclrtSetDevice(0) == 100001


def memory_and_streams(cann):
    data = cann.make("aclrtMalloc", 64, 0)
    host = np.zeros(128, np.uint8)
    assert np.isnan(cann.peek(data, np.float32))
    assert cann.aclrtMalloc(host, 0, 0) == 107000
    assert cann.aclrtFree(None) == 100000
    assert cann.aclrtMemcpy(data, 8, host, 16, UPLOAD) == 107000  # over destMax
    assert cann.aclrtMemcpy(data, 128, host, 128, UPLOAD) == 107000  # out of bounds
    assert cann.aclrtMemcpy(data, 8, host, 8, DOWNLOAD) == 107000
    assert cann.aclrtMemcpyAsync(host, 8, host[8:], 8, 0, cann.stream) == 207000
    assert cann.wait(0) == 107000

    assert cann.aclrtMemsetAsync(data, 64, 5, 64, cann.stream) == 0
    assert cann.peek(data) == 255  # a plain copy waits for no stream
    assert cann.wait() == 0
    assert cann.peek(data) == 5
    assert cann.aclrtMemsetAsync(data, 64, 6, 64, cann.stream) == 0
    cann.aclrtFree(data)
    assert simulator.violations()

    event = cann.make("aclrtCreateEventExWithFlag", 2)
    assert cann.aclrtRecordEvent(event, cann.stream) == 0
    assert cann.aclrtStreamWaitEvent(cann.stream, event) == 107000
    assert cann.wait() == 0
    assert cann.aclrtEventElapsedTime(host, event, event) == 107000


def descriptors_and_executors(cann):
    x = cann.tensor(FLOAT, 4)
    assert cann.tensor(FLOAT, 4, data=cann.make("aclrtMalloc", 64, 0) + 4) is None
    assert cann.plan("Add", x, x, None, x) == 161001
    assert cann.plan("Mul", x, x, x) == 0
    workspace = cann.make("aclrtMalloc", cann.needed, 0)
    assert cann.aclnnMul(workspace, cann.needed - 1, cann.executor, cann.stream) == INVALID

    cann.run("Mul", x, x, x)
    assert cann.aclnnMul(workspace, cann.needed, cann.executor, cann.stream) == INVALID
    assert flagged("not a live aclOpExecutor")
    cann.aclrtFree(cann.workspace)
    assert simulator.violations()
    assert simulator.live()["aclTensor"] == 1
    assert cann.aclDestroyTensor(x) == 0
    cann.aclDestroyTensor(x)
    assert flagged("not a live aclTensor")


def float32_is_lowered_unless_kept(cann):
    value = np.float32([1 + 2**-20])
    x = cann.tensor(FLOAT, 1, 1, data=cann.upload(value))
    one = cann.tensor(FLOAT, 1, 1, data=cann.upload(np.float32([1])))
    out = cann.upload(value)
    for cube in range(4):
        cann.run("Matmul", x, one, cann.tensor(FLOAT, 1, 1, data=out), cube)
        assert cann.wait() == 0
        assert cann.peek(out, np.float32) == (value[0] if cube == 0 else 1)


def a_float16_factor_is_rounded(cann):
    out = cann.upload(np.float16([0.5]))
    x = cann.tensor(HALF, 1, data=out)
    cann.run("Muls", x, cann.aclCreateScalar(np.float32([1e5]), FLOAT), x)
    assert cann.wait() == 0
    assert cann.peek(out, np.float16) == np.inf


def bias_counts_on_every_rank(cann):
    comms = cann.comms(2)
    for rank in range(2):
        cann.use(rank)
        x = cann.tensor(HALF, 1, 1, data=cann.upload(np.float16([1])))
        bias = cann.tensor(HALF, 1, data=cann.upload(np.float16([10])))
        out = cann.upload(np.float16([0]))
        y = cann.tensor(HALF, 1, 1, data=out)
        cann.run("MatmulAllReduce", x, x, bias, cann.name(comms[rank]), b"sum", 0, 1, y)
        assert cann.aclrtStreamQuery(cann.stream, np.zeros(1)) == 0  # lets the stream start
    assert cann.wait() == 0
    assert cann.peek(out, np.float16) == 22

    second = cann.name(cann.comms(2)[1])
    assert cann.plan("MatmulAllReduce", x, x, None, second, b"sum", 0, 1, y) == INVALID


def ranks_must_agree(cann):
    def outcome(*calls):
        comms = cann.comms(2)
        for rank, call in enumerate(calls):
            cann.use(rank)
            assert call(cann.make("aclrtMalloc", 64, 0), comms[rank], cann.stream) == 0
            code = cann.aclrtStreamQuery(cann.stream, np.zeros(1))  # a fault shows only once
        code = code or cann.wait(-1 if len(calls) == 2 else 20)
        for rank, comm in enumerate(comms):
            assert cann.HcclCommDestroy(comm) == 0
            cann.use(rank)
            cann.wait()
        return code

    def all_reduce(count=1, dtype=HCCL_INT32, op=SUM):
        return lambda data, *on: cann.HcclAllReduce(data, data, count, dtype, op, *on)

    def broadcast(root):
        return lambda data, *on: cann.HcclBroadcast(data, 1, HCCL_INT32, root, *on)

    assert outcome(all_reduce(), all_reduce()) == 0
    for other in (all_reduce(2), all_reduce(dtype=HCCL_INT64), all_reduce(op=2), broadcast(0)):
        assert outcome(all_reduce(), other) != 0
    assert outcome(broadcast(0), broadcast(1)) != 0
    assert outcome(lambda data, *on: cann.HcclSend(data, 1, HCCL_INT32, 1, *on)) == 507046

    cann.use(0)
    on = (cann.comms(2)[0], cann.stream)
    data = cann.make("aclrtMalloc", 64, 0)
    ones, offsets = np.ones(2, np.uint64), np.arange(2, dtype=np.uint64)
    side = (ones, offsets, HCCL_INT32)
    assert cann.HcclSend(data, 1, HCCL_INT32, 0, *on) == 5
    assert cann.HcclAlltoAllV(data, *side, data, *side, *on) == 1
    assert cann.HcclAllGatherV(data + 4, 1, data, *side, *on) == 1
    assert cann.HcclAllReduce(data, data + 4, 4, HCCL_INT32, SUM, *on) == 1


@pytest.mark.parametrize(
    "body",
    [
        contexts_and_owners,
        memory_and_streams,
        descriptors_and_executors,
        float32_is_lowered_unless_kept,
        a_float16_factor_is_rounded,
        bias_counts_on_every_rank,
        ranks_must_agree,
    ],
)
def test_rule(body):
    play(body)


def _accepted(rank, size):
    cann = Session()
    pair, trio = cann.comms(2)[0], cann.comms(3)[0]
    data = cann.make("aclrtMalloc", 64, 0)
    ones, offsets = np.ones(2, np.uint64), np.arange(2, dtype=np.uint64)
    square = [cann.tensor(dtype, 2, 2) for dtype in (FLOAT, BFLOAT)]

    def reduces(dtype, op=SUM):
        return cann.HcclAllReduce(data, data, 1, dtype, op, pair, cann.stream)

    def fused(op="ReduceScatter", k=256, dtype=HALF, comm=pair, bias=None, mode=1, strides=None):
        rows = 6 if op == "AllReduce" else 3 if comm == pair else 2
        x, w = cann.tensor(dtype, 6, k, strides=strides), cann.tensor(dtype, k, 2)
        y = cann.tensor(dtype, rows, 2)
        return cann.plan(f"Matmul{op}", x, w, bias, cann.name(comm), b"sum", 0, mode, y)

    def mx(scale_shape=(2, 1, 2), group=4295032864):
        a, scale = cann.tensor(FP4, 2, 64), cann.tensor(E8M0, *scale_shape)
        return cann.plan("QuantMatmulV5", a, a, scale, scale, *[None] * 5, 0, 1, group, square[0])

    codes = {
        "uint8 sum": reduces(HCCL_UINT8),
        "int16 sum": reduces(HCCL_INT16),
        "bfloat16 product": reduces(HCCL_BFLOAT, PRODUCT),
        "float64 sum": reduces(HCCL_DOUBLE),
        "uneven int64": cann.HcclReduceScatterV(
            data, ones, offsets, data + 32, 1, HCCL_INT64, SUM, pair, cann.stream
        ),
        "float32 matmul": cann.plan("Matmul", *[square[0]] * 3, 0),
        "bfloat16 product of tensors": cann.plan("Mul", *[square[1]] * 3),
        "fused": fused(),
        "fused all-reduce": fused("AllReduce"),
        "fused with bias": fused(bias=cann.tensor(HALF, 2)),
        "fused with k = 255": fused(k=255),
        "fused with k = 65535": fused(k=65535),
        "fused in float32": fused(dtype=FLOAT),
        "fused on 3 ranks": fused(comm=trio),
        "fused with stream mode 0": fused(mode=0),
        "fused with x transposed": fused(strides=(1, 6)),
        "mx": mx(),
        "mx with flat scales": mx(scale_shape=(2, 2)),
        "mx with other groups": mx(group=64),
    }
    return {name for name, code in codes.items() if code == 0}


SINCE_A2 = {"int16 sum", "float32 matmul", "bfloat16 product of tensors", "fused"}


@pytest.mark.parametrize(
    ("chip", "expected"),
    [
        ("910", set()),
        ("A2", SINCE_A2 | {"fused all-reduce"}),
        ("A3", SINCE_A2 | {"uneven int64"}),
        (
            "950",
            SINCE_A2 | {"uneven int64", "float64 sum", "fused all-reduce", "fused with bias", "mx"},
        ),
    ],
)
def test_limits_of_each_chip(chip, expected):
    assert run_alone(_accepted, env={"ANYNPU_SIM_CHIP": chip}) == expected


def _touch_device_memory(rank, size):
    ctypes.string_at(Session().make("aclrtMalloc", 64, 0), 1)


def test_the_host_cannot_touch_device_memory():
    assert launch(_touch_device_memory, 1, backend=None)[0].exit_code == -signal.SIGSEGV


def _exports(rank, size, version, names):
    return {name for name in names if hasattr(Cann(version), name)}


def test_the_old_layout_lacks_what_came_later():
    newer = {"aclFinalizeReference", "aclsysGetVersionStr", "aclnnQuantMatmulV5"}
    assert run_alone(_exports, 8, newer | {"aclInit"}) == {"aclInit"}
    assert run_alone(_exports, 9, newer) == newer
    assert not {"libascendcl.so", "libopapi.so"} & {p.name for p in library_folder(9).iterdir()}
