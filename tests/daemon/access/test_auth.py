import os
from datetime import datetime, timedelta, timezone

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from opprofd.common.errors import UnauthenticatedError, UsageError
from opprofd.common.tokens import digest_of, read_server_tokens, read_tokens
from opprofd.daemon.access.auth import Authenticator, Proof
from opprofd.daemon.access.caller import AccessRole
from opprofd.daemon.access.security import Security
from opprofd.daemon.options import ServeOptions

READ, CONTROL = AccessRole.READ, AccessRole.CONTROL
TOKEN = "a-token-that-is-long-enough"
KEY = ec.generate_private_key(ec.SECP256R1())


def certificate(subject, days=1, hosts=1):
    name, now = x509.Name.from_rfc4514_string(subject), datetime.now(timezone.utc)
    end = now.replace(microsecond=0) + timedelta(days)
    builder = x509.CertificateBuilder(name, name, KEY.public_key(), 1, now - timedelta(9), end)
    names = x509.SubjectAlternativeName(x509.DNSName(f"{n:060}.org") for n in range(hosts))
    return (
        builder.add_extension(names, False)
        .sign(KEY, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )


@pytest.fixture
def file(tmp_path):
    def write(data, name="tokens"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("text", "token", "uid"),
    [
        (TOKEN, TOKEN, None),
        (f"\ufeff# a comment\r\n\r\n  {TOKEN}\tuser=7 \r\n", TOKEN, 7),
        (f"sha256 {digest_of(TOKEN).upper()}", TOKEN, None),
        (f"sha256 {digest_of(TOKEN)} user=root", TOKEN, 0),
        *((odd, odd, None) for odd in (f"sha256:{digest_of(TOKEN)}", f"{TOKEN},user=7", f"user={TOKEN}")),
    ],
)
def test_a_line_of_a_token_file_gives_its_rights(file, text, token, uid):
    for flag, role in (("token_file", CONTROL), ("read_token_file", READ)):
        caller = Security(ServeOptions(**{flag: file(text)})).authenticator.identify(Proof(f"Bearer {token}"))
        assert (caller.role, caller.uid) == (role, uid) and token not in caller.name


@pytest.mark.parametrize(
    "text",
    [
        *(f"{TOKEN} {ending}" for ending in ("ada", "user=", "usr=ada", "user=ada user=bob", "# user=ada")),
        f"{TOKEN}\n{TOKEN} user=ada",
        f"{TOKEN} user=bob\nsha256 {digest_of(TOKEN)} user=ada",
        "sha256 abcd",
    ],
)
def test_a_slip_never_makes_an_operators_token_nor_is_echoed(file, text):
    with pytest.raises(UsageError) as caught:
        Security(ServeOptions(token_file=file(text)))
    assert TOKEN not in str(caught.value)


def test_files_meant_for_the_daemon_are_refused_elsewhere(file):
    with pytest.raises(UsageError, match="only digests"):
        read_tokens(file(f"sha256 {digest_of(TOKEN)}"))
    with pytest.raises(UsageError, match="digests or users"):
        read_server_tokens(file(f"{TOKEN} user=ada"))


@pytest.mark.parametrize(
    ("subject", "role", "uid"),
    [
        ("CN=root,UID=root", READ, None),
        ("CN=7,OU=opprofd-control", CONTROL, None),
        ("CN=a,OU=opprofd-control,OU=opprofd-read", CONTROL, None),
        ("CN=a,OU=opprofd-user:7", CONTROL, 7),
        ("CN=a,OU=opprofd-control,OU=opprofd-user:7", CONTROL, 7),
        ("CN=a,OU=opprofd-read,OU=opprofd-user:root", READ, 0),
    ],
)
def test_a_certificates_units_give_its_rights(subject, role, uid):
    caller = Authenticator().identify(Proof(certificate_pem=certificate(subject)))
    assert (caller.role, caller.uid) == (role, uid)


@pytest.mark.parametrize("users", [[""], ["7", "8"], [str(2**32 - 1)], ["no such user"]])
def test_a_certificate_that_names_no_one_user_is_refused(users):
    subject = ",".join(f"OU=opprofd-user:{user}" for user in users)
    with pytest.raises(UnauthenticatedError):
        Authenticator().identify(Proof(certificate_pem=certificate(subject)))


def test_local_users_are_confined_except_root_and_the_daemons_own():
    uids = [Authenticator().identify(Proof(local_uid=uid)).uid for uid in (0, os.geteuid(), 41001)]
    assert uids == [None, None, 41001]


def test_the_served_certificates_end_follows_reloads_and_an_unusable_one_is_not_taken(file):
    key = KEY.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    security = Security(ServeOptions(tls_cert=file(certificate("CN=a", -1), "crt"), tls_key=file(key, "key")))
    security.reload()  # one that has expired in service must not keep a token from being removed
    renewed = file(certificate("CN=a", 30), "crt").read_bytes()
    security.reload()
    for bad, cause in (
        (certificate("CN=a", -2), "has expired"),
        (certificate("CN=a", hosts=2000), "too large"),
    ):
        file(bad, "crt")
        with pytest.raises(UsageError, match=cause):
            security.reload()
    end = x509.load_pem_x509_certificate(renewed).not_valid_after_utc.timestamp()
    assert security.certificate_ends() == {"server": end}
