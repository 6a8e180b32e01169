"""Token files, and the marks in a client certificate, which the daemon and its clients must read alike."""

import hashlib
import re
import stat
from pathlib import Path
from typing import NamedTuple

from opprofd.common.errors import UsageError
from opprofd.common.text import read_text

MAKE_CREDENTIALS = "`opprofd credentials DIR` makes tokens and certificates"

# Organizational units in the subject of a client certificate. Without any, it may read everything.
CONTROL_UNIT = "opprofd-control"
USER_UNIT = "opprofd-user:"
"""With a user's name after it: control of that user's jobs, and no sight of others."""
READ_UNIT = "opprofd-read"
"""Takes control away from a user's certificate."""

MAX_CERTIFICATE_BYTES = 100 * 1024 - 64
"""OpenSSL and BoringSSL refuse a handshake message of more than 100 KiB."""

_SHORTEST_TOKEN = 16
# A token has no space in it, so no file that was valid without digests and users has changed its meaning.
_LINE = re.compile(
    r"(?:sha256\s+(?P<digest>[0-9a-fA-F]{64})|(?P<token>[!-~]{1,1024}))(?:\s+user=(?P<user>\S+))?"
)


class TokenLine(NamedTuple):
    digest: str
    user: str | None = None
    token: str | None = None

    def __str__(self) -> str:
        """The line for a node, which does not give the token away."""
        return f"sha256 {self.digest}" + (f" user={self.user}" if self.user else "")


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def read_token_lines(path: Path) -> list[TokenLine]:
    found = []
    for number, line in enumerate(map(str.strip, read_text(path, "the token file").splitlines()), 1):
        if match := None if line.startswith("#") else _LINE.fullmatch(line):
            digest = (match["digest"] or digest_of(match["token"])).lower()
            found.append(TokenLine(digest, match["user"], match["token"]))
        elif line and not line.startswith("#"):
            raise UsageError(
                f"{path} does not hold tokens: see its line {number}",
                "put one on each line, without spaces, or `sha256 DIGEST`; `user=NAME` may follow either",
            )
    if not found:
        raise UsageError(f"{path} does not hold tokens", f"put one on each line; {MAKE_CREDENTIALS}")
    return found


def read_tokens(path: Path) -> list[str]:
    """A daemon accepts all of a file's tokens, so that one can be replaced. A client sends the first."""
    if tokens := [line.token for line in read_token_lines(path) if line.token]:
        return tokens
    raise UsageError(f"{path} holds only digests, which are for the daemon", "give the .token file")


def read_accepted_tokens(path: Path) -> list[TokenLine]:
    """Tokens that are fit to let callers in."""
    lines = read_token_lines(path)
    if any(line.token and len(line.token) < _SHORTEST_TOKEN for line in lines):
        raise UsageError(
            f"a token in {path} is short enough to guess",
            f"use {_SHORTEST_TOKEN} characters or more; {MAKE_CREDENTIALS}",
        )
    if path.stat().st_mode & stat.S_IWOTH:
        raise UsageError(f"anyone can change {path}", f"chmod 600 {path}")
    return lines


def read_server_tokens(path: Path) -> list[str]:
    """For a server that shows the same to every caller."""
    lines = read_accepted_tokens(path)
    if any(line.user or not line.token for line in lines):
        raise UsageError(
            f"{path} has digests or users, which only `opprofd serve` takes", "give a file of plain tokens"
        )
    return [line.token for line in lines if line.token]
