"""Jobs of any size, made from the stored recordings of two ranks, and daemons that serve them."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from opprofd.analysis.window import end_unix_ns, process_key
from opprofd.analysis.window.jobs import JobKey
from opprofd.analysis.window.sequences import shift_clock
from opprofd.common.grouping import group_by
from opprofd.daemon.attachment.digests import Digests
from opprofd.protos.v1 import service_pb2, service_pb2_grpc
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.verdict_pb2 import Verdict
from opprofd.protos.v1.window_pb2 import Window


class MadeAttachment:
    """One node's part of a job. `ranks` maps each of its ranks to the recorded one that it copies."""

    def __init__(self, recorded, host, job, ranks, world_size, user="alice", labels=None):
        self.spec = service_pb2.Attachment(id=f"{job}-{host}", host=host, job={"id": job, "user": user})
        self.verdict, self.ranks, self.world_size = Verdict(), list(ranks), world_size
        self.now_unix_ns = max(map(end_unix_ns, recorded))
        self.windows = []
        for rank, model in ranks.items():
            own = [w for w in recorded if w.process.HasField("rank") and w.process.rank == model]
            pids = dict.fromkeys(window.process.pid for window in own)
            pids = {pid: 100 * (rank + 1) + index for index, pid in enumerate(pids)}
            for window in map(_copy, own):
                process = window.process
                for row in (
                    *window.python.stacks,
                    *window.host_figures.threads,
                    *window.waits,
                    *window.native.lines,
                ):
                    row.tid = pids.get(row.tid, row.tid)
                process.pid, process.parent_pid = pids[process.pid], pids.get(process.parent_pid, 1)
                process.rank, process.world_size = rank, world_size
                process.job.CopyFrom(self.spec.job)
                process.labels.update(labels or {})
                window.host, window.attachment_id = host, self.spec.id
                self.windows.append(window)
        self._digests = Digests(lambda: (self._stored, self.verdict))
        self.store()

    def store(self):
        """Call it after changing `windows`."""
        by_process = group_by(sorted(self.windows, key=end_unix_ns), process_key)
        self._stored = {key: [w.SerializeToString() for w in own] for key, own in by_process.items()}

    def shift(self, by_ns):
        for window in self.windows:
            shift_clock(window, by_ns)
        self.now_unix_ns += by_ns
        self.store()

    def digest(self):
        return self._digests.digest(self.spec, self.now_unix_ns)

    def recent_windows(self, pids):
        return self._digests.windows(pids)


def still_running(recorded):
    """Without the ends of those processes that lived until the recording stopped."""
    windows = [_copy(window) for window in recorded if not window.last or window.duration_ns > 10**9]
    for window in windows:
        window.last = window.last and window.ended and window.process.role != ROLE_TRAINER
        window.ended = window.last
    return windows


def _copy(window):
    return Window.FromString(window.SerializeToString())


class MadeDaemon(service_pb2_grpc.ProfilerServiceServicer):
    def __init__(self, host, attachments=(), clock_offset_ns=0, tls=None):
        self.host, self.attachments, self.clock_offset_ns = host, list(attachments), clock_offset_ns
        self._server = grpc.server(ThreadPoolExecutor(2), compression=grpc.Compression.Gzip)
        service_pb2_grpc.add_ProfilerServiceServicer_to_server(self, self._server)
        anywhere = "127.0.0.1:0"
        port = (
            self._server.add_secure_port(anywhere, tls) if tls else self._server.add_insecure_port(anywhere)
        )
        self.address = f"127.0.0.1:{port}"
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def GetInfo(self, request, context):
        return service_pb2.GetInfoResponse(host=self.host, unix_ns=time.time_ns() + self.clock_offset_ns)

    def ListJobs(self, request, context):
        jobs = [
            service_pb2.Job(
                job=part.spec.job,
                host=self.host,
                attachment_ids=[part.spec.id],
                running_attachment_ids=[part.spec.id],
                ranks=part.ranks,
                world_size=part.world_size,
                verdict=part.verdict,
            )
            for part in self._named(request.job)
        ]
        return service_pb2.ListJobsResponse(jobs=jobs)

    def GetDigests(self, request, context):
        digests = [part.digest() for part in self._named(request.job)]
        unix_ns = time.time_ns() + self.clock_offset_ns
        return service_pb2.GetDigestsResponse(host=self.host, unix_ns=unix_ns, digests=digests)

    def GetRecentWindows(self, request, context):
        for part in self.attachments:
            for windows in part.recent_windows(request.pids) if part.spec.id == request.attachment_id else ():
                yield service_pb2.GetRecentWindowsResponse(windows=windows)

    def _named(self, name):
        return [part for part in self.attachments if not name or JobKey.of(part.spec.job).is_named(name)]
