"""What this process holds, for tests of leaks."""

import ctypes
import os
from pathlib import Path


def private_mib():
    """Segments have a fixed size and fill up slowly, so resources() counts them instead."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 2**20


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_mib():
    """What malloc has handed out. Unlike resident memory, it does not wander with fragmentation."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    counts = mallinfo2().counts
    mapped, in_arenas = counts[4], counts[7]
    return (mapped + in_arenas) / 2**20


def resources():
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": sum(line.split()[1].endswith("s") for line in maps),
    }
