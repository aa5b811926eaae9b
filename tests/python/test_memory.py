"""The memory that anynpu allocates for CPU tensors: results, and temporaries that must not stay."""

import resource

import torch
import torch.distributed as dist

from process_facts import private_mib
from ranks import run_ranks

MIB = 2**20


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def exchange_in_place(rank, size):
    large = torch.full((256 * MIB,), rank, dtype=torch.uint8)
    middle = large[: 16 * MIB]
    dist.all_to_all_single(middle, middle)
    faults = page_faults()
    for _ in range(21):
        dist.all_to_all_single(middle, middle)
    # Fresh memory would take 8 faults a call, even with huge pages.
    assert page_faults() - faults < 21 * 4

    before = private_mib()
    dist.all_to_all_single(large, large)
    assert private_mib() - before < 16
    for peer, part in enumerate(large.chunk(size)):
        assert part.min() == part.max() == peer


def clone_lazily(rank, size):
    x, weight = torch.ones(2048, 2), torch.ones(2, 1024)
    for produce, value in (
        (lambda: torch.ops.npu.matmul_all_reduce(x, weight), 2 * size),
        (lambda: torch.ops.npu.eltwise([x @ weight] * 3), 6),
    ):
        for written_first in (0, 1):
            y = produce()
            pair = [y, y._lazy_clone()]
            assert pair[0].const_data_ptr() == pair[1].const_data_ptr()
            pair[written_first].add_(1)
            pair[1 - written_first].sub_(1)
            assert pair[written_first].eq(value + 1).all()
            assert pair[1 - written_first].eq(value - 1).all()
        assert y.resize_(2 * y.numel())[0] == value - 1


def use_memory(rank, size):
    exchange_in_place(rank, size)
    clone_lazily(rank, size)


def test_temporaries_do_not_stay_and_large_results_clone_lazily():
    run_ranks(use_memory, 2)
