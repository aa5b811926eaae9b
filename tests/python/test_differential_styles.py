"""Our styles against PyTorch's and the unsplit model, over layouts, ties and ways of loading.

Ours give the unsplit model's values and gradients, laid out as PyTorch's are. They may refuse only
a plain parameter, or with the very error that PyTorch's raise.
"""

import contextlib
import copy
import os
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.testing import assert_close

import anynpu.nn
from ranks import run_ranks

SCALE = float(os.environ.get("ANYNPU_FUZZ_SCALE", "1"))
SEED = int(os.environ.get("ANYNPU_FUZZ_SEED", "0"))


def spread(tensor, mesh, layout):
    tensor = tensor.detach().clone()
    if layout == Partial():  # unequal terms, so that no rank holds the value
        share = (mesh.get_local_rank() + 1) / sum(range(mesh.size() + 1))
        return DTensor.from_local(tensor * share, mesh, [layout])
    return distribute_tensor(tensor, mesh, [layout], src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def normal(layout, dims):
    return Shard(layout.dim % dims) if isinstance(layout, Shard) else layout


def any_layout(draw, dims):
    return draw.choice([Replicate(), Partial(), *map(Shard, range(dims))])


@dataclass
class LinearCase:
    style: str
    options: dict
    shape: list  # of the input
    out_features: int
    bias: bool
    x_layout: object
    x_is_plain: bool
    loading: str
    loaded_layouts: dict  # None for a plain tensor


def draw_linear_case(draw, size):
    def extent():
        return draw.choice([1, 2, 3, 5, 7, size, size, 2 * size])

    style = draw.choice(["ColwiseParallel", "RowwiseParallel"])
    shape = [extent() for _ in range(draw.choice([1, 2, 2, 3, 3, 4]))]
    dims = len(shape)
    features = draw.choice([Shard(-1), Shard(-1), Shard(-1), Replicate(), Replicate(), Shard(0)])
    other = draw.choice([Replicate(), Shard(draw.randrange(dims)), Shard(draw.randrange(-dims, 0))])
    layouts = (other, features) if style == "ColwiseParallel" else (features, other)
    options = dict(zip(("input_layouts", "output_layouts"), layouts, strict=True))
    options["use_local_output"] = draw.random() < 0.5

    # PyTorch takes a plain input for one of equal shares.
    x_layout = normal(layouts[0], dims)
    is_even = not isinstance(x_layout, Shard) or shape[x_layout.dim] % size == 0
    x_is_plain = is_even and draw.random() < 0.6
    if not x_is_plain and draw.random() < 0.5:
        x_layout = any_layout(draw, dims)

    loading = draw.choice(["none", "none", "copy", "assign", "set", "set other size"])
    bias = draw.random() < 0.7
    loaded = {"weight": any_layout(draw, 2)} | ({"bias": any_layout(draw, 1)} if bias else {})
    if draw.random() < 0.15:
        loaded[draw.choice(list(loaded))] = None
    return LinearCase(style, options, shape, extent(), bias, x_layout, x_is_plain, loading, loaded)


def load(layer, state, way, layouts, mesh):
    if way == "copy":
        layouts = {name: tensor.placements[0] for name, tensor in layer.state_dict().items()}
    state = {
        name: tensor.clone() if layouts[name] is None else spread(tensor, mesh, layouts[name])
        for name, tensor in state.items()
    }
    if way in ("copy", "assign"):
        layer.load_state_dict(state, assign=way == "assign")
        return
    for name, tensor in state.items():
        setattr(layer, name, nn.Parameter(tensor))


def run_linear(case, styles, linear, x, grad, mesh):
    """This rank's output, its layout and shape if it is a DTensor, and the whole gradients."""
    layer = copy.deepcopy(linear)
    if case.loading != "none":
        out_features = case.out_features + (3 if case.loading == "set other size" else 0)
        layer = nn.Linear(case.shape[-1], out_features, case.bias, dtype=torch.float64)
    style = getattr(styles, case.style)(**case.options)
    parallel.parallelize_module(layer, mesh, style, src_data_rank=None)
    if case.loading != "none":
        load(layer, linear.state_dict(), case.loading, case.loaded_layouts, mesh)

    own = spread(x, mesh, case.x_layout).requires_grad_()
    y = layer(own.to_local() if case.x_is_plain else own)
    layout = (normal(y.placements[0], y.ndim), y.shape) if isinstance(y, DTensor) else None
    y = y.to_local() if layout else y
    y.backward(spread(grad, mesh, normal(case.options["output_layouts"], x.ndim)).to_local())
    return y.detach() + 0, layout, [whole(each.grad) for each in (own, *layer.parameters())]


def check_linear(case, mesh, stock_mesh):
    linear = nn.Linear(case.shape[-1], case.out_features, case.bias, dtype=torch.float64)
    x = torch.randn(case.shape, dtype=torch.float64, requires_grad=True)
    y = linear(x)
    grad = torch.randn_like(y)
    gradients = torch.autograd.grad(y, [x, *linear.parameters()], grad)
    output = normal(case.options["output_layouts"], x.ndim)
    layout = None if case.options["use_local_output"] else (output, y.shape)

    results = []
    for styles, each_mesh in ((anynpu.nn, mesh), (parallel, stock_mesh)):
        try:
            results.append(run_linear(case, styles, linear, x, grad, each_mesh))
        except Exception as error:
            results.append(error)
    ours, stock = results
    if isinstance(ours, Exception):
        is_plain = case.loading not in ("none", "copy") and None in case.loaded_layouts.values()
        # Our styles leave some layouts to PyTorch's code, and then fail as it does.
        is_shared = str(ours).splitlines()[:1] == str(stock).splitlines()[:1]
        if not is_shared and not (is_plain and "is a plain tensor" in str(ours)):
            raise ours
    for result in results:
        if not isinstance(result, Exception):
            local, actual_layout, actual_gradients = result
            assert actual_layout == layout
            assert_close(local, spread(y, mesh, output).to_local())
            assert_close(actual_gradients, list(gradients))
    return results


def new_mesh(name):
    """DTensor's caches take meshes of the same ranks and name for one."""
    return DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=(name,))


