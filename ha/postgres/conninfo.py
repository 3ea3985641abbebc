"""Connection strings, and the files that keep passwords out of them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import unquote, urlsplit

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.rows import TupleRow

from ha.config.model import Login, PostgresConfig
from ha.postgres import sslkey
from ha.postgres.files import make_directory, read_file, write_file
from ha.postgres.programs import PostgresError, reporting

Connection = psycopg.AsyncConnection[TupleRow]

# Settings sent at connection time beat those of ALTER ROLE and ALTER DATABASE.
_SHIELD = {
    "role": "none",
    "search_path": "pg_catalog",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "default_transaction_read_only": "off",
    "default_transaction_isolation": r"read\ committed",
    "synchronous_commit": "local",
    "DateStyle": "ISO",
    "local_preload_libraries": "",  # with it, a resumed primary keeps other sessions out
}
# A peer that vanished is noticed in about ten seconds. libpq's shortest connect_timeout is 2.
_IMPATIENT = {
    "connect_timeout": "2",
    "keepalives": "1",
    "keepalives_idle": "4",
    "keepalives_interval": "2",
    "keepalives_count": "3",
}
_LOOPBACK = {
    "*": "127.0.0.1",
    "0.0.0.0": "127.0.0.1",
    "127.0.0.1": "127.0.0.1",
    "localhost": "localhost",
    "::": "::1",
    "::1": "::1",
}


def session_options(pg: PostgresConfig) -> str:
    settings = dict(_SHIELD)
    version = (read_file(pg.data_dir / "PG_VERSION") or "").strip()
    if version.isdigit() and int(version) >= 17:
        settings["transaction_timeout"] = "0"
    return " ".join(f"-c {name}={value}" for name, value in settings.items())


def local_conninfo(pg: PostgresConfig) -> str:
    """The superuser on this node's server. Holds the password: for psycopg only."""
    return make_conninfo(
        "",
        **{
            "host": _local_host(pg),
            "port": str(pg.port),
            "dbname": pg.database,
            "connect_timeout": "3",
            "application_name": "ha",
            "client_encoding": "UTF8",
            "options": session_options(pg),
            **_credentials(pg.superuser),
        },
    )


def _local_host(pg: PostgresConfig) -> str | None:
    if pg.use_unix_socket:
        # The default directory is compiled in, and psycopg's libpq is not the server's build.
        lock = (read_file(pg.data_dir / "postmaster.pid") or "").splitlines()
        listed = pg.parameters.get("unix_socket_directories", "").split(",") + lock[4:5]
        for directory in (entry.strip().strip('"') for entry in listed):
            if directory.startswith(("/", "@")):
                return directory
    loopback = (_LOOPBACK[host] for host in pg.listen_hosts if host in _LOOPBACK)
    return next(loopback, pg.listen_hosts[0])


def _credentials(login: Login) -> dict[str, str | None]:
    return {**login.libpq, "user": login.username, "password": login.password}


def address(conn_url: str) -> dict[str, str]:
    """Host and port of a member's `conn_url`. Nothing else in it is trusted."""
    try:
        url = urlsplit(conn_url)
        if url.hostname:
            return {"host": unquote(url.hostname), "port": str(url.port or 5432)}
    except ValueError:
        pass
    raise PostgresError("a member's conn_url is not of the form postgres://host:port/database")


def _remote(pg: PostgresConfig, login: Login, conn_url: str) -> dict[str, str]:
    """Holds no secret."""
    return {
        "user": login.username,
        "passfile": str(pg.pgpass),
        **address(conn_url),
        **_IMPATIENT,
        **sslkey.without_password(pg, login),
    }


def primary_conninfo(pg: PostgresConfig, name: str, conn_url: str) -> str:
    # Slot synchronisation, from PostgreSQL 17, needs dbname. Streaming ignores it.
    own = {"application_name": name, "dbname": pg.database}
    return make_conninfo("", **{**_remote(pg, pg.replication, conn_url), **own})


def program_login(pg: PostgresConfig, login: Login, conn_url: str) -> tuple[str, dict[str, str]]:
    """A connection string that is fit for a command line, and the environment it needs."""
    write_pgpass(pg)
    sslkey.write_copy(pg, login)
    parameters = {**_remote(pg, login, conn_url), "dbname": pg.database}
    return make_conninfo("", **parameters), {"PGPASSFILE": str(pg.pgpass)}


def write_pgpass(pg: PostgresConfig) -> None:
    """The replication and rewind passwords, for any host: a new leader changes nothing."""
    lines = []
    for login in (pg.replication, pg.rewind):
        if not login.password:
            continue
        if {"\n", "\r"} & set(login.username + login.password):
            raise PostgresError(f"the login {login.username!r} has a line break in it")
        fields = (login.username, login.password)
        escaped = (field.replace("\\", "\\\\").replace(":", "\\:") for field in fields)
        lines.append(f"*:*:*:{':'.join(escaped)}\n")
    with reporting(f"write {pg.pgpass}"):
        make_directory(pg.pgpass.parent)
        write_file(pg.pgpass, "".join(lines))
        pg.pgpass.chmod(0o600)  # libpq ignores a file that others can read
    sslkey.refresh_for_streaming(pg)


@asynccontextmanager
async def connect(
    pg: PostgresConfig, login: Login, conn_url: str, *, timeout_s: float, **extra: str
) -> AsyncIterator[Connection]:
    """A session on another member. The timeout covers the whole block."""
    where = "{host}:{port}".format_map(address(conn_url))
    if "sslpassword" in pg.replication.libpq:
        # A standby that does not stream asks its source why, and the cause may be a renewed key.
        await asyncio.to_thread(sslkey.refresh_for_streaming, pg)
    conninfo = make_conninfo(
        "",
        **{
            "passfile": str(pg.pgpass),
            **address(conn_url),
            **_IMPATIENT,
            **_credentials(login),
            "dbname": pg.database,
            "application_name": "ha probe",
            "options": await asyncio.to_thread(session_options, pg),
            **extra,
        },
    )
    try:
        async with asyncio.timeout(timeout_s):
            connection = await Connection.connect(conninfo, autocommit=True, prepare_threshold=None)
            try:
                yield connection
            finally:
                await connection.close()
    except TimeoutError:
        raise PostgresError(f"{where} did not answer within {timeout_s:g} s") from None
    except psycopg.Error as error:
        cause = " ".join(str(error).split())
        raise PostgresError(f"{login.username} at {where}: {cause}") from error
