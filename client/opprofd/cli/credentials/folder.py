"""The folder of credentials. Files are only ever added to it, or made longer."""

import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from opprofd.cli.credentials.certificates import cluster_certificates, user_certificate
from opprofd.common.errors import UsageError
from opprofd.common.text import read_text
from opprofd.common.tokens import TokenLine, digest_of, read_token_lines

_ROLES = ("control", "read")
_USER = re.compile(r"\w[\w.@$-]{0,49}", re.ASCII)  # it names a file, and must fit a certificate's subject
_MOST_AUTHORITIES = 1000  # a handshake lists their names, in at most 64 KiB


def create(folder: Path, names: Sequence[str]) -> None:
    files = cluster_certificates(names)
    for role in _ROLES:
        token = secrets.token_hex(32)
        files[f"{role}.token"] = f"{token}\n".encode()
        files[f"{role}.digests"] = f"{TokenLine(digest_of(token))}\n".encode()
    _require_new(folder, files, "name a new folder, so that no key is lost")
    _write(folder, files)


def add_digests(folder: Path) -> None:
    """For a folder that has only the tokens themselves."""
    lines = {
        f"{role}.digests": read_token_lines(folder / f"{role}.token")
        for role in _ROLES
        if not os.path.lexists(folder / f"{role}.digests")
    }
    _write(folder, {name: "".join(f"{line}\n" for line in found).encode() for name, found in lines.items()})


def check_users(users: Sequence[str]) -> None:
    for user in users:
        if not _USER.fullmatch(user):
            raise UsageError(f"{user!r} is not a user's name", "give a login name or a numeric id")


def add_users(folder: Path, users: Sequence[str], with_certificates: bool) -> None:
    """Each gets a token that is bound to them, or else a certificate."""
    files: dict[str, bytes] = {}
    added = ""
    for user in users:
        if with_certificates:
            authority, pair = user_certificate(user)
            files |= pair
            added += f"# {user}\n{authority.decode()}"
        else:
            token = secrets.token_hex(32)
            files[f"{user}.token"] = f"{token}\n".encode()
            added += f"{TokenLine(digest_of(token), user)}\n"
    listing = folder / ("clients.crt" if with_certificates else "control.digests")
    _require_new(folder / "users", files, f"to replace it, delete it and the user's entry in {listing}")
    if not with_certificates:
        add_digests(folder)
    text = read_text(listing if listing.exists() else folder / "ca.crt", "the file").rstrip() + "\n" + added
    if text.count("BEGIN CERTIFICATE") > _MOST_AUTHORITIES:
        raise UsageError(
            f"{listing} would hold more than {_MOST_AUTHORITIES} authorities, too many for a TLS handshake",
            "give the users tokens, or have your own authority issue their certificates",
        )
    _write(folder / "users", files)
    _replace(listing, text)


def _require_new(folder: Path, files: dict[str, bytes], remedy: str) -> None:
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise UsageError(f"{folder / taken[0]} already exists", remedy)


def _write(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, data in files.items():
        with open(os.open(folder / name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as file:
            file.write(data)


def _replace(path: Path, text: str) -> None:
    """In one step, since a daemon may read it at any moment."""
    draft = f".{path.name}.{secrets.token_hex(4)}"
    _write(path.parent, {draft: text.encode()})
    path.with_name(draft).replace(path)
