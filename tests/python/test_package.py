"""Importing anynpu, and choosing its config from Python."""

import subprocess
import sys

import pytest
import torch

import anynpu
from ranks import run_alone


def test_another_torch_version_gets_a_clear_message(tmp_path):
    code = "import torch; torch.__version__ = '2.1.0+cpu'; import anynpu"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert "ImportError: anynpu was built for torch" in result.stderr
    assert "but torch 2.1.0+cpu is installed" in result.stderr


def configure_twice(rank, size, folder):
    (folder / "bad.yaml").write_bytes(b"plugin: caf\xe9")
    with pytest.raises(
        ValueError, match=r"bad.yaml:1: unknown plugin 'caf.*ascend, cambricon, cpu"
    ):
        anynpu.configure(folder / "bad.yaml")
    (folder / "good.yaml").write_text("plugins: {CPU: {options: {devices: 3}}}", "utf-16")
    anynpu.configure(str(folder / "good.yaml"))
    return anynpu.plugin().name, anynpu.plugin().device_count


def test_a_bad_config_leaves_the_process_usable(tmp_path):
    env = {"ANYNPU_CONFIG": tmp_path / "missing.yaml"}
    assert run_alone(configure_twice, tmp_path, env=env) == ("cpu", 3)


def multiply_and_describe(rank, size):
    x, weight = torch.randn(300, 5), torch.randn(5, 1)
    y = torch.ops.anynpu.matmul(x, weight, torch.tensor([2.0]))
    torch.testing.assert_close(y, (x.double() @ weight.double() + 2).float())
    return anynpu.plugin().description


def test_simd_can_be_held_to_avx2(tmp_path):
    (tmp_path / "config.yaml").write_text("plugins: {cpu: {options: {avx512: no}}}")
    description = run_alone(multiply_and_describe, env={"ANYNPU_CONFIG": tmp_path / "config.yaml"})
    assert description.startswith("SIMD: ") and "AVX3" not in description
