"""Runs a function on several ranks, each in a fresh process.

The processes are forked from a server that has already imported torch, so they start in
milliseconds. They have not imported anynpu before their environment is set.
"""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PLUGIN_CONFIGS = {
    "cpu": ROOT / "configs" / "cpu.yaml",
    "ascend": BUILD / "configs" / "ascend-sim.yaml",
    "cambricon": BUILD / "configs" / "cambricon-sim.yaml",
}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "pytest",
        "hypothesis",
    ]
)


@dataclass
class Outcome:
    exit_code: int
    value: object = None
    error: str | None = None


def _rank_main(job, rank, size, folder, env, backend, device, group_timeout):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    os.environ.update({name: str(value) for name, value in env.items()})
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    value = error = None
    try:
        import anynpu

        if device:
            anynpu.enable_device()
        if backend:
            dist.init_process_group(
                backend,
                init_method=f"file://{folder}/store",
                rank=rank,
                world_size=size,
                timeout=timedelta(seconds=group_timeout),
            )
        function, args = pickle.loads(job)
        value = function(rank, size, *args)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        error = traceback.format_exc()
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps((value, error)))


def launch(
    function, size, *args, env=None, backend="anynpu", device=False, group_timeout=120, limit=600
):
    """Calls function(rank, size, *args) on each rank and returns how each one ended.

    `env` is one dict or one per rank. With `device`, anynpu.enable_device() runs first.
    `backend=None` makes no process group. Ranks still alive after `limit` seconds fail the test.
    """
    envs = env if isinstance(env, list) else [env or {}] * size
    job = pickle.dumps((function, args))
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(
                target=_rank_main,
                args=(job, rank, size, folder, envs[rank], backend, device, group_timeout),
            )
            for rank in range(size)
        ]
        deadline = time.monotonic() + limit
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        outcomes = [Outcome(process.exitcode) for process in processes]
        for rank, outcome in enumerate(outcomes):
            with contextlib.suppress(FileNotFoundError):
                result = Path(folder, f"{rank}.result").read_bytes()
                outcome.value, outcome.error = pickle.loads(result)
    assert not hung, f"ranks {hung} still ran after {limit} s: {outcomes}"
    return outcomes


def run_ranks(function, size, *args, **options):
    """As launch(), but every rank must succeed. Returns their values."""
    outcomes = launch(function, size, *args, **options)
    failures = [
        f"rank {rank}, exit code {outcome.exit_code}:\n{outcome.error}"
        for rank, outcome in enumerate(outcomes)
        if outcome.error or outcome.exit_code
    ]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]


def run_alone(function, *args, **options):
    """Calls function(0, 1, *args) in a fresh process with no process group."""
    return run_ranks(function, 1, *args, backend=None, **options)[0]
