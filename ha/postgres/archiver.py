"""PostgreSQL's own archiver, as `pg_wal/archive_status` shows it."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.core.cluster import Archived
from ha.core.local import Archiver
from ha.postgres.files import exists
from ha.postgres.lsn import history_name, segment_name, segment_start, timeline_of
from ha.postgres.programs import reporting
from ha.postgres.segments import HISTORY, SEGMENT


def status_of(pg: PostgresConfig, name: str, status: str) -> Path:
    return pg.data_dir / "pg_wal/archive_status" / f"{name}.{status}"


def ready_files(pg: PostgresConfig) -> list[str]:
    """The segments and timeline histories that wait for the archiver, oldest first."""
    with suppress(FileNotFoundError), os.scandir(pg.data_dir / "pg_wal/archive_status") as found:
        names = [entry.name.removesuffix(".ready") for entry in found]
        return sorted(name for name in names if SEGMENT.fullmatch(name) or HISTORY.fullmatch(name))
    return []


def mark_done(pg: PostgresConfig, name: str) -> None:
    with suppress(FileNotFoundError):
        status_of(pg, name, "ready").rename(status_of(pg, name, "done"))


def is_accounted_for(name: str, archived: Archived | None, segment_bytes: int) -> bool:
    """Whether a leader lists this file, or will, unless it is archived."""
    if archived is None:
        return False
    return bool(HISTORY.fullmatch(name)) or segment_start(name, segment_bytes) >= archived.since


def release_ready_files(pg: PostgresConfig, archived: Archived | None, segment_bytes: int) -> None:
    """Before a promotion. Many an `archive_command` fails for ever on a file that it has seen."""
    with reporting(f"write to {pg.data_dir}"):
        for name in ready_files(pg):
            if is_accounted_for(name, archived, segment_bytes):
                mark_done(pg, name)


def first_unarchived(pg: PostgresConfig, timeline: int, segment_bytes: int, flushed: int) -> int:
    with reporting(f"read the archive status in {pg.data_dir}"):
        own = [n for n in ready_files(pg) if SEGMENT.fullmatch(n) and timeline_of(n) == timeline]
    return segment_start(own[0], segment_bytes) if own else flushed - flushed % segment_bytes


def advanced(pg: PostgresConfig, archiver: Archiver, flushed: int) -> Archiver:
    """A primary removes a segment only once it is archived."""
    timeline, size, position = archiver.timeline, archiver.segment_bytes, archiver.position

    def is_archived(name: str, complete: bool) -> bool:
        done = exists(status_of(pg, name, "done"))
        return done or (complete and not exists(pg.data_dir / "pg_wal" / name))

    with reporting(f"read the archive status in {pg.data_dir}"):
        while is_archived(segment_name(timeline, position, size), position + size <= flushed):
            position += size
        pending = archiver.history_pending and exists(
            status_of(pg, history_name(timeline), "ready")
        )
    return replace(archiver, position=position, history_pending=pending)
