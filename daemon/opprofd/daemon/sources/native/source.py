"""The operator source of one process: choosing a sampler, and accounting for all of its CPU time."""

import time

from opprofd.analysis.breakdown.gpu_load import nvml_load
from opprofd.analysis.classify.labels import UNSAMPLED
from opprofd.analysis.window import Draft
from opprofd.common.text import storable
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import Plan, Source, SourceHealth, degraded, off, ok
from opprofd.daemon.sources.native import permissions
from opprofd.daemon.sources.native.drain import DRAIN_THREAD
from opprofd.daemon.sources.native.perf.event import NoRingError
from opprofd.daemon.sources.native.perf.sampler import PerfSampler
from opprofd.daemon.sources.native.ptrace.sampler import PtraceSampler
from opprofd.daemon.sources.native.ptrace.standalone.threads import Threads
from opprofd.daemon.sources.native.sampler import Quality, SampleSink
from opprofd.daemon.sources.native.tally import Charge, Sample
from opprofd.daemon.targets.target import Target

_SHORTEST_PERIOD_NS = MS // 5
_LONGEST_PERIOD_NS = 60 * SECOND
_CLOCK_LAG_NS = 10 * MS  # a running thread's CPU clock moves only with the scheduler's tick
_TOLERABLY_DROPPED = 0.25
_TOLERABLY_UNNAMED, _STRAY_UNNAMED = 0.05, 5
_TOLERABLY_UNSAMPLED = 0.02
_SIGNIFICANT_SAMPLES = 20

_NO_RATE = off("the sampling rate is zero")
_UNNAMED = degraded(
    "many stacks could not be unwound, so operators miss some of their time",
    "use --trace for operators; --force-ptrace copies twice as much of a stack as perf can",
)
_DROPPED = degraded("samples came faster than they could be read", "lower --rate")


