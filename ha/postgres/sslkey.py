"""Private, decrypted copies of client keys, so that no connection string needs `sslpassword`.

PostgreSQL logs `primary_conninfo`, and has no other place for that password while it runs.
"""

import logging
import os
import zlib
from pathlib import Path

from ha.config.model import Login, PostgresConfig
from ha.postgres.files import make_directory, remove_file, write_file
from ha.postgres.programs import PostgresError, reporting

log = logging.getLogger(__name__)

_complaints: dict[Path, str] = {}


def without_password(pg: PostgresConfig, login: Login) -> dict[str, str]:
    """The login's libpq options, with the copy in place of the key. Touches no file."""
    options = {name: value for name, value in login.libpq.items() if name != "sslpassword"}
    return options | ({"sslkey": str(_copy(pg, login))} if _needs_copy(login) else {})


def write_copy(pg: PostgresConfig, login: Login) -> None:
    copy = _copy(pg, login)
    with reporting(f"keep a copy of {login.username}'s sslkey in {copy}"):
        key = _original(login) if _needs_copy(login) else None
        if key is None:
            remove_file(copy)
            return
        content = key.read_bytes()
        if b"ENCRYPTED" in content:
            content = _decrypted(key, content, login.libpq["sslpassword"])
        make_directory(copy.parent)
        write_file(copy, os.fsdecode(content))
        copy.chmod(0o600)


def refresh_for_streaming(pg: PostgresConfig) -> None:
    """Only logs a failure: a primary needs no key, and a standby has the last good copy."""
    copy = _copy(pg, pg.replication)
    try:
        write_copy(pg, pg.replication)
    except PostgresError as error:
        if _complaints.get(copy) != str(error):
            log.error("%s", error)
        _complaints[copy] = str(error)
    else:
        _complaints.pop(copy, None)


def _needs_copy(login: Login) -> bool:
    # With a colon, sslkey names a key in an OpenSSL engine, for which libpq uses no password.
    return "sslpassword" in login.libpq and ":" not in login.libpq.get("sslkey", "")


def _original(login: Login) -> Path | None:
    """Where libpq would look."""
    if named := login.libpq.get("sslkey") or os.environ.get("PGSSLKEY"):
        return Path(named)
    default = Path.home() / ".postgresql/postgresql.key"
    return default if default.exists() else None


def _copy(pg: PostgresConfig, login: Login) -> Path:
    node = zlib.crc32(os.fsencode(pg.data_dir))  # the agents of one host may share a pgpass
    user = "replication" if login == pg.replication else "rewind"
    return pg.pgpass.with_name(f"{pg.pgpass.name}.{user}-{node:08x}.key")


def _decrypted(key: Path, pem: bytes, password: str) -> bytes:
    # Few nodes have such a key, and the import would slow every start of the agent.
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    try:
        # Validating an RSA key takes up to a second, and this one is only written out again.
        private = serialization.load_pem_private_key(
            pem, password.encode(), unsafe_skip_rsa_key_validation=True
        )
    except (ValueError, TypeError, UnsupportedAlgorithm):
        cause = "sslpassword is wrong, or the key is damaged or of an unsupported kind"
        raise PostgresError(f"cannot decrypt the sslkey {key}: {cause}") from None
    return private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
