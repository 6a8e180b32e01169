"""Letting `torch.utils.swap_tensors` through while shapes are recorded.

To record shapes, PyTorch's profiler keeps a weak C++ reference to every input until it stops, and the swap
refuses a tensor that has any. `Module.to` and `load_state_dict` swap DTensor parameters, on any thread and
even in a backward pass, where the profiler cannot be stopped. The profiler never follows those references,
so a swap cannot mislead it: the count is put out of sight for that one call.
"""

from __future__ import annotations

import ctypes
import threading
from functools import partial
from typing import Any

from ..hooks.guard import in_one_call
from ..hooks.patches import Patches

# In a c10::intrusive_ptr_target it follows the vtable pointer and the strong count. Its top bit is a flag.
_WEAK_COUNT_OFFSET = 12
_WEAK_COUNT_FLAGS = 1 << 31
_SWAP = "_swap_tensor_impl"


class Swaps:
    def __init__(self, torch: Any) -> None:
        self.releasing = threading.RLock()
        """To be held wherever the profiler may drop its references, which it does without the GIL."""
        self._torch = torch
        self._patches = Patches()

    def allow(self) -> bool:
        """Whether shapes can now be recorded without making a swap fail."""
        native = self._torch._C
        if not hasattr(native, _SWAP):  # before 2.2
            return True
        if not self._count_is_where_expected():
            return False
        self._patches.wrap(native, _SWAP, through=partial(self._swap, getattr(native, _SWAP)))
        return True

    def close(self) -> None:
        self._patches.undo()

    def _count_is_where_expected(self) -> bool:
        native = self._torch._C
        # None of the job's modes may see our tensor, or make a fake one of it.
        with native.DisableTorchFunction(), native._DisableTorchDispatch():
            tensor = self._torch.empty(0, device="cpu")
            count, references, seen = _weak_count(tensor), [], []
            for _ in range(3):
                seen.append(count.value & ~_WEAK_COUNT_FLAGS)
                references.append(native._WeakTensorRef(tensor))
        return seen == [1, 2, 3]

    def _swap(self, swap: Any, *tensors: Any) -> Any:
        native = self._torch._C
        with self.releasing:
            with native.DisableTorchFunction():
                counts = [_weak_count(tensor) for tensor in tensors if isinstance(tensor, native.TensorBase)]
            hide = [partial(setattr, count, "value", count.value & _WEAK_COUNT_FLAGS | 1) for count in counts]
            show = [partial(setattr, count, "value", count.value) for count in counts]
            try:
                in_one_call(*hide, partial(swap, *tensors), *show)
            except BaseException:
                in_one_call(*show)
                raise


def _weak_count(tensor: Any) -> ctypes.c_uint32:
    return ctypes.c_uint32.from_address(tensor._cdata + _WEAK_COUNT_OFFSET)
