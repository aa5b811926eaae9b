"""Training on CPU tensors, PyTorch's own suite, and short soak runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import parallel_training as training
import soak
from ranks import run_ranks


def _on_cpu(rank, size, job, *args):
    job(torch.device("cpu"), *args)


@pytest.mark.parametrize(
    "job",
    [
        training.ddp,
        training.ddp_with_power_sgd,
        training.ddp_with_sparse_gradients,
        training.fsdp,
        training.tensor_parallel,
        training.pipeline,
    ],
)
def test_training_matches_one_process(job):
    run_ranks(_on_cpu, 3, job)


def test_a_checkpoint_loads_on_another_number_of_ranks(tmp_path):
    run_ranks(_on_cpu, 2, training.save_checkpoint, tmp_path)
    for size in (1, 3):
        run_ranks(_on_cpu, size, training.load_checkpoint, tmp_path)


def test_a_sample_of_pytorchs_own_suite():
    script = Path(__file__).with_name("shipped_suite.py")
    done = subprocess.run([sys.executable, script, "--sample=30"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_short_mixed_soak():
    soak.mix(seconds=4, seed=0)


def test_short_killing_soak():
    soak.kill(rounds=8, seed=0)
