"""Random programs of messages, collectives, polls, pauses, failures and destroys: each simulator
must give what the same program gives on CPU tensors."""

import os
import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from on_device import plugin_env
from ranks import run_ranks

SCALE = int(os.environ.get("ANYNPU_FUZZ_SCALE", "1"))
SEED = int(os.environ.get("ANYNPU_FUZZ_SEED", "0"))
RANKS = 3
# On both sides of what a send can finish without its receive, and of what goes through the host.
COUNTS = [0, 1, 300, 16384, 32768, 32769, 70001]
COLLECTIVES = ["sum", "avg", "max", "broadcast", "gather", "scatter", "all_to_all", "fused"]
ENDINGS = ["none", "none", "disagree", "wrong dtype", "leave", "abort", "leave after sending"]


def draw_program(seed):
    """Steps (rank, verb, arguments) in an order in which none waits for a later one."""
    draw = random.Random(seed)
    chains = []  # each keeps its order when they are shuffled together
    for tag in range(draw.randint(2, 6)):
        source, target = draw.randrange(RANKS), draw.randrange(RANKS)
        group, from_any = draw.randrange(2), tag > 0 and draw.random() < 0.3
        sends, receives, waits = [], [], []
        for index in range(draw.randint(1, 3)):
            name, count = f"message {tag}.{index}", draw.choice(COUNTS)
            shared = (name, group, tag, count, draw.random() < 0.2)
            sends.append((source, "isend", (*shared, target)))
            receives.append((target, "irecv", (*shared, None if from_any else source)))
            waits.append((target, "finish", (f"{name} irecv", draw.random() < 0.3)))
            send_wait = (source, "finish", (f"{name} isend", draw.random() < 0.3))
            (sends if count <= 300 and draw.random() < 0.5 else waits).append(send_wait)
        draw.shuffle(waits)
        chains.append(shuffled_together(draw, [sends, receives]) + waits)
    for group in range(2):
        chain = []
        for index in range(draw.randint(0, 4)):
            name, kind = f"collective {group}.{index}", draw.choice(COLLECTIVES)
            arguments = (name, group, kind, draw.choice(COUNTS[1:4]), draw.randrange(RANKS))
            ranks = draw.sample(range(RANKS), RANKS)
            if kind == "fused" or draw.random() < 0.3:
                chain.append((None, "collective", (*arguments, False)))
                continue
            chain += [(rank, "collective", (*arguments, True)) for rank in ranks]
            chain += [(rank, "finish", (name, draw.random() < 0.3)) for rank in ranks[::-1]]
        chains.append(chain)
    chains.append([(draw.randrange(RANKS), "pause", (draw.random() / 50,)) for _ in range(3)])
    chains.append([(draw.randrange(RANKS), "poll", ()) for _ in range(4)])
    return shuffled_together(draw, chains), draw.choice(ENDINGS)


def shuffled_together(draw, chains):
    turns = [index for index, chain in enumerate(chains) for _ in chain]
    draw.shuffle(turns)
    steps = [iter(chain) for chain in chains]
    return [next(steps[turn]) for turn in turns]


