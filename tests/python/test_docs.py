"""The docs' programs run, and their links lead somewhere."""

import os
import re
import socket

import pytest

from ranks import ROOT, run_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
}


def run_program(rank, size, code, folder):
    os.chdir(folder)
    exec(compile(code, "docs", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_runs_on_two_ranks(name, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": unused.getsockname()[1]}
    run_ranks(run_program, 2, PROGRAMS[name], tmp_path, backend=None, env=env)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
