"""The conformance suite fails a case that leaves its pinned route."""

import subprocess

import pytest

from ranks import BUILD, ROOT

PROGRAM = BUILD / "python" / "anynpu" / "bin" / "anynpu-conformance"
CONFIG = BUILD / "configs" / "cambricon-sim.yaml"
PINS = ROOT / "tests" / "conformance" / "routes" / "cambricon.txt"


def conformance(*options):
    command = [PROGRAM, CONFIG, "--ranks", "1", "--filter", "PRODUCT of 2 float32", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, result.stdout + result.stderr


def test_a_kernel_that_goes_missing_fails_only_with_pins(monkeypatch):
    pinned = ["--routes", PINS, "--variant", "MLU590/toolkit4"]
    assert conformance(*pinned)[0] == 0
    monkeypatch.setenv("ANYNPU_SIM_INJECT", "cnnlMulN:7")
    assert conformance()[0] == 0
    status, report = conformance(*pinned)
    assert status == 1
    assert "ABI, ops: eltwise PRODUCT of 2 float32: on rank 0: it is unsupported" in report
    assert "Core, ops: eltwise PRODUCT of 2 float32: on rank 0: it is host" in report


@pytest.mark.parametrize(
    ("rules", "status", "message"),
    [
        ("host other *", 0, ""),
        ("# a comment\n\nhost mine *: eltwise *", 1, "routes.txt:3 expects host"),
        ("fast * *", 2, "routes.txt:1: expected one of native, composed, host"),
        ("host *", 2, "routes.txt:1: expected one of"),
    ],
)
def test_rules(rules, status, message, tmp_path):
    (tmp_path / "routes.txt").write_text(rules)
    outcome = conformance("--routes", tmp_path / "routes.txt", "--variant", "mine")
    assert outcome[0] == status
    assert message in outcome[1]
