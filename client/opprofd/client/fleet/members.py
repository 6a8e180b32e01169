"""Which daemons a fleet has. A name with several addresses, as a headless service has, stands for all of them."""

import ipaddress
import socket
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from opprofd.client.blocking import Client
from opprofd.client.channel import Credentials
from opprofd.client.fleet.node import PROBE_TIMEOUT_S, RemoteNode
from opprofd.common.endpoints import Endpoint, parse_endpoint
from opprofd.common.errors import LimitError

PARALLEL_CALLS = 256
_FEWEST_SPARE_FILES = 32
_SPARE_FILES = _FEWEST_SPARE_FILES + 2 * PARALLEL_CALLS  # a call may need some to look its name up


class Members:
    def __init__(
        self, clients: Sequence[Client], addresses: Sequence[str], credentials: Credentials | None
    ) -> None:
        self._credentials = credentials
        self._lock = threading.Lock()
        endpoints = list(map(parse_endpoint, addresses))
        self.names = list(filter(_is_name, endpoints))
        self._services: dict[Endpoint, dict[str, RemoteNode]] = {}
        self._daemons: dict[str, RemoteNode] = {}
        self._unidentified: set[RemoteNode] = set()
        _allow_connections(len(endpoints))
        behind = self._look_up_all()
        self.nodes = [RemoteNode(client) for client in clients]
        """Replaced whole, since other threads read it."""
        for endpoint in endpoints:
            if len(behind.get(endpoint, ())) > 1:
                self._update(endpoint, behind[endpoint])
            else:
                self.nodes.append(RemoteNode(Client(str(endpoint), credentials)))

    def rescan(self, name: Endpoint | None = None) -> None:
        """Looks one name up again, or all. A node that has left its name stays for as long as it is followed."""
        for each, found in ({name: _look_up(name)} if name else self._look_up_all()).items():
            if len(found) > 1 or (found and each in self._services):
                with self._lock:
                    self._update(each, found)

    def admits(self, node: RemoteNode) -> bool:
        """Drops it, and says no, if it is only another address of a daemon that is here already."""
        if node not in self._unidentified:
            return True
        info = node.client.info(PROBE_TIMEOUT_S)
        daemon = info.instance or info.host
        with self._lock:
            if (other := self._daemons.get(daemon, node)) is not node and other in self.nodes:
                self.nodes = [each for each in self.nodes if each is not node]
                return False
            self._daemons[daemon] = node
            self._unidentified.discard(node)
        return True

    def close(self) -> None:
        with self._lock:
            for node in {*self.nodes, *(node for own in self._services.values() for node in own.values())}:
                node.client.close()

    def _look_up_all(self) -> dict[Endpoint, list[str]]:
        with ThreadPoolExecutor(PARALLEL_CALLS) as pool:
            return dict(zip(self.names, pool.map(_look_up, self.names), strict=True))

    def _update(self, name: Endpoint, addresses: list[str]) -> None:
        known = self._services.setdefault(name, {})
        gone = [
            known.pop(address)
            for address in list(known)
            if address not in addresses and not known[address].up
        ]
        gone += [node for node in self.nodes if node.client.address == str(name)]
        _allow_connections(len(self.nodes) + len(addresses))
        new = {
            address: RemoteNode(Client(address, self._credentials, server_name=name.host))
            for address in addresses
            if address not in known
        }
        known.update(new)
        self._unidentified.update(new.values())
        self._unidentified.difference_update(gone)
        self._daemons = {daemon: node for daemon, node in self._daemons.items() if node not in gone}
        self.nodes = [node for node in self.nodes if node not in gone] + list(new.values())
        for node in gone:
            node.client.close()


def _is_name(endpoint: Endpoint) -> bool:
    try:
        ipaddress.ip_address(endpoint.host)
    except ValueError:
        return not (endpoint.is_unix or endpoint.is_loopback)
    return False


def _look_up(name: Endpoint) -> list[str]:
    """Of one family, or a host with both would count twice. If there are none, connecting will say so."""
    try:
        found = socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    found = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return sorted({str(Endpoint(host=str(entry[4][0]), port=name.port)) for entry in found})


def _allow_connections(count: int) -> None:
    """Out of descriptors, gRPC would only say that it cannot connect."""
    if sys.platform == "win32" or count < 2:
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + _SPARE_FILES
    if hard != resource.RLIM_INFINITY and hard < wanted:
        if hard < count + _FEWEST_SPARE_FILES:
            raise LimitError(
                f"{count:,} daemons need a connection each, and this process may have only {hard:,} open files",
                f"raise the hard limit (`ulimit -Hn`) to {wanted}, or name fewer daemons",
            )
        wanted = hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
