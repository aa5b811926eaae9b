"""Runs PyTorch's own suite for backends against anynpu, on 3 ranks.

python tests/python/shipped_suite.py [--sample N] [NAME ...]
"""

import argparse
import collections
import functools
import importlib.util
import multiprocessing
import os
import random
import sys
import tempfile
import time
import types
import unittest

import torch
import torch._dynamo
from torch.testing._internal import common_distributed

import anynpu  # noqa: F401

SUITE = "torch.testing._internal.distributed.distributed_test"
# Many tests are offered only to a built-in backend, but a drop-in for it must pass them too.
GUISES = ["anynpu", "gloo", "mpi"]
NEEDS_GPU = unittest.skip("needs CUDA or NCCL")


class _ShortSleeps(types.ModuleType):
    """The suite's barriers and joins poll ten times a second."""

    def __getattr__(self, name):
        return getattr(time, name)

    @staticmethod
    def sleep(seconds):
        time.sleep(0.005 if seconds == 0.1 else seconds)


class _Disguised(str):
    """Our name, which also passes for another in the suite's comparisons."""

    guise = None
    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), self.guise)


def _prepare(folder):
    tempfile.tempdir = folder
    os.environ.update(WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo", INIT_METHOD=f"file://{folder}/init")
    torch.set_num_threads(1)
    for feature in ("plugin", "ddp", "subgroup"):
        common_distributed.DistTestCases.backend_feature[feature].add("anynpu")
    # These would start the ranks only to find no GPU.
    common_distributed.skip_if_no_gpu = NEEDS_GPU
    common_distributed.skip_if_lt_x_gpu = lambda *_, **__: NEEDS_GPU
    # It asks for 8 ranks, but the tests behind it need 3.
    common_distributed.skip_if_small_worldsize = lambda test: test
    common_distributed.time = _ShortSleeps("time")


@functools.cache
def _test_class(guise):
    """The suite as it is offered to that backend, but running on ours."""
    os.environ["BACKEND"] = guise
    spec = importlib.util.find_spec(SUITE)
    suite = sys.modules[SUITE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(suite)
    os.environ["BACKEND"] = "anynpu"
    suite.BACKEND = _Disguised("anynpu")
    suite.BACKEND.guise = guise
    suite.time = _ShortSleeps("time")
    suite.PROFILING_SUPPORTED_BACKENDS.append("anynpu")
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("anynpu")

    class Forked(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            sys.modules[SUITE] = suite
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    return Forked


def _skip_reason(test_class, name):
    return getattr(getattr(test_class, name), "__unittest_skip_why__", None)


def _choose(name):
    """Returns a class that will run the test, or why none does."""
    if name == "test_ddp_logging_data_cpu":
        return None, 'DDP logs every backend from outside PyTorch as "custom"'
    classes = [_test_class(guise) for guise in GUISES]
    runnable = [c for c in classes if _skip_reason(c, name) is None]
    if runnable:
        return runnable[0], None
    reasons = " ".join(_skip_reason(c, name) for c in classes).lower()
    if "github.com" in reasons:
        return None, "disabled in PyTorch"
    needs_gpu = any(word in reasons + name for word in ("cuda", "gpu", "nccl"))
    return None, "needs CUDA or NCCL" if needs_gpu else _skip_reason(classes[0], name)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="run a seeded part of the tests that apply")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()

    _prepare(folder)
    names = arguments.names or unittest.TestLoader().getTestCaseNames(_test_class("anynpu"))
    chosen = {name: _choose(name) for name in names}
    skipped = collections.Counter(reason for _, reason in chosen.values() if reason)
    tests = [test_class(name) for name, (test_class, _) in chosen.items() if test_class]
    if arguments.sample:
        tests = random.Random(0).sample(tests, arguments.sample)

    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(tests))
    skipped.update(reason for _, reason in result.skipped)
    failed = len(result.failures) + len(result.errors)
    print(f"{result.testsRun - failed - len(result.skipped)} passed, {failed} failed")
    for reason, count in skipped.most_common():
        print(f"{count} skipped: {reason}")
    return 1 if failed else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(scratch))
