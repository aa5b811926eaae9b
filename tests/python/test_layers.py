"""anynpu.nn, against the unsplit model."""

import copy
import runpy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close

import anynpu
from anynpu.nn import (
    ColumnParallelLinear,
    ColwiseParallel,
    MXLinear,
    RowParallelLinear,
    RowwiseParallel,
)
from on_device import on_device
from ranks import ROOT, run_ranks


def mlp(hidden=12, bias=True, dtype=torch.float64):
    torch.manual_seed(0)
    first, second = nn.Linear(8, hidden, bias), nn.Linear(hidden, 5, bias)
    return nn.Sequential(first, nn.ReLU(inplace=True), second).to(dtype)


def share(tensor, dim, group=None):
    if dim is None:
        return tensor
    parts = [*tensor.chunk(dist.get_world_size(group), dim), *[tensor.narrow(dim, 0, 0)] * 8]
    return parts[dist.get_rank(group)]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def check_step(split, model, shape, sequence_dim=None, device="cpu", **tolerance):
    """Compares the output and the input's gradient, and leaves the parameters' gradients."""
    x = torch.randn(shape, dtype=model[0].weight.dtype, requires_grad=True)
    own = share(x, sequence_dim).detach().to(device).requires_grad_()
    y, expected = split(own), model(x)
    assert y.is_contiguous()
    grad = torch.randn_like(expected)
    y.backward(share(grad, sequence_dim).to(device))
    expected.backward(grad)
    assert_close(y.cpu(), share(expected, sequence_dim), **tolerance)
    assert_close(own.grad.cpu(), share(x.grad, sequence_dim), **tolerance)
    with torch.no_grad():
        assert_close(split(own), y, **tolerance)


def check_gradients(split, model):
    for name, parameter in model.named_parameters():
        assert_close(whole(split.get_parameter(name).grad), parameter.grad)


def plain_layers(size, device="cpu", dtype=torch.float64):
    for hidden, bias, shape, dim in [
        (12, True, (8,), None),
        (7, True, (2, 3, 8), None),
        (1, False, (3, 8), None),
        (12, True, (0, 8), None),
        (12, True, (2 * size, 8), 0),
        (7, True, (3, 2 * size, 8), 1),
        (12, False, (1, size, 8), -2),
    ]:
        model = mlp(hidden, bias, dtype)
        options = {} if dim is None else {"sequence_parallel": True, "sequence_dim": dim}
        column = ColumnParallelLinear(model[0], **options)
        row = RowParallelLinear(model[2], dist.group.WORLD, **options)
        split = copy.deepcopy(nn.Sequential(column, model[1], row)).to(device)
        check_step(split, model, shape, dim, device)
        for name, split_dim in {"0.weight": 0, "0.bias": 0, "2.weight": 1, "2.bias": None}.items():
            if bias or "weight" in name:
                expected = share(model.get_parameter(name).grad, split_dim)
                assert_close(split.get_parameter(name).grad.cpu(), expected)


def parallelized(model, mesh, column=None, row=None):
    plan = {"0": ColwiseParallel(**column or {}), "2": RowwiseParallel(**row or {})}
    return parallelize_module(copy.deepcopy(model).to(mesh.device_type), mesh, plan)


def styles(mesh, dtype=torch.float64):
    gathered = {"output_layouts": Replicate()}, {"input_layouts": Replicate()}
    sequence = {"input_layouts": Shard(1)}, {"output_layouts": Shard(1)}
    for (column, row), dim, op in [
        ((None, None), None, "matmul_all_reduce"),
        (gathered, None, "matmul_all_reduce"),
        (({"use_local_output": False}, None), None, "matmul_all_reduce"),
        (sequence, 1, "all_gather_matmul"),
    ]:
        for hidden in (12, 7):
            model = mlp(hidden, dtype=dtype)
            split = parallelized(model, mesh, column, row)
            anynpu.reset_stats()
            check_step(split, model, (2, 2 * mesh.size(), 8), dim, mesh.device_type)
            check_gradients(split, model)
            assert sum(anynpu.stats()[op].values()) == 3


