"""The boundary that every RPC crosses: credentials are checked going in, and errors become statuses coming out."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import grpc

from opprofd.common.errors import REMEDY_KEY, STATUS_NAMES, DeniedError, OpprofdError, UnauthenticatedError
from opprofd.daemon.access.audit import Audit
from opprofd.daemon.access.auth import Proof
from opprofd.daemon.access.caller import CALLER, AccessRole, Caller
from opprofd.daemon.access.security import Security
from opprofd.daemon.access.shares import UserCalls

# Any method that is not listed needs the control role, so a new one starts out closed.
_READ_METHODS = {
    "ListAttachments",
    "ListJobs",
    "GetDigests",
    "GetRecentWindows",
    "StreamWindows",
    "GetHistory",
    "GetExcerpt",
    "GetEvents",
    "ListProcesses",
    "GetInfo",
}
# These confine themselves to the caller's own jobs. Any other is closed to users.
_USER_METHODS = {
    "Attach",
    "Check",
    "Detach",
    "Dump",
    "GetDigests",
    "GetEvents",
    "GetExcerpt",
    "GetHistory",
    "GetInfo",
    "GetRecentWindows",
    "ListAttachments",
    "ListJobs",
    "ListProcesses",
    "StreamWindows",
    "Trace",
}
_READ_SERVICES = ("/grpc.health.", "/grpc.reflection.")


class Gate:
    """Lets calls in, for all of the daemon's gRPC servers."""

    def __init__(self, security: Security, audit: Audit, max_subscribers: int) -> None:
        self._security = security
        self._audit = audit
        self._user_calls = UserCalls(max_subscribers)
        self._streams: dict[asyncio.Task[Any], tuple[Proof, Caller]] = {}

    def end_revoked_streams(self) -> None:
        """Those whose credentials are gone, or no longer give the same rights."""
        for task, (proof, caller) in list(self._streams.items()):
            with contextlib.suppress(UnauthenticatedError):
                now = self._security.authenticator.identify(proof)
                if (now.role, now.uid) == (caller.role, caller.uid):
                    continue
            del self._streams[task]
            task.cancel()

    @contextlib.asynccontextmanager
    async def admit(
        self, method: str, context: Any, local_uid: int | None, is_stream: bool
    ) -> AsyncIterator[None]:
        name, is_standard = method.rpartition("/")[2], method.startswith(_READ_SERVICES)
        who = peer = context.peer() if local_uid is None else "the users' socket"
        try:
            proof = _proof(context, local_uid)
            caller = self._security.authenticator.identify(proof)
            who = f"{caller.name} at {peer}"
            only_reads = is_standard or name in _READ_METHODS
            caller.require(AccessRole.READ if only_reads else AccessRole.CONTROL)
            with contextlib.ExitStack() as held:
                if caller.uid is not None:
                    if not (is_standard or name in _USER_METHODS):
                        raise DeniedError(
                            f"only the daemon's operator may call {name}",
                            "use a token that is bound to no user",
                        )
                    held.enter_context(self._user_calls.place(caller.uid, name == "StreamWindows"))
                    if not only_reads:
                        await self._user_calls.pace(caller.uid)
                if is_stream:
                    held.enter_context(self._until_revoked(proof, caller))
                CALLER.set(caller._replace(name=who))
                yield
        except OpprofdError as error:
            if isinstance(error, DeniedError | UnauthenticatedError):
                self._audit.refused(who, name, error.cause)
            status = next(STATUS_NAMES[kind] for kind in type(error).__mro__ if kind in STATUS_NAMES)
            remedy = ((REMEDY_KEY, error.remedy.encode(errors="backslashreplace")),)
            await context.abort(
                grpc.StatusCode[status], error.cause.encode(errors="backslashreplace").decode(), remedy
            )

    @contextlib.contextmanager
    def _until_revoked(self, proof: Proof, caller: Caller) -> Iterator[None]:
        task = asyncio.current_task()
        assert task is not None
        self._streams[task] = proof, caller
        try:
            yield
        except asyncio.CancelledError:
            if task in self._streams:  # the client has left
                raise
            raise UnauthenticatedError(
                "the daemon's operator has withdrawn or changed these credentials", "ask them for new ones"
            ) from None
        finally:
            self._streams.pop(task, None)


def _proof(context: Any, local_uid: int | None) -> Proof:
    authorization = next(
        (value for key, value in context.invocation_metadata() if key == "authorization"), None
    )
    tls = context.auth_context()
    pem = b"".join([*tls.get("x509_pem_cert", ()), *tls.get("x509_pem_cert_chain", ())])
    return Proof(authorization, pem, local_uid is None and context.peer().startswith("unix:"), local_uid)


class AccessInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, gate: Gate, local_uid: int | None = None) -> None:
        """`local_uid` is for the server behind the users' socket, all of whose callers are that user."""
        self._gate = gate
        self._local_uid = local_uid

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(details)
        if handler is None:
            return None
        kind = "_".join(
            "stream" if flag else "unary" for flag in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)

        async def guarded(request: Any, context: Any) -> Any:
            async with self._gate.admit(details.method, context, self._local_uid, is_stream=False):
                return await behaviour(request, context)

        async def guarded_stream(request: Any, context: Any) -> None:
            async with self._gate.admit(details.method, context, self._local_uid, is_stream=True):
                if not inspect.isasyncgenfunction(behaviour):
                    return await behaviour(request, context)  # type: ignore[no-any-return]
                async with contextlib.aclosing(behaviour(request, context)) as responses:
                    async for response in responses:
                        try:
                            await context.write(response)
                        except grpc.aio.InternalError:  # the client left while the write waited for it
                            return

        return handler._replace(**{kind: guarded_stream if handler.response_streaming else guarded})