class NativeSource(Source):
    name = "native"

    def __init__(self, target: Target, *, never_pause: bool = False, force_ptrace: bool = False) -> None:
        self._target = target
        self._never_pause = never_pause
        self._force_ptrace = force_ptrace
        self._sink: SampleSink | None = None  # outlives a pause, and with it the symbols
        self._threads: Threads | None = None
        self._sampler: PerfSampler | PtraceSampler | None = None
        self._remark = ok()
        """Why there is no sampler, or why it is the one that it is."""
        self._period_ns = 0
        self._cpu_ns: int | None = None
        self._unsampled_ns = 0

    def start(self, plan: Plan) -> None:
        with DRAIN_THREAD.lock:
            self._stop()
            self._remark = permissions.unsupported_machine() or self._start(plan)

    def collect(self, draft: Draft, following: Plan | None) -> None:
        with DRAIN_THREAD.lock:
            if self._sampler is not None and self._sink is not None:
                self._sampler.flush()
                self._write(draft, self._sink, self._sampler.method)
            else:
                self.add_status(draft, self._remark)
            if following is None:
                self._stop()
            elif self._sampler is None or following.native_hz <= 0:
                self.start(following)
            elif _period_ns(following) != self._period_ns:
                self._period_ns = _period_ns(following)
                self._sampler.set_period(self._period_ns)

    def close(self) -> None:
        with DRAIN_THREAD.lock:
            self._stop()
            self._sink = None

    def _start(self, plan: Plan) -> SourceHealth:
        if plan.native_hz <= 0:
            return _NO_RATE
        self._period_ns = _period_ns(plan)
        try:
            self._threads = Threads(self._target.pid)
            if not self._target.alive():
                return ok()
            self._sink = self._sink or SampleSink(self._target)
            self._sink.space.refresh_if_old()
            remark = self._choose_sampler(self._threads, self._sink)
        except (FileNotFoundError, ProcessLookupError):
            # The kernel refuses a process that is on its way out, while it still shows as alive.
            if (stat := self._target.stat()) and not stat.ended and not stat.is_leaving:
                raise
            return ok()
        except PermissionError:
            return permissions.unreadable_process()
        self._cpu_ns, self._unsampled_ns = self._threads.process_cpu_ns(), 0
        return remark

    def _choose_sampler(self, threads: Threads, sink: SampleSink) -> SourceHealth:
        no_perf = degraded("ptrace was asked for")
        if not self._force_ptrace:
            try:
                self._sampler = PerfSampler(threads, sink, self._period_ns)
                return ok()
            except ProcessLookupError:
                raise
            except (OSError, NoRingError) as error:
                no_perf = permissions.perf_refusal(error)
        if self._never_pause:
            remedy = ", or ".join(filter(None, (no_perf.remedy, "leave out --never-pause")))
            return off(f"{no_perf.reason}, and --never-pause rules out ptrace", remedy)
        self._sampler = PtraceSampler(self._target, sink, self._period_ns)
        return ok(*permissions.pausing(no_perf))

    def _stop(self) -> None:
        sampler, threads, self._sampler, self._threads = self._sampler, self._threads, None, None
        if sampler is not None:
            sampler.close()
        if threads is not None:
            threads.close()
        if self._sink is not None:
            self._sink.close_lines()

    def _write(self, draft: Draft, sink: SampleSink, method: str) -> None:
        tally, quality = sink.tally, sink.quality
        unsampled_ns = self._take_unsampled_ns(tally.total_ns)
        tally.add_time(Sample(Charge(UNSAMPLED)), unsampled_ns)
        if unsampled_ns > max(_TOLERABLY_UNSAMPLED * tally.total_ns, self._period_ns):
            sink.missed_at_ns = time.monotonic_ns()
        problem = quality.problem or _problem_in(sink, self._target.alive())
        if problem and quality.refused and not tally.samples:
            problem = off(problem.reason, problem.remedy)
        status = self.add_status(draft, problem or quality.note or self._remark)
        status.method = method
        status.samples = tally.samples
        status.failed = quality.refused + tally.unnamed
        status.dropped = quality.dropped
        status.expected = max(round(tally.total_ns / self._period_ns), tally.samples)
        if quality.pauses.count:
            status.pauses.CopyFrom(quality.pauses)
        tally.find_blocked_launches(nvml_load(draft.window), draft.window.duration_ns)
        status.cost_cpu_ns = quality.cost_ns + sink.move_to(draft)
        for row in draft.window.native.operators:
            if package := sink.space.packages.get(row.name):
                draft.window.native.packages.add(name=row.name, package=storable(package))
        sink.quality = Quality()
        sink.space.refresh_if_old()

    def _take_unsampled_ns(self, charged_ns: int) -> int:
        """The process's CPU time that no row holds, less what may only be waiting for its next sample."""
        before = self._cpu_ns
        self._cpu_ns = self._threads.process_cpu_ns() if self._threads else None
        slack_ns = 2 * self._period_ns + _CLOCK_LAG_NS
        if not self._target.alive():  # no sample is to come, and the clock may be another process's
            reading = self._target.last_cpu_reading
            self._cpu_ns, slack_ns = reading.cpu_ns if reading else None, 0
        if before is None or self._cpu_ns is None:
            return 0
        owed_ns = self._unsampled_ns + self._cpu_ns - before - charged_ns
        self._unsampled_ns = max(-slack_ns, min(owed_ns, slack_ns))
        return max(owed_ns - slack_ns, 0)


def _period_ns(plan: Plan) -> int:
    return round(min(max(SECOND / plan.native_hz, _SHORTEST_PERIOD_NS), _LONGEST_PERIOD_NS))


def _problem_in(sink: SampleSink, alive: bool) -> SourceHealth | None:
    samples = sink.tally.samples
    if sink.space.unreadable and alive:
        return degraded(
            f"{min(sink.space.unreadable)} was deleted or cannot be read, so its operators have no names",
            "run opprofd as root",
        )
    if sink.tally.unnamed > _STRAY_UNNAMED + _TOLERABLY_UNNAMED * samples:
        return _UNNAMED
    return (
        _DROPPED if sink.quality.dropped > _TOLERABLY_DROPPED * max(samples, _SIGNIFICANT_SAMPLES) else None
    )
