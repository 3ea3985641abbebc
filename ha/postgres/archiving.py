"""Archives the files of `/unarchived`, beside PostgreSQL's own archiver."""

import asyncio
import filecmp
import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from ha import clock
from ha.core.actions import ArchiveWal, AskArchive
from ha.core.local import Role
from ha.core.wal_files import Range, WalFiles, history_of
from ha.postgres import spool
from ha.postgres.archive_commands import fetched, push
from ha.postgres.archiver import mark_done, status_of
from ha.postgres.conf import restore_command
from ha.postgres.control import Control
from ha.postgres.files import exists, read_file, remove_file, write_file
from ha.postgres.lsn import name_of, parse_history, timeline_of
from ha.postgres.programs import PostgresError, finish, reporting
from ha.postgres.segments import HISTORY, is_whole
from ha.postgres.server import Server
from ha.postgres.timelines import archive_has

log = logging.getLogger(__name__)

_BATCH_S = 1.0  # so that progress reaches etcd as it is made
_SILENCE_S = 10.0
_LIBRARY_POLL_S = 0.1
_LIBRARY_TIMEOUT_S = 30.0  # until then, a file that it refuses holds up the archiver


class Archiving:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._failed: Range = (0, 0, 0)
        self._silent_since: float | None = None

    async def archive(self, action: ArchiveWal) -> WalFiles:
        """Goes on after the file that failed last, so that one bad file holds up no other."""
        files, control = action.files, await self._server.control()
        size, deadline = control.segment_bytes, clock.now() + _BATCH_S
        timeline, _, end = self._failed
        earlier = ((t, 0, end if t == timeline else e) for t, _, e in files.ranges if t <= timeline)
        tried = WalFiles.of(earlier)
        done: list[Range] = []
        for file in chain(_each(files - tried, size), _each(files & tried, size)):
            name = name_of(file, size)
            try:
                with reporting(f"archive {name}"):
                    if HISTORY.fullmatch(name):
                        await self._archive_history(name, control)
                    else:
                        await self._archive_segment(name, control, action.held)
            except PostgresError:
                self._failed = file
                if not done:
                    raise
                break
            done.append(file)
            if clock.now() > deadline:
                break
        return WalFiles.of(done)

    async def _archive_segment(self, name: str, control: Control, held: bool) -> None:
        """The old primary may have archived it without the time to say so, or half of it."""
        pg, file = self._server.pg, None
        failure = PostgresError(f"this node lacks {name}, and cannot find it in the archive")
        # One that found no room in the spool is kept in pg_wal by `wal_keep_size`.
        for place in (pg.data_dir / "pg_wal", spool.spool_dir(pg)) if held else ():
            if await asyncio.to_thread(is_whole, place / name, control):
                file = place / name
        try:
            if file:
                await self._push(file)
                return
        except PostgresError as error:
            failure = error
        with suppress(PostgresError):
            async with fetched(pg, name) as found:
                whole = await asyncio.to_thread(is_whole, found, control)
                if whole and (not file or await asyncio.to_thread(filecmp.cmp, found, file, False)):
                    return
        raise failure

    async def _archive_history(self, name: str, control: Control) -> None:
        """This node's may only stand in for another server's, which must not be overwritten."""
        pg = self._server.pg
        if await self._has_history(name, control):
            async with fetched(pg, name) as found:
                theirs = await asyncio.to_thread(read_file, found)
                if not parse_history(theirs or ""):
                    raise PostgresError(f"the archive's {name} is empty")
            return
        if (text := await asyncio.to_thread(read_file, pg.data_dir / "pg_wal" / name)) is None:
            raise PostgresError(f"this node lacks {name}, and cannot find it in the archive")
        copy = await asyncio.to_thread(spool.make_spool, pg) / name
        await finish(write_file, copy, text)
        try:
            await self._push(copy)
        finally:
            await finish(remove_file, copy)

    async def _has_history(self, name: str, control: Control) -> bool:
        """A `restore_command` that stays broken must not keep later timelines from a restore."""
        pg, timeline, began = self._server.pg, timeline_of(name), clock.now()
        if not restore_command(pg):
            return False
        overdue = self._silent_since is not None and began > self._silent_since + _SILENCE_S
        try:
            async with asyncio.timeout(1 if overdue else _SILENCE_S):
                question = AskArchive(timeline, True, history_of(timeline + 1))
                found = await archive_has(pg, question, control.segment_bytes)
        except (PostgresError, TimeoutError) as error:
            self._silent_since = self._silent_since or began
            if overdue:
                return False
            raise PostgresError(f"cannot tell whether the archive has {name}: {error!r}") from None
        self._silent_since = None
        return found

    async def _push(self, file: Path) -> None:
        server = self._server
        settings = server.sight.settings
        if settings.get("archive_library"):
            await self._push_through_archiver(file)
        elif command := settings.get("archive_command"):
            try:
                await push(server.pg, command, file)
            except PostgresError:
                if self._silent_since:  # it takes no files either, so its silence means nothing
                    self._silent_since = clock.now()
                raise
        else:
            raise PostgresError("archive_command is empty")
        log.info("archived %s", file.name)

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

        try:
            await finish(offer)
            postmaster.reload()  # wakes the archiver
            deadline = clock.now() + _LIBRARY_TIMEOUT_S
            while not await asyncio.to_thread(exists, status_of(pg, file.name, "done")):
                if not postmaster.alive or clock.now() > deadline:
                    raise PostgresError(f"archive_library has not archived {file.name}")
                await asyncio.sleep(_LIBRARY_POLL_S)
        finally:
            await finish(mark_done, pg, file.name)


def _each(files: WalFiles, segment_bytes: int) -> Iterator[Range]:
    for timeline, begin, end in files.ranges:
        if begin == 0:
            yield history_of(timeline)
        for start in range(begin or segment_bytes, end, segment_bytes):
            yield timeline, start, start + segment_bytes
