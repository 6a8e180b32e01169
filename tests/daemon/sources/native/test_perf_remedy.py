import errno

import pytest

from opprofd.daemon.sources.native.permissions import explain_perf_denial
from opprofd.daemon.targets.permissions import Capability, ProcessCredentials


def user(uid, *capabilities):
    return ProcessCredentials(frozenset([uid]), frozenset([uid]), sum(1 << each for each in capabilities))


@pytest.mark.parametrize(
    ("code", "paranoia", "ours", "remedy"),
    [
        (errno.EACCES, 3, user(0, Capability.PERFMON), "set it to 2, or give opprofd CAP_SYS_ADMIN"),
        (errno.EACCES, 4, user(0, Capability.PERFMON), "set it to 2, or give opprofd CAP_SYS_ADMIN"),
        (errno.EACCES, 4, user(1000), "set it to 2, or run opprofd as root"),
        (errno.EACCES, 4, user(0, Capability.SYS_ADMIN), "SELinux profile"),
        (errno.EPERM, 2, user(0, Capability.PERFMON), "SELinux profile"),
        (errno.EPERM, 2, user(0), "add CAP_PERFMON"),
    ],
)
def test_the_remedy_never_asks_for_a_capability_that_is_held(code, paranoia, ours, remedy):
    assert explain_perf_denial(code, paranoia, ours).remedy.endswith(remedy)
