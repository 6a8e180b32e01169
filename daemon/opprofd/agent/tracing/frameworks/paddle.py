"""Paddle: steps from its optimizers and its executor, and windows through its raw profiler.

The process has one profiler slot, held for as long as the object lives, and switching it from another
thread corrupts the heap. `_is_profiler_used` is never set: Paddle reads it twice in one function, and raises
in whichever thread sees it change in between.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
from time import time_ns
from types import CodeType
from typing import Any

from ..hooks.libraries import LogLevel
from ..hooks.patches import FAILED, WRAPPER_FILE, Patches, family
from .base import USERS_PROFILER, Framework, Listener, Options
from .cuda import cupti_refusal
from .paddle_notes import CallNotes, ProgramNotes
from .profiler import Profiler, Watcher, in_use

_TRACE_CPU, _TRACE_GPU = 1, 2
_GLOG_LEVEL = "_ZN3fLI17FLAGS_minloglevelE"
_GLOG_ERROR = 2


class Paddle(Framework):
    name = "paddle"
    needs = "paddle.base.executor"
    layer_file = "paddle/nn/layer/layers.py"
    sublayers = "_sub_layers"

    def __init__(self, module: Any, listener: Listener) -> None:
        super().__init__(module, listener)
        self.core = module.base.core
        self.log_level = LogLevel("libpaddle.so", _GLOG_LEVEL, _GLOG_ERROR)
        self.runs: ProgramNotes | None = None
        """During a window."""
        self.creating = False
        self._has_optimizer: bool | None = None

    def watch(self) -> None:
        def creating(*_: Any) -> None:
            if not self.creating:
                self.listener.give_way(USERS_PROFILER)

        def made_optimizer(*_: Any) -> None:
            self._has_optimizer = True

        paddle, patches = self.module, self.patches
        if hasattr(self.core, "eval_frame_skip_file_prefix"):  # to_static must not translate our functions
            self.core.eval_frame_skip_file_prefix((os.path.dirname(os.path.dirname(__file__)), WRAPPER_FILE))
        patches.wrap(self.core._Profiler, "create", self.guarded(creating))
        patches.wrap(paddle.optimizer.Optimizer, "__init__", self.guarded(made_optimizer))
        patches.wrap(paddle.static.Executor, "run", self.guarded(self._running), self.guarded(self._ran))
        for iterator in family(sys.modules["paddle.io.dataloader.dataloader_iter"]._DataLoaderIterBase):
            self.time_loader(iterator)
        self._before_step, self._after_step = self.guarded(self._entering), self.guarded(self._stepped)
        self.refresh()

    def refresh(self) -> None:
        for member in family(self.module.optimizer.Optimizer):
            for method in ("step", "minimize"):
                self.patches.wrap(member, method, self._before_step, self._after_step)
        if self._has_optimizer:
            self.backward_patch.undo()
        else:
            self.watch_backward(self.module.Tensor, lambda: not self.trains())

    def trains(self) -> bool:
        if self._has_optimizer is None:  # searching the heap is slow: once, and only if no step has told us
            base = self.module.optimizer.Optimizer
            # Paddle keeps an instance of the base class itself, which trains nothing.
            found = any(base in type(holder).__mro__[1:] for holder in gc.get_referrers(*family(base)))
            self._has_optimizer = self._has_optimizer or found
        return self._has_optimizer

    def switchable(self, at_any_line: bool = False) -> bool:
        capturing = getattr(self.core, "is_cuda_graph_capturing", None)
        return not (capturing and capturing())

    def uses_gpu(self, options: Options) -> bool:
        return options.gpu is True and bool(self.module.is_compiled_with_cuda())

    def layer_class(self) -> type:
        return self.module.nn.Layer  # type: ignore[no-any-return]

    def profiler(self, options: Options) -> Profiler:
        return PaddleProfiler(self, options)

    def _entering(self, args: tuple[Any, ...], _kwargs: Any) -> Any:
        if getattr(self._thread, "stepping", False) or not self.module.in_dynamic_mode():
            return None
        self._thread.stepping = self._has_optimizer = True
        return args[0]

    def _stepped(self, optimizer: Any, result: Any) -> None:
        if optimizer is not None:
            self._thread.stepping = False
            if result is not FAILED and self.switchable():
                self.listener.ran(self, optimizer)

    def _running(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, int]:
        program = args[1] if len(args) > 1 else kwargs.get("program")
        return self.module.static.default_main_program() if program is None else program, time_ns()

    def _ran(self, run: tuple[Any, int] | None, result: Any) -> None:
        if run is None or result is FAILED:
            return
        if self.runs is not None:
            self.runs.add(*run, time_ns())
        if run[0] is not self.module.static.default_startup_program() and self.switchable():
            self.listener.ran(self, run[0])


class PaddleProfiler(Profiler):
    def __init__(self, framework: Paddle, options: Options) -> None:
        self._framework = framework
        self._core = framework.core
        self._memory = options.memory
        self._patches = Patches()
        self._calls = CallNotes(framework.module, framework.guarded)
        self._runs = ProgramNotes()
        self._profiler: Any = None
        self._result: Any = None
        if framework.uses_gpu(options):  # on any error of CUPTI's, Paddle ends the job
            self.caveat = cupti_refusal(framework.module.version.cuda())
            if not self.caveat and not self._core._Profiler.is_cupti_supported():
                self.caveat = "GPU kernels are not traced, because this Paddle was built without CUPTI"
            self.caveat = self.caveat or _cupti_missing()
            self.gpu = not self.caveat

    def prepare(self) -> None:
        settings = self._core.ProfilerOptions()
        settings.trace_switch = _TRACE_CPU | (_TRACE_GPU if self.gpu else 0)
        self._framework.creating = True
        try:
            self._profiler = self._core._Profiler.create(settings, [])
        finally:
            self._framework.creating = False
        if self._profiler is None:
            raise in_use()
        self._profiler.prepare()

    def start(self) -> None:
        framework = self._framework
        framework.runs = self._runs
        self._calls.watch(self._patches)
        self._patches.wrap(
            framework.module.profiler.RecordEvent, "begin", framework.guarded(self._begin_range)
        )
        if self._memory:
            self._core.enable_memory_recorder()
        self._profiler.start()

    def stop(self, started: bool) -> None:
        if not started:
            self._profiler.start()
        self._result = self._profiler.stop()
        self._turn_off()

    def release(self) -> None:
        if self._profiler is not None:
            with contextlib.suppress(RuntimeError):  # it is not running
                self._profiler.stop()
            self._turn_off()
        self._result, self._runs, self._calls.calls, self._calls.gradients = None, ProgramNotes(), [], []

    def _turn_off(self) -> None:
        self._framework.runs = None
        self._patches.undo()
        self._calls.close()
        if self._memory:
            self._core.disable_memory_recorder()
        self._profiler = None  # which frees the slot

    def save(self, folder: str) -> str:
        path = os.path.join(folder, "trace.json")
        result, self._result = self._result, None
        with self._framework.log_level.silenced():
            result.save(path, "json")
        return path

    def watcher_for(self, code: CodeType) -> Watcher | None:
        if code.co_name == "__call__" and code.co_filename.endswith(Paddle.layer_file):
            return lambda frame: frame.f_locals.get("self")
        if code.co_name in ("start_translate", "from_func_spec") and "paddle/jit/" in code.co_filename:
            # What it compiled now would hold our wrappers.
            return lambda _: self._framework.listener.give_way("to_static began to compile")
        return None

    def notes(self) -> dict[str, Any]:
        return {
            "calls": self._calls.calls,
            "gradients": self._calls.gradients,
            "programs": self._runs.programs,
            "runs": self._runs.runs,
        }

    def _begin_range(self, args: tuple[Any, ...], _kwargs: Any) -> None:
        """Does for the user's ranges what `_is_profiler_used` would."""
        user_range = args[0]
        if user_range.event_type == self._core.TracerEventType.PythonUserDefined:
            user_range.event = self._core._RecordEvent(user_range.name, user_range.event_type)


def _cupti_missing() -> str:
    """Paddle loads CUPTI by name at its first use, so see that the name can be found."""
    try:
        ctypes.CDLL("libcupti.so")
    except OSError:
        return cupti_refusal(None, must_be_loaded=True)
    return cupti_refusal(None)
