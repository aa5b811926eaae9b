"""Splits a pretrained Llama-style model over the ranks, checks it, and times it.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py

The model's code is not edited. It must generate the unsplit model's tokens and get its gradients.
The same plan then runs with PyTorch's own styles on Gloo, for comparison.
"""

import argparse
import copy
import statistics
import time
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, parallel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import anynpu.nn


def split(model: PreTrainedModel, styles: ModuleType, group: dist.ProcessGroup) -> PreTrainedModel:
    """`styles` is anynpu.nn or torch.distributed.tensor.parallel; nothing else differs."""
    model = copy.deepcopy(model)
    columns, rows = styles.ColwiseParallel, styles.RowwiseParallel
    plan = {
        "model.embed_tokens": rows(input_layouts=Replicate()),
        "model.layers.*.mlp.gate_proj": columns(),
        "model.layers.*.mlp.up_proj": columns(),
        "model.layers.*.mlp.down_proj": rows(),
        "lm_head": columns(output_layouts=Replicate()),
    }
    # A head can't be cut. Where the heads do not divide evenly, attention stays whole.
    if model.config.num_key_value_heads % group.size() == 0:
        plan["model.layers.*.self_attn.[qkv]_proj"] = columns()
        plan["model.layers.*.self_attn.o_proj"] = rows()
    parallel.parallelize_module(
        model, DeviceMesh.from_group(group, "cpu"), plan, src_data_rank=None
    )
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


@torch.no_grad()
def generate(model: PreTrainedModel, prompt: Tensor, count: int) -> tuple[list[int], list[float]]:
    """Greedy tokens and the seconds that each took; the first one's time is the prefill."""
    tokens, seconds, cache = [], [], None
    for _ in range(count):
        start = time.perf_counter()
        output = model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)
        prompt, cache = output.logits.argmax(-1), output.past_key_values
        tokens.append(prompt.tolist()[0][0])
        seconds.append(time.perf_counter() - start)
    return tokens, seconds


def gradient_error(model: PreTrainedModel, whole: PreTrainedModel, text: Tensor) -> float:
    """The largest relative error of any parameter's gradient in one training step."""
    for each in (model, whole):
        each(text, labels=text, use_cache=False).loss.backward()
    errors = []
    for name, parameter in whole.named_parameters():
        grad = model.get_parameter(name).grad
        grad = grad.full_tensor() if isinstance(grad, DTensor) else grad
        errors.append((grad - parameter.grad).norm() / parameter.grad.norm())
    model.zero_grad()
    whole.zero_grad()
    return float(torch.stack(errors).max())


def check(model: PreTrainedModel, whole: PreTrainedModel, prompt: Tensor, count: int) -> list[int]:
    tokens, expected = (generate(each, prompt, count)[0] for each in (model, whole))
    if tokens != expected:
        raise SystemExit(f"the split model generated {tokens}; expected {expected}")
    error = gradient_error(model, whole, torch.cat([prompt, torch.tensor([tokens])], 1))
    if not error < 1e-3:
        raise SystemExit(f"a gradient differs from the unsplit model's by {error:.1e} of its norm")
    say(f"Same {count} tokens as the unsplit model; gradients agree to {error:.1e}.")
    return tokens


def compare(models: dict[str, PreTrainedModel], prompt: Tensor, count: int) -> None:
    rounds = [
        {name: generate(model, prompt, count)[1] for name, model in models.items()}
        for _ in range(3)
    ]
    say(f"\n| tokens per second | prefill of {prompt.numel()} | decode |\n|---|---|---|")
    rates = []
    for name in models:
        prefill = prompt.numel() / statistics.median(each[name][0] for each in rounds)
        decode = 1 / statistics.median(step for each in rounds for step in each[name][1:])
        rates.append((prefill, decode))
        say(f"| {name} | {prefill:.0f} | {decode:.1f} |")
    say(f"| gain | {rates[0][0] / rates[1][0]:.2f}x | {rates[0][1] / rates[1][1]:.2f}x |")


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The history of the printing press begins")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--prefill", type=int, default=256, help="length of the timed prompt")
    arguments = parser.parse_args()
    if arguments.tokens < 2 or arguments.prefill < 1 or not arguments.prompt:
        parser.error("expected a prompt, --tokens of at least 2 and --prefill of at least 1")

    dist.init_process_group("anynpu")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    whole = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    ours = split(whole, anynpu.nn, dist.group.WORLD)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids
    say(arguments.prompt + tokenizer.decode(check(ours, whole, prompt, arguments.tokens)))

    stock = split(whole, parallel, dist.new_group(backend="gloo"))
    long_prompt = prompt.repeat(1, arguments.prefill)[:, : arguments.prefill]
    compare({"anynpu": ours, "PyTorch on Gloo": stock}, long_prompt, arguments.tokens)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
