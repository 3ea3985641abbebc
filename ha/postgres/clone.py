"""Fills a data directory from another member, or from a backup."""

import asyncio
import logging
from pathlib import Path

from ha.config.model import Config, Method, PostgresConfig
from ha.postgres.conninfo import connect, program_login, write_pgpass
from ha.postgres.datadir import (
    Kind,
    abandon_filling,
    begin_filling,
    finish_filling,
    inspect,
    move_aside,
    set_signal,
    wal_directories,
)
from ha.postgres.files import remove_file
from ha.postgres.programs import BULK_TIMEOUT_S, PostgresError, finish, program, run

log = logging.getLogger(__name__)

_QUERY_TIMEOUT_S = 3.0


async def clone(config: Config, conn_url: str | None) -> None:
    """Tries each of `create_replica_methods`, and leaves a READY directory with standby.signal.

    Without a source, only methods with `no_leader` are tried. A method with `keep_data` is given
    what the directory holds; for any other, that is moved aside first.
    """
    pg = config.postgres
    methods = [m for m in pg.clone_methods if conn_url or (m.command and m.no_leader)]
    if not methods:
        raise PostgresError("cannot clone: there is no member to copy, and no no_leader method")
    failures = []
    for method in methods:
        contents = await asyncio.to_thread(inspect, pg)
        if contents.kind is Kind.FOREIGN:
            raise PostgresError(f"cannot clone: {contents.detail}")
        empty = contents.kind is Kind.EMPTY
        if not empty and not (method.command and method.keep_data):
            await finish(move_aside, pg, "replaced by a clone")
            empty = True
        try:
            await _attempt(config, method, conn_url, empty)
        except PostgresError as error:
            log.warning("cloning with %s failed: %s", method.name, error)
            failures.append(f"{method.name}: {error}")
        else:
            return
    raise PostgresError(f"cannot clone: {'; '.join(failures)}")


async def _attempt(config: Config, method: Method, conn_url: str | None, empty: bool) -> None:
    pg = config.postgres
    command, env = await asyncio.to_thread(_command, config, method, conn_url)
    outside = wal_directories(method.options)
    if conn_url:
        outside += await _tablespaces(pg, conn_url, method)
    await finish(begin_filling, pg, "clone" if empty else "restore", outside)
    try:
        await run(command, timeout_s=BULK_TIMEOUT_S, env=env)
        await finish(_make_standby, pg)
    except PostgresError:
        if empty:
            await finish(abandon_filling, pg)
        raise


def _command(
    config: Config, method: Method, conn_url: str | None
) -> tuple[list[str], dict[str, str]]:
    pg = config.postgres
    write_pgpass(pg)
    source, env = "", {"PGPASSFILE": str(pg.pgpass)}
    if conn_url:
        source, env = program_login(pg, pg.replication, conn_url)
    if method.command:
        own = [f"--scope={config.scope}", "--role=replica", f"--datadir={pg.data_dir}"]
        arguments = [] if method.no_params else [*method.options, *own, f"--connstring={source}"]
        return [*method.command, *arguments], env
    # Streaming uses a temporary slot, so the source keeps the WAL however long the copy takes.
    # The user's options may change the checkpoint, but not the options that come after them.
    fixed = ["--format=plain", "--wal-method=stream", "--no-password", "--no-sync"]
    places = [f"--pgdata={pg.data_dir}", f"--dbname={source}"]
    return [
        program(pg, "pg_basebackup"),
        "--checkpoint=fast",
        *method.options,
        *fixed,
        *places,
    ], env


async def _tablespaces(pg: PostgresConfig, conn_url: str, method: Method) -> list[Path]:
    """Where the copy will put tablespaces.

    pg_basebackup fills them before it links them, so after an interruption nothing else would
    say which directories are in the next attempt's way.
    """
    try:
        async with connect(pg, pg.rewind, conn_url, timeout_s=_QUERY_TIMEOUT_S) as connection:
            cursor = await connection.execute(
                "SELECT pg_tablespace_location(oid) FROM pg_tablespace"
            )
            locations = [row[0] for row in await cursor.fetchall()]
    except PostgresError as error:
        log.debug("cannot list the source's tablespaces: %s", error)
        return []
    split = (option.split("=", 2) for option in method.options)
    mapped = {parts[1]: parts[-1] for parts in split if parts[0] == "--tablespace-mapping"}
    return [Path(mapped.get(place, place)) for place in locations if place.startswith("/")]


def _make_standby(pg: PostgresConfig) -> None:
    remove_file(pg.data_dir / "postmaster.pid")
    set_signal(pg, "standby.signal")
    finish_filling(pg)