class Run:
    def __init__(self, rank, device):
        self.rank, self.device = rank, device
        self.groups = [dist.new_group(timeout=timedelta(seconds=100)) for _ in range(2)]
        self.works, self.results = {}, {}

    def values(self, name, count, is_strided=False):
        start = sum(name.encode()) + self.rank
        values = ((torch.arange(count * (1 + is_strided)) + start) % 7 * 3.0).to(self.device)
        return values[::2] if is_strided else values

    def isend(self, name, group, tag, count, is_strided, target):
        tensor = self.values(name, count, is_strided)
        self.works[f"{name} isend"] = self.groups[group].send([tensor], target, tag)

    def irecv(self, name, group, tag, count, is_strided, source):
        tensor = self.results[name] = self.values("inbox", count + (tag > 0), is_strided)
        self.works[f"{name} irecv"] = dist.irecv(tensor, source, self.groups[group], tag)

    def collective(self, name, group, kind, count, root, async_op):
        options = {"group": self.groups[group], "async_op": async_op}
        own, each = self.values(name, count), self.values(name, RANKS * count)
        parts = list(each.view(RANKS, count)) if self.rank == root else None
        if kind == "fused":
            import anynpu

            x = self.values(name, 24).view(6, 4)
            own, work = anynpu.matmul_all_reduce(x, x.t(), group=self.groups[group]), None
        elif kind == "broadcast":
            work = dist.broadcast(own, root, **options)
        elif kind in ("gather", "scatter"):
            work = getattr(dist, kind)(own, parts, root, **options)
        elif kind == "all_to_all":
            work = dist.all_to_all_single(each, each.clone(), **options)
        else:
            work = dist.all_reduce(own, getattr(dist.ReduceOp, kind.upper()), **options)
        self.works[name] = work
        self.results[name], self.results[f"{name} parts"] = own, each

    def finish(self, name, by_polling):
        work = self.works.pop(name)
        while by_polling and not work.is_completed():
            time.sleep(0.001)
        work.wait()

    def pause(self, seconds):
        time.sleep(seconds)

    def poll(self):
        for work in filter(None, self.works.values()):
            work.is_completed()

    def end(self, how):
        """What the ranks see when the last one does something else than they do."""
        group, is_odd = self.groups[0], self.rank == RANKS - 1
        tensor = self.values(how, 4)
        try:
            if how == "disagree":
                dist.all_reduce(tensor, dist.ReduceOp.AVG if is_odd else dist.ReduceOp.SUM, group)
            elif how == "wrong dtype" and self.rank == 0:
                dist.recv(tensor, RANKS - 1, group)
            elif how == "leave after sending" and self.rank == 0:
                time.sleep(0.05)
                dist.recv(tensor, RANKS - 1, group)
            elif how in ("wrong dtype", "leave after sending") and is_odd:
                dist.send(tensor.int() if how == "wrong dtype" else tensor, 0, group)
            elif how == "abort" and is_odd:
                group.abort()
            elif how in ("leave", "abort") and not is_odd:
                dist.all_reduce(tensor, group=group)
            return tensor.tolist()
        except dist.DistBackendError as error:
            return "disagree" if "disagree" in str(error) else "failed"
        finally:
            for each in self.groups:
                dist.destroy_process_group(each)


def _compare(rank, size, seeds):
    for seed in seeds:
        steps, ending = draw_program(seed)
        outcomes = []
        for device in ("cpu", "npu"):
            run = Run(rank, device)
            for who, verb, arguments in steps:
                if who in (None, rank):
                    getattr(run, verb)(*arguments)
            results = {name: tensor.cpu() for name, tensor in run.results.items()}
            dist.barrier()
            outcomes.append((results, run.end(ending)))
        (expected, expected_end), (found, found_end) = outcomes
        torch.testing.assert_close(
            found, expected, rtol=0, atol=0, msg=lambda text, seed=seed: f"seed {seed}: {text}"
        )
        assert found_end == expected_end, f"seed {seed}, ending {ending!r}"


STRICT = {"ANYNPU_SIM_QUEUE_DEPTH": 12, "ANYNPU_SIM_SILENT_PEER_LOSS": 1}
SETTINGS = {
    "ascend": plugin_env("ascend"),
    "ascend, strict": plugin_env("ascend", ANYNPU_SIM_ENQUEUE_BLOCKS="first", **STRICT),
    "cambricon": plugin_env("cambricon"),
    "cambricon, strict": plugin_env("cambricon", ANYNPU_SIM_ENQUEUE_BLOCKS="always", **STRICT),
    "mixed": [plugin_env(plugin) for plugin in ("ascend", "cambricon", "cpu")],
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_program_gives_on_a_card_what_it_gives_on_the_cpu(setting):
    first = 1_000_000 * SEED + 10_000 * list(SETTINGS).index(setting)
    seeds = range(first, first + 6 * SCALE)
    run_ranks(_compare, RANKS, seeds, env=SETTINGS[setting], device=True, limit=600 * SCALE)
