"""Dumps, and replaying them."""

import contextlib
import io
import json
import os
import resource
import shutil
import signal
import stat

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.testing import assert_close

import anynpu
import simulator
from anynpu.__main__ import main
from ranks import PLUGIN_CONFIGS, ROOT, launch, run_alone, run_ranks


def records(folder):
    return [json.loads(line) for line in (folder / "calls.jsonl").read_text().splitlines()]


def run_command(rank, size, arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        return main(arguments), out.getvalue()


def replay(*arguments, env=None):
    return run_alone(run_command, ["replay", *map(str, arguments)], env=env)


def job(rank, size, folder, device):
    torch.manual_seed(rank)
    x, w = torch.randn(6, 40).to(device), torch.randn(5, 40).to(device).t()
    with anynpu.dump(folder):
        h = torch.ops.npu.eltwise([x, x, x], "sum", [1.0, 0.5, -2.0])
        y = torch.ops.npu.matmul_all_reduce(h, w, torch.full((5,), 0.5, device=device))
        torch.ops.npu.all_gather_matmul(x.bfloat16(), w.bfloat16())
        torch.ops.npu.mx_dequantize(*torch.ops.npu.mx_quantize(x[:, :32]))
        z = (y * y) @ w.t()
        dist.all_reduce(z, dist.ReduceOp.AVG)
        dist.broadcast(y, 1)
        dist.reduce(x, 1, dist.ReduceOp.MAX)
        dist.all_to_all_single(torch.empty_like(x), x)
        dist.all_gather_object([None] * size, "text" * rank)
        dist.gather(y, [y.clone() for _ in range(size)] if rank == 0 else None, 0)
        dist.barrier()
    dist.barrier()
    return h.cpu(), w.cpu()


@pytest.fixture(scope="module")
def cpu_dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a dump; $HOME {}")
    return folder, run_ranks(job, 2, folder, "cpu")


def test_a_dump_holds_each_call_privately(cpu_dump):
    folder, values = cpu_dump
    for rank, (h, w) in enumerate(values):
        header, *calls = records(folder / f"rank{rank}")
        assert header == {"format": "anynpu-dump", "version": 1, "rank": rank}
        assert calls[0]["scalars"] == [1.0, 0.5, -2.0]
        assert [call["name"] for call in calls].count("barrier") == 1
        fused = calls[1]
        assert (fused["name"], fused["route"]) == ("matmul_all_reduce", "native")
        assert fused["inputs"][1] == {"dtype": "float32", "shape": [40, 5], "strides": [1, 40]}
        tensors = safetensors.torch.load_file(folder / f"rank{rank}" / fused["tensors"])
        assert_close([tensors["input0"], tensors["input1"]], [h, w], atol=0, rtol=0)
        assert_close(tensors["output0"], sum(h @ w for h, w in values) + 0.5, atol=1e-4, rtol=1e-4)
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in folder.rglob("*"))


@pytest.mark.parametrize("plugin", PLUGIN_CONFIGS)
def test_replay_agrees_under_each_plugin(cpu_dump, plugin):
    code, text = replay(cpu_dump[0], "--config", PLUGIN_CONFIGS[plugin])
    assert code == 0, text
    assert f"on the {plugin} plugin" in text and "Skipping" not in text


def test_a_version_1_dump_still_replays():
    code, text = replay(ROOT / "tests" / "data" / "dump-v1")
    assert code == 0 and "Replaying 2 calls" in text, text


def faulty_job(rank, size, folder):
    with simulator.injected("cnnlMatMul_v2", 0):  # reports success, and computes nothing
        return job(rank, size, folder, "npu")


def test_replay_finds_a_planted_fault(tmp_path):
    env = {"ANYNPU_CONFIG": PLUGIN_CONFIGS["cambricon"]}
    run_ranks(job, 2, tmp_path / "good", "npu", device=True, env=env)
    code, text = replay(tmp_path / "good", env=env)
    assert code == 0 and "on the cpu plugin" in text, text

    run_ranks(faulty_job, 2, tmp_path / "bad", device=True, env=env)
    code, text = replay(tmp_path / "bad", env=env)
    assert code == 1, text
    first = next(line for line in text.splitlines() if line.startswith("First out of tolerance"))
    assert "matmul_all_reduce(float32[6, 40], float32[40, 5], float32[5]) on cambricon" in first


def test_replay_names_what_is_wrong_with_a_dump(cpu_dump, tmp_path):
    assert replay(tmp_path) == (
        2,
        f"anynpu replay: {tmp_path}: no dump here; expected rank*/calls.jsonl\n",
    )
    file = shutil.copytree(cpu_dump[0], tmp_path / "copy") / "rank0" / "calls.jsonl"
    clean = file.read_text()
    for damaged, expected_code, message in [
        (clean[:-9], 3, "the line is cut short"),
        ("\ufeff" + clean.replace("\n", "\r\n"), 0, "All within tolerance"),
        (clean.replace('"version":1', '"version":9'), 2, "jsonl:1: the format version is 9"),
        (clean.replace('"name"', "name", 1), 2, "jsonl:2: not JSON"),
        (clean.replace("[6,40]", "[6,4000]", 1), 2, "[6, 4000] comes with 960 bytes"),
        (clean.replace("[40,1]", "[-40,1]", 1), 2, "impossible shape or strides"),
    ]:
        file.write_text(damaged)
        code, text = replay(tmp_path / "copy")
        assert code == expected_code and message in text, text


