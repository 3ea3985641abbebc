"""Keeps, and archives, the WAL that an earlier primary did not archive. See `ha.core.archive`."""

import asyncio
import filecmp
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from ha import clock
from ha.config.model import PostgresConfig
from ha.core.actions import KeepWal
from ha.core.events import Kept
from ha.core.local import Local, Role
from ha.core.wal_files import Range, WalFiles, history_of
from ha.postgres import spool
from ha.postgres.archive_commands import PUSH_TIMEOUT_S, fetched, push
from ha.postgres.archiver import is_accounted_for, mark_done, ready_files, status_of
from ha.postgres.control import Control, read_control
from ha.postgres.files import entries, exists, read_file, remove_file, write_file
from ha.postgres.lsn import Span, lineage, name_of, range_of, whole_segments
from ha.postgres.programs import PostgresError, finish, reporting
from ha.postgres.segments import HISTORY, SEGMENT, is_whole
from ha.postgres.server import Server
from ha.postgres.wal import read_history

log = logging.getLogger(__name__)

_BATCH_S = 1.0  # so that progress reaches etcd as it is made
_LIBRARY_POLL_S = 0.1
_ARCHIVED = re.compile(f"{SEGMENT.pattern}|{HISTORY.pattern}")


def spool_ready_segments(pg: PostgresConfig, past: list[Span]) -> None:
    """Before a clone replaces `pg_wal`: this node may be the only one that has them."""
    control = read_control(pg)
    wanted = whole_segments(past, control.segment_bytes)
    with reporting("set the unarchived WAL aside"):
        for name in filter(SEGMENT.fullmatch, ready_files(pg)):
            path = pg.data_dir / "pg_wal" / name
            if range_of(name, control.segment_bytes) in wanted and is_whole(path, control):
                spool.put(pg, control, path, link=False, ready=True)


