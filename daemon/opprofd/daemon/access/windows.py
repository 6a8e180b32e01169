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
    """A trainer on no GPU gets the figures of all, and a dump is of a whole attachment, whoever is in it."""
    gpus = [gpu for gpu in window.gpus if gpu.used_by_process]
    dumps = [
        dump
        for dump in window.dump_series
        if all(caller.sees_recorded(one.process) for one in dump.processes)
    ]
    if (len(gpus), len(dumps)) == (len(window.gpus), len(window.dump_series)):
        return window
    own = Window()
    own.CopyFrom(window)  # other subscribers have the same one
    del own.gpus[:], own.dump_series[:]
    own.gpus.extend(gpus)
    own.dump_series.extend(dumps)
    return own
