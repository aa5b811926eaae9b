"""Recording calls for `python -m anynpu replay`."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import _C


@contextlib.contextmanager
def dump(
    dir: str | os.PathLike[str],
    *,
    ops: Sequence[str] = (),
    tensors: bool = True,
    max_mib: int = 1024,
) -> Iterator[None]:
    """Records the plugin ops and collectives that this process runs inside the block.

    `ops` narrows the dump to those names. Replay needs `tensors`. At `max_mib` the dump stops
    with a warning and the job goes on.
    """
    _C.start_dump(Path(dir).absolute(), [ops] if isinstance(ops, str) else ops, tensors, max_mib)
    try:
        yield
    finally:
        _C.stop_dump()
