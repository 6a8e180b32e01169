"""The rates of a process in the steady state: as high as fit in 3% of a core, down to a floor."""

from collections import Counter

from opprofd.analysis.steps.estimate import LeastRates
from opprofd.daemon.sources.base import Plan
from opprofd.protos.v1.window_pb2 import Window

PROCESS_CORES = 0.03
# Following the job, the verdict, gRPC and the live view. The daemon's trainers bear this together.
_SHARED_CORES = 0.01
# Stacks go first, since one costs several times as much as a native sample.
_PLANS = (Plan(), Plan(25, 100), Plan(25, 50), Plan(20, 50))
_ROOM_TO_RISE = 0.8


def steady_plan(window: Window, used: Plan, least: LeastRates, trainers: int = 1) -> Plan:
    """`window` was sampled at `used`. A rate that the step estimate needs is kept, whatever it costs."""
    cost_ns: Counter[str] = Counter()
    for status in window.sources:
        cost_ns[status.name] += status.cost_cpu_ns
    python_ns, native_ns = cost_ns.pop("python", 0), cost_ns.pop("native", 0)
    spare_ns = (PROCESS_CORES - _SHARED_CORES / max(trainers, 1)) * window.duration_ns - cost_ns.total()

    def fits(plan: Plan) -> bool:
        python, native = plan.python_hz / used.python_hz, plan.native_hz / used.native_hz
        room = _ROOM_TO_RISE if max(python, native) > 1 else 1
        return python_ns * python + native_ns * native <= room * spare_ns

    plans = [_raised(plan, least) for plan in _PLANS]
    return next(filter(fits, plans), plans[-1])


def _raised(plan: Plan, least: LeastRates) -> Plan:
    """Each rate to the lowest step that is enough, or else to the full one."""
    python = [step.python_hz for step in _PLANS if step.python_hz >= max(plan.python_hz, least.python_hz)]
    native = [step.native_hz for step in _PLANS if step.native_hz >= max(plan.native_hz, least.native_hz)]
    return Plan(min(python, default=Plan().python_hz), min(native, default=Plan().native_hz))
