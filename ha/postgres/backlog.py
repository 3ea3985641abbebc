"""Keeps the WAL that an earlier primary did not archive. See `ha.core.archive`."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from ha import clock
from ha.config.model import PostgresConfig
from ha.core.actions import KeepWal
from ha.core.events import Kept
from ha.core.local import Local, Role
from ha.core.wal_files import Range, WalFiles
from ha.postgres import spool
from ha.postgres.archiver import is_accounted_for, mark_done, ready_files, status_of
from ha.postgres.aside import is_short
from ha.postgres.control import Control, read_control
from ha.postgres.files import entries, exists, read_file, remove_file, write_file
from ha.postgres.lsn import Span, lineage, range_of, whole_segments
from ha.postgres.programs import finish, reporting
from ha.postgres.segments import HISTORY, SEGMENT, is_whole
from ha.postgres.server import SQL_TIMEOUT_S, Server
from ha.postgres.wal import read_history

_BATCH_S = 1.0  # of copying, so that what is held reaches etcd soon
_NEEDED_FROM = """
SELECT least(redo_lsn, (SELECT min(restart_lsn) FROM pg_replication_slots)) - '0/0'
FROM pg_control_checkpoint()
"""


def spool_ready_segments(pg: PostgresConfig, past: list[Span]) -> None:
    """Before a clone replaces `pg_wal`: this node may be the only one that has them."""
    control = read_control(pg)
    wanted = whole_segments(past, control.segment_bytes)
    with reporting("set the unarchived WAL aside"):
        for name in filter(SEGMENT.fullmatch, ready_files(pg)):
            path = pg.data_dir / "pg_wal" / name
            if range_of(name, control.segment_bytes) in wanted and is_whole(path, control):
                spool.put(pg, control, path, link=False, ready=True)


@dataclass
class _Pass:
    """One look through `pg_wal` and the spool."""

    pg: PostgresConfig
    control: Control
    action: KeepWal
    movable_before: int  # with no room for a copy, PostgreSQL can do without the WAL before this
    held: list[Range] = field(default_factory=list)
    unlisted: list[Range] = field(default_factory=list)
    pending: list[Range] = field(default_factory=list)  # belong in the spool, and are not there
    began: float = field(default_factory=clock.now)

    def _file(self, path: Path) -> Range:
        return range_of(path.name, self.control.segment_bytes)

    def _set_aside(self, path: Path, ready: bool) -> bool:
        file, control = self._file(path), self.control
        move = file[2] <= self.movable_before
        in_time = clock.now() < self.began + _BATCH_S or exists(
            spool.spool_dir(self.pg) / path.name
        )
        if not (in_time and spool.put(self.pg, control, path, link=move, ready=ready)):
            self.pending.append(file)
            return False
        if move:
            remove_file(path)
        return True

    def sort_ready_files(self, complete: WalFiles) -> None:
        """A standby would delete its `.ready` segments unarchived."""
        for name in ready_files(self.pg):
            path, size = self.pg.data_dir / "pg_wal" / name, self.control.segment_bytes
            ours = not is_accounted_for(name, self.action.archived, size)
            ours = ours and self._file(path) in complete and is_whole(path, self.control)
            if not ours or self._set_aside(path, ready=True):
                mark_done(self.pg, name)

    def take_listed(self, complete: WalFiles) -> None:
        for path in entries(self.pg.data_dir / "pg_wal"):
            if HISTORY.fullmatch(path.name) and self._file(path) in self.action.listed:
                self.held.append(self._file(path))
            elif SEGMENT.fullmatch(path.name):
                file = self._file(path)
                if file in self.action.listed and file in complete and is_whole(path, self.control):
                    self.held.append(file)
                    # A checkpoint would hand one without a status to the archiver as well.
                    if not exists(status_of(self.pg, path.name, "ready")):
                        status_of(self.pg, path.name, "done").touch(0o600)
                    self._set_aside(path, ready=False)

    def review_spool(self) -> bool:
        """Whether it holds anything. A listed segment's mark names the account that lists it.

        If that account is gone with etcd's data, leaving the list does not mean being archived.
        """
        archived, size = self.action.archived, self.control.segment_bytes
        account = f"listed since {archived.since if archived else None}"
        spooled = spool.spooled(self.pg)
        for path in spooled:
            file, mark = self._file(path), read_file(spool.mark_of(path))
            if not is_whole(path, self.control):
                spool.drop(path)
            elif file in self.action.listed:
                self.held.append(file)
                write_file(spool.mark_of(path), account)
            elif mark not in (None, account) and not is_accounted_for(path.name, archived, size):
                self.unlisted.append(file)
            elif archived is None or file[1] < archived.position:
                spool.drop(path)
        return bool(spooled)


class Backlog:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._pid: int | None = None
        self._unsorted = self._spool_in_use = True

    async def keep(self, action: KeepWal) -> Kept:
        server, local = self._server, self._server.last_look
        if local.pid != self._pid:
            self._pid, self._unsorted, self._spool_in_use = local.pid, True, True
        self._unsorted &= local.role is Role.STANDBY
        # Only a node that has been compared with the leader knows that its WAL is the cluster's.
        proven = local.role is Role.PRIMARY or local.streaming or local.replay_delayed
        undecided = not proven and (self._unsorted or bool(action.listed))
        kept, owed = Kept(WalFiles(), WalFiles()), 0
        if action.listed or self._spool_in_use or (self._unsorted and proven):
            with reporting("set the unarchived WAL aside"):
                short = await asyncio.to_thread(is_short, server.pg.data_dir / "pg_wal")
                asked = short and await server.slot_session.value(
                    _NEEDED_FROM, timeout=SQL_TIMEOUT_S
                )
                found = _Pass(server.pg, await server.control(), action, int(asked))
                await finish(self._look_through, found, local, proven)
            kept = Kept(WalFiles.of(found.held), WalFiles.of(found.unlisted))
            owed = max(((local.position or 0) - begin for _, begin, _ in found.pending), default=0)
        if local.role is Role.PRIMARY:  # all that it inherits, until that is listed
            owed = max(owed, action.behind)
        await server.retention.adjust(server.pg, action.behind, owed, may_lower=not undecided)
        return kept

    def _look_through(self, found: _Pass, local: Local, proven: bool) -> None:
        if proven:
            history = read_history(found.pg, local.timeline)
            past = lineage(history, local.timeline, local.position or 0)
            complete = whole_segments(past, found.control.segment_bytes)
            if self._unsorted:
                found.sort_ready_files(complete)
                self._unsorted = bool(found.pending)
            if found.action.listed:
                found.take_listed(complete)
        self._spool_in_use = found.review_spool()
