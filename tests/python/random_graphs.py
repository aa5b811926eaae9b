"""Random programs of tensor ops and collectives, for comparing compiled code with eager code.

A program is Python source, so that a failure can show it. All ranks draw the same program from a
seed, and its lines may depend on `rank`. Every value has the shape [2, rows, WIDTH].
"""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.utils.checkpoint import checkpoint

import anynpu

WIDTH = 4
INPUTS = ("a", "b", "c")
DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16)

# x and y are earlier values. w and bias are parameters, in the dtype of x.
LOCAL = (
    "{x} + {y}",
    "{x} + {x} - 0.5 * {y}",
    "torch.add({x}, {y}, alpha=-2) / 2",
    "{x} * {y} * 0.5",
    "{x} + {y}[0, 0]",
    "{x} + {y}.mean()",
    "{x} + {y}.transpose(0, 1).contiguous().transpose(0, 1)",
    "{x}.tanh()",
    "{x}.softmax(-1)",
    "{x}.to(torch.bfloat16)",
    "{x}.float()",
    "{x} @ {w}",
    "linear({x}, {w}, {bias}) + {y}",
    "{x}[..., :0] @ {w}[:0] + {y}",
    "anynpu.eltwise([{x}, {y}.to({x}.dtype)], 'sum', [0.5, -1.0])",
    "{x} + {y} if rank == 0 else {x} * {y}",
)
# Inductor draws other numbers than eager mode.
RANDOM = ("dropout({x}, 0.25)", "{x} * torch.rand({x}.shape, device={x}.device)")
# A product on its way to a reduction, or of a gathered tensor.
PRODUCTS = (
    "{x} @ {w}",
    "linear({x}, {w}, {bias})",
    "linear({x}, {w}, {bias} if rank == 0 else None)",
    "{x} @ {w} + {x} if rank == 1 else {x} @ {w}",
    "(lambda p: p + p.mean() if rank == 0 else p)({x} @ {w})",
    "{x}[..., : 1 + 3 * rank] @ {w}[: 1 + 3 * rank]",
    "{x}[..., : 2 * rank] @ {w}[: 2 * rank]",
    "({x}.flatten(0, 1)[:, :0] @ {w}[:0]).view(-1, {x}.shape[1], WIDTH)",
)
AROUND_PRODUCT = (
    "all_reduce({product}, 'sum') / 2",
    "all_reduce({product}, 'avg')",
    "reduce_scatter({product}, 0).expand(2, -1, -1)",
    "gather(reduce_scatter({product}, 1), 1)",
    "(lambda g: {product_of_g})(gather({x}, 0))[1:3]",
    "(lambda g: {product_of_g})(gather({x}, 1))[:, ::2]",
)
FUSED = (
    "anynpu.matmul_all_reduce({x}, {w}, {bias}) / 2",
    "anynpu.matmul_reduce_scatter({x}, {w}, None, None, 'avg').expand(2, -1, -1)",
    "anynpu.all_gather_matmul({x}, {w}, {bias})[0][1:3]",
)


def all_reduce(x, op):
    return funcol.wait_tensor(funcol.all_reduce(x, op, dist.group.WORLD))


def reduce_scatter(x, dim):
    return funcol.wait_tensor(funcol.reduce_scatter_single(x, "sum", dim, dist.group.WORLD))


def gather(x, dim):
    return funcol.wait_tensor(funcol.all_gather_single(x.contiguous(), dim, dist.group.WORLD))


@dataclass
class Program:
    seed: int
    source: str
    dtypes: list[torch.dtype]
    autocast: torch.dtype | None
    dynamic: bool
    differentiated: bool
    eager_rank: int | None  # the rank that does not compile, as if it had run out of recompiles

    def function(self, rank):
        scope = {**globals(), **vars(torch.nn.functional), "rank": rank}
        scope.update(anynpu=anynpu, checkpoint=checkpoint)
        exec(self.source, scope)
        return scope["program"]

    def arguments(self, rank, rows, device):
        generator = torch.Generator().manual_seed(2 * self.seed + rank)
        shapes = [(2, rows, WIDTH)] * len(INPUTS) + [(WIDTH, WIDTH), (WIDTH,)]
        values = [torch.randn(shape, generator=generator) / 2 for shape in shapes]
        return [
            value.to(dtype).to(device).requires_grad_(self.differentiated)
            for value, dtype in zip(values, self.dtypes, strict=True)
        ]


def _fill(draw, template, names, communicates):
    x, y = names[-1] if draw.random() < 0.5 else draw.choice(names), draw.choice(names)
    if communicates:
        x = f"{x}.to({draw.choice(DTYPES)})"  # the ranks' dtypes may have come to differ

    def operands(x):
        return {"x": x, "y": y, "w": f"w.to({x}.dtype)", "bias": f"bias.to({x}.dtype)"}

    product = draw.choice(PRODUCTS)
    # Under autocast, one rank's product may have been promoted.
    partial = f"({product.format(**operands(x))}).to(lowered or {x}.dtype)"
    of_gathered = product.format(**operands("g"))
    return template.format(product=partial, product_of_g=of_gathered, **operands(x))


def _lines(draw, names, count, local, shared):
    for _ in range(count):
        communicates = bool(shared) and draw.random() < 0.4
        line = _fill(draw, draw.choice(shared if communicates else local), names, communicates)
        names.append(f"v{len(names)}")
        yield f"{names[-1]} = {line}"


def draw_program(seed, with_random_ops):
    draw = random.Random(seed)
    local = LOCAL + (2 * RANDOM if with_random_ops else ())
    shared = AROUND_PRODUCT + FUSED
    eager_rank = draw.choice((None, None, 0, 1))
    autocast = draw.choice((None, None, torch.bfloat16, torch.float16))
    dtypes = [draw.choice(DTYPES) for _ in range(len(INPUTS) + 2)]
    names = list(INPUTS)
    body = [f"lowered = {autocast}", *_lines(draw, names, draw.randint(1, 4), local, shared)]
    if draw.random() < 0.5:
        # PyTorch repeats its own collectives in an eager checkpoint, but not all in a compiled one.
        inside = shared if eager_rank is None else FUSED
        inner, parameters = list(names), ", ".join((*names, "w", "bias"))
        lines = list(_lines(draw, inner, draw.randint(1, 4), local, inside))
        result = " + ".join(inner[len(names) :])
        body += [f"def block({parameters}):", *(f"    {line}" for line in lines)]
        body += [f"    return ({result}).tanh()"]
        body += [f"kept = checkpoint(block, {parameters}, use_reentrant=False)"]
        names.append("kept")
    body += _lines(draw, names, draw.randint(1, 3), local, shared)
    body.append(f"return [{', '.join(names[len(INPUTS) :])}]")
    source = "\n    ".join((f"def program({', '.join(INPUTS)}, w, bias):", *body))
    return Program(
        seed, source, dtypes, autocast, draw.random() < 0.3, draw.random() < 0.75, eager_rank
    )
