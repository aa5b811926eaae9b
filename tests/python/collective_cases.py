"""Every form of every collective, with the result that plain tensor arithmetic gives.

All ranks derive all ranks' inputs from a seed, so each can check its own outputs.
"""

import functools
import itertools
import random
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
LAYOUTS = ["dense", "offset", "stepped"]
FACTOR = 0.5

_FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def reduce_ops(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG", "PREMUL_SUM"]
    if dtype.is_floating_point:
        return ["SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX"]
    common = ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]
    return common if dtype == torch.bool else [*common, "AVG"]


def _widened(tensor):
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)


@dataclass
class Case:
    """One call. start() issues it and returns its works; check() comes after they have ended."""

    form: str
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    count: int = 5
    layout: str = "dense"
    seed: int = 0
    device: object = "cpu"
    group: object = field(default=None, repr=False)

    def start(self, async_op):
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        self.ranks = range(self.size)
        self.root = self.seed % self.size
        self.expected = []
        self.how = {"group": self.group, "async_op": async_op}
        works = getattr(self, f"_{self.form}")()
        return [work for work in (works if isinstance(works, list) else [works]) if work]

    def check(self):
        for tensor, expected in self.expected:
            got, want = _widened(tensor.cpu()), _widened(expected)
            if self.op == "AVG" and self.dtype in FLOATS + COMPLEX:
                agree = torch.allclose(got, want, rtol=torch.finfo(self.dtype).eps, atol=0)
            else:
                agree = torch.equal(got, want)
            assert agree, f"{self} on rank {self.rank}: got {got}, expected {want}"

    def run(self, async_op=False):
        for work in self.start(async_op):
            work.wait()
        self.check()

    def _values(self, rank, part=0, count=None):
        """Small numbers, so that a result does not depend on the order of its sum."""
        count = self.count if count is None else count
        generator = torch.Generator().manual_seed(hash((self.seed, rank, part)) % 2**31)
        low = -2 if self.dtype.is_signed else 0
        high = 2 if self.dtype == torch.bool else 3
        values = torch.randint(low, high, (count, 2), generator=generator, dtype=torch.int8)
        if self.dtype.is_complex:
            return torch.view_as_complex(values.float()).to(self.dtype)
        return values[:, 0].contiguous().to(self.dtype)

    def _uneven(self, *place):
        return random.Random(hash((self.seed, *place))).choice([0, 1, self.count, self.count + 3])

    def _reduced(self, part=0, count=None):
        values = [_widened(self._values(rank, part, count)) for rank in self.ranks]
        total = functools.reduce(_FOLDS[self.op], values)
        if self.op == "AVG":
            total = total / self.size
        return (total * FACTOR if self.op == "PREMUL_SUM" else total).to(self.dtype)

    def _tensor(self, values, expected=None):
        """Holds `values` now, and must hold `expected` afterwards; by default, the same."""
        layout = self.layout if self.rank % 2 == self.seed % 2 else "dense"
        around = torch.ones(2 * len(values) + 1).to(self.dtype)
        pick = {
            "dense": slice(len(values)),
            "offset": slice(1, len(values) + 1),
            "stepped": slice(1, None, 2),
        }[layout]
        around[pick] = values
        afterwards = around.clone()
        afterwards[pick] = values if expected is None else expected
        around = around.to(self.device)
        self.expected.append((around, afterwards))
        return around[pick]

    def _output(self, expected):
        return self._tensor(torch.zeros(len(expected)).to(self.dtype), expected)

    def _mine(self, part=0, count=None):
        return self._tensor(self._values(self.rank, part, count))

    def _op(self):
        if self.op == "PREMUL_SUM":
            return dist._make_nccl_premul_sum(FACTOR)
        return getattr(ReduceOp, self.op)

    def _coalesced(self, issue):
        with dist._coalescing_manager(self.group, async_ops=self.how["async_op"]) as manager:
            self.how = {"group": self.group, "async_op": False}
            for part in range(3):
                issue(part, self.count + part)
        return manager.works

    def _all_reduce(self, part=0, count=None):
        tensor = self._tensor(self._values(self.rank, part, count), self._reduced(part, count))
        return dist.all_reduce(tensor, self._op(), **self.how)

    def _all_reduce_coalesced(self):
        return self._coalesced(self._all_reduce)

    def _reduce(self):
        expected = self._reduced() if self.rank == self.root else None
        tensor = self._tensor(self._values(self.rank), expected)
        return dist.reduce(tensor, group_dst=self.root, op=self._op(), **self.how)

    def _reduce_scatter(self, count_of=lambda rank: None):
        inputs = [self._mine(rank, count_of(rank)) for rank in self.ranks]
        output = self._output(self._reduced(self.rank, count_of(self.rank)))
        return dist.reduce_scatter(output, inputs, self._op(), **self.how)

    def _reduce_scatter_uneven(self):
        return self._reduce_scatter(self._uneven)

    def _reduce_scatter_single(self, part=0, count=None):
        count = self.count if count is None else count
        mine = self._reduced(part, count * self.size)[self.rank * count :][:count]
        whole = self._mine(part, count * self.size)
        return dist.reduce_scatter_single(self._output(mine), whole, self._op(), **self.how)

    def _reduce_scatter_coalesced(self):
        return self._coalesced(self._reduce_scatter_single)

    def _broadcast(self):
        tensor = self._tensor(self._values(self.rank), self._values(self.root))
        return dist.broadcast(tensor, group_src=self.root, **self.how)

    def _all_gather(self, count_of=lambda rank: None):
        outputs = [self._output(self._values(rank, 0, count_of(rank))) for rank in self.ranks]
        return dist.all_gather(outputs, self._mine(0, count_of(self.rank)), **self.how)

    def _all_gather_uneven(self):
        return self._all_gather(self._uneven)

    def _all_gather_single(self, part=0, count=None):
        output = self._output(torch.cat([self._values(rank, part, count) for rank in self.ranks]))
        return dist.all_gather_single(output, self._mine(part, count), **self.how)

    def _all_gather_coalesced(self):
        return self._coalesced(self._all_gather_single)

    def _gather(self):
        senders = self.ranks if self.rank == self.root else []
        outputs = [self._output(self._values(rank)) for rank in senders] or None
        return dist.gather(self._mine(), outputs, group_dst=self.root, **self.how)

    def _gather_single(self):
        whole = torch.cat([self._values(rank) for rank in self.ranks])
        output = self._output(whole) if self.rank == self.root else None
        return dist.gather_single(self._mine(), output, group_dst=self.root, **self.how)

    def _scatter(self):
        inputs = [self._mine(rank) for rank in self.ranks] if self.rank == self.root else None
        output = self._output(self._values(self.root, self.rank))
        return dist.scatter(output, inputs, group_src=self.root, **self.how)

    def _pairs(self, count_of):
        sent = [self._values(self.rank, to, count_of(self.rank, to)) for to in self.ranks]
        return sent, [self._values(by, self.rank, count_of(by, self.rank)) for by in self.ranks]

    def _all_to_all(self):
        sent, received = self._pairs(self._uneven)
        outputs, inputs = list(map(self._output, received)), list(map(self._tensor, sent))
        return dist.all_to_all(outputs, inputs, **self.how)

    def _all_to_all_single(self):
        sent, received = self._pairs(lambda *place: None)
        output, whole = self._output(torch.cat(received)), self._tensor(torch.cat(sent))
        return dist.all_to_all_single(output, whole, **self.how)

    def _all_to_all_single_uneven(self):
        sent, received = self._pairs(self._uneven)
        output, whole = self._output(torch.cat(received)), self._tensor(torch.cat(sent))
        splits = list(map(len, received)), list(map(len, sent))
        return dist.all_to_all_single(output, whole, *splits, **self.how)

    def _ring(self, tag):
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        how = {"group": self.group, "tag": tag}
        return [
            dist.P2POp(dist.isend, self._mine(), group_peer=after, **how),
            dist.P2POp(dist.irecv, self._output(self._values(before)), group_peer=before, **how),
        ]

    def _batch_isend_irecv(self):
        return dist.batch_isend_irecv(self._ring(tag=0))

    def _tagged_messages(self):
        send, recv = self._ring(tag=1 + self.seed % 1000)
        return [
            dist.isend(send.tensor, group=self.group, tag=send.tag, group_dst=send.group_peer),
            dist.irecv(recv.tensor, group=self.group, tag=recv.tag, group_src=recv.group_peer),
        ]

    def _barrier(self):
        return dist.barrier(**self.how)


