"""Optimizers on the device, against their unfused forms on the CPU."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.testing import assert_close

from on_device import SIMULATED, on_device
from opinfo import place

OPTIMIZERS = [
    (SGD, {}),
    (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (SGD, {"momentum": 0.9, "dampening": 0.5, "maximize": True}),
    (Adam, {"amsgrad": True}),
    (AdamW, {}),
    (Adagrad, {"lr_decay": 0.5}),
]
# Each takes a 6 x 10 tensor to a 5 x 4 view of it.
LAYOUTS = [
    lambda t: t.view(-1)[3:23].view(5, 4),
    lambda t: t.view(-1)[:20].view(4, 5).T,
    lambda t: t[1:, :8:2],
]
GRADIENT_LAYOUTS = [*LAYOUTS, lambda t: t[0, :4].expand(5, 4)]


def step_in_layouts(device, optimizer_class, options):
    """Returns all the memory around the parameters, and the optimizer's state."""
    generator = torch.Generator().manual_seed(0)
    pairs = list(itertools.product(LAYOUTS, GRADIENT_LAYOUTS))
    bases = [torch.randn(6, 10, generator=generator).to(device) for _ in pairs]
    parameters = [layout(base) for base, (layout, _) in zip(bases, pairs, strict=True)]
    optimizer = optimizer_class(parameters, **options, fused=device == "npu")
    for _ in range(3):
        for parameter, (_, layout) in zip(parameters, pairs, strict=True):
            parameter.grad = place(layout(torch.randn(6, 10, generator=generator)), device)
        optimizer.step()
    return bases, optimizer.state_dict()["state"]


def step_scaled(device, optimizer_class, options, gradients, second_device):
    parameters = [torch.ones(70, device=device)[::2], torch.ones(3, device=second_device)]
    optimizer = optimizer_class(parameters, lr=0.1, **options, fused=device == "npu")
    scaler = torch.amp.GradScaler(device, init_scale=4)
    for values in gradients:
        for parameter, value in zip(parameters, values, strict=True):
            scaled = None if value is None else scaler.scale(torch.full_like(parameter, value))
            parameter.grad = scaled
        # Memory that the optimizer gets next is not zero.
        for parameter in parameters:
            torch.full_like(parameter, torch.nan)
        scaler.step(optimizer)
        scaler.update()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return parameters, optimizer.state_dict()["state"]


@on_device(ANYNPU_SIM_LAG_MS=0)
def test_fused_optimizers_step_as_unfused_ones(plugin):
    base = torch.zeros(4, device="npu")
    strided = base[::2]
    strided.grad = torch.ones(2, device="npu")
    SGD([strided], lr=1, fused=True).step()
    assert base.tolist() == [-1, 0, -1, 0]

    inf = torch.inf
    histories = [
        [(inf, 1), (1, inf), (2, 3), (inf, inf), (1, 5)],
        [(inf, 1), (2, None), (1, 3), (4, 2)],
        [(0, 0), (2, 3)],
    ]
    for optimizer_class, options in OPTIMIZERS:
        for rate in (0.1, torch.tensor(0.1)):
            results = [
                step_in_layouts(device, optimizer_class, {**options, "lr": rate})
                for device in ("npu", "cpu")
            ]
            assert_close(*results, check_device=False)
        for gradients, second_device in itertools.product(histories, ("npu:0", "npu:1")):
            assert_close(
                step_scaled("npu", optimizer_class, options, gradients, second_device),
                step_scaled("cpu", optimizer_class, options, gradients, "cpu"),
                check_device=False,
            )

    optimizer = SGD([base], momentum=0.9, fused=True)
    optimizer.state[base]["momentum_buffer"] = torch.zeros(2, device="npu")
    base.grad = torch.ones_like(base)
    with pytest.raises(RuntimeError, match="'momentum_buffer_list' has shape"):
        optimizer.step()


@on_device(SIMULATED, ranks=2, ANYNPU_SIM_LAG_MS=30)
def test_a_sharded_optimizer_consolidates_its_state(plugin):
    parameters = [torch.zeros(8, device="npu", requires_grad=True) for _ in range(2)]
    optimizer = ZeroRedundancyOptimizer(parameters, SGD, lr=1, momentum=0.9)
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 3)
    optimizer.step()
    # The last rank's own copy is the last thing that it queues.
    optimizer.consolidate_state_dict(to=1)
    if dist.get_rank() == 1:
        state = optimizer.state_dict()["state"]
        assert [state[i]["momentum_buffer"].tolist() for i in range(2)] == [[3] * 8] * 2
