"""What this process holds, for tests of leaks."""

import ctypes
import os
from pathlib import Path


def private_mib():
    """Segments have a fixed size and fill up slowly, so resources() counts them instead."""
    ctypes.CDLL(None).malloc_trim(0)  # what the heap keeps of freed memory comes and goes
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 2**20


def resources():
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": sum(line.split()[1].endswith("s") for line in maps),
    }