def dtensor_activations(mesh):
    for layout, length in [(Replicate(), 5), (Shard(1), 6), (Shard(1), 5), (Shard(2), 5)]:
        model = mlp()
        output = Shard(1) if length == 6 else Replicate()
        row = {"output_layouts": output, "use_local_output": False}
        split = parallelized(model, mesh, row=row)
        x = torch.randn(2, length, 8, dtype=torch.float64, requires_grad=True)
        own = distribute_tensor(x.detach(), mesh, [layout]).requires_grad_()
        y = split(own)
        assert y.placements == (output,)
        y.full_tensor().square().sum().backward()
        model(x).square().sum().backward()
        assert_close(whole(own.grad), x.grad)
        check_gradients(split, model)


def after_a_sequence_parallel_norm(mesh):
    model = mlp()
    split = parallelized(model, mesh, {"input_layouts": Shard(1)}, {"output_layouts": Shard(1)})
    norm = nn.LayerNorm(8, dtype=torch.float64)
    split.insert(0, parallelize_module(copy.deepcopy(norm), mesh, SequenceParallel()))
    check_step(split, model.insert(0, norm), (2, 6, 8), 1)
    check_gradients(split, model)


def under_autocast(mesh):
    model = mlp(dtype=torch.float32)
    split = parallelized(model, mesh)
    with torch.autocast("cpu", torch.bfloat16):
        check_step(split, model, (3, 8), rtol=0.02, atol=0.02)
    assert split[0].weight.grad.dtype == torch.float32


def odd_lengths_and_split_features(mesh):
    for shape, dim in [((2, 5, 7), 1), ((1, 7), 0), ((4, 7), 1)]:
        linear = nn.Linear(7, 5, dtype=torch.float64)
        x = torch.randn(shape, dtype=torch.float64)
        row = parallelize_module(
            copy.deepcopy(linear), mesh, RowwiseParallel(output_layouts=Shard(dim))
        )
        assert_close(row(share(x, -1)), share(linear(x), dim))
        if dim < x.ndim - 1:
            row = RowParallelLinear(linear, sequence_parallel=True, sequence_dim=dim)
            assert_close(row(share(x, -1)), share(linear(x), dim))
    column = parallelize_module(
        copy.deepcopy(linear), mesh, ColwiseParallel(input_layouts=Shard(1))
    )
    assert_close(column(share(x, 1)), share(linear(x), 1))


def replaced_parameters(mesh):
    weight, x = torch.tensor([[1.0], [2.0]]), torch.ones(1, 1)
    layer = nn.Linear(1, 2, bias=False)
    parallelize_module(layer, mesh, ColwiseParallel(output_layouts=Replicate()))
    for layout in (Replicate(), Shard(0), Shard(1)):
        layer.weight = nn.Parameter(distribute_tensor(weight, mesh, [layout]))
        assert layer(x).tolist() == [[1, 2]]
    layer.load_state_dict({"weight": weight}, assign=True)
    with pytest.raises(TypeError, match="weight of a split Linear is a plain tensor"):
        layer(x)
    other = init_device_mesh("cpu", (1, mesh.size()))
    layer.weight = nn.Parameter(distribute_tensor(weight, other, [Replicate(), Shard(0)]))
    with pytest.raises(ValueError, match="weight of a split Linear is on DeviceMesh"):
        layer(x)

    linear = nn.Linear(6, 6)
    for kind, name, value in [
        (ColumnParallelLinear, "weight", linear.weight),
        (ColumnParallelLinear, "bias", linear.bias),
        (RowParallelLinear, "weight", linear.weight),
        (RowParallelLinear, "bias", distribute_tensor(linear.bias.detach(), mesh, [Shard(0)])),
    ]:
        layer = kind(linear)
        setattr(layer, name, nn.Parameter(value))
        with pytest.raises(ValueError, match=f"the {name} .* expected this rank's share"):
            layer(torch.ones(6))


def refusals():
    with pytest.raises(ValueError, match="expected a dim before the features"):
        ColumnParallelLinear(nn.Linear(6, 6), sequence_parallel=True)(torch.ones(6))
    with pytest.raises(TypeError, match="linear is a Conv1d"):
        ColumnParallelLinear(nn.Conv1d(1, 1, 1))


