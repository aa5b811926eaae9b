"""`python -m anynpu`, and a plugin that is built outside the tree."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranks import BUILD, PLUGIN_CONFIGS, ROOT, run_alone, run_ranks

NO_SDK = "plugin: cambricon\nplugins: {cambricon: {options: {sdk_path: none}}}"


def _doctor(rank, size, *options):
    from anynpu.__main__ import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["doctor", *map(str, options)]), output.getvalue()


@pytest.mark.parametrize(
    ("plugin", "facts"),
    [
        ("cpu", [r"mx_matmul +native +native +native", r"all_reduce AVG"]),
        ("ascend", [r"0: Ascend910B\d", r"mx_matmul +host"]),
        ("cambricon", [r"CNCL: 1\.25\.0 \(.*libcncl", r"7: MLU .* GiB free", r"matmul +native"]),
    ],
)
def test_doctor_describes_the_chosen_plugin(plugin, facts):
    status, report = run_alone(_doctor, env={"ANYNPU_CONFIG": PLUGIN_CONFIGS[plugin]})
    assert status == 0, report
    assert f"Plugin: {plugin}, chosen by {PLUGIN_CONFIGS[plugin]}:" in report
    for fact in [*facts, r"enable_device\(\): npu:0", *(f"(?m)^{name}" for name in PLUGIN_CONFIGS)]:
        assert re.search(fact, report), report


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (NO_SDK, "libcnrt.so"),
        ("plugin: tpu", "Config: invalid\n.*unknown plugin 'tpu'"),
    ],
)
def test_doctor_says_why_a_plugin_does_not_load(config, cause, tmp_path):
    (tmp_path / "config.yaml").write_text(config)
    status, report = run_alone(_doctor, "--config", tmp_path / "config.yaml")
    assert status == 1
    assert re.search(cause, report), report


def test_conformance_passes_on_the_suites_verdict(tmp_path, capfd):
    from anynpu.__main__ import main

    (tmp_path / "config.yaml").write_text(NO_SDK)
    assert main(["conformance", str(tmp_path / "config.yaml")]) != 0
    assert "could not load libcnrt.so" in "".join(capfd.readouterr())


def run(*command, **variables):
    tools = Path(sys.executable).resolve().parent
    env = {**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", **variables}
    env = {name: str(value) for name, value in env.items()}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def _use_example(rank, size):
    import anynpu

    x = torch.full((2, 3), rank + 1.0, device="npu")
    assert torch.ops.npu.eltwise([x, x]).tolist() == [[2 * rank + 2] * 3] * 2
    dist.all_reduce(x)
    assert (x @ x.T).tolist() == [[27, 27], [27, 27]]
    stats = anynpu.stats()
    return anynpu.plugin().name, stats["eltwise"]["native"], stats["all_reduce"]["host"]


def test_the_example_plugin_builds_from_the_installed_package_and_conforms(tmp_path):
    package, source, built = tmp_path / "site" / "anynpu", tmp_path / "source", tmp_path / "built"
    shutil.copytree(ROOT / "examples" / "plugin", source)
    for command in (
        ["--install", BUILD, "--prefix", package],
        ["-S", source, "-B", built, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={package}"],
        ["--build", built],
    ):
        result = run("cmake", *command, CC="gcc", CFLAGS="-Wall -Werror")
        assert result.returncode == 0, result.stdout + result.stderr
    config = built / "example.yaml"

    suite = [sys.executable, "-m", "anynpu", "conformance", "--ranks", "2"]
    result = run(*suite, ANYNPU_CONFIG=config, PYTHONPATH=package.parent)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"Total +\| +\d{4} \| +\d+ \| +0 \|", result.stdout), result.stdout

    outcomes = run_ranks(_use_example, 2, env={"ANYNPU_CONFIG": config}, device=True)
    assert outcomes == [("example", 1, 1)] * 2
