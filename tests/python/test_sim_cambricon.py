"""The Cambricon simulator, and the engine under it, refuse what they are meant to refuse."""

import ctypes
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

import simulator
from ranks import BUILD, launch, run_alone

TO_DEVICE, ON_DEVICE, TO_HOST, ON_HOST = range(4)
INVALID, STALE, NO_MEMORY, WRONG_DEVICE, WRONG_DIRECTION = 100006, 100014, 100100, 632006, 632013
FLOAT, INT16, INT32, INT64, SUM, MAX = 0x12, 0x21, 0x22, 0x23, 0, 2
BAD_PARAMETER = 3
# Nothing runs until somebody waits for it.
HELD_BACK = {"ANYNPU_SIM_LAG_MS": 600_000}


class Neuware:
    """The three libraries' functions, and shorthands."""

    def __init__(self, toolkit=4):
        self.folder = BUILD / "sim" / f"neuware{toolkit}" / "lib64"
        for dependency in ("cndev", "cndrv", "cnrt"):
            ctypes.CDLL(str(self.folder / f"lib{dependency}.so"))

    def __getattr__(self, name):
        return getattr(ctypes.CDLL(str(self.folder / f"lib{name[:4]}.so")), name)

    def new(self, function, *args):
        handle = c_void_p()
        assert getattr(self, function)(byref(handle), *args) == 0
        return handle

    def upload(self, values):
        array = np.array(values, np.float32)
        data = self.new("cnrtMalloc", c_size_t(array.nbytes))
        assert self.cnrtMemcpy(data, array.ctypes, c_size_t(array.nbytes), TO_DEVICE) == 0
        return data

    def download(self, data, count):
        array = np.zeros(count, np.float32)
        assert self.cnrtMemcpy(array.ctypes, data, c_size_t(array.nbytes), TO_HOST) == 0
        return array.tolist()

    def join(self, ranks, size, clique=None):
        comms = (c_void_p * len(ranks))()
        listed = (c_int * len(ranks))(*ranks)
        code = self.cnclInitComms(comms, len(ranks), listed, listed, size, clique)
        return code or [c_void_p(comm) for comm in comms]


def past(data, offset):
    return c_void_p(data.value + offset)


def check_memory(sdk):
    data, host = sdk.new("cnrtMalloc", c_size_t(16)), sdk.new("cnrtHostMalloc", c_size_t(16))
    assert np.isnan(sdk.download(data, 4)).all()
    assert sdk.cnrtMalloc(byref(c_void_p()), c_size_t(0)) == INVALID
    assert sdk.cnrtMalloc(byref(c_void_p()), c_size_t(1 << 40)) == NO_MEMORY
    assert sdk.cnrtMemcpy(past(data, 4), host, c_size_t(16), TO_DEVICE) == INVALID
    assert sdk.cnrtMemcpy(data, host, c_size_t(0), TO_DEVICE) == INVALID
    for direction in (ON_DEVICE, TO_HOST, ON_HOST, 6):
        assert sdk.cnrtMemcpy(data, host, c_size_t(16), direction) == WRONG_DIRECTION
    assert sdk.cnrtMemcpyAsync(host, host, c_size_t(4), None, ON_HOST) == WRONG_DIRECTION
    assert [sdk.cnrtFree(host), sdk.cnrtFreeHost(data), sdk.cnrtFree(past(data, 4))] == [
        INVALID
    ] * 3
    assert [sdk.cnrtFree(data), sdk.cnrtFree(data), sdk.cnrtFree(None)] == [0, INVALID, 0]
    assert [sdk.cnrtGetLastError(), sdk.cnrtGetLastError()] == [INVALID, 0]


def check_devices(sdk):
    data, queue = sdk.upload([1]), sdk.new("cnrtQueueCreate")
    assert [sdk.cnrtSetDevice(8), sdk.cnrtSetDevice(1)] == [100005, 0]
    assert [sdk.cnrtQueueSync(queue), sdk.cnrtFree(data)] == [WRONG_DEVICE] * 2
    assert ThreadPoolExecutor().submit(sdk.cnrtQueueSync, queue).result() == 0
    assert [sdk.cnrtQueueSync(c_void_p(special)) for special in range(4)] == [0, 0, 0, STALE]
    assert sdk.cnrtSetDevice(0) == 0


