"""Fills a data directory from another member, or from a backup."""

import asyncio
import logging
import shutil
from pathlib import Path

from ha.config.model import Config, Method, PostgresConfig
from ha.postgres.aside import (
    discard,
    floor_bytes,
    is_short,
    mount_points,
    nearest,
    parts_of,
    superseded,
)
from ha.postgres.conninfo import connect, program_login, write_pgpass
from ha.postgres.control import read_control
from ha.postgres.datadir import (
    Kind,
    abandon_filling,
    begin_filling,
    finish_filling,
    inspect,
    move_aside,
    require_cluster,
    set_signal,
    wal_directories,
)
from ha.postgres.files import delete, entries, move_entries, remove_file
from ha.postgres.programs import BULK_TIMEOUT_S, PostgresError, finish, program, reporting, run
from ha.postgres.statedir import (
    UnprovenClone,
    note_clone,
    read_json,
    state_dir,
    unproven_clone,
    write_json,
)

log = logging.getLogger(__name__)

_QUERY_TIMEOUT_S = 3.0
_SOURCE_TIMEOUT_S = 30.0  # for pg_basebackup, which cannot do without the source anyway
_DISK_POLL_S = 0.2
_NO_ROOM = "no-room.json"
_STAGE = "pgsql_tmp.ha-clone"


class NoRoom(PostgresError):
    """A clone did not fit, and none is tried until there is more room than it had."""


async def clone(config: Config, conn_url: str | None, system_id: str = "") -> None:
    """Tries each of `create_replica_methods`, and leaves a READY directory with standby.signal.

    Without a source, only methods with `no_leader` are tried. A method with `keep_data` is given
    what the directory holds; for any other, that is moved aside first. If the last clone never
    caught up, the search begins with the method after its own.
    """
    pg = config.postgres
    methods = [m for m in pg.clone_methods if conn_url or (m.command and m.no_leader)]
    if not methods:
        raise PostgresError("cannot clone: there is no member to copy, and no no_leader method")
    await finish(_require_more_room, pg)
    names, last = [method.name for method in methods], await asyncio.to_thread(unproven_clone, pg)
    if last and last.method in names:
        first = names.index(last.method) + 1
        methods = methods[first:] + methods[:first]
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
            await _attempt(config, method, conn_url, empty, system_id)
        except NoRoom:
            raise
        except PostgresError as error:
            log.warning("cloning with %s failed: %s", method.name, error)
            failures.append(f"{method.name}: {error}")
        else:
            return
    raise PostgresError(f"cannot clone: {'; '.join(failures)}")


async def _attempt(
    config: Config, method: Method, conn_url: str | None, empty: bool, system_id: str
) -> None:
    pg = config.postgres
    # pg_basebackup wants an empty directory, and a mount point in it cannot be removed.
    staged = not method.command and bool(await asyncio.to_thread(mount_points, pg.data_dir))
    target = pg.data_dir / _STAGE if staged else pg.data_dir
    command, env = await asyncio.to_thread(_command, config, method, conn_url, target)
    outside = wal_directories(method.options)
    if conn_url:
        outside += await _tablespaces(pg, conn_url, method)
    # A restore may link pg_wal to the directory that another method needs to find empty.
    others = [path for other in pg.clone_methods for path in wal_directories(other.options)]
    fillable = list(dict.fromkeys([*outside, *others]))
    await finish(begin_filling, pg, "clone" if empty else "restore", fillable)
    places = [pg.data_dir, *outside]
    try:
        await _copy(pg, command, env, places)
        if staged:
            await finish(_unstage, pg)
        await finish(_make_standby, pg, method, system_id)
    except PostgresError:
        full = await asyncio.to_thread(_full, places)
        if empty:
            await finish(abandon_filling, pg)
        if full:
            await finish(_note_no_room, pg, full)
        raise


async def _copy(
    pg: PostgresConfig, command: list[str], env: dict[str, str], places: list[Path]
) -> None:
    """No method says beforehand how much it will write, so the disks are watched."""
    copying = asyncio.create_task(run(command, timeout_s=BULK_TIMEOUT_S, env=env))
    try:
        while not (await asyncio.wait([copying], timeout=_DISK_POLL_S))[0]:
            await finish(_give_way, pg)
            if full := await asyncio.to_thread(_full, places):
                raise PostgresError(f"the disk of {full[0]} is full")
        copying.result()
    finally:
        copying.cancel()
        await asyncio.gather(copying, return_exceptions=True)


