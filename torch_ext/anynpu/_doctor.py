"""`python -m anynpu doctor`: shows the config, and what each plugin finds and can do."""

import argparse
import platform
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import torch

from . import _C, _enable

_GIB = 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, help="the config to check (default: ANYNPU_CONFIG)")


def main(arguments: argparse.Namespace) -> int:
    """Returns 0 if the config is valid and its plugin works."""
    print(
        f"anynpu {metadata.version('anynpu')}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, {platform.machine()}"
    )
    try:
        if arguments.config:
            _C.configure(arguments.config)
        chosen, origin, file = _C.chosen_plugin()
    except (ValueError, RuntimeError) as error:
        print(f"Config: invalid\n{_indented(str(error))}")
        return 1
    print(f"Config: {file or 'built in'}")
    print(f"Plugin: {chosen}, chosen by {origin}")

    works = _report(f"{chosen} (chosen)", _describe_chosen(chosen))
    for name in _C.known_plugins():
        if name != chosen:
            _report(name, _describe(name))
    return 0 if works else 1


def _report(title: str, lines: Iterator[str]) -> bool:
    """Prints the lines as they come, so that a hanging SDK shows where it hangs."""
    print(f"\n{title}", flush=True)
    try:
        for line in lines:
            print(_indented(line), flush=True)
    except (ValueError, RuntimeError) as error:
        print(_indented(f"Not usable: {error}"))
        return False
    return True


def _describe(name: str) -> Iterator[str]:
    plugin = _C.load_plugin(name)
    yield f"library: {plugin.library}"
    yield from plugin.description.splitlines()
    yield f"devices: {plugin.device_count}"


def _describe_chosen(name: str) -> Iterator[str]:
    yield from _describe(name)
    plugin = _C.plugin()
    # Devices that share the host's memory are all alike.
    for index in range(1 if plugin.host_memory else plugin.device_count):
        chip, free, total = _C.device_info(plugin, index)
        yield f"  {index}: {chip}, {free / _GIB:.1f} of {total / _GIB:.1f} GiB free"
    yield f"enable_device(): {_enable.enable_device()}"

    routes = _C.op_routes(plugin)
    yield "\nRoutes of ops on device 0:"
    yield from _columns(
        [["", *routes], *([op, *(by[op] for by in routes.values())] for op in routes["float32"])]
    )

    alike = defaultdict(list)
    for collective, dtypes in _C.native_collectives(plugin).items():
        alike[" ".join(dtypes) or "none"].append(collective)
    yield "\nNative dtypes of collectives; the rest is composed or goes through the host:"
    for listed, collectives in alike.items():
        yield f"  {', '.join(collectives)}:\n    {listed}"
    if not alike:
        yield "  none"


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")
