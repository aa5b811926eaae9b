"""PyTorch's parallel libraries on the device, against one unsharded model on the CPU."""

import copy
import re
import runpy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import rand as distributed_rand
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from on_device import SIMULATED, on_device, plugin_env
from ranks import PLUGIN_CONFIGS, ROOT, run_ranks

EXAMPLE = ROOT / "examples" / "train.py"
STEPS = 8


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 12), nn.GELU(), nn.Linear(12, 5), nn.LayerNorm(5))


def train(model, optimizer, steps, rows=slice(None)):
    device = next(model.parameters()).device
    for step in steps:
        x = torch.randn(8, 7, generator=torch.Generator().manual_seed(step))
        model(x[rows].to(device)).float().sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def new_optimizer(model):
    # A mix of DTensors and plain tensors cannot go through one foreach op.
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, foreach=False)


def own_rows():
    return slice(dist.get_rank(), None, dist.get_world_size())


def world_mesh():
    return init_device_mesh("npu", (dist.get_world_size(),))


def sharded(model, **options):
    mesh = world_mesh()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh, **options)
    return model


def whole_parameters(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).cpu() for p in model.parameters()]


def assert_trained_like_the_reference(model, steps, **tolerance):
    reference = new_model()
    train(reference, new_optimizer(reference), range(steps))
    assert_close(whole_parameters(model), list(reference.parameters()), **tolerance)


@on_device(ranks=2)
def test_ddp(plugin):
    model = nn.parallel.DistributedDataParallel(new_model(seed=dist.get_rank()).npu())
    train(model, new_optimizer(model), range(3), own_rows())
    assert_trained_like_the_reference(model, 3)


@on_device(ranks=2)
def test_fsdp(plugin):
    model = sharded(new_model())
    train(model, new_optimizer(model), range(3), own_rows())
    assert all(parameter.is_npu for parameter in model.parameters())
    assert_trained_like_the_reference(model, 3)

    mixed = sharded(new_model(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train(mixed, new_optimizer(mixed), range(1), own_rows())
    assert_trained_like_the_reference(mixed, 1, atol=0.02, rtol=0)

    narrow = new_model().bfloat16()
    widened = sharded(copy.deepcopy(narrow)).to(torch.float32)
    assert_close(whole_parameters(widened), list(narrow.float().parameters()), atol=0, rtol=0)


@on_device(ranks=2)
def test_tensor_parallel(plugin):
    mesh = world_mesh()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(new_model().npu(), mesh, plan)
    train(model, new_optimizer(model), range(3))
    assert_trained_like_the_reference(model, 3)

    for placement, halves_agree in ((Shard(0), False), (Replicate(), True)):
        local = distributed_rand(64, device_mesh=mesh, placements=[placement]).to_local()
        halves = [torch.empty_like(local) for _ in range(2)]
        dist.all_gather(halves, local)
        assert halves[0].equal(halves[1]) == halves_agree


def enable_after_init(rank, size):
    import anynpu

    x = torch.ones(2, device=anynpu.enable_device())
    dist.all_reduce(x)
    return x.tolist()


def test_a_group_made_before_enable_device_takes_device_tensors():
    assert run_ranks(enable_after_init, 2, env=plugin_env(SIMULATED[0])) == [[2, 2]] * 2


def resume_and_save(rank, size, folder, step):
    model = sharded(new_model(seed=step))
    optimizer = new_optimizer(model)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if step > 0:
        saved = state()
        dcp.load(saved, checkpoint_id=folder / str(step - 1))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    train(model, optimizer, [step], own_rows())
    assert_trained_like_the_reference(model, step + 1)
    if step % 2:
        dcp.async_save(state(), checkpoint_id=folder / str(step)).result()
    else:
        dcp.save(state(), checkpoint_id=folder / str(step))


def test_a_checkpoint_resumes_under_another_plugin(tmp_path):
    for step, (plugin, ranks) in enumerate(
        zip([*PLUGIN_CONFIGS, "cpu"], (2, 2, 1, 2), strict=True)
    ):
        run_ranks(resume_and_save, ranks, tmp_path, step, env=plugin_env(plugin), device=True)


def example_losses(rank, size, device):
    return runpy.run_path(str(EXAMPLE))["train"](torch.device(device), STEPS)


@pytest.fixture(scope="module")
def plain_cpu_losses():
    losses = run_ranks(example_losses, 2, "cpu", backend="gloo")[0]
    assert losses[-1] < 0.8 * losses[0]
    return losses


def test_the_example_under_torchrun(plain_cpu_losses):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    output = subprocess.check_output([*launcher, EXAMPLE, "--steps", str(STEPS)], text=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses == pytest.approx(plain_cpu_losses, abs=1e-3)
    assert not re.search("|".join(SIMULATED), EXAMPLE.read_text(), re.IGNORECASE)


@pytest.mark.parametrize("plugin", SIMULATED)
def test_the_example_on_a_simulator(plugin, plain_cpu_losses):
    losses = run_ranks(example_losses, 2, "npu", env=plugin_env(plugin), device=True)[0]
    assert losses == pytest.approx(plain_cpu_losses, abs=1e-3)
