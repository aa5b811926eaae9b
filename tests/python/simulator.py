"""Controls the SDK simulators of this process; see tests/sim_engine/control.h."""

import contextlib
import ctypes
import functools

from ranks import BUILD


@functools.cache
def _engine():
    engine = ctypes.CDLL(str(BUILD / "sim" / "libsim_engine.so"))
    for text in (engine.anynpu_sim_calls, engine.anynpu_sim_live, engine.anynpu_sim_violations):
        text.restype = ctypes.c_char_p
    return engine


def _counts(lines):
    pairs = (line.rsplit(" ", 1) for line in lines.decode().splitlines())
    return {name: int(count) for name, count in pairs}


def calls():
    """How often each SDK function has been called."""
    return _counts(_engine().anynpu_sim_calls())


def live():
    """How many resources of each kind are not yet released."""
    return _counts(_engine().anynpu_sim_live())


def violations():
    """What was flagged since the last call, with on_violation="count"."""
    return _engine().anynpu_sim_violations().decode().splitlines()


@contextlib.contextmanager
def settings(**values):
    for name, value in values.items():
        _engine().anynpu_sim_set(name.encode(), str(value).encode())
    try:
        yield
    finally:
        for name in values:
            _engine().anynpu_sim_set(name.encode(), None)


@contextlib.contextmanager
def injected(call, code, skip=0, times=1):
    """After `skip` calls of that SDK function, the next `times` (-1: all) return `code`."""
    _engine().anynpu_sim_inject(call.encode(), code, skip, times)
    try:
        yield
    finally:
        _engine().anynpu_sim_inject(call.encode(), code, 0, 0)