def on_cpu(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    plain_layers(size)
    styles(mesh)
    dtensor_activations(mesh)
    after_a_sequence_parallel_norm(mesh)
    under_autocast(mesh)
    odd_lengths_and_split_features(mesh)
    refusals()
    if size > 1:
        replaced_parameters(mesh)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_outputs_and_gradients_are_the_unsplit_models(size):
    run_ranks(on_cpu, size)


@on_device(ranks=2)
def test_on_the_device(plugin):
    plain_layers(2, "npu", torch.float32)
    styles(init_device_mesh("npu", (2,)), torch.float32)


def compiled(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    for column, row, dim in [
        ({"output_layouts": Replicate()}, {"input_layouts": Replicate()}, None),
        ({"input_layouts": Shard(1)}, {"output_layouts": Shard(1)}, 1),
    ]:
        model = mlp(7)
        split = parallelized(model, mesh, column, row)
        check_step(torch.compile(split, backend="aot_eager", fullgraph=True), model, (2, 4, 8), dim)
        check_gradients(split, model)
    # An odd length, and a weight in another layout than the style's.
    model = mlp(7)
    split = parallelized(model, mesh, row={"output_layouts": Shard(1)})
    split[2].weight = nn.Parameter(split[2].weight.detach().redistribute(placements=[Shard(0)]))
    x = torch.randn(2, 5, 8, dtype=torch.float64)
    assert_close(torch.compile(split, backend="aot_eager", fullgraph=True)(x), share(model(x), 1))


def test_styles_compile_to_one_graph():
    run_ranks(compiled, 2)


def with_fsdp(rank, size, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = mlp()
    split = fully_shard(parallelized(model, mesh["tp"]), mesh=mesh["dp"])
    for _ in range(2):
        x = torch.randn(4, 8, dtype=torch.float64)
        for each, batch in ((model, x), (split, share(x, 0, mesh.get_group("dp")))):
            each(batch).square().mean().backward()
            torch.optim.SGD(each.parameters(), lr=0.5).step()
            each.zero_grad()
    dcp.save(split.state_dict(), checkpoint_id=folder)
    for other in (mlp(), parallelized(mlp(), init_device_mesh("cpu", (size,)))):
        dcp.load(other.state_dict(), checkpoint_id=folder)
        assert_close({name: whole(t) for name, t in other.state_dict().items()}, model.state_dict())


def test_styles_train_under_fsdp_and_their_checkpoint_loads_in_other_layouts(tmp_path):
    run_ranks(with_fsdp, 4, tmp_path)


def tiny_llama(rank, size):
    example = runpy.run_path(str(ROOT / "examples" / "tensor_parallel.py"))
    from transformers import LlamaConfig, LlamaForCausalLM

    for heads, tied in ((2, False), (3, True)):
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=101,
            hidden_size=48,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=6,
            num_key_value_heads=heads,
            tie_word_embeddings=tied,
            initializer_range=0.3,
        )
        model = LlamaForCausalLM(config).eval()
        prompt = torch.tensor([[5, 17, 99]])
        ours = example["split"](model, anynpu.nn, dist.group.WORLD)
        assert len(set(example["check"](ours, model, prompt, 8))) > 1
    stock = example["split"](model, example["parallel"], dist.new_group(backend="gloo"))
    example["compare"]({"ours": ours, "stock": stock}, prompt, 2)


def test_the_example_on_a_tiny_llama():
    run_ranks(tiny_llama, 2)


def rounded(x, format):
    return anynpu.mx_dequantize(*anynpu.mx_quantize(x, format), torch.float32).double()


@pytest.mark.parametrize("input_format", [None, "mxfp8"])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_mx_linear_rounds_both_operands_and_passes_gradients(format, input_format):
    torch.manual_seed(0)
    linear = nn.Linear(64, 9)
    layer = MXLinear(linear, format, input_format=input_format)
    x, grad = torch.randn(2, 3, 64, requires_grad=True), torch.randn(2, 3, 9)
    weight = rounded(linear.weight, format)
    y = layer(x)
    y.backward(grad)
    assert_close(y, (rounded(x, input_format or format) @ weight.T + linear.bias).float())
    assert_close(x.grad, (grad.double() @ weight).float())
    assert_close(layer.bias.grad, grad.sum((0, 1)))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_mx_linear_keeps_its_weight_through_casts_and_state_dicts(format):
    first, second = (MXLinear(nn.Linear(32, 4, bias=False), format) for _ in range(2))
    second.bfloat16().load_state_dict(first.state_dict())
    x = torch.randn(32).bfloat16()
    assert_close(second(x), first(x.float()).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["copy", "assign", "set"])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_mx_linear_takes_the_outputs_of_mx_quantize(format, way):
    layer = MXLinear(nn.Linear(32, 1, bias=False), format)
    data, scale = anynpu.mx_quantize(torch.ones(1, 32), format)
    if way == "set":
        layer.weight, layer.weight_scale = data, scale
    else:
        state = {"weight": data, "weight_scale": scale}
        layer.load_state_dict(state, assign=way == "assign")
        assert state["weight"] is data
    assert layer.bfloat16()(torch.ones(1, 32)).item() == 32


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("format", "data", "scales"),
    [("mxfp4", [0x66] * 32, [125, 126]), ("mxfp8", [0x78] * 64, [119, 120])],
)
def test_mx_linear_loads_a_state_dict_with_a_2d_weight(format, data, scales, assign):
    """As version 0.1.0 saved a weight of 32 ones and 32 twos."""
    state = {
        "bias": torch.tensor([0.5]),
        "weight": torch.tensor([data], dtype=torch.uint8),
        "weight_scale": torch.tensor([scales], dtype=torch.uint8),
    }
    layer = MXLinear(nn.Linear(64, 1), format)
    layer.load_state_dict(state, assign=assign)
    assert layer(torch.ones(64)).item() == 96.5


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_mx_linear_loads_a_distributed_checkpoint_with_a_2d_weight(tmp_path):
    data, scale = anynpu.mx_quantize(torch.ones(1, 64), "mxfp8")
    saved = {"weight": data.view(torch.uint8), "weight_scale": scale.view(torch.uint8)}
    dcp.save(saved, checkpoint_id=tmp_path)
    layer = MXLinear(nn.Linear(64, 1, bias=False), "mxfp8")
    dcp.load(layer.state_dict() | {"weight": layer.weight.flatten(1)}, checkpoint_id=tmp_path)
    assert layer(torch.ones(64)).item() == 64


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_from_pretrained_gives_the_same_model_or_refuses(format, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    class Quantised(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            mlp = self.model.layers[0].mlp
            mlp.up_proj = MXLinear(mlp.up_proj, format)

    config = LlamaConfig(
        vocab_size=8,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model, tokens = Quantised(config), torch.tensor([[1, 5, 2]])
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        LlamaForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(Quantised.from_pretrained(tmp_path)(tokens).logits, model(tokens).logits)


def test_mx_linear_refusals():
    linear = nn.Linear(32, 1)
    layer = MXLinear(linear, "mxfp8")
    with pytest.raises(TypeError, match=r"weight of an mxfp8 MXLinear has dtype torch\.float32"):
        layer.load_state_dict(linear.state_dict(), strict=False)
    with pytest.raises(TypeError, match="weight of an mxfp8 MXLinear"):
        layer.weight = linear.weight
    with pytest.raises(TypeError, match="weight of an mxfp8 MXLinear"):
        layer.weight = anynpu.mx_quantize(torch.ones(1, 64), "mxfp4")[0]
    with pytest.raises(TypeError, match="weight_scale of an mxfp8 MXLinear"):
        layer.load_state_dict(layer.state_dict() | {"weight_scale": torch.ones(1, 1)})
    with pytest.raises(ValueError, match="linear has 33 in_features"):
        MXLinear(nn.Linear(33, 1))
    with pytest.raises(ValueError, match="input_format is 'int8'"):
        MXLinear(nn.Linear(32, 1), input_format="int8")
