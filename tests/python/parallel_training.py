"""PyTorch's parallel libraries, each checked against the same model in one process."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

STEPS = 3
ROWS = 12


def _model(seed=0, width=6):
    torch.manual_seed(seed)
    layers = [
        nn.Sequential(nn.Linear(width, 12), nn.Tanh(), nn.Linear(12, width)) for _ in range(3)
    ]
    return nn.Sequential(*layers)


def _batch(step):
    return torch.randn(2, ROWS, 6, generator=torch.Generator().manual_seed(step)).unbind()


def _train(model, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        backward(model, *_batch(step))
        optimizer.step()
    return model


def _on_rows(rows=slice(None), device="cpu", prepare=lambda x: x):
    def backward(model, x, target):
        mse_loss(model(prepare(x[rows]).to(device)), target[rows].to(device)).backward()

    return backward


def _own_rows():
    return slice(dist.get_rank(), None, dist.get_world_size())


def _assert_same(model, reference):
    for got, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = got.full_tensor() if isinstance(got, DTensor) else got
        torch.testing.assert_close(whole.cpu(), expected)


def _mesh(device):
    return init_device_mesh(device.type, (dist.get_world_size(),))


def _sharded(model, device):
    mesh = _mesh(device)
    for module in (*model.to(device), model):
        fully_shard(module, mesh=mesh)
    return model


def ddp(device):
    expected = _train(_model(), _on_rows())
    for hook in (None, default_hooks.allreduce_hook):
        # Rank 0's weights must win, and small buckets overlap with the backward pass.
        model = DistributedDataParallel(_model(dist.get_rank()).to(device), bucket_cap_mb=0.0005)
        if hook:
            model.register_comm_hook(None, hook)
        _assert_same(_train(model, _on_rows(_own_rows(), device)), expected)


def ddp_with_power_sgd(device):
    # At full rank the compression loses nothing, and the hook still waits inside its callbacks.
    model = DistributedDataParallel(_model().to(device))
    state = powerSGD_hook.PowerSGDState(None, 6, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    _assert_same(_train(model, _on_rows(_own_rows(), device)), _train(_model(), _on_rows()))


def ddp_with_sparse_gradients(device):
    def words(x):
        return (x[:, 0].abs() * 10).long()

    model = nn.Sequential(nn.Embedding(50, 6, sparse=True), *_model())
    dist.broadcast(model[0].weight.data, 0)
    expected = _train(copy.deepcopy(model), _on_rows(prepare=words))
    _assert_same(
        _train(DistributedDataParallel(model), _on_rows(_own_rows(), device, words)), expected
    )


def fsdp(device):
    expected = _train(_model(), _on_rows())
    _assert_same(_train(_sharded(_model(), device), _on_rows(_own_rows(), device)), expected)


def tensor_parallel(device):
    plan = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
    model = parallelize_module(_model().to(device), _mesh(device), plan)
    _assert_same(_train(model, _on_rows(device=device)), _train(_model(), _on_rows()))


def pipeline(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    expected = _train(_model()[:size], _on_rows())
    part = _model()[rank].to(device)
    schedule = Schedule1F1B(PipelineStage(part, rank, size, device), 4, loss_fn=mse_loss)

    def backward(_, x, target):
        inputs = [x.to(device)] if rank == 0 else []
        schedule.step(*inputs, target=target.to(device) if rank == size - 1 else None)

    _assert_same(_train(part, backward), expected[rank])


def save_checkpoint(device, folder):
    model = _sharded(_model(seed=7), device)
    saved = dcp.async_save(model.state_dict(), checkpoint_id=folder, process_group=dist.new_group())
    _train(model, _on_rows(_own_rows(), device))
    saved.result()


def load_checkpoint(device, folder):
    model = _sharded(_model(), device)
    dcp.load(model.state_dict(), checkpoint_id=folder)
    _assert_same(model, _model(seed=7))
