"""The one way into NVML. A call that fails gives None and a recorded cause, never a made-up value."""

import ctypes
import sys
import time
from collections.abc import Container
from enum import IntEnum
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from opprofd.common.errors import OpprofdError

LIBRARY = "libnvidia-ml.so.1"


class Return(IntEnum):
    """The values of nvmlReturn_t that we tell apart."""

    SUCCESS = 0
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    LIB_RM_VERSION_MISMATCH = 18
    GPU_NOT_FOUND = 28
    UNKNOWN = 999


OUT_OF_SERVICE = (Return.GPU_IS_LOST, Return.RESET_REQUIRED)
NO_GPU = OpprofdError("no NVIDIA GPU")
_CANNOT_START: dict[int, OpprofdError] = {
    Return.LIBRARY_NOT_FOUND: NO_GPU,
    Return.GPU_NOT_FOUND: NO_GPU,
    Return.DRIVER_NOT_LOADED: OpprofdError("the NVIDIA driver is not loaded", "see what `nvidia-smi` says"),
    Return.LIB_RM_VERSION_MISMATCH: OpprofdError(
        "the NVIDIA driver and its library are of different versions", "reload the driver, or reboot"
    ),
    Return.NO_PERMISSION: OpprofdError("no permission to use NVML", "give this user access to /dev/nvidia*"),
}
_CAUSES: dict[int, str] = {
    Return.NOT_SUPPORTED: "not supported",
    Return.NO_PERMISSION: "no permission",
    Return.NOT_FOUND: "not found",
    Return.TIMEOUT: "no answer",
    Return.FUNCTION_NOT_FOUND: "not in this driver",
    Return.GPU_IS_LOST: "the GPU is lost",
    Return.RESET_REQUIRED: "the GPU needs a reset",
}


class NvmlCall(NamedTuple):
    function: str
    device_index: int | None


def cause_of(code: int) -> str:
    return _CAUSES.get(code, f"NVML error {code}")


def library_present() -> bool:
    """Asked first, so that a machine without a driver pays for neither a thread nor pynvml."""
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return False
    return True


@cache
def _pynvml() -> ModuleType:
    """By its file: the distribution named pynvml, before version 12, hides it behind a package that lacks much."""
    from importlib import machinery, metadata

    path = metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")
    module = sys.modules["nvidia_ml_py"] = ModuleType("nvidia_ml_py")  # it looks itself up there
    machinery.SourceFileLoader(module.__name__, str(path)).exec_module(module)
    return module


class Gate:
    """For one thread. Other threads may read `calling`, to learn where it is stuck."""

    def __init__(self, hung: Container[NvmlCall] = ()) -> None:
        self.nvml: Any = _pynvml()
        self.calling: tuple[NvmlCall, float] | None = None
        """The call under way, and the monotonic time at which it began."""
        self.code: int = Return.SUCCESS
        """What the last call returned."""
        self._hung = hung

    def open(self) -> None:
        self.call("nvmlInit")
        if self.code != Return.SUCCESS:
            known = _CANNOT_START.get(self.code)
            if known:
                raise OpprofdError(known.cause, known.remedy)
            raise OpprofdError(f"NVML did not start: {cause_of(self.code)}", "see what `nvidia-smi` says")

    def call(self, function: str, *args: Any, device_index: int | None = None) -> Any:
        call = NvmlCall(function, device_index)
        if call in self._hung:
            self.code = Return.TIMEOUT
            return None
        if not hasattr(self.nvml, function):
            self.code = Return.FUNCTION_NOT_FOUND
            return None
        self.calling = call, time.monotonic()
        try:
            result = getattr(self.nvml, function)(*args)
            self.code = Return.SUCCESS
            return result
        except self.nvml.NVMLError as error:
            # pynvml raises "success" when a list is empty at the call that asks for its size.
            self.code = error.value or Return.NOT_FOUND
        except self.nvml.NVMLLibraryMismatchError:
            self.code = Return.FUNCTION_NOT_FOUND
        except UnicodeError:
            self.code = Return.UNKNOWN
        finally:
            self.calling = None
        return None
