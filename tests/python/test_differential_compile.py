"""Compiled code against eager code, forward and backward: random programs and real models.

ANYNPU_FUZZ_SCALE multiplies the number of programs, and ANYNPU_FUZZ_SEED chooses other ones.
"""

import os

import pytest
import torch
from torch.testing import assert_close

from on_device import plugin_env
from random_graphs import draw_program
from ranks import PLUGIN_CONFIGS, run_alone, run_ranks

SCALE = float(os.environ.get("ANYNPU_FUZZ_SCALE", "1"))
SEED = int(os.environ.get("ANYNPU_FUZZ_SEED", "0"))
# Of a tensor's largest value. Fused code rounds less often than eager code.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.06}


def assert_all_close(actual, expected, tolerance):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_close(
            ours.cpu(),
            theirs.cpu(),
            rtol=0,
            atol=tolerance * max(1.0, theirs.abs().max().item()),
            msg=lambda text, index=index: f"result {index}: {text}",
        )


def results_of(function, program, arguments):
    torch.manual_seed(program.seed)
    with torch.autocast(arguments[0].device.type, program.autocast, bool(program.autocast)):
        outputs = function(*arguments)
    if not program.differentiated:
        return outputs
    loss = sum((y.float() * torch.randn(y.shape).to(y.device)).sum() for y in outputs)
    return [*outputs, *torch.autograd.grad(loss, arguments, materialize_grads=True)]


def check_program(program, rank, device):
    function = program.function(rank)
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="anynpu", fullgraph=True, dynamic=program.dynamic)
    described = f"{program.source} {program.dtypes} {program.autocast}"
    tolerance = max(TOLERANCES[dtype] for dtype in TOLERANCES if str(dtype) in described)
    for rows in (6, 10) if program.dynamic else (6,):
        arguments = program.arguments(rank, rows, device)
        expected = results_of(function, program, arguments)
        ours = function if rank == program.eager_rank else compiled
        assert_all_close(results_of(ours, program, arguments), expected, tolerance)


def check_programs(rank, size, device, seeds):
    for seed in seeds:
        program = draw_program(seed, with_random_ops=device != "cpu")
        try:
            check_program(program, rank, device)
        except Exception as error:
            raise AssertionError(f"seed {seed} failed: {program}\n{program.source}") from error


def run_programs(device_type, count, place, **options):
    first = 1_000_000 * SEED + 100_000 * place
    seeds = range(first, first + max(1, round(count * SCALE)))
    run_ranks(check_programs, 2, device_type, seeds, limit=600 * max(1, SCALE), **options)


def test_random_programs_inside_inductor():
    run_programs("cpu", 1, 0)


@pytest.mark.parametrize("plugin", PLUGIN_CONFIGS)
def test_random_programs_on_the_device(plugin):
    place = 1 + list(PLUGIN_CONFIGS).index(plugin)
    run_programs("npu", 4, place, device=True, env=plugin_env(plugin))


def check_model(rank, size, family):
    import transformers

    torch.manual_seed(SEED)
    # This implementation loops over the experts, so graphs break and sizes vary.
    experts = {"num_local_experts": 3, "experts_implementation": "eager"}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,
        use_cache=False,
        **(experts if family == "mixtral" else {}),
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to("npu")
    tokens = torch.randint(32, (2, 6)).to("npu")
    results = []
    for each in (torch.compile(model, backend="anynpu"), model):
        with torch.autocast("npu", torch.bfloat16):
            output = each(tokens, labels=tokens)
        results.append([output.logits, *torch.autograd.grad(output.loss, model.parameters())])
    assert_all_close(*results, TOLERANCES[torch.bfloat16])
    if family == "mixtral":
        expected = model(tokens).logits
        model.set_experts_implementation("grouped_mm")  # the default, which counts integers
        assert_all_close([model(tokens).logits], [expected], TOLERANCES[torch.float32])


# A longer run tries each model under every plugin.
MODELS = [("llama", "ascend"), ("mixtral", "cpu")]
if SCALE > 1:
    MODELS = [(family, plugin) for family, _ in MODELS for plugin in PLUGIN_CONFIGS]


@pytest.mark.parametrize(("family", "plugin"), MODELS)
def test_a_real_model_under_autocast(family, plugin):
    run_alone(check_model, family, device=True, env=plugin_env(plugin))
