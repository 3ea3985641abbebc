"""Creates a new cluster's first data directory, out of every client's reach."""

import asyncio
import os
import pwd
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from ha.config.model import BootstrapConfig, Config, Login, Method, PostgresConfig
from ha.postgres.conf import (
    AUTO,
    MAIN,
    RECOVERY_SETTING,
    RECOVERY_TARGETS,
    Replication,
    write_configuration,
)
from ha.postgres.confsyntax import read_settings, render
from ha.postgres.conninfo import Connection, session_options, write_pgpass
from ha.postgres.control import read_control
from ha.postgres.datadir import (
    Kind,
    abandon_filling,
    begin_filling,
    finish_filling,
    fix_permissions,
    inspect,
    set_signal,
    wal_directories,
)
from ha.postgres.files import make_directory, read_file, remove_file, write_file
from ha.postgres.postmaster import PRIVATE, Postmaster, kill_leftovers, server_command
from ha.postgres.programs import BULK_TIMEOUT_S, PostgresError, finish, program, reporting, run
from ha.postgres.twophase import drop_future_state_files

_POLL_S = 0.01
_REWIND_FUNCTIONS = (
    "pg_ls_dir(text, boolean, boolean)",
    "pg_stat_file(text, boolean)",
    "pg_read_binary_file(text)",
    "pg_read_binary_file(text, bigint, bigint, boolean)",
)
_PRIVATE_SETTINGS = {
    "listen_addresses": "",
    "ssl": "off",
    "logging_collector": "off",  # so that a failure can be quoted
    "log_destination": "stderr",
    "fsync": "off",  # the whole directory is flushed once, at the end
    "hot_standby": "off",  # "ready" then means that recovery is over
    "synchronous_standby_names": "",
    # Finished WAL waits for the real server: this one may yet lose its claim to the cluster.
    "archive_command": "",
    "archive_library": "",
}


async def initialize(config: Config) -> None:
    """Turns an EMPTY directory into a READY one, cleanly shut down. A failure leaves it EMPTY."""
    pg, bootstrap = config.postgres, config.bootstrap
    if bootstrap is None:
        raise PostgresError("cannot create a cluster: the configuration has no bootstrap section")
    if (await asyncio.to_thread(inspect, pg)).kind is not Kind.EMPTY:
        raise PostgresError(f"cannot create a cluster: {pg.data_dir} is not empty")
    await finish(begin_filling, pg, "bootstrap", wal_directories(bootstrap.method.options))
    try:
        with reporting("create the cluster"), tempfile.TemporaryDirectory(prefix="ha-") as name:
            private = Path(name)
            await _fill(config, bootstrap.method, private)
            await finish(_configure, pg, bootstrap, private)
            await drop_future_state_files(_with_own_archive(pg, private))
            async with _private_server(pg, private) as conninfo:
                await _create_roles(pg, conninfo)
                if bootstrap.post_bootstrap:
                    env = {"PGPASSFILE": str(pg.pgpass), "PGOPTIONS": "-c synchronous_commit=local"}
                    command = [*bootstrap.post_bootstrap, conninfo]
                    await run(command, timeout_s=BULK_TIMEOUT_S, env=env)
        await finish(finish_filling, pg)
    except (PostgresError, asyncio.CancelledError):
        await kill_leftovers(pg)
        await finish(abandon_filling, pg)
        raise


async def _fill(config: Config, method: Method, private: Path) -> None:
    pg = config.postgres
    if method.command:
        own = [] if method.no_params else [f"--scope={config.scope}", f"--datadir={pg.data_dir}"]
        await run([*method.command, *own, *method.options], timeout_s=BULK_TIMEOUT_S)
        return
    own = [f"--pgdata={pg.data_dir}", f"--username={pg.superuser.username}", "--no-sync"]
    if pg.superuser.password:  # initdb demands one with --auth=scram-sha-256
        await finish(write_file, private / "password", pg.superuser.password)
        own.append(f"--pwfile={private / 'password'}")
    await run([program(pg, "initdb"), *method.options, *own], timeout_s=BULK_TIMEOUT_S)


def _configure(pg: PostgresConfig, bootstrap: BootstrapConfig, private: Path) -> None:
    method = bootstrap.method
    recovery = dict(method.recovery_conf)
    if method.keep_existing_recovery_conf:
        left = read_settings(pg.data_dir / MAIN) | read_settings(pg.data_dir / AUTO)
        recovery = {k: v for k, v in left.items() if RECOVERY_SETTING.fullmatch(k)} | recovery
    recovery.pop("standby_mode", None)
    # Patroni writes blank targets, and PostgreSQL refuses one that follows the real target.
    recovery = {k: v for k, v in recovery.items() if v or k not in RECOVERY_TARGETS}
    fix_permissions(pg)
    remove_file(pg.data_dir / "postmaster.pid")
    set_signal(pg, "recovery.signal" if recovery.get("restore_command") else None)
    make_directory(pg.config_dir)
    write_configuration(pg, Replication())
    write_pgpass(pg)
    if not pg.pg_hba and pg.parameters.get("hba_file") in (
        None,
        str(pg.config_dir / "pg_hba.conf"),
    ):
        _write_first_hba(pg, bootstrap)
        write_configuration(pg, Replication())  # for the backup of pg_hba.conf
    included = {"include": str(pg.config_dir / MAIN)}
    write_file(private / MAIN, render(included | recovery | {"recovery_target_action": "promote"}))
    write_file(private / "pg_hba.conf", "local all all trust\n")


