"""The boundary that every RPC crosses: credentials are checked going in, and errors become statuses coming out."""

import contextlib
import contextvars
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from opprofd.common.errors import REMEDY_KEY, STATUS_NAMES, DeniedError, OpprofdError, UnauthenticatedError
from opprofd.daemon.access.audit import Audit
from opprofd.daemon.access.auth import Authenticator
from opprofd.daemon.access.caller import AccessRole, Caller

CALLER: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")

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


class AccessInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, authenticator: Authenticator, audit: Audit) -> None:
        self._authenticator = authenticator
        self._audit = audit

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
            async with self._checked(details.method, context):
                return await behaviour(request, context)

        async def guarded_stream(request: Any, context: Any) -> None:
            async with self._checked(details.method, context):
                if not inspect.isasyncgenfunction(behaviour):
                    return await behaviour(request, context)  # type: ignore[no-any-return]
                async with contextlib.aclosing(behaviour(request, context)) as responses:
                    async for response in responses:
                        try:
                            await context.write(response)
                        except grpc.aio.InternalError:  # the client left while the write waited for it
                            return

        return handler._replace(**{kind: guarded_stream if handler.response_streaming else guarded})

    @contextlib.asynccontextmanager
    async def _checked(self, method: str, context: Any) -> AsyncIterator[None]:
        name, peer = method.rpartition("/")[2], context.peer()
        who = peer
        try:
            authorization = next(
                (value for key, value in context.invocation_metadata() if key == "authorization"), None
            )
            certificate = next(iter(context.auth_context().get("x509_pem_cert", ())), None)
            caller = self._authenticator.identify(
                authorization, certificate, on_unix_socket=peer.startswith("unix:")
            )
            who = f"{caller.name} at {peer}"
            caller.require(
                AccessRole.READ
                if name in _READ_METHODS or method.startswith(_READ_SERVICES)
                else AccessRole.CONTROL
            )
            if caller.uid is not None and not (name in _USER_METHODS or method.startswith(_READ_SERVICES)):
                raise DeniedError(
                    f"only the daemon's operator may call {name}", "use a token that is bound to no user"
                )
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
