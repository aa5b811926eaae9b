"""`python -m anynpu replay`: reruns a dump under another config and compares the results."""

import argparse
import contextlib
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from .. import _C
from ._compare import Difference, compare
from ._reader import Call, DumpError, as_bytes, from_bytes, read_dump

_MOST_LISTED = 20


@dataclass
class _Result:
    call: Call
    rank: int  # of the process that differs most
    difference: Difference

    @property
    def label(self) -> str:
        record = next(part.record for part in self.call.parts if part.rank == self.rank)
        inputs = ", ".join(f"{entry['dtype']}{entry['shape']}" for entry in record["inputs"][:4])
        route = f"{record['plugin']}, {record['route']}"
        return f"call {record['index']} of rank {self.rank}: {record['name']}({inputs}) on {route}"


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number, 0 or more, got {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, help="a dump's folder")
    parser.add_argument("--config", type=Path, help="the config to rerun under (default: cpu)")
    parser.add_argument(
        "--tolerance", type=_tolerance, help="largest relative error (default: by dtype)"
    )


def _replay(call: Call, replayer: _C.Replayer, tolerance: float | None) -> _Result:
    recorded = [part.load_tensors() for part in call.parts]
    inputs = [[as_bytes(tensor) for tensor in tensors.inputs] for tensors in recorded]
    outputs = replayer.run([part.record for part in call.parts], inputs)
    results = [_Result(call, call.parts[0].rank, Difference(0, 0))]
    for part, tensors, rerun in zip(call.parts, recorded, outputs, strict=True):
        for expected, data in zip(tensors.outputs, rerun, strict=True):
            actual = from_bytes(data, expected)
            difference = compare(part.record, tensors.inputs, expected, actual, tolerance)
            results.append(_Result(call, part.rank, difference))
    return max(results, key=lambda result: result.difference.severity)


def _print_table(results: list[_Result]) -> None:
    by_name: dict[str, list[Difference]] = {}
    for result in results:
        by_name.setdefault(result.call.parts[0].record["name"], []).append(result.difference)
    print(f"{'op':<22} {'calls':>7} {'failed':>7} {'worst error':>12} {'tolerance':>10}")
    for name, differences in by_name.items():
        worst = max(differences, key=lambda difference: difference.severity)
        failed = sum(difference.fails for difference in differences)
        counts = f"{len(differences):>7} {failed:>7}"
        print(f"{name:<22} {counts} {worst.error:>12.2e} {worst.tolerance:>10.0e}")


def _run(arguments: argparse.Namespace) -> int:
    # The shell that made the dump probably still names its config.
    os.environ.pop("ANYNPU_PLUGIN", None)
    _C.configure(arguments.config or Path(__file__).parents[1] / "configs" / "cpu.yaml")
    calls, gaps = read_dump(arguments.dir)
    gaps += [call.gap for call in calls if call.gap]
    whole = [call for call in calls if not call.gap]
    if not whole:
        cause = f" ({gaps[0]})" if gaps else ""
        raise DumpError(
            f"{arguments.dir}: none of its {len(calls)} calls can be rerun; expected a dump made "
            f"with `tensors: true` on every rank{cause}"
        )
    print(f"Replaying {len(whole)} calls on the {_C.plugin().name} plugin.")
    if len(whole) < len(calls):
        print(f"Skipping {len(calls) - len(whole)} that lack tensors or some rank's record.")

    replayer = _C.Replayer(_C.plugin())
    results = []
    for call in whole:
        try:
            results.append(_replay(call, replayer, arguments.tolerance))
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise DumpError(f"{call.parts[0].origin}: cannot be rerun: {error!r}") from error
    _print_table(results)

    failures = [result for result in results if result.difference.fails]
    for gap in gaps[:_MOST_LISTED]:
        print(f"Incomplete: {gap}")
    if not failures and gaps:
        print("The replayed calls are within tolerance, but the dump is incomplete.")
        return 3
    if not failures:
        print("All within tolerance.")
        return 0
    for place, result in enumerate(failures[:_MOST_LISTED]):
        lead = "then" if place else "First out of tolerance:"
        print(f"{lead} {result.label}, error {result.difference.error:.2e}")
    return 1


def main(arguments: argparse.Namespace) -> int:
    """0 if all calls agree, 1 if some call does not, 2 or 3 for an unusable or incomplete dump."""
    try:
        return _run(arguments)
    except (DumpError, OSError, ValueError, RuntimeError) as error:
        print(f"anynpu replay: {error}", file=sys.stderr)
        return 2
