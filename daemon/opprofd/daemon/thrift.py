"""The rates of a process whose attachment has settled: as high as fit in 3% of a core, and no less than half."""

from collections import Counter

from opprofd.analysis.step_estimate import LeastRates
from opprofd.daemon.sources.base import Plan
from opprofd.protos.v1.window_pb2 import Window

# The rest of the 3% goes to following the job, to the verdict, to gRPC and to the live view.
SOURCES_CORES = 0.022
_FULL = Plan()
_HALF = Plan(_FULL.python_hz / 2, _FULL.native_hz / 2)
# Stacks go first, since one costs several times as much as a native sample.
_PLANS = (_FULL, Plan(_HALF.python_hz, _FULL.native_hz), _HALF)
_ROOM_TO_RISE = 0.8


def thrifty_plan(window: Window, used: Plan, least: LeastRates) -> Plan:
    """`window` was sampled at `used`. A rate that the step estimate needs is kept, whatever it costs."""
    cost_ns: Counter[str] = Counter()
    for status in window.sources:
        cost_ns[status.name] += status.cost_cpu_ns
    python_ns, native_ns = cost_ns.pop("python", 0), cost_ns.pop("native", 0)
    spare_ns = SOURCES_CORES * window.duration_ns - cost_ns.total()

    def fits(plan: Plan) -> bool:
        python, native = plan.python_hz / used.python_hz, plan.native_hz / used.native_hz
        room = _ROOM_TO_RISE if max(python, native) > 1 else 1
        return python_ns * python + native_ns * native <= room * spare_ns

    plans = [
        Plan(
            plan.python_hz if plan.python_hz >= least.python_hz else _FULL.python_hz,
            plan.native_hz if plan.native_hz >= least.native_hz else _FULL.native_hz,
        )
        for plan in _PLANS
    ]
    return next(filter(fits, plans), plans[-1])