def check_queues(sdk, not_ready):
    first, second = sdk.new("cnrtQueueCreate"), sdk.new("cnrtQueueCreate")
    source, target = sdk.upload([1]), sdk.upload([2])
    notifier = sdk.new("cnrtNotifierCreate")
    assert sdk.cnrtMemsetAsync(source, 0, c_size_t(4), first) == 0
    assert sdk.cnrtPlaceNotifier(notifier, first) == 0
    assert [sdk.cnrtQueueDestroy(first), sdk.cnrtQueueSync(first)] == [0, STALE]
    for expected in (1, 0):  # without, then with the wait
        assert sdk.cnrtMemcpyAsync(target, source, c_size_t(4), second, ON_DEVICE) == 0
        assert sdk.cnrtQueueSync(second) == 0
        assert sdk.download(target, 1) == [expected]
        assert sdk.cnrtQueueWaitNotifier(notifier, second, 0) == 0
    assert sdk.cnrtQueueQuery(second) == not_ready

    elapsed = byref(c_float())
    unplaced, untimed = sdk.new("cnrtNotifierCreate"), sdk.new("cnrtNotifierCreateWithFlags", 4)
    assert [sdk.cnrtPlaceNotifier(untimed, second), sdk.cnrtQueueSync(second)] == [0, 0]
    assert [sdk.cnrtWaitNotifier(unplaced), sdk.cnrtQueryNotifier(unplaced)] == [0, 0]
    timings = [sdk.cnrtNotifierElapsedTime(notifier, end, elapsed) for end in (unplaced, untimed)]
    assert timings == [INVALID] * 2
    with simulator.settings(notifiers=3):
        assert sdk.cnrtNotifierCreate(byref(c_void_p())) == NO_MEMORY

    with simulator.settings(lag_ms=1):  # work also runs when nobody waits
        assert sdk.cnrtMemsetAsync(target, 0x40, c_size_t(4), sdk.new("cnrtQueueCreate")) == 0
    while sdk.download(target, 1) == [0]:
        time.sleep(0.01)


def check_matmul(sdk, toolkit):
    old, new = "cnnlMatMulDescCreate", "cnnlCreateMatMulDescriptor"
    assert [hasattr(sdk, old), hasattr(sdk, new)] == [toolkit == 3, toolkit == 4]
    assert hasattr(sdk, "cnrtMemcpyAsync_V3") == (toolkit == 4)
    matmul = sdk.new(old if toolkit == 3 else new)
    algorithm = sdk.new("cnnlMatMulAlgoCreate" if toolkit == 3 else "cnnlCreateMatMulAlgo")
    handle, result = sdk.new("cnnlCreate"), sdk.new("cnnlCreateMatMulHeuristicResult")
    scalar, row = sdk.new("cnnlCreateTensorDescriptor"), sdk.new("cnnlCreateTensorDescriptor")
    ones, one = (c_int64 * 2)(1, 1), byref(c_float(1))
    assert sdk.cnnlSetTensorDescriptorEx_v2(scalar, 4, 5, 2, ones, ones) == BAD_PARAMETER
    assert sdk.cnnlSetTensorDescriptorEx_v2(scalar, 4, 2, 2, ones, ones) == 0
    wide, strides = (c_int64 * 2)(1, 2), (c_int64 * 2)(2, 1)
    assert sdk.cnnlSetTensorDescriptorEx_v2(row, 4, 2, 2, wide, strides) == 0
    a, b = sdk.upload([1 + 2**-20, 0]), sdk.upload([1])

    def multiply(left=scalar, missing_bytes=0):
        shapes, size = [left, scalar, scalar, scalar], c_size_t()
        found = byref(c_int())
        sdk.cnnlGetMatMulAlgoHeuristic(handle, matmul, *shapes, None, 1, byref(result), found)
        assert sdk.cnnlGetMatMulHeuristicResult(result, algorithm, byref(size)) == 0
        out = [scalar, sdk.upload([2])]
        workspace = [sdk.new("cnrtMalloc", size), c_size_t(size.value - missing_bytes)]
        operands = [one, left, a, scalar, b, one, *out, *workspace, *out]
        code = sdk.cnnlMatMul_v2(handle, matmul, algorithm, *operands)
        return code or sdk.cnrtQueueSync(None) or sdk.download(out[1], 1)

    def set_attribute(attribute, value, size=4):
        return sdk.cnnlSetMatMulDescAttr(matmul, attribute, byref(c_int64(value)), c_size_t(size))

    assert multiply() == [1]  # TF32, and no beta
    assert [set_attribute(10, 0, size=8), set_attribute(99, 0)] == [BAD_PARAMETER] * 2
    assert [set_attribute(10, 0), multiply()] == [0, [1 + 2**-20]]
    assert [set_attribute(11, 1), multiply()] == [0, [3 + 2**-20]]
    assert [multiply(left=row), multiply(missing_bytes=1)] == [BAD_PARAMETER] * 2