class Backlog:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._control: tuple[int | None, Control] | None = None
        self._sorted_pid: int | None = None  # of the standby whose `.ready` files were dealt with
        self._spool_is_empty = False
        self._failed: Range = (0, 0, 0)

    async def _read_control(self, local: Local) -> Control:
        if self._control is None or self._control[0] != local.pid:
            self._control = local.pid, await asyncio.to_thread(read_control, self._server.pg)
            self._spool_is_empty = False
        return self._control[1]

    async def keep(self, action: KeepWal) -> Kept:
        server, local = self._server, self._server.last_look
        control = await self._read_control(local)
        kept, pending = Kept(WalFiles(), WalFiles()), False
        unsorted = local.role is Role.STANDBY and self._sorted_pid != local.pid
        # Only a node that has been compared with the leader knows that its WAL is the cluster's.
        if not (local.role is Role.PRIMARY or local.streaming or local.replay_delayed):
            pending = unsorted or bool(action.listed)
        if action.listed or unsorted or not self._spool_is_empty:
            with reporting("set the unarchived WAL aside"):
                kept, left = await asyncio.to_thread(self._keep, action, control, local, pending)
            pending |= left
        await server.retention.adjust(server.pg, action.behind, may_lower=not pending)
        return kept

    def _keep(
        self, action: KeepWal, control: Control, local: Local, unproven: bool
    ) -> tuple[Kept, bool]:
        """Also says whether `pg_wal` still holds files that belong in the spool."""
        pg, size = self._server.pg, control.segment_bytes
        held: list[Range] = []
        pending = False
        if not unproven:
            past = lineage(read_history(pg, local.timeline), local.timeline, local.position or 0)
            complete = whole_segments(past, size)
            if local.role is Role.STANDBY and self._sorted_pid != local.pid:
                pending = not self._sort_ready_files(action, control, complete)
                self._sorted_pid = None if pending else local.pid
            deadline = clock.now() + _BATCH_S
            for path in entries(pg.data_dir / "pg_wal") if action.listed else ():
                file = range_of(path.name, size) if _ARCHIVED.fullmatch(path.name) else None
                if file is None or file not in action.listed:
                    continue
                if HISTORY.fullmatch(path.name):
                    held.append(file)
                elif file in complete and is_whole(path, control):
                    held.append(file)
                    in_time = clock.now() < deadline or exists(spool.spool_dir(pg) / path.name)
                    pending |= not (
                        in_time and spool.put(pg, control, path, link=False, ready=False)
                    )
        unlisted, spooled = [], spool.spooled(pg)
        for path in spooled:
            file, archived = range_of(path.name, size), action.archived
            if not is_whole(path, control):
                spool.drop(path)
            elif file in action.listed:
                held.append(file)
                remove_file(spool.mark_of(path))
            elif exists(spool.mark_of(path)) and not is_accounted_for(path.name, archived, size):
                unlisted.append(file)
            elif archived is None or file[1] < archived.position:
                spool.drop(path)
        self._spool_is_empty = not spooled
        return Kept(WalFiles.of(held), WalFiles.of(unlisted)), pending

    def _sort_ready_files(self, action: KeepWal, control: Control, complete: WalFiles) -> bool:
        """A standby deletes its `.ready` segments unarchived. True once none is left."""
        pg, size = self._server.pg, control.segment_bytes
        for name in ready_files(pg):
            path = pg.data_dir / "pg_wal" / name
            unaccounted = not is_accounted_for(name, action.archived, size)
            needed = unaccounted and range_of(name, size) in complete and is_whole(path, control)
            if needed and not spool.put(pg, control, path, link=False, ready=True):
                return False
            mark_done(pg, name)
        return True

    async def archive(self, files: WalFiles) -> WalFiles:
        """Goes on after the file that failed last, so that one bad file holds up no other."""
        control = await self._read_control(self._server.last_look)
        size, deadline = control.segment_bytes, clock.now() + _BATCH_S
        done: list[Range] = []
        timeline, _, end = self._failed
        tried = WalFiles.of(
            (t, 0, end if t == timeline else e) for t, _, e in files.ranges if t <= timeline
        )
        for file in chain(_each(files - tried, size), _each(files & tried, size)):
            try:
                with reporting("archive the WAL"):
                    await self._archive(name_of(file, size), control)
            except PostgresError:
                self._failed = file
                if not done:
                    raise
                break
            done.append(file)
            if clock.now() > deadline:
                break
        return WalFiles.of(done)

    async def _archive(self, name: str, control: Control) -> None:
        """The old primary may have archived a file without the time to say so."""
        pg = self._server.pg
        if HISTORY.fullmatch(name) and await _is_archived(pg, name, None):
            return  # also if it is another server's: this one only stands in for it
        if (file := await asyncio.to_thread(_spooled_copy, pg, name, control)) is None:
            if not await _is_archived(pg, name, None):
                raise PostgresError(f"this node lacks {name}, and cannot find it in the archive")
            return
        try:
            await self._push(file)
        except PostgresError:
            if not await _is_archived(pg, name, file):
                raise
        if HISTORY.fullmatch(name):
            await finish(remove_file, file)
        log.info("archived %s", name)

    async def _push(self, file: Path) -> None:
        server = self._server
        settings = server.sight.settings
        if settings.get("archive_library"):
            await self._push_through_archiver(file)
        elif command := settings.get("archive_command"):
            await push(server.pg, command, file)
        else:
            raise PostgresError("archive_command is empty")

    async def _push_through_archiver(self, file: Path) -> None:
        """Only PostgreSQL can call an `archive_library`, and only on the primary."""
        server, pg = self._server, self._server.pg
        postmaster, ready = server.postmaster, status_of(pg, file.name, "ready")
        if postmaster is None or server.last_look.role is not Role.PRIMARY:
            raise PostgresError(f"only the primary can hand {file.name} to archive_library")

        def offer() -> None:
            remove_file(status_of(pg, file.name, "done"))
            ready.touch()  # first, or a checkpoint could remove the segment again
            if not exists(target := pg.data_dir / "pg_wal" / file.name):
                shutil.copy(file, draft := target.with_name("pgsql_tmp.ha-offered"))
                draft.rename(target)
                ready.touch()  # the archiver drops a status file that has no segment

        await finish(offer)
        postmaster.reload()  # wakes the archiver
        deadline = clock.now() + PUSH_TIMEOUT_S
        while await asyncio.to_thread(exists, ready):
            if not postmaster.alive or clock.now() > deadline:
                raise PostgresError(f"archive_library has not archived {file.name}")
            await asyncio.sleep(_LIBRARY_POLL_S)
        if not postmaster.alive:
            raise PostgresError("PostgreSQL has stopped")


def _each(files: WalFiles, segment_bytes: int) -> Iterator[Range]:
    for timeline, begin, end in files.ranges:
        if begin == 0:
            yield history_of(timeline)
        for start in range(begin or segment_bytes, end, segment_bytes):
            yield timeline, start, start + segment_bytes


def _spooled_copy(pg: PostgresConfig, name: str, control: Control) -> Path | None:
    """The command never reads from `pg_wal`, where a segment could be recycled under it."""
    source, copy = pg.data_dir / "pg_wal" / name, spool.make_spool(pg) / name
    if HISTORY.fullmatch(name):
        if (text := read_file(source)) is None:
            return None
        write_file(copy, text)
    elif not is_whole(copy, control):
        return None
    return copy


async def _is_archived(pg: PostgresConfig, name: str, same_as: Path | None) -> bool:
    """False also if the archive cannot tell."""
    with suppress(PostgresError):
        async with fetched(pg, name) as path:
            return same_as is None or await asyncio.to_thread(filecmp.cmp, path, same_as, False)
    return False
