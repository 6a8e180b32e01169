"""The daemon's state folder, and the list in it from which attachments resume after a restart."""

import fcntl
import hashlib
import itertools
import logging
import os
import threading
from pathlib import Path

import msgspec

from opprofd.common.errors import OpprofdError, UsageError
from opprofd.daemon.access.policy import Policy
from opprofd.daemon.linux import procfs
from opprofd.daemon.node.node import Node
from opprofd.protos.v1 import service_pb2

log = logging.getLogger(__name__)


def claim_state_dir(chosen: Path | None, addresses: list[str]) -> Path:
    """Locks the folder for as long as this process lives. By default each set of addresses has its own."""
    if chosen is not None:
        if not _claim(chosen):
            raise OpprofdError(f"another daemon uses {chosen}", "give each daemon its own --state-dir")
        return chosen
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "opprofd"
    name = "node-" + hashlib.sha256(" ".join(addresses).encode()).hexdigest()[:8] if addresses else "node"
    folders = (home / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    return next(filter(_claim, folders))


def _claim(folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o002:
        # Whoever can write the list of attachments can have us attach to anything.
        raise UsageError(
            f"other users can change {folder}", "give a --state-dir that only this user can write"
        )
    lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return False
    return True


class _Saved(msgspec.Struct):
    attachment: bytes
    request: bytes
    start_ticks: list[int]
    who: str
    owners: Policy


class _SavedList(msgspec.Struct):
    boot_id: str
    attachments: list[_Saved]


class SavedAttachments:
    def __init__(self, state_dir: Path, node: Node) -> None:
        self._path = state_dir / "attachments.json"
        self._node = node
        self._lock = threading.Lock()

    def resume(self) -> None:
        """Attaches again to the jobs that still run, and from then on keeps the list current."""
        for saved in self._load():
            request = service_pb2.AttachRequest.FromString(saved.request)
            earlier = service_pb2.Attachment.FromString(saved.attachment)
            request.pids[:] = [
                pid for pid, ticks in zip(earlier.pids, saved.start_ticks, strict=False) if _runs(pid, ticks)
            ]
            if request.settings.HasField("trace") and not self._node.policy.allow_trace:
                request.settings.ClearField("trace")
            try:
                if request.pids:
                    self._node.attach(request, saved.who, saved.owners, resumed=earlier)
            except OpprofdError as error:
                log.warning("attachment %s was not resumed: %s", earlier.id, error)
        self._node.on_change = self._save
        self._save()

    def _load(self) -> list[_Saved]:
        try:
            with open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                if os.fstat(file.fileno()).st_uid != os.geteuid():  # the folder's group may write in it
                    raise PermissionError("it belongs to another user")
                saved = msgspec.json.decode(file.read(), type=_SavedList)
        except FileNotFoundError:
            return []
        except (OSError, msgspec.DecodeError) as error:
            log.warning("no attachment was resumed, since %s cannot be read: %s", self._path, error)
            return []
        return saved.attachments if saved.boot_id == procfs.boot_id() else []

    def _save(self) -> None:
        with self._lock:
            attachments = [
                _Saved(
                    entry.attachment.spec.SerializeToString(),
                    entry.request.SerializeToString(),
                    [root.start_ticks for root in entry.roots],
                    entry.who,
                    entry.owners,
                )
                for entry in self._node.entries()
            ]
            if self._node.stopping:  # those that end now are the ones to resume
                return
            draft = self._path.with_suffix(".new")
            try:
                draft.unlink(missing_ok=True)
                with draft.open("xb") as file:
                    file.write(msgspec.json.encode(_SavedList(procfs.boot_id(), attachments)))
                draft.replace(self._path)
            except OSError as error:
                log.warning("attachments will not resume after a restart: %s: %s", draft, error.strerror)


def _runs(pid: int, start_ticks: int) -> bool:
    stat = procfs.read_stat(pid)
    return stat is not None and stat.start_ticks == start_ticks
