"""What a user gets of windows, stored or live."""

from collections.abc import Iterable, Iterator

from opprofd.daemon.access.caller import Caller
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window


def visible_windows(windows: Iterable[Window], caller: Caller) -> Iterator[Window]:
    for window in windows:
        if caller.uid is None:
            yield window
        elif caller.sees_recorded(window.process):
            yield _without_others(window, caller)


def visible_interval(message: StreamWindowsResponse, caller: Caller) -> StreamWindowsResponse:
    """For an interval of an attachment that the caller may see."""
    if caller.uid is None:
        return message
    own = StreamWindowsResponse()
    own.CopyFrom(message)
    del own.windows[:]
    own.windows.extend(visible_windows(message.windows, caller))
    return own


def _without_others(window: Window, caller: Caller) -> Window:
    is_old = not window.process.HasField("owner_uid")
    if not is_old and all(gpu.used_by_process for gpu in window.gpus):
        return window
    own = Window()
    own.CopyFrom(window)  # other subscribers have the same one
    # A trainer that is on no GPU gets the figures of all, which are then of other jobs.
    del own.gpus[:]
    own.gpus.extend(gpu for gpu in window.gpus if gpu.used_by_process)
    if is_old:  # release a14cc4c dumped a whole attachment into one window, whoever its processes belonged to
        del own.dump_series[:]
        own.dump_series.extend(
            dump
            for dump in window.dump_series
            if all(caller.sees_recorded(p.process) for p in dump.processes)
        )
    return own
