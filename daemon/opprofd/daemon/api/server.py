"""Puts the daemon together, runs it, and stops it cleanly."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import grpc

from opprofd.common.endpoints import Endpoint
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.common.units import parse_duration, parse_share, parse_size
from opprofd.daemon.access.audit import Audit
from opprofd.daemon.access.policy import Policy, cgroup_path, user_id
from opprofd.daemon.access.security import Security
from opprofd.daemon.access.shares import ThreadsByUser
from opprofd.daemon.api.hub import Hub
from opprofd.daemon.api.interceptor import AccessInterceptor, Gate
from opprofd.daemon.api.listeners import checked_endpoints, listen
from opprofd.daemon.api.service import Service
from opprofd.daemon.api.standard_services import add_standard_services
from opprofd.daemon.api.user_socket import UserSocket, prepare_user_socket
from opprofd.daemon.attachment.budget import Budget
from opprofd.daemon.linux.libc import use_one_arena
from opprofd.daemon.node.housekeeping import Housekeeping
from opprofd.daemon.node.node import Node
from opprofd.daemon.node.rules import RuleWatcher, load_rules
from opprofd.daemon.node.state import SavedAttachments, claim_state_dir
from opprofd.daemon.node.storage import LatestEvents
from opprofd.daemon.options import ServeOptions
from opprofd.protos.v1 import service_pb2, service_pb2_grpc

log = logging.getLogger(__name__)

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["ProfilerService"]
_DRAIN_S = 3
_PING_PERIOD_MS, _PING_TIMEOUT_MS = 60_000, 600_000
_NEVER_MS = 2**31 - 1
_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", 64 * 1024),
    ("grpc.max_send_message_length", 64 * 2**20),
    ("grpc.so_reuseport", 0),  # or a second daemon would silently share the port
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]


def run_server(options: ServeOptions) -> None:
    if sys.platform != "linux":
        raise OpprofdError("the daemon runs only on Linux", "run it there, and reach it with --address")
    logging.basicConfig(level=logging.INFO, format="opprofd: %(message)s")
    os.umask(0o077)
    use_one_arena()
    # py-spy would inherit a blocked SIGINT, and never end a window.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    asyncio.run(_serve(options))
    sys.stdout.flush()
    os._exit(0)  # a thread that is stuck in the kernel or in a driver must not keep the daemon alive


async def _serve(options: ServeOptions) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadsByUser())
    stop, hangup = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if options.private:
        _stop_when_stdin_closes(loop, stop)
    else:
        loop.add_signal_handler(signal.SIGHUP, hangup.set)

    security = Security(options)
    endpoints = checked_endpoints(options.listen or [], security)
    for_users = prepare_user_socket(options.user_socket, endpoints) if options.user_socket else None
    policy = _policy(options)
    rules = load_rules(options.rules, policy) if options.rules else []
    state_dir = None if options.private else claim_state_dir(options.state_dir, options.listen or [])
    node, hub = _node(options, policy, state_dir), Hub(options.max_subscribers)
    node.has_users = lambda: security.has_users
    watcher = RuleWatcher(rules, node, options.ready_file)
    if options.metrics:
        from opprofd.daemon.api.metrics.endpoint import serve_metrics

        metrics = serve_metrics(options.metrics, options.metrics_open, security, node, hub, watcher)
        print(f"metrics on {metrics}")
    node.sinks.append(lambda message: loop.call_soon_threadsafe(hub.publish, message))

    gate = Gate(security, node.audit, options.max_subscribers)
    server_for = partial(_grpc_server, Service(node, hub), gate, options.private, stop)
    server, user_socket = server_for(None), None
    if state_dir is not None and not endpoints:
        endpoints = checked_endpoints([f"unix:{state_dir}/socket"], security)
    bound = [listen(server, endpoint, security) for endpoint in endpoints]
    if state_dir is not None:
        await asyncio.to_thread(SavedAttachments(state_dir, node).resume)
    await server.start()
    if for_users and state_dir is not None:
        user_socket = UserSocket(state_dir, server_for)
        await user_socket.listen(for_users)
        bound.append(for_users)
    tasks = [asyncio.create_task(Housekeeping(node, hub.is_followed).run())]
    tasks.append(asyncio.create_task(_reload_at_each(hangup, options, node, security, watcher, gate)))
    if options.rules or options.ready_file:
        tasks.append(asyncio.create_task(watcher.run()))
    print("\n".join(f"listening on {endpoint}" for endpoint in bound), flush=True)

    await stop.wait()
    for task in tasks:
        task.cancel()
    watcher.set_ready(False)
    await asyncio.to_thread(node.stop)
    hub.close()
    await server.stop(0 if options.private else _DRAIN_S)
    if user_socket is not None:
        await user_socket.stop(_DRAIN_S)
    node.storage.close()
    _remove_sockets(bound, with_folder=options.private)


async def _reload_at_each(
    hangup: asyncio.Event,
    options: ServeOptions,
    node: Node,
    security: Security,
    watcher: RuleWatcher,
    gate: Gate,
) -> None:
    def reload() -> None:
        """Whatever can fail comes before whatever changes anything."""
        rules = load_rules(options.rules, node.policy) if options.rules else []
        security.reload()
        watcher.replace(rules)

    while await hangup.wait():
        hangup.clear()
        try:
            await asyncio.to_thread(reload)
        except Exception as error:  # whatever it is, the next SIGHUP must be heard
            security.reload_failed = True
            log.error("nothing was reloaded, and the earlier files stay in force: %s", error)
        else:
            security.reload_failed = False
            gate.end_revoked_streams()
            log.info("reloaded the tokens, certificates and rules")
        node.audit.record("reload", "SIGHUP", failed=security.reload_failed)


def _stop_when_stdin_closes(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    def closed() -> None:
        loop.remove_reader(sys.stdin)
        stop.set()

    loop.add_reader(sys.stdin, closed)


def _policy(options: ServeOptions) -> Policy:
    return Policy(
        allow_trace=options.allow_trace or options.private,
        uids=frozenset(map(user_id, options.allow_user or ())),
        cgroups=tuple(map(cgroup_path, options.allow_cgroup or ())),
        max_attachments=options.max_attachments,
    )


def _node(options: ServeOptions, policy: Policy, state_dir: Path | None) -> Node:
    host = options.host_name or socket.gethostname()
    budget = Budget(None if options.cpu_budget is None else parse_share(options.cpu_budget, "--cpu-budget"))
    if not budget.cores:
        raise UsageError("--cpu-budget is zero", "give a share of one core, such as 20%")
    if state_dir is None:
        return Node(host, policy, budget, LatestEvents(), Audit())
    from opprofd.analysis.recording import NodeHistory

    limits = (
        parse_size(options.history_size, "--history-size"),
        parse_duration(options.history_age, "--history-age"),
    )
    return Node(host, policy, budget, NodeHistory(state_dir, *limits), Audit(state_dir))


def _grpc_server(
    service: Service, gate: Gate, private: bool, stop: asyncio.Event, local_uid: int | None
) -> grpc.aio.Server:
    # Pings free the place of a subscriber that has vanished; a private daemon's client may be suspended for hours.
    pings = [
        ("grpc.keepalive_time_ms", _NEVER_MS if private else _PING_PERIOD_MS),  # unset, it is two hours
        ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
        ("grpc.http2.ping_timeout_ms", _NEVER_MS if private else _PING_TIMEOUT_MS),  # unset, a minute wins
    ]
    server = grpc.aio.server(
        interceptors=[AccessInterceptor(gate, local_uid)], options=_SERVER_OPTIONS + pings
    )
    service_pb2_grpc.add_ProfilerServiceServicer_to_server(service, server)
    add_standard_services(server, _SERVICE, stop)
    return server


def _remove_sockets(endpoints: list[Endpoint], with_folder: bool) -> None:
    for path in (Path(endpoint.path) for endpoint in endpoints if endpoint.is_unix):
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            if with_folder:
                path.parent.rmdir()
