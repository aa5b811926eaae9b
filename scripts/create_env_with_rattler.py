"""Installs a conda environment file on a machine that has no conda."""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler
import yaml


async def install(channels: list[str], specs: list[str], prefix: Path) -> None:
    print("Solving the environment...", flush=True)
    records = await rattler.solve(channels, specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix)


def main(file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(file.read_bytes())
    specs = [entry for entry in environment["dependencies"] if isinstance(entry, str)]
    asyncio.run(install(environment["channels"], specs, prefix))
    for entry in environment["dependencies"]:
        if isinstance(entry, dict):
            pip = [prefix / "bin" / "python", "-I", "-m", "pip", "install"]
            subprocess.run([*pip, *entry["pip"]], check=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
