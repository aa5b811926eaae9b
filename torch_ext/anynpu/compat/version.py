"""Refuses, on import, a torch other than the one built for: its C++ interfaces are not stable."""

from pathlib import Path

import torch

_built_for = (Path(__file__).parents[1] / "torch_version.txt").read_text().strip()

# What follows "+" names the accelerator build, which does not change the interfaces that we use.
if _built_for.partition("+")[0] != torch.__version__.partition("+")[0]:
    raise ImportError(
        f"anynpu was built for torch {_built_for}, but torch {torch.__version__} is installed. "
        f"Install torch {_built_for}, or rebuild anynpu with `pip install --no-build-isolation`."
    )
