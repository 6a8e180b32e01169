"""Made-up jobs whose names are easy to confuse."""

from opprofd.analysis.window import add_duration
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import MS
from tests.support.export_profiles import add_call
from tests.support.stepping_windows import stepping, worker

MAIN = Frame("<module>", "/w/augment/fit.py", 9)
AUGMENT = Frame("augment", "/w/augment/fit.py", 4)
NET = Frame("Net.forward", "/w/augment/fit.py", 22)
DATA_UTILS = Frame("helper", "/w/augment/data/utils.py", 7)
MODEL_UTILS = Frame("helper", "/w/augment/model/utils.py", 7)
LONG = Frame("Model." + "a_very_long_name_" * 20 + "ends_here", "/w/augment/long.py", 123)
HEBREW = Frame("שלום", "/w/augment/קובץ.py", 45)
IN_WORKER = Frame("decode", "/w/augment/loading.py", 31)
SHARES = {NET: 0.4, MODEL_UTILS: 0.2, LONG: 0.15, DATA_UTILS: 0.1, HEBREW: 0.1, AUGMENT: 0.05}

_NATIVE = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::{0}, std::array<char*, 3ul> >"
    "(int, at::native::{0})"
)
_BINARY = "BinaryFunctor<float, float, float, at::native::binary_internal::{}Functor<float> >"
_XMMA = (
    "sm80_xmma_fprop_implicit_gemm_indexed_tf32f32_tf32f32_f32_nhwckrsc_nchw_tilesize{}"
    "_stage4_warpsize2x2x1_g1_execute_kernel_cudnn"
)
KERNELS = (
    *(_NATIVE.format(_BINARY.format(name)) for name in ("Mul", "Div")),
    *map(_XMMA.format, ("128x128x16", "256x128x16")),
    "Memcpy HtoD (Pageable -> Device)",
)


def confusing_windows(shares=SHARES, step_ms=100, folder="/w/augment"):
    """A trainer of 2 s and its worker. The traced stacks name `Net.forward` as the last release's agent did."""

    def stack(frame):
        return tuple(Frame(f.function, f.file.replace("/w/augment", folder), f.line) for f in (MAIN, frame))

    draft = stepping([("aten::mm", stack(frame), 2000 * share) for frame, share in shares.items()], step_ms)
    add_call(draft, "aten::mm", stack(Frame("forward", NET.file, NET.line)), 40, phase="forward")
    for kernel in KERNELS:
        row = draft.window.traced.kernels.add(name=kernel, kind="kernel", operator="aten::mm")
        add_duration(row.gpu, 10 * MS)
    return [draft.window, worker(101, frames=(IN_WORKER,))]


def communicating_windows():
    """Of 100 ms on the GPU, 20 are communication, and compute hides 15 of those."""
    draft = stepping(rank=0)
    draft.window.traced.captures = 1
    time = draft.window.traced.gpu_time
    time.busy_ns, time.idle_ns, time.compute_ns = 90 * MS, 10 * MS, 85 * MS
    time.communication_ns, time.overlap_ns = 20 * MS, 15 * MS
    return [draft.window]
