"""What a process's stacks say of its role in the job."""

from collections.abc import Iterable

from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.phases import inner_phase_of, own_frames
from opprofd.analysis.classify.rules import Phase, RoleHint
from opprofd.analysis.window.stacks import Stack

# An optimizer proves no training: a launcher may build one for its ranks.
_BY_PHASE = dict.fromkeys((Phase.DATA, Phase.FORWARD, Phase.OPTIMIZER), RoleHint.USES_MODEL)
_BY_PHASE[Phase.BACKWARD] = RoleHint.TRAINS


def role_hint_of(stacks: Iterable[Stack]) -> RoleHint:
    shown = {RoleHint.UNKNOWN}
    for stack in stacks:
        shown.add(_BY_PHASE.get(inner_phase_of(stack), RoleHint.UNKNOWN))
        shown.update(meaning_of(frame.file, frame.function).role_hint for frame in own_frames(stack))
    return max(shown)
