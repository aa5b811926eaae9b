"""The command line: `python -m anynpu COMMAND`."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from . import _C, _doctor, replay


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m anynpu")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, summary in (
        ("doctor", _doctor, "show the config, plugins, SDKs, devices and capabilities"),
        ("replay", replay, "rerun a dump under another config and compare the results"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.main)
    # The suite is a program of its own, which reads its options itself.
    commands.add_parser(
        "conformance", add_help=False, help="test the configured plugin against references"
    ).set_defaults(run=None)

    arguments, rest = parser.parse_known_args(argv)
    if arguments.run is None:
        return _conformance(rest)
    return int(arguments.run(parser.parse_args(argv)))


def _conformance(options: Sequence[str]) -> int:
    program = Path(_C.__file__).parent / "bin" / "anynpu-conformance"
    status = subprocess.call([program, *options])
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
