"""PyTorch: steps from the optimizers' global hook, and windows through Kineto.

Its profiler belongs to the thread that started it, and there is one Kineto for the process. Stopping it on
another thread, or inside a backward pass, or after the user's own has run inside ours, crashes the job.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import time
import weakref
from time import monotonic_ns
from types import CodeType, FrameType
from typing import Any, Iterator

from ..cuda import cupti_refusal
from ..guard import TracingError, running_code, uncompiled
from ..libraries import LogLevel, without_c_line
from ..lines import Watcher
from ..patches import family
from ..profiler import Profiler, in_use
from .base import COMPILER_FILE, USERS_PROFILER, Framework, Listener, Options
from .torch_swaps import Swaps

_KINETO_LOG_LEVEL = "_ZN9libkineto6Logger14severityLevel_E"
_KINETO_SILENT = 6
_KINETO_THREAD_COMPLAINT = b"ERROR: External init callback must run in same thread"
_C10_LOG_LEVEL = "FLAGS_caffe2_log_level"
_C10_ERROR = 2
_NO_GRAPH_TASK = -1
_HOOK_ATTEMPTS = 200
_NO_SHAPES = "shapes are not recorded, because with this build of PyTorch that would make swap_tensors fail"


class Torch(Framework):
    name = "torch"
    needs = "torch.optim.optimizer"
    layer_file = "torch/nn/modules/module.py"
    sublayers = "_modules"

    def __init__(self, module: Any, listener: Listener) -> None:
        super().__init__(module, listener)
        self.log_level = LogLevel("libtorch_cpu.so", _KINETO_LOG_LEVEL, _KINETO_SILENT)
        self.users_profilers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizers = sys.modules[self.needs]
        self._hook: Any = None
        self._hooking = False
        self._has_optimizer = False
        self._steps_from: CodeType | None = None
        self._steps_in_backward = False

    def watch(self) -> None:
        if not hasattr(self._optimizers, "register_optimizer_step_post_hook"):
            raise TracingError(f"PyTorch {self.module.__version__} is too old to trace", "use 2.0 or later")
        self._watch_users_profiler()
        self.time_loader(sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter)
        stepped, steps = self.guarded(self._stepped), self.listener.steps

        hooks = self._optimizers._global_optimizer_post_hooks

        def hook(optimizer: Any, _args: Any, _kwargs: Any) -> None:
            now_ns, step = monotonic_ns(), sys._getframe(1)
            if not self._hooking:
                if next(reversed(hooks.values()), None) is hook:  # the job saved its hooks and put them back
                    hooks.popitem()
                return
            # It lives as long as the optimizer, and the hooks' own handles refer to it weakly.
            source = optimizer._optimizer_step_post_hooks
            # Called from the same code as before, it is neither inside another step nor in a backward pass.
            as_before = getattr(step.f_back, "f_code", None) is self._steps_from
            if not (as_before and steps.took_shortcut(source, now_ns)):
                stepped(source, step)

        uncompiled(type(steps).took_shortcut)
        uncompiled(hook)
        for _ in range(_HOOK_ATTEMPTS):
            if self._can_change_hooks(0):
                self._hooking, self._hook = True, self._optimizers.register_optimizer_step_post_hook(hook)
                return self.refresh()
        raise TracingError("the job is always inside its own optimizer hooks")

    def refresh(self) -> None:
        if self._backward_marks_steps():
            self.watch_backward(self.module.autograd, self._backward_marks_steps)
        else:
            self.backward_patch.undo()

    def unwatch(self) -> bool:
        super().unwatch()
        self._hooking = False
        if self._hook is not None and self._can_change_hooks(1):
            self._hook.remove()
            self._hook = None
        return self._hook is None

    def trains(self) -> bool:
        if not self._has_optimizer:  # the first instance of each class marks its `step`
            classes = family(self._optimizers.Optimizer)
            self._has_optimizer = any(getattr(member.step, "hooked", False) for member in classes)  # type: ignore[attr-defined]
        return self._has_optimizer

    def switchable(self) -> bool:
        torch = self.module
        if torch._C._current_graph_task_id() != _NO_GRAPH_TASK:
            return False
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def uses_gpu(self, options: Options) -> bool:
        return options.gpu is not False and bool(self.module.cuda.is_initialized())

    def layer_class(self) -> type:
        return self.module.nn.Module  # type: ignore[no-any-return]

    def profiler(self, options: Options) -> Profiler:
        return Kineto(self, options)

    def _backward_marks_steps(self) -> bool:
        return self._steps_in_backward or not self.trains()

    def _stepped(self, source: object, caller: FrameType) -> None:
        frame = caller.f_back
        while frame is not None:
            if frame.f_code is caller.f_code:  # one optimizer's step inside another's
                return
            frame = frame.f_back
        if self.switchable():
            self._steps_from = getattr(caller.f_back, "f_code", None)
            self.listener.ran(self, source)
        elif self.module._C._current_graph_task_id() != _NO_GRAPH_TASK:
            self._steps_in_backward = True

    def _can_change_hooks(self, ours: int) -> bool:
        """A step raises if the hooks change while it runs any of them but the last."""
        if len(self._optimizers._global_optimizer_post_hooks) <= ours:
            return True
        time.sleep(0.005)  # afterwards the GIL is ours for a whole turn, so the answer holds
        file = self._optimizers.__file__
        codes = (code for stack in running_code().values() for code in stack)
        return not any(code.co_name == "wrapper" and code.co_filename == file for code in codes)

    def _watch_users_profiler(self) -> None:
        profiler = self.module.autograd.profiler

        def starting(args: tuple[Any, ...], _kwargs: Any) -> None:
            if not isinstance(args[0], Kineto.Ours):
                self.users_profilers.add(args[0])
                self.listener.give_way(USERS_PROFILER)

        def stopped(theirs: Any, _result: Any) -> None:
            self.users_profilers.discard(theirs)

        for method in ("_prepare_trace", "_start_trace"):
            self.patches.wrap(profiler.profile, method, self.guarded(starting))
        which = self.guarded(lambda args, _kwargs: args[0])
        self.patches.wrap(profiler.profile, "__exit__", which, self.guarded(stopped))
        for older in (profiler.emit_nvtx, profiler.emit_itt):
            self.patches.wrap(older, "__enter__", self.guarded(starting))
            self.patches.wrap(older, "__exit__", which, self.guarded(stopped))
        # One that is warming up shows in no flag. Searching the heap is slow, so first see if there ever was one.
        if profiler.KinetoStepTracker._step_dict:
            for holder in gc.get_referrers(profiler.profile):
                if type(holder) is profiler.profile and holder.entered and holder.kineto_results is None:
                    self.users_profilers.add(holder)


class Kineto(Profiler):
    _has_run = False

    class Ours:
        """Marks our profile objects."""

    def __init__(self, framework: Torch, options: Options) -> None:
        self._framework = framework
        self._torch = framework.module
        self._options = options
        self._open_ranges: dict[int, Any] = {}
        self._ending_ranges: list[Any] = []
        self._swaps = Swaps(self._torch)
        self._profile: Any = None
        self._result: Any = None
        self._while_recording = contextlib.ExitStack()
        if framework.uses_gpu(options):
            self.caveat = cupti_refusal(self._torch.version.cuda)
            self.gpu = not self.caveat

    def prepare(self) -> None:
        autograd = self._torch.autograd
        enabled = getattr(autograd.profiler, "_is_profiler_enabled", False) or autograd._profiler_enabled()
        if enabled or self._framework.users_profilers:
            raise in_use()
        base = autograd.profiler.profile
        shapes = self._swaps.allow()
        if not shapes:
            self.caveat = self.caveat or _NO_SHAPES
        settings: dict[str, Any] = {"record_shapes": shapes, "profile_memory": self._options.memory}
        if self.gpu:  # `use_cuda` warns wherever it has been superseded, which was in 2.4
            modern = self._torch.__version__ >= "2.4"
            settings.update({"use_device": "cuda"} if modern else {"use_cuda": True})
        config = getattr(getattr(self._torch._C, "_profiler", None), "_ExperimentalConfig", None)
        if config is not None and hasattr(config, "trace_only"):  # spares a fifth of the stall
            settings["experimental_config"] = config(trace_only=True)
        self._profile = type("profile", (base, self.Ours), {})(use_kineto=True, **settings)
        # When it first starts, it complains to no effect unless this is the thread that imported PyTorch.
        first, Kineto._has_run = not Kineto._has_run, True
        with self._silenced(), without_c_line(
            _KINETO_THREAD_COMPLAINT
        ) if first else contextlib.nullcontext():
            self._profile._prepare_trace()

    def start(self) -> None:
        if self._options.memory:  # the allocator warns of each release of what it did not see allocated
            self._while_recording.enter_context(LogLevel("libc10.so", _C10_LOG_LEVEL, _C10_ERROR).silenced())
        with self._silenced():
            self._profile._start_trace()

    def stop(self, started: bool) -> None:
        with self._while_recording:
            if not started:
                self.start()  # the only way out of warming up
            self._disable()

    def _disable(self) -> None:
        autograd = self._torch.autograd
        if not autograd._profiler_enabled():  # going on would crash the job
            raise TracingError("something in the job stopped the profiler during the window")
        try:
            self._end_open_ranges()
            if self.gpu:
                self._torch.cuda.synchronize()
        finally:
            # Not `__exit__`, which in some versions also builds every event in Python.
            with self._silenced(), self._swaps.releasing:
                self._result = autograd._disable_profiler()
            if hasattr(autograd.profiler, "_run_on_profiler_stop"):
                autograd.profiler._run_on_profiler_stop()

    def save(self, folder: str) -> str:
        path = os.path.join(folder, "trace.json")
        with self._silenced(), self._swaps.releasing:
            self._result.save(path)
        return path

    def release(self) -> None:
        swaps = self._swaps
        with swaps.releasing:
            super().release()
        swaps.close()

    def watcher_for(self, code: CodeType) -> Watcher | None:
        if code.co_name == "_call_impl" and code.co_filename.endswith(Torch.layer_file):
            return lambda frame: frame.f_locals["self"]
        user_range = self._torch.autograd.profiler.record_function
        if code is getattr(user_range.__enter__, "__code__", None):
            return lambda frame: self._entering(frame.f_locals["self"])
        if code is getattr(user_range.__exit__, "__code__", None):
            return lambda frame: self._leaving(frame.f_locals["self"])
        if code.co_name == "_compile" and code.co_filename.endswith(COMPILER_FILE):
            return lambda _: self._framework.listener.give_way("torch.compile began to compile")
        return None

    def _entering(self, user_range: Any) -> None:
        self._open_ranges[id(user_range)] = user_range

    def _leaving(self, user_range: Any) -> None:
        """The job's object is let go. Its record may yet end later, when a future does."""
        if self._open_ranges.pop(id(user_range), None) is not None:
            self._ending_ranges.append(getattr(user_range, "record", None))

    def _end_open_ranges(self) -> None:
        """A range that ended under a later profiler would write into this one's freed events.

        Ending one twice does nothing.
        """
        still_open = [getattr(user_range, "record", None) for user_range in self._open_ranges.values()]
        for record in reversed(still_open + self._ending_ranges):
            if record is not None:
                with self._torch._C.DisableTorchFunctionSubclass():
                    self._torch.ops.profiler._record_function_exit._RecordFunction(record)

    @contextlib.contextmanager
    def _silenced(self) -> Iterator[None]:
        # Where the threshold cannot be reached, Kineto takes it from the environment when it first starts.
        by_environment = not self._framework.log_level.found and "KINETO_LOG_LEVEL" not in os.environ
        if by_environment:
            os.putenv("KINETO_LOG_LEVEL", str(_KINETO_SILENT))
        try:
            with self._framework.log_level.silenced():
                yield
        finally:
            if by_environment:
                os.unsetenv("KINETO_LOG_LEVEL")
