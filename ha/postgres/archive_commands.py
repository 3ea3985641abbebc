"""Runs the user's `archive_command` and `restore_command` as PostgreSQL would."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.conf import restore_command
from ha.postgres.files import delete, exists, make_directory
from ha.postgres.programs import PostgresError, finish, reporting, run
from ha.postgres.spool import make_spool

_PUSH_TIMEOUT_S = 300.0
_FETCH_TIMEOUT_S = 60.0
# `%p` must be a plain path below the data directory. Backup tools skip names that begin like this.
_STAGE = "pgsql_tmp.ha-archive"
_FETCHED = "pgsql_tmp.ha-fetched-"


async def _run(pg: PostgresConfig, command: str, name: str, path: str, timeout_s: float) -> None:
    words = {"%f": name, "%p": path, "%r": "0" * 24, "%%": "%"}
    script = "".join(words.get(part, part) for part in re.split("(%.)", command))
    await run(["sh", "-c", script], timeout_s=timeout_s, cwd=pg.data_dir)


async def push(pg: PostgresConfig, command: str, file: Path) -> None:
    def stage() -> None:
        directory = make_spool(pg) / "staged"
        delete(directory)
        # pgBackRest's asynchronous mode takes its work from the status files.
        make_directory(directory / "archive_status")
        (directory / "archive_status" / f"{file.name}.ready").touch()
        (directory / file.name).hardlink_to(file)
        delete(pg.data_dir / _STAGE)
        (pg.data_dir / _STAGE).symlink_to(directory.resolve())

    def unstage() -> None:
        delete(pg.data_dir / _STAGE)
        delete(make_spool(pg) / "staged")

    with reporting(f"archive {file.name}"):
        try:
            in_pg_wal = file.parent == pg.data_dir / "pg_wal"
            if not in_pg_wal:
                await finish(stage)
            path = f"{'pg_wal' if in_pg_wal else _STAGE}/{file.name}"
            await _run(pg, command, file.name, path, _PUSH_TIMEOUT_S)
        except PostgresError as error:
            raise PostgresError(f"cannot archive {file.name}: {error}") from None
        finally:
            await finish(unstage)


@asynccontextmanager
async def fetched(pg: PostgresConfig, name: str) -> AsyncIterator[Path]:
    """The archive's file, for as long as the block lasts."""
    if not (command := restore_command(pg)):
        raise PostgresError("there is no restore_command")
    directory = f"pg_wal/{_FETCHED}{secrets.token_hex(4)}"
    path = f"{directory}/{name}"
    with reporting(f"fetch {name}"):
        try:
            await finish((pg.data_dir / directory).mkdir, 0o700)
            await _run(pg, command, name, path, _FETCH_TIMEOUT_S)
            if not await asyncio.to_thread(exists, pg.data_dir / path):
                raise PostgresError(f"restore_command succeeded for {name}, but gave no file")
            yield pg.data_dir / path
        finally:
            await finish(delete, pg.data_dir / directory)


def sweep(pg: PostgresConfig) -> None:
    """What an agent left that was killed in the middle of a command."""
    with reporting(f"clear {pg.data_dir}"):
        for path in (pg.data_dir / _STAGE, *(pg.data_dir / "pg_wal").glob(f"{_FETCHED}*")):
            delete(path)