def _with_own_archive(pg: PostgresConfig, private: Path) -> PostgresConfig:
    """A restored backup's WAL is in the archive of the cluster that it was taken from."""
    command = read_settings(private / MAIN).get("restore_command", "")
    return replace(pg, recovery_conf={"restore_command": command})


def _write_first_hba(pg: PostgresConfig, bootstrap: BootstrapConfig) -> None:
    path = pg.config_dir / "pg_hba.conf"
    existing = read_file(path) or ""
    if bootstrap.pg_hba:
        lines = [existing, *bootstrap.pg_hba]
    elif bootstrap.method.command or existing != read_file(pg.data_dir / "pg_hba.conf"):
        return  # the file is the user's own
    elif any(option.startswith(("--auth", "-A")) for option in bootstrap.method.options):
        lines = [existing, *default_hba(pg)]
    else:
        lines = default_hba(pg)  # initdb's own would trust every local user
    write_file(path, "".join(f"{line}\n" for line in lines))


def default_hba(pg: PostgresConfig) -> list[str]:
    """Passwords from anywhere. A login that was given none works from this host only."""
    method = "md5" if pg.parameters.get("password_encryption") == "md5" else "scram-sha-256"

    def quoted(login: Login) -> str:
        return '"' + login.username.replace('"', '""') + '"'

    lines = []
    if any(u.pw_uid == os.geteuid() and u.pw_name == pg.superuser.username for u in pwd.getpwall()):
        lines.append(f"local all {quoted(pg.superuser)} peer")
    for database, login in (("all", pg.superuser), ("replication", pg.replication)):
        if not login.password:
            lines.append(f"local {database} {quoted(login)} trust")
            lines.append(f"host {database} {quoted(login)} samehost trust")
    for database, user in (("all", "all"), ("replication", quoted(pg.replication))):
        lines.append(f"local {database} {user} {method}")
        lines.append(f"host {database} {user} all {method}")
    return lines


@asynccontextmanager
async def _private_server(pg: PostgresConfig, private: Path) -> AsyncIterator[str]:
    """A server that dies with the agent, and listens only in a directory of mode 0700."""
    settings = _PRIVATE_SETTINGS | {
        "config-file": str(private / MAIN),
        "hba_file": str(private / "pg_hba.conf"),
        "unix_socket_directories": str(private),
    }
    control = await asyncio.to_thread(read_control, pg)
    # Without hot standby, this is the one limit that recovery needs as high as the backup's.
    prepared = "max_prepared_transactions"
    command = server_command(pg, {prepared: control.minimums[prepared]})
    command += [*(f"--{name}={value}" for name, value in settings.items()), PRIVATE]
    server = asyncio.create_task(run(command, timeout_s=BULK_TIMEOUT_S))
    try:
        while not (postmaster := await asyncio.to_thread(_ready, pg)):
            if (await asyncio.wait([server], timeout=_POLL_S))[0]:
                server.result()
                raise PostgresError("the new server shut down before it was ready")
        yield make_conninfo(
            host=str(private), port=pg.port, user=pg.superuser.username, dbname=pg.database
        )
        await postmaster.stop("fast", BULK_TIMEOUT_S)
        await server
    finally:
        server.cancel()
        await asyncio.gather(server, return_exceptions=True)


def _ready(pg: PostgresConfig) -> Postmaster | None:
    status = (read_file(pg.data_dir / "postmaster.pid") or "").split("\n")[7:8]
    return Postmaster.find(pg, private=True) if "".join(status).strip() == "ready" else None


async def _create_roles(pg: PostgresConfig, conninfo: str) -> None:
    options = await asyncio.to_thread(session_options, pg)
    # Even a password's hash stays out of the server's log.
    options += " -c log_statement=none -c log_min_error_statement=panic"
    options += " -c log_min_duration_statement=-1"
    try:
        async with await Connection.connect(
            conninfo, options=options, client_encoding="UTF8", autocommit=True
        ) as connection:
            await _ensure_role(connection, pg.superuser, "SUPERUSER")
            await _ensure_role(connection, pg.replication, "REPLICATION")
            if pg.rewind.username != pg.superuser.username:
                await _ensure_role(connection, pg.rewind, "")
                # With pg_checkpoint it can ask a new primary for the checkpoint a rewind needs.
                rights = [f"EXECUTE ON FUNCTION {name}" for name in _REWIND_FUNCTIONS]
                for right in (*rights, "pg_checkpoint"):
                    grant = sql.SQL("GRANT {} TO {}")
                    role = sql.Identifier(pg.rewind.username)
                    await connection.execute(grant.format(sql.SQL(right), role))
    except psycopg.Error as error:
        cause = error.diag.message_primary or " ".join(str(error).split())
        raise PostgresError(f"cannot create the roles: {cause}") from None


async def _ensure_role(connection: Connection, login: Login, attributes: str) -> None:
    cursor = await connection.execute(
        "SELECT current_setting('password_encryption'),"
        " EXISTS (SELECT FROM pg_roles WHERE rolname = %s)",
        [login.username],
    )
    [(algorithm, exists)] = await cursor.fetchall()
    statement = sql.SQL("{} ROLE {} LOGIN {}").format(
        sql.SQL("ALTER" if exists else "CREATE"),
        sql.Identifier(login.username),
        sql.SQL(attributes),
    )
    if login.password:
        secret = connection.pgconn.encrypt_password(
            login.password.encode(), login.username.encode(), algorithm.encode()
        )
        statement += sql.SQL(" PASSWORD {}").format(secret.decode())
    await connection.execute(statement)