def drop_lines(file, lines):
    kept = file.read_text().splitlines(keepends=True)
    del kept[lines]
    file.write_text("".join(kept))


def test_an_incomplete_dump_does_not_pass(cpu_dump, tmp_path):
    def both(damage):
        return lambda rank1: [damage(rank1), damage(rank1.with_name("rank0"))]

    def without_tensors(rank1):
        file = rank1 / "calls.jsonl"
        file.write_text(file.read_text().replace(',"tensors":"000000.safetensors"', ""))

    cases = [
        (shutil.rmtree, 3, "no record of this call from ranks [1]"),
        (lambda rank1: (rank1 / "calls.jsonl").unlink(), 3, "calls.jsonl: missing or empty"),
        (lambda rank1: (rank1 / "calls.jsonl").write_text(""), 3, "calls.jsonl: missing or empty"),
        (lambda rank1: drop_lines(rank1 / "calls.jsonl", 1), 3, "is call 1; expected call 0"),
        (both(lambda rank: drop_lines(rank / "calls.jsonl", -1)), 3, "has tensors but no line"),
        (without_tensors, 3, "jsonl:2: recorded without tensors"),
        (lambda rank1: (rank1 / "000000.safetensors").unlink(), 2, "000000.safetensors"),
        (lambda rank1: shutil.copytree(rank1, f"{rank1}.1"), 2, "repeats the record"),
    ]
    for number, (damage, expected_code, message) in enumerate(cases):
        folder = shutil.copytree(cpu_dump[0], tmp_path / str(number))
        damage(folder / "rank1")
        code, text = replay(folder)
        assert code == expected_code and message in text, text
        assert "All within" not in text


@pytest.mark.parametrize("tolerance", ["nan", "inf", "1e999", "-1", "0,1"])
def test_a_meaningless_tolerance_is_refused(tolerance, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["replay", "dump", f"--tolerance={tolerance}"])
    assert "expected a finite number" in capsys.readouterr().err


def sums(rank, size, count, file_limit=None, die=False):
    if file_limit:  # writes past it fail, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    x = torch.ones(20_000)
    for _ in range(count):
        x = torch.ops.npu.eltwise([x, torch.ones(20_000)])
    dist.all_reduce(x)
    if die:
        os.kill(os.getpid(), signal.SIGKILL)
    return x.unique().tolist()


def config_env(folder, settings):
    (folder / "config.yaml").write_text(f"dump: {{dir: dump, {settings}}}")
    return {"ANYNPU_CONFIG": folder / "config.yaml"}


def test_the_config_chooses_ops_and_a_rerun_keeps_the_first_dump(tmp_path):
    for folder in ("rank0", "rank0.1"):
        run_ranks(sums, 1, 3, env=config_env(tmp_path, "ops: [all_reduce]"))
        assert [call["name"] for call in records(tmp_path / "dump" / folder)[1:]] == ["all_reduce"]
    code, text = replay(tmp_path / "dump")
    assert code == 2 and "tensors: true" in text


def test_a_killed_job_leaves_a_whole_dump(tmp_path):
    (outcome,) = launch(sums, 1, 3, None, True, env=config_env(tmp_path, "tensors: true"))
    assert outcome.exit_code == -signal.SIGKILL
    code, text = replay(tmp_path / "dump")
    assert code == 0 and "Replaying 4 calls" in text


@pytest.mark.parametrize(
    ("settings", "file_limit", "most_bytes"),
    [("tensors: true, max_mib: 1", None, 2**20), ("tensors: true", 5000, 5000), ("", 5000, 5000)],
)
def test_the_job_outlives_the_cap_and_a_full_disk(tmp_path, settings, file_limit, most_bytes):
    assert run_ranks(sums, 1, 50, file_limit, env=config_env(tmp_path, settings)) == [[51.0]]
    folder = tmp_path / "dump" / "rank0"
    assert 1 <= len(records(folder)) < 50
    assert sum(file.stat().st_size for file in folder.iterdir()) <= most_bytes
    code, text = replay(tmp_path / "dump")
    assert code in (2, 3) and "the dump stopped early" in text, text


def test_bad_dump_arguments_are_refused(tmp_path):
    with pytest.raises(ValueError, match="unknown op 'mm'"), anynpu.dump(tmp_path, ops=["mm"]):
        pass
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot write to"), anynpu.dump(tmp_path / "file"):
        pass
