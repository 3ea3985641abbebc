"""A client key with a password, which must never reach PostgreSQL's files or log."""

from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from psycopg.conninfo import conninfo_to_dict

from ha.config.model import Login
from ha.postgres.conninfo import connect, primary_conninfo, program_login, write_pgpass
from ha.postgres.programs import PostgresError
from tests.support.postgres import node_config, until

SECRET = "key-s3cret"
URL = "postgres://127.0.0.1:1/postgres"


def issue(authority, directory, name, password=None):
    issued = authority.issue_cert("127.0.0.1", common_name=name)
    cert, key = directory / f"{name}.crt", directory / f"{name}.key"
    issued.cert_chain_pems[0].write_to_path(cert)
    pem = issued.private_key_pem.bytes()
    if password:
        pem = serialization.load_pem_private_key(pem, None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(password.encode()),
        )
    key.write_bytes(pem)
    key.chmod(0o600)
    return {"sslcert": str(cert), "sslkey": str(key)}


def key_in_use(pg):
    return Path(conninfo_to_dict(primary_conninfo(pg, "b", URL))["sslkey"])


async def test_a_standby_streams_with_an_encrypted_key(servers, tmp_path, capfd):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    own = issue(authority, tmp_path, "server")
    tls = {"ssl": "on", "ssl_cert_file": own["sslcert"], "ssl_key_file": own["sslkey"]}
    libpq = issue(authority, tmp_path, "replicator", SECRET) | {"sslpassword": SECRET}
    settings = {
        "parameters": tls | {"ssl_ca_file": str(tmp_path / "ca.crt")},
        "replication": Login("replicator", None, libpq | {"sslmode": "require"}),
        "pg_hba": ("hostssl replication all 127.0.0.1/32 cert", "host all all 127.0.0.1/32 trust"),
    }
    a = await servers.primary(**settings)
    b = await servers.standby(a, **settings)
    await b.detach()
    b.follow(a)
    await b.catch_up(a)
    assert key_in_use(b.pg).stat().st_mode & 0o777 == 0o600

    # After a renewal, the agent's check on a standby that does not stream is enough.
    issue(authority, tmp_path, "replicator", SECRET)
    sender = a.sql("SELECT pid FROM pg_stat_replication")
    a.sql(f"SELECT pg_terminate_backend({sender})")
    async with connect(b.pg, b.pg.replication, a.url, timeout_s=10, replication="true"):
        pass
    again = f"SELECT state = 'streaming' FROM pg_stat_replication WHERE pid <> {sender}"
    await until(lambda: a.sql(again))

    written = [path for path in (tmp_path / "b").rglob("*") if path.is_file()]
    text = "".join(capfd.readouterr()).encode() + b"".join(map(Path.read_bytes, written))
    assert b'"primary_conninfo" changed to "user=' in text
    assert text.count(SECRET.encode()) == 0


@pytest.mark.parametrize("fault", ["password", "missing", "damaged"])
def test_an_unusable_key_is_named_and_stops_no_primary(tmp_path, caplog, fault):
    libpq = issue(trustme.CA(), tmp_path, "r", "other" if fault == "password" else SECRET)
    key = Path(libpq["sslkey"])
    if fault == "missing":
        key.unlink()
    elif fault == "damaged":
        key.write_bytes(key.read_bytes()[:100])
    login = Login("r", None, libpq | {"sslpassword": SECRET})
    pg = node_config(tmp_path, replication=login).postgres
    write_pgpass(pg)
    write_pgpass(pg)
    with pytest.raises(PostgresError, match=str(key)) as error:
        program_login(pg, login, URL)
    assert caplog.messages == [str(error.value)]
    assert SECRET not in caplog.text


def test_a_key_needs_no_encryption_and_its_copy_goes_with_the_password(tmp_path):
    libpq = issue(trustme.CA(), tmp_path, "r")
    pg = node_config(tmp_path, replication=Login("r", None, libpq | {"sslpassword": "x"})).postgres
    write_pgpass(pg)
    assert key_in_use(pg).read_bytes() == Path(libpq["sslkey"]).read_bytes()
    write_pgpass(node_config(tmp_path, replication=Login("r", None, libpq)).postgres)
    assert not key_in_use(pg).exists()
