"""The flags that secure what the client itself serves: the live page, and `top --metrics`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from opprofd.common.endpoints import parse_endpoint
from opprofd.common.errors import UsageError
from opprofd.common.flags import Option
from opprofd.common.tokens import MAKE_CREDENTIALS, read_server_tokens

if TYPE_CHECKING:
    import ssl

    from opprofd.common.http_server import HttpServer, Request, Response


@dataclass(frozen=True)
class Serving:
    serve_cert: Annotated[
        Path | None,
        Option(metavar="FILE", help="Serve by TLS with this certificate. Needed beyond loopback."),
    ] = None
    serve_key: Annotated[Path | None, Option(metavar="FILE", help="The key of --serve-cert.")] = None
    serve_token_file: Annotated[
        Path | None, Option(metavar="FILE", help="The tokens that may read what is served, one to a line.")
    ] = None

    @property
    def is_given(self) -> bool:
        return bool(self.serve_cert or self.serve_key or self.serve_token_file)

    def tokens(self) -> list[str]:
        return read_server_tokens(self.serve_token_file) if self.serve_token_file else []

    def serve(
        self, address: str, flag: str, tokens: list[str], respond: Callable[["Request"], "Response"]
    ) -> "HttpServer":
        """`respond` sees only requests that bring one of `tokens`, as a bearer token or as ?token=."""
        import hmac
        from http import HTTPStatus

        from opprofd.common.http_server import HttpServer, Response

        endpoint, tls = parse_endpoint(address), self._tls()
        if not tokens:
            raise UsageError(
                f"{flag} {endpoint} would be open to anyone who can reach it, other users of this host included",
                f"add --serve-token-file; {MAKE_CREDENTIALS}",
            )
        if not (tls or endpoint.is_loopback or endpoint.is_unix):
            raise UsageError(
                f"{flag} {endpoint} would send its token and your job's figures over the network in the clear",
                f"add --serve-cert and --serve-key, or stay on 127.0.0.1 and use `ssh -L`; {MAKE_CREDENTIALS}",
            )

        def guarded(request: "Request") -> Response:
            scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
            sent = bearer.strip() if scheme.lower() == "bearer" else request.query.get("token", "")
            if any(hmac.compare_digest(sent.encode(errors="replace"), known.encode()) for known in tokens):
                return respond(request)
            text = b"This needs a token. Open the whole link that opprofd printed, or send a bearer token.\n"
            return Response(HTTPStatus.UNAUTHORIZED, text, headers={"WWW-Authenticate": "Bearer"})

        return HttpServer(endpoint, flag, guarded, lambda: tls)

    def _tls(self) -> "ssl.SSLContext | None":
        import ssl

        if not (self.serve_cert or self.serve_key):
            return None
        if not (self.serve_cert and self.serve_key):
            raise UsageError(
                "TLS needs a certificate and its key",
                f"give --serve-cert and --serve-key; {MAKE_CREDENTIALS}",
            )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.serve_cert, self.serve_key, password="")
        except OSError as error:
            raise UsageError(
                f"{self.serve_cert} and {self.serve_key} cannot be used: {error.strerror}",
                f"give PEM files, and the unencrypted key that belongs to the certificate; {MAKE_CREDENTIALS}",
            ) from None
        return context
