"""PyTorch's private parts are used only in the compat folders, and each use has a test."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh

import anynpu
from ranks import run_ranks

TESTS = Path(__file__).parent
PACKAGE = TESTS.parents[1] / "torch_ext" / "anynpu"
SOURCES = PACKAGE.parent / "csrc"

# For each compat file, the tests that fail when PyTorch changes what it relies on.
NOTICED_BY = {
    "compilers.py": [
        "test_fusion_inside_inductor",
        "test_differing_graphs_and_checkpoints_on_the_device",
    ],
    "device.py": ["test_random_numbers_depend_on_the_seed_and_offset_alone"],
    "distributed.py": ["test_groups_are_found_by_name", "test_profiler_and_flight_recorder"],
    "ordered_ops.py": [
        "test_plain_inductor_keeps_the_order",
        "test_differing_graphs_and_checkpoints_on_the_device",
    ],
    "recompute.py": ["test_differing_graphs_and_checkpoints_inside_inductor"],
    "styles.py": ["test_outputs_and_gradients_are_the_unsplit_models"],
    "tracing.py": ["test_traced_graphs_hold_the_ops_that_the_passes_look_for"],
    "version.py": ["test_another_torch_version_gets_a_clear_message"],
    "autograd_engine.h": ["test_a_refused_enable_device_says_why_and_changes_nothing"],
    "debug_wrapper.h": ["test_debug_mode"],
    "flight_recorder.h": ["test_profiler_and_flight_recorder"],
    "gloo_sockets.h": ["test_a_lost_rank_is_named_promptly"],
    "lazy_views.cpp": ["test_unusual_tensors"],
    "tensor_internals.h": [
        "test_packed_tensors_and_complex_numbers_are_compared_too",
        "test_any_tensor_can_be_cloned_lazily",
        "test_a_tangent_is_never_dropped",
    ],
}

# C++ has no mark for what is private, so this lists it. The interfaces that every PrivateUse1
# device and c10d backend implements are not on the list.
CPP_INTERNALS = re.compile(
    r"autograd::impl|autograd/engine\.h|impl::cow|impl/COW|FlightRecorderHook|ProcessGroupWrapper"
    r"|MathOpFallback|_fw_grad|\bTHP[A-Z]|TORCH_VERSION|/proc/self/fd"
)


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def private_uses(source):
    """Private names that the source imports from another package, or reads and does not define."""
    nodes = list(ast.walk(ast.parse(source)))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            defined.add(getattr(node, "attr", None) or getattr(node, "id", None))
    names = []
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                names += [part for alias in aliases for part in alias.name.split(".")]
            case ast.ImportFrom(level=0, module=module) if not module.startswith("anynpu"):
                names += [*module.split("."), *(alias.name for alias in node.names)]
            case ast.Attribute(value=owner, attr=name):
                if name not in defined or ast.unparse(owner) not in ("self", "super()"):
                    names.append(name)
            case ast.Call(func=ast.Name("getattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
                names.append(name)
    return sorted(filter(is_private, names))


def files_outside_compat(folder, *patterns):
    files = [file for pattern in patterns for file in folder.rglob(pattern)]
    assert files
    return [file for file in files if file.parent != folder / "compat"]


def test_each_way_to_use_a_private_name_is_found():
    source = """
import torch._dynamo
from torch._inductor import config
from torch.utils.checkpoint import _is_compiling
from . import _C
torch._C.read(mesh._names, getattr(group, "_rank"), self._inherited, self.__dict__)
self._own = self._own
"""
    expected = ["_C", "_dynamo", "_inductor", "_inherited", "_is_compiling", "_names", "_rank"]
    assert private_uses(source) == expected


def test_private_parts_are_used_only_in_the_compat_folders():
    found = {}
    for file in files_outside_compat(PACKAGE, "*.py", "*.pyi"):
        found[file] = private_uses(file.read_text())
    for file in files_outside_compat(SOURCES, "*.h", "*.cpp"):
        found[file] = CPP_INTERNALS.findall(file.read_text())
    assert {file: names for file, names in found.items() if names} == {}


def test_each_compat_file_has_its_tests():
    files = [*PACKAGE.glob("compat/[a-z]*.py"), *SOURCES.glob("compat/*")]
    assert {file.stem for file in files} == {Path(name).stem for name in NOTICED_BY}
    text = "".join(file.read_text() for file in TESTS.glob("test_*.py"))
    tests = set(re.findall(r"^def (test_\w+)", text, re.MULTILINE))
    assert {name for names in NOTICED_BY.values() for name in names} <= tests


def _find_groups(rank, size):
    from anynpu.compat import distributed

    mesh = init_device_mesh("cpu", (1, size), mesh_dim_names=("alone", "all"))
    assert distributed.resolve_group("") is dist.group.WORLD
    for dim, total in (("alone", rank + 1), ("all", 3)):
        name = distributed.mesh_group_name(mesh[dim])
        assert distributed.resolve_group(name) is mesh.get_group(dim)
        assert distributed.open_groups()[mesh.get_group(dim)] == name
        ops = distributed.functional_collectives
        assert ops.wait_tensor(ops.all_reduce(torch.tensor([rank + 1]), "sum", name)) == total
    group = dist.new_group()
    dist.destroy_process_group(group)
    assert group not in distributed.open_groups()


def test_groups_are_found_by_name():
    run_ranks(_find_groups, 2)


def test_traced_graphs_hold_the_ops_that_the_passes_look_for():
    from torch.fx.experimental.proxy_tensor import make_fx

    from anynpu.compat import tracing

    trace = make_fx(lambda x, weight: x @ weight.to(x.dtype), tracing_mode="symbolic")
    graph = trace(torch.ones(2, 3, 4), torch.ones(4, 5, dtype=torch.float64)).graph
    targets = {node.target for node in graph.nodes if tracing.is_operator(node.target)}
    assert {tracing.to_copy, tracing.unsafe_view} <= targets
    assert not tracing.is_operator(torch.matmul)

    x = graph.find_nodes(op="placeholder")[0].meta["val"]
    joined = tracing.call_on_fake_tensors(torch.ops.aten.cat.default, ([x, x],), {"dim": 1})
    assert isinstance(joined.shape[1], torch.SymInt)
    assert joined.shape == (2, 6, 4)

    state, drawn = tracing.run_and_save_rng_state(torch.rand_like, torch.empty(8))
    assert torch.equal(tracing.run_with_rng_state(state, torch.rand_like, torch.empty(8)), drawn)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_tangent_is_never_dropped():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        anynpu.eltwise([forward_ad.make_dual(torch.ones(2), torch.ones(2)), torch.ones(2)])
