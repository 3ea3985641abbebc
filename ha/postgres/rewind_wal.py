"""Keeps a node's WAL from before the fork through a rewind.

pg_rewind deletes the segments before the last common checkpoint's record, unless the source has
them too. But replay begins at that checkpoint's redo point, and the archive may still need others.
"""

import shutil
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres import spool
from ha.postgres.archiver import mark_done, ready_files, status_of
from ha.postgres.control import Control
from ha.postgres.files import entries, exists, make_directory, move_entries, remove_file, sync
from ha.postgres.lsn import Span, range_of, whole_segments
from ha.postgres.segments import SEGMENT, is_whole
from ha.postgres.wal import LocalWal, read_history


class SharedWal:
    """If the rewind fails halfway, the segments stay in the spool, and outlast the clone."""

    def __init__(self, pg: PostgresConfig, control: Control, past: list[Span], fork: int) -> None:
        self._pg, self._control, self._fork = pg, control, fork
        shared = [Span(span.timeline, span.begin, min(span.end, fork)) for span in past]
        self._wanted = whole_segments(shared, control.segment_bytes)
        self._directory = pg.data_dir / "pg_wal"
        self._added: list[Path] = []
        self._ready: set[str] = set()
        self._held: set[Path] = set()

    def protect(self) -> None:
        pg, control = self._pg, self._control
        self._ready, self._held = set(ready_files(pg)), set(entries(self._directory))
        directory = spool.make_spool(pg)
        # Newest first, in case they must be copied and not all fit.
        for path in reversed(entries(self._directory)):
            name = path.name
            if not SEGMENT.fullmatch(name) or exists(directory / name):
                continue
            if range_of(name, control.segment_bytes) in self._wanted and is_whole(path, control):
                self._added.append(directory / name)
                spool.put(pg, control, path, link=True, ready=name in self._ready)
        sync(directory)

    def put_back(self) -> None:
        pg, control = self._pg, self._control
        make_directory(self._directory / "archive_status")
        for name in set(ready_files(pg)) - self._ready:  # the source's, which it archives itself
            mark_done(pg, name)
        for kept in spool.spooled(pg):
            target = self._directory / kept.name
            wanted = range_of(kept.name, control.segment_bytes) in self._wanted
            if not (wanted and is_whole(kept, control)):
                continue
            if not is_whole(target, control):
                remove_file(target)
                if kept in self._added:
                    move_entries([kept], self._directory)
                else:
                    shutil.copy(kept, target)
            status = "ready" if kept.name in self._ready else "done"
            remove_file(status_of(pg, kept.name, "done"))
            status_of(pg, kept.name, status).touch(0o600)

    def cut_fork(self) -> None:
        """pg_rewind may leave this node's own segment in which the fork begins.

        Recovery would replay it to its end whenever the new timeline's segment is not at hand.
        """
        wal = LocalWal(self._pg)
        for switch in read_history(self._pg, wal.control.timeline):
            if switch.lsn >= self._fork and (path := wal.segment(switch.timeline, switch.lsn)):
                status_of(self._pg, path.name, "done").touch(0o600)  # the archive may have it whole
                wal.cut(switch.timeline, switch.lsn)

    def drop_half_restored(self) -> None:
        """pg_rewind restores straight into pg_wal, and would next take the stump for the WAL."""
        for path in set(entries(self._directory)) - self._held if self._held else ():
            if SEGMENT.fullmatch(path.name) and not is_whole(path, self._control):
                remove_file(path)

    def release(self) -> None:
        """No link may outlive the rewind: PostgreSQL would recycle the file behind it."""
        for path in self._added:
            spool.drop(path)
