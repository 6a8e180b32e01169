"""The NVML source in a process of its own, since a process loads libnvidia-ml once and for all."""

import base64
import json
import subprocess
import sys
from pathlib import Path

from opprofd.protos.v1.inspect_pb2 import CheckItem
from opprofd.protos.v1.window_pb2 import Window
from tests.support.jobs import PATIENCE_S, wait_until


class Probe:
    """Watches `pid`, or itself. Use it in a `with`."""

    def __init__(self, env, pid=None, role="ROLE_TRAINER", launcher=()):
        self._process = subprocess.Popen(
            [*launcher, sys.executable, "-m", "tests.support.nvml_probe", str(pid or 0), role],
            cwd=Path(__file__).parents[2],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.windows = []

    def _ask(self, request):
        print(request, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, self._process.stderr.read()
        return answer

    def window(self, pause=False):
        self.windows.append(Window.FromString(base64.b64decode(self._ask("pause" if pause else "window"))))
        return self.windows[-1]

    def window_where(self, condition):
        return wait_until(lambda: condition(window := self.window()) and window, "such a window")

    def resume(self):
        self._ask("resume")

    def check(self):
        return CheckItem.FromString(base64.b64decode(self._ask("check")))

    def gpu_processes(self):
        return {int(pid): uuids for pid, uuids in json.loads(self._ask("processes")).items()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            _, errors = self._process.communicate(timeout=PATIENCE_S)
        finally:
            self._process.kill()
        assert (self._process.returncode, errors) == (0, "")


def _serve(pid, role):
    import os

    from opprofd.daemon.inspection.checks import check_source
    from opprofd.daemon.sources import nvml
    from opprofd.daemon.sources.base import Plan, now_ns
    from opprofd.daemon.targets.target import Target
    from opprofd.protos.v1.common_pb2 import Role
    from tests.support.sources import collect

    target = Target(int(pid) or os.getpid())
    target.process.role = Role.Value(role)
    source, start_ns = nvml.NvmlSource(target), now_ns()
    source.start(Plan())
    for request in map(str.strip, sys.stdin):
        if request == "processes":
            print(json.dumps(nvml.gpu_processes()), flush=True)
        elif request == "resume":
            start_ns = now_ns()
            print(source.start(Plan()), flush=True)
        elif request == "check":
            print(base64.b64encode(check_source("nvml", target).SerializeToString()).decode(), flush=True)
        else:
            window = collect(source, target, start_ns, None if request == "pause" else Plan())
            start_ns += window.duration_ns
            print(base64.b64encode(window.SerializeToString()).decode(), flush=True)
    source.close()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
