"""What a process's stacks say of its part in the job."""

from collections.abc import Iterable
from enum import IntEnum

from opprofd.analysis.phases import BACKWARD, DATA, FORWARD, OPTIMIZER, own_frames, phase_of
from opprofd.analysis.stacks import Frame, Stack


class Conduct(IntEnum):
    """In rising order of how much it proves. A process keeps the highest that it has shown."""

    UNKNOWN = 0
    WAITS_FOR_CHILDREN = 1
    USES_MODEL = 2
    SPAWNS_RANKS = 3
    IS_SPAWNED_RANK = 4
    TRAINS = 5
    LOADS_DATA = 6


_BY_FRAME = (
    ("_worker_loop", "/torch/utils/data/_utils/worker.py", Conduct.LOADS_DATA),
    ("_worker_loop", "/dataloader/worker.py", Conduct.LOADS_DATA),
    ("_wrap", "/torch/multiprocessing/spawn.py", Conduct.IS_SPAWNED_RANK),
    ("_func_wrapper", "/paddle/distributed/spawn.py", Conduct.IS_SPAWNED_RANK),
    ("start_processes", "/torch/multiprocessing/spawn.py", Conduct.SPAWNS_RANKS),
    ("join", "/torch/multiprocessing/spawn.py", Conduct.SPAWNS_RANKS),
    ("spawn", "/paddle/distributed/spawn.py", Conduct.SPAWNS_RANKS),
    ("launch_agent", "/torch/distributed/launcher/api.py", Conduct.SPAWNS_RANKS),
    ("join", "/multiprocessing/process.py", Conduct.WAITS_FOR_CHILDREN),
    ("wait", "/subprocess.py", Conduct.WAITS_FOR_CHILDREN),
    ("communicate", "/subprocess.py", Conduct.WAITS_FOR_CHILDREN),
)
_FILES = tuple({file for _, file, _ in _BY_FRAME})
_BY_PHASE = {
    BACKWARD: Conduct.TRAINS,
    OPTIMIZER: Conduct.USES_MODEL,  # a launcher may build one for its ranks
    FORWARD: Conduct.USES_MODEL,
    DATA: Conduct.USES_MODEL,
}


def conduct_of(stacks: Iterable[Stack]) -> Conduct:
    shown = {Conduct.UNKNOWN}
    for stack in stacks:
        shown.add(_BY_PHASE.get(phase_of(stack), Conduct.UNKNOWN))
        shown.update(_shown_by(frame) for frame in own_frames(stack) if frame.file.endswith(_FILES))
    return max(shown)


def _shown_by(frame: Frame) -> Conduct:
    called = frame.function.rpartition(".")[2]
    matches = (
        shown for function, file, shown in _BY_FRAME if function == called and frame.file.endswith(file)
    )
    return next(matches, Conduct.UNKNOWN)