@contextlib.contextmanager
def seeded_case(number):
    seed = SEED + number
    torch.manual_seed(seed)
    try:
        yield random.Random(seed)
    except Exception as error:
        raise AssertionError(f"the first case with ANYNPU_FUZZ_SEED={seed} fails") from error


def linear_cases(rank, size, count):
    """Returns the number of cases in which both styles gave values."""
    meshes = [new_mesh("ours"), new_mesh("stock")]
    compared = 0
    for number in range(count):
        with seeded_case(number) as draw:
            case = draw_linear_case(draw, size)
            if rank == 0:
                print(f"seed {SEED + number}: {case}", flush=True)
            results = check_linear(case, *meshes)
        compared += not any(isinstance(result, Exception) for result in results)
        # With some unequal shares, DTensor's ranks make different calls, which breaks the group.
        for side, result in enumerate(results):
            if isinstance(result, dist.DistBackendError):
                meshes[side] = new_mesh(f"side {side} after case {number}")
    return compared


@pytest.mark.parametrize("size", [2, 3])
def test_one_linear(size):
    count = max(1, round(80 * SCALE))
    assert min(run_ranks(linear_cases, size, count, limit=600 + count)) >= count // 2


def split_llama(model, styles, mesh, ends):
    plan = {
        "model.layers.*.mlp.gate_proj": styles.ColwiseParallel(),
        "model.layers.*.mlp.up_proj": styles.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": styles.RowwiseParallel(),
        "model.layers.*.self_attn.[qkv]_proj": styles.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": styles.RowwiseParallel(),
    }
    for name, style in zip(("model.embed_tokens", "lm_head"), ends, strict=True):
        if style:
            plan[name] = getattr(styles, style)(
                input_layouts=Replicate(), output_layouts=Replicate()
            )
    split = parallel.parallelize_module(copy.deepcopy(model), mesh, plan, src_data_rank=None)
    split.tie_weights()
    return split


def llama_step(model, tokens):
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return output.logits + 0, {name: whole(each.grad) for name, each in model.named_parameters()}


def llama_cases(rank, size, count):
    from transformers import LlamaConfig, LlamaForCausalLM

    mesh = init_device_mesh("cpu", (size,))
    styles = ("ColwiseParallel", "RowwiseParallel")
    all_ends = [(embedding, head) for embedding in (None, *styles) for head in styles]
    for number in range(count):
        with seeded_case(number) as draw:
            config = LlamaConfig(
                vocab_size=draw.choice([16, 17]),
                hidden_size=8,
                intermediate_size=draw.choice([6, 12]),
                num_hidden_layers=1,
                num_attention_heads=2,
                tie_word_embeddings=True,
                initializer_range=0.3,
            )
            model = LlamaForCausalLM(config)
            tokens = torch.randint(16, (2, draw.choice([4, 5])))
            ends = all_ends[(SEED + number) % len(all_ends)]
            ours, stock = (split_llama(model, each, mesh, ends) for each in (anynpu.nn, parallel))
            if ends[0] is None:
                with pytest.raises(TypeError, match="is a plain tensor"):
                    ours(tokens)
                with pytest.raises(RuntimeError, match="mixed"):
                    stock(tokens)
                continue
            expected = llama_step(model, tokens)
            assert_close(llama_step(ours, tokens), expected, rtol=1e-4, atol=1e-4)
            assert_close(llama_step(stock, tokens), expected, rtol=1e-4, atol=1e-4)


def test_a_llama_with_tied_weights():
    count = max(1, round(6 * SCALE))
    run_ranks(llama_cases, 2, count, limit=600 + 10 * count)