def check_cliques(sdk, toolkit):
    clique = ctypes.create_string_buffer(144)
    assert sdk.cnclGetCliqueId(clique) == 0
    assert any(clique.raw[128:136])
    assert not any(clique.raw[136:])
    assert sdk.join([0], 1, ctypes.create_string_buffer(clique.raw[:128], 136)) == 7
    assert [sdk.join([0], 2), sdk.join([1, 1], 2)] == [7, 7]
    [comm] = sdk.join([0], 1, clique)
    assert sdk.join([0], 1, clique) == 0x71

    data, one, two = sdk.upload([1, 2, 3, 4]), c_size_t(1), c_size_t(2)
    assert sdk.cnclAlltoAll(data, data, one, FLOAT, comm, None) == 7
    assert sdk.cnclAllReduce(data, past(data, 4), two, FLOAT, SUM, comm, None) == 7
    for count, dtype, op in ((0, FLOAT, SUM), (5, FLOAT, SUM), (1, 0, SUM), (1, FLOAT, 4)):
        assert sdk.cnclAllReduce(data, data, c_size_t(count), dtype, op, comm, None) == 7
    assert sdk.cnclGroupEnd() == 7
    assert sdk.cnclAllReduce(data, data, one, INT16, SUM, comm, None) == 0x11
    wide = sdk.cnclAllReduce(data, data, one, INT64, SUM, comm, None)
    assert wide == (0x11 if toolkit == 3 else 0)

    first, second = sdk.new("cnrtQueueCreate"), sdk.new("cnrtQueueCreate")
    with simulator.settings(on_violation="count"):
        for queue in (first, second):
            assert sdk.cnclAllReduce(data, data, one, FLOAT, SUM, comm, queue) == 0
        assert sdk.cnrtQueueSync(second) == 0
        assert simulator.violations() == ["a communicator is busy on two streams"]
        assert sdk.cnclAbortComm(comm) == 0
    assert sdk.cnclAllReduce(data, data, one, FLOAT, SUM, comm, None) == 0x61


def on_two_ranks(sdk, queue_work, **settings):
    """Returns each rank's code from its queue and from its communicator."""
    comms = sdk.join([0, 1], 2)

    def run(rank):
        assert sdk.cnrtSetDevice(rank) == 0
        queue = sdk.new("cnrtQueueCreate")
        queue_work(rank, sdk.upload([1, 2]), comms[rank], queue)
        return sdk.cnrtQueueSync(queue), sdk.cnclGetCommAsyncError(comms[rank])

    with simulator.settings(**settings):
        return list(ThreadPoolExecutor(2).map(run, range(2)))


def check_ranks(sdk):
    one, broken = c_size_t(1), [(632015, 0x16)] * 2

    def reducing(*choices):
        def queue_work(rank, data, comm, queue):
            count, dtype, op, root = choices[rank]
            assert sdk.cnclReduce(data, data, c_size_t(count), dtype, op, root, comm, queue) == 0

        return queue_work

    usual = (1, FLOAT, SUM, 0)
    assert on_two_ranks(sdk, reducing(usual, usual)) == [(0, 0)] * 2
    for other in ((2, FLOAT, SUM, 0), (1, INT32, SUM, 0), (1, FLOAT, MAX, 0), (1, FLOAT, SUM, 1)):
        assert on_two_ranks(sdk, reducing(usual, other)) == broken

    def swap(rank, data, comm, queue):
        assert sdk.cnclSend(data, one, FLOAT, 1 - rank, comm, queue) == 0
        assert sdk.cnclRecv(past(data, 4), one, FLOAT, 1 - rank, comm, queue) == 0

    def swap_in_group(*args):
        assert [sdk.cnclGroupStart(), swap(*args), sdk.cnclGroupEnd()] == [0, None, 0]

    assert on_two_ranks(sdk, swap_in_group) == [(0, 0)] * 2
    assert on_two_ranks(sdk, swap, comm_timeout_ms=100) == broken
    comms, device = sdk.join([0, 1], 2), c_int()
    assert [sdk.cnrtGetDevice(byref(device)), device.value] == [0, 1]
    assert sdk.cnclSend(sdk.upload([1]), one, FLOAT, 0, comms[1], None) == 0
    assert sdk.cnclGetCommAsyncError(comms[1]) == 6


def _check_rules(rank, size, toolkit):
    sdk = Neuware(toolkit)
    check_memory(sdk)
    check_devices(sdk)
    check_queues(sdk, not_ready=632014 if toolkit == 3 else 1)
    check_matmul(sdk, toolkit)
    check_cliques(sdk, toolkit)
    check_ranks(sdk)


@pytest.mark.parametrize("toolkit", [3, 4])
def test_rules(toolkit):
    run_alone(_check_rules, toolkit, env=HELD_BACK)


def _load_in_turn(rank, size):
    folder = BUILD / "sim" / "neuware4" / "lib64"
    for name, dependency in (("cnrt", "cndrv"), ("cnnl", "cndev")):
        with pytest.raises(OSError, match=f"lib{dependency}.so"):
            ctypes.CDLL(str(folder / f"lib{name}.so"))
        for library in (dependency, name):
            ctypes.CDLL(str(folder / f"lib{library}.so"))


def test_the_libraries_do_not_find_their_dependencies():
    run_alone(_load_in_turn)


def _misuse_memory(rank, size):
    sdk = Neuware()
    data = sdk.upload([1])
    if rank == 0:
        ctypes.string_at(data, 1)
    else:
        sdk.cnrtMemsetAsync(data, 0, c_size_t(4), None)
        sdk.cnrtFree(data)


def test_touching_device_memory_or_freeing_it_early_ends_the_process():
    outcomes = launch(_misuse_memory, 2, backend=None, env=HELD_BACK)
    assert [outcome.exit_code for outcome in outcomes] == [-signal.SIGSEGV, -signal.SIGABRT]
