"""Calls the simulated CANN directly, as another library in the process would."""

import ctypes

import numpy as np

from ranks import BUILD

CONFIGS = {8: BUILD / "configs" / "ascend-sim-cann8.yaml", 9: BUILD / "configs" / "ascend-sim.yaml"}
_RETURN_HANDLES = ("aclCreateTensor", "aclCreateScalar")


def cann_env(chip="A2", version=9):
    return {"ANYNPU_CONFIG": CONFIGS[version], "ANYNPU_SIM_CHIP": chip}


def library_folder(version):
    return BUILD / "sim" / f"cann{version}" / "lib64"


def _argument(value):
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    return ctypes.c_int64(value) if isinstance(value, int) else value


class Cann:
    """Has each of the SDK's functions as a method. Arrays are passed by address."""

    def __init__(self, version=9):
        self.libraries = [ctypes.CDLL(path) for path in library_folder(version).glob("*.so")]

    def __getattr__(self, name):
        for library in self.libraries:
            if function := getattr(library, name, None):
                function.restype = ctypes.c_void_p if name in _RETURN_HANDLES else ctypes.c_int32
                return lambda *args, function=function: function(*map(_argument, args))
        raise AttributeError(name)

    def make(self, name, *args):
        """Calls a function whose first parameter takes the result."""
        result = np.zeros(1, np.int64)
        assert getattr(self, name)(result, *args) == 0
        return int(result[0])