def _give_way(pg: PostgresConfig) -> None:
    with reporting("make room for the clone"):
        for home in superseded(pg):
            if any(map(is_short, parts_of(home))):
                discard(home)


def _room(place: Path) -> int:
    with reporting(f"measure the free space for {place}"):
        disk = nearest(place)
        return shutil.disk_usage(disk).free - floor_bytes(disk)


def _full(places: list[Path]) -> list[Path]:
    return [place for place in places if _room(place) < 0]


def _note_no_room(pg: PostgresConfig, full: list[Path]) -> None:
    # With a margin, so that the comings and goings of small files start no new attempt.
    wanted = {str(place): max(_room(place), 0) + floor_bytes(nearest(place)) for place in full}
    if write_json(state_dir(pg) / _NO_ROOM, {"wanted": wanted}):
        _require_more_room(pg)


def _require_more_room(pg: PostgresConfig) -> None:
    """Or else every retry would fill the disk again, and load the source for nothing."""
    note = state_dir(pg) / _NO_ROOM
    wanted = (read_json(note) or {}).get("wanted", {})
    with reporting("make room for the clone"):
        for name, room in wanted.items():
            place = Path(name)
            device = nearest(place).stat().st_dev
            # A quick copy may have filled the disk before these could give way.
            for home in superseded(pg):
                if _room(place) < room and device in {p.stat().st_dev for p in parts_of(home)}:
                    discard(home)
            if _room(place) < room:
                raise NoRoom(
                    f"cannot clone: the last copy did not fit in {place}. Enlarge that disk or "
                    f"free space on it; earlier data may be in {note.with_name('aside')}. "
                    f"To try again as it is, delete {note}"
                )
        remove_file(note)


def _command(
    config: Config, method: Method, conn_url: str | None, target: Path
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
    fixed.append("--no-clean")  # so that a full disk still shows after the failure
    places = [f"--pgdata={target}", f"--dbname={source}"]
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
    timeout_s = _QUERY_TIMEOUT_S if method.command else _SOURCE_TIMEOUT_S
    try:
        # Without an encoding, a SQL_ASCII database gives bytes.
        async with connect(
            pg, pg.rewind, conn_url, timeout_s=timeout_s, client_encoding="UTF8"
        ) as connection:
            cursor = await connection.execute(
                "SELECT pg_tablespace_location(oid) FROM pg_tablespace"
            )
            locations = [row[0] for row in await cursor.fetchall()]
    except PostgresError as error:
        # A timeout passes. A refusal may last: pg_hba.conf need admit only replication.
        if error.__cause__ is None and not method.command:
            raise
        log.debug("cannot list the source's tablespaces: %s", error)
        return []
    split = (option.split("=", 2) for option in method.options)
    mapped = {Path(parts[1]): parts[-1] for parts in split if parts[0] == "--tablespace-mapping"}
    return [Path(mapped.get(Path(place), place)) for place in locations if place.startswith("/")]


def _unstage(pg: PostgresConfig) -> None:
    stage = pg.data_dir / _STAGE
    with reporting(f"move the copy into {pg.data_dir}"):
        for mount in mount_points(pg.data_dir):
            move_entries(entries(stage / mount.name), mount)
            delete(stage / mount.name)
        move_entries(entries(stage), pg.data_dir)
        stage.rmdir()


def _make_standby(pg: PostgresConfig, method: Method, system_id: str) -> None:
    require_cluster(pg)
    if system_id and (found := read_control(pg).system_id) != system_id:
        raise PostgresError(f"the copy is of system {found}, but this cluster is {system_id}")
    remove_file(pg.data_dir / "postmaster.pid")
    set_signal(pg, "standby.signal")
    # The top directory's mode decides on group access, and a copy leaves that mode as it was.
    inner = pg.data_dir / "global"
    if inner.exists() and inner.stat().st_mode & 0o777 == 0o750:
        with reporting(f"allow group access to {pg.data_dir}"):
            pg.data_dir.chmod(pg.data_dir.stat().st_mode | 0o050)
    note_clone(pg, UnprovenClone(method.name))
    finish_filling(pg)