REDUCTIONS = ["all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter"]
REDUCTIONS += ["reduce_scatter_uneven", "reduce_scatter_single", "reduce_scatter_coalesced"]
MOVES = ["broadcast", "all_gather", "all_gather_uneven", "all_gather_single"]
MOVES += ["all_gather_coalesced", "gather", "gather_single", "scatter", "all_to_all"]
MOVES += ["all_to_all_single", "all_to_all_single_uneven", "batch_isend_irecv"]
MOVES += ["tagged_messages", "barrier"]
FORMS = REDUCTIONS + MOVES


def every_case(counts, **fixed):
    """Each form with each dtype and reduce op; sizes, layouts and roots vary among them."""
    choose = random.Random(0).choice
    seeds = itertools.count()
    for form, dtype in itertools.product(FORMS, DTYPES):
        for op in reduce_ops(dtype) if form in REDUCTIONS else ["SUM"]:
            yield Case(form, dtype, op, choose(counts), choose(LAYOUTS), next(seeds), **fixed)


def random_case(rng, largest, forms=FORMS, **fixed):
    form, dtype = rng.choice(forms), rng.choice(DTYPES)
    op = rng.choice(reduce_ops(dtype)) if form in REDUCTIONS else "SUM"
    count = int(largest ** rng.random() ** 2) - 1
    return Case(form, dtype, op, count, rng.choice(LAYOUTS), rng.randrange(2**30), **fixed)
