"""Made-up GPUs behind the real pynvml, for any process that is started with `StandIn.env`:

nvml = StandIn(tmp_path, Gpu(processes={job.pid: 2**30}, samples={job.pid: 90}))
report = opprofd_json("attach", job.pid, "-d", 3, env=nvml.env)
nvml.set(Gpu(utilization=5, throttling=["hw_thermal"], xids=[79]))  # at any time
"""

import importlib.metadata
import os
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tests.support.needs import need_tool

NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH = 3, 4, 9, 15, 18
RESET_REQUIRED, GPU_NOT_FOUND = 16, 28
HANG = -1
GIB = 2**30
_VALUE_NOT_AVAILABLE = 2**64 - 1


@dataclass
class Gpu:
    """Loads are percentages, as NVML gives them."""

    uuid: str = ""  # by default, `uuid_of` its index
    name: str = "NVIDIA H100 80GB HBM3"
    utilization: int = 93
    memory_utilization: int = 40
    memory_used_bytes: int = 61 * GIB
    memory_reserved_bytes: int = GIB // 2
    memory_total_bytes: int = 80 * GIB
    power_watts: float = 512
    power_limit_watts: float = 700
    energy_counter: bool = False  # with it, power is exact only to the timing of the calls
    sm_clock_mhz: int = 1755
    rated_sm_clock_mhz: int = 1980
    memory_clock_mhz: int = 2619
    temperature_celsius: int = 64
    uncorrected_ecc_errors: int = 0
    mig: bool = False
    processes: dict = field(default_factory=dict)  # PID: bytes, or None
    mps: dict = field(default_factory=dict)  # the same, for the clients of an MPS server
    samples: dict = field(default_factory=dict)  # PID: load
    throttling: list = field(default_factory=list)  # idle, or the names in gpu.proto
    gpm: dict = field(default_factory=lambda: {"sm_busy": 80, "sm_occupancy": 35, "tensor_busy": 55})
    xids: list = field(default_factory=list)  # each is delivered once: append to raise another
    fail: dict = field(default_factory=dict)  # C function or "*": a return code, or HANG


def uuid_of(index):
    return f"GPU-5f0c1a7e-0000-4000-8000-{index:012x}"


class StandIn:
    """`without` names C functions that the library lacks, as an old driver's does."""

    def __init__(self, folder, *gpus, without=(), **system):
        self._folder = Path(folder) / "nvml"
        self._folder.mkdir()
        self._steering = self._folder / "steering"
        _build(self._folder, without)
        self.set(*gpus, **system)

    @property
    def env(self):
        path = os.pathsep.join(filter(None, [str(self._folder), os.environ.get("LD_LIBRARY_PATH")]))
        return {**os.environ, "LD_LIBRARY_PATH": path, "NVML_STAND_IN": str(self._steering)}

    @property
    def in_use(self):
        """Whether NVML has been started more often than shut down."""
        users = self._folder / "steering.users"
        return users.exists() and users.read_text() != "0"

    def set(self, *gpus, driver="570.133.20", fail=None):
        """Replaces the whole machine. `fail` is for the functions that take no device."""
        lines = [f"-1.count {len(gpus)}", f"-1.driver {driver}"]
        lines += [f"-1.fail.{function} {code}" for function, code in (fail or {}).items()]
        for index, gpu in enumerate(gpus):
            lines += [f"{index}.{key} {value}" for key, value in _settings(gpu, index)]
        draft = self._folder / "draft"
        draft.write_text("\n".join(lines) + "\n")
        draft.replace(self._steering)


def _settings(gpu, index):
    yield "uuid", gpu.uuid or uuid_of(index)
    yield "name", gpu.name
    yield "has_gpm", int(bool(gpu.gpm))
    yield from ((key, float(value)) for key, value in asdict(gpu).items() if isinstance(value, int | float))
    for key, table in ("process", gpu.processes), ("mps", gpu.mps), ("sample", gpu.samples):
        for row, (pid, value) in enumerate(table.items()):
            yield f"{key}.{row}", f"{pid} {_VALUE_NOT_AVAILABLE if value is None else value}"
    yield from ((f"throttling.{name}", 1) for name in gpu.throttling)
    yield from ((f"gpm.{name}", value) for name, value in gpu.gpm.items())
    yield from ((f"xid.{row}", xid) for row, xid in enumerate(gpu.xids))
    yield from ((f"fail.{function}", code) for function, code in gpu.fail.items())


def _build(folder, without):
    header = next(file for file in importlib.metadata.files("nvidia-nvml-dev") if file.name == "nvml.h")
    hidden = f"local: {'; '.join(without)};" if without else ""
    (folder / "symbols").write_text(f"{{ global: *; {hidden} }};")
    flags = ["-shared", "-fPIC", "-Wall", "-Wno-deprecated-declarations", f"-I{header.locate().parent}"]
    flags += [f"-Wl,--version-script={folder / 'symbols'}", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run([need_tool("cc"), *flags, Path(__file__).with_suffix(".c")], check=True)
