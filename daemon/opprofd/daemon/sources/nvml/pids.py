"""Whether the PIDs that NVML gives are the ones that this daemon sees.

Outside the host's PID namespace that depends on the driver, and a host PID can equal one of ours by chance.
"""

from typing import NamedTuple

from opprofd.daemon.linux import procfs

PROC_PID_INIT_INO = 0xEFFFFFFC
_TRANSLATES_LIST_FROM = 550
_TRANSLATES_SAMPLES_FROM = 570


class PidTrust(NamedTuple):
    process_list: bool
    samples: bool


def in_host_pid_namespace() -> bool:
    return procfs.read_link("self", "ns/pid") == f"pid:[{PROC_PID_INIT_INO}]"


def pid_trust(driver_version: str, on_host: bool) -> PidTrust:
    major = driver_version.partition(".")[0]
    branch = int(major) if major.isdecimal() else 0
    return PidTrust(on_host or branch >= _TRANSLATES_LIST_FROM, on_host or branch >= _TRANSLATES_SAMPLES_FROM)
