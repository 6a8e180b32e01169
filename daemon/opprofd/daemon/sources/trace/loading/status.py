"""What /proc/PID/status says now about a process and its main thread."""

from opprofd.analysis.errors import NotFoundError
from opprofd.daemon.targets import procfs
from opprofd.daemon.targets.target import Target


class Status:
    def __init__(self, target: Target) -> None:
        fields = {key: text.split() for key, text in procfs.read_fields(f"{target.proc}/status").items()}
        if not fields or not target.alive():
            raise NotFoundError(f"process {target.pid} has ended")
        self.state = fields["State"][0]
        self.tracer_pid = int(fields["TracerPid"][0])
        # As the process itself sees it, in its own PID namespace.
        self.own_pid = int(fields.get("NSpid", fields["Pid"])[-1])
        self.file_uid = int(fields["Uid"][-1])
        self.file_gid = int(fields["Gid"][-1])
        self.shadow_stack = "shstk" in fields.get("x86_Thread_features", ())
        self.context_switches = sum(int(v[0]) for key, v in fields.items() if key.endswith("ctxt_switches"))
