"""Keeps the WAL that a rewind would erase, within bounds."""

import json
import logging
import shutil
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.aside import discard, floor_bytes, is_short, moved_aside, parts_of, size_of
from ha.postgres.files import delete, entries, make_directory, sync, sync_trees
from ha.postgres.lsn import Span, format_lsn, parse_lsn, segment_name
from ha.postgres.programs import PostgresError, reporting
from ha.postgres.statedir import read_json, state_dir, unfinished
from ha.postgres.wal import LocalWal

log = logging.getLogger(__name__)

KEPT = 5
_MANIFEST = "manifest.json"
_DRAFT = "draft"
_VERSION = 1
_CHUNK_BYTES = 16 << 20  # a segment may have 1 GB


@dataclass(frozen=True, slots=True)
class Fork:
    path: Path
    saved_at: datetime
    system_id: str
    timeline: int
    fork_lsn: int
    end_lsn: int
    segment_bytes: int
    spans: tuple[Span, ...]  # what the saved segments hold of the fork: all, unless WAL was gone

    @property
    def bytes(self) -> int:
        return self.end_lsn - self.fork_lsn

    def manifest(self) -> dict[str, object]:
        return {
            "version": _VERSION,
            "saved_at": self.saved_at.isoformat(),
            "system_id": self.system_id,
            "timeline": self.timeline,
            "fork_lsn": format_lsn(self.fork_lsn),
            "end_lsn": format_lsn(self.end_lsn),
            "bytes": self.bytes,
            "segment_bytes": self.segment_bytes,
            "spans": [
                asdict(span) | {"begin": format_lsn(span.begin), "end": format_lsn(span.end)}
                for span in self.spans
            ],
        }


def _directories(pg: PostgresConfig) -> list[Path]:
    return [path for path in entries(state_dir(pg) / "forks") if path.name[:6].isdigit()]


def saved_forks(pg: PostgresConfig) -> list[Fork]:
    """Oldest first. One whose manifest cannot be read is skipped with a warning."""
    with reporting("list the saved forks"):
        return [fork for fork in map(_load, _directories(pg)) if fork]


def _load(path: Path) -> Fork | None:
    noted = read_json(path / _MANIFEST) or {}
    try:
        if noted["version"] != _VERSION:
            raise ValueError(f"it is of version {noted['version']}")
        if not noted["spans"] or noted["segment_bytes"] <= 0:
            raise ValueError("it lists no WAL")
        return Fork(
            path,
            datetime.fromisoformat(noted["saved_at"]),
            str(noted["system_id"]),
            int(noted["timeline"]),
            parse_lsn(noted["fork_lsn"]),
            parse_lsn(noted["end_lsn"]),
            int(noted["segment_bytes"]),
            tuple(
                Span(int(span["timeline"]), parse_lsn(span["begin"]), parse_lsn(span["end"]))
                for span in noted["spans"]
            ),
        )
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError, PostgresError) as error:
        log.warning("skipping %s, whose manifest cannot be read: %r", path, error)
        return None


def save_fork(wal: LocalWal, past: list[Span], fork_lsn: int) -> Fork | None:
    """Copies the WAL after `fork_lsn`, durably. None if there is none left to copy."""
    pg, control = wal.pg, wal.control
    lost = [Span(s.timeline, max(s.begin, fork_lsn), s.end) for s in past if s.end > fork_lsn]
    spans = [kept for span in lost if (kept := _still_present(wal, past, span))]
    if not spans:
        return None
    # An earlier attempt may have saved it already, or a part: crash recovery adds to the WAL.
    identity = (control.system_id, lost[0].timeline, fork_lsn)
    earlier = [
        fork
        for fork in saved_forks(pg)
        if (fork.system_id, fork.timeline, fork.fork_lsn) == identity
        and fork.spans[0].begin >= spans[0].begin
        and _ends_in_local_wal(fork, wal, past)
    ]
    if earlier and earlier[-1].end_lsn == past[-1].end:
        return earlier[-1]
    number = max((int(path.name[:6]) for path in _directories(pg)), default=0) + 1
    path = state_dir(pg) / "forks" / f"{number:06}-timeline-{lost[0].timeline}"
    fork = Fork(
        path, datetime.now(UTC), *identity, past[-1].end, control.segment_bytes, tuple(spans)
    )
    with reporting(f"save the forked WAL in {path.parent}"):
        _write(fork, wal, past)
        for part in earlier:
            delete(part.path)
        for old in _directories(pg)[:-KEPT]:
            delete(old)
    return fork


def _segment_starts(span: Span, size: int) -> range:
    return range(span.begin - span.begin % size, span.end, size)


def _still_present(wal: LocalWal, past: list[Span], span: Span) -> Span | None:
    """WAL is recycled oldest first, so what remains of a span is its tail."""
    begin = span.end
    for start in reversed(_segment_starts(span, wal.control.segment_bytes)):
        if not wal.holder(past, start):
            break
        begin = max(start, span.begin)
    return Span(span.timeline, begin, span.end) if begin < span.end else None


def _ends_in_local_wal(fork: Fork, wal: LocalWal, past: list[Span]) -> bool:
    size = fork.segment_bytes
    start = _segment_starts(fork.spans[-1], size)[-1]
    copy = fork.path / segment_name(fork.spans[-1].timeline, start, size)
    if not copy.exists() or fork.end_lsn > past[-1].end:
        return False
    with copy.open("rb") as file:
        chunks = _chunks(start, fork.end_lsn)
        return all(file.read(end - begin) == wal.read(past, begin, end) for begin, end in chunks)


def _chunks(begin: int, end: int) -> list[tuple[int, int]]:
    return [(at, min(at + _CHUNK_BYTES, end)) for at in range(begin, end, _CHUNK_BYTES)]


def _require_room(pg: PostgresConfig, directory: Path, needed: int) -> None:
    """Deletes nothing for a fork that would not fit anyway."""

    def fits(freed: int = 0) -> bool:
        return shutil.disk_usage(directory).free + freed >= needed + floor_bytes(directory)

    kept = [*(part for home in moved_aside(pg) for part in parts_of(home)), *_directories(pg)]
    here = (path for path in kept if path.stat().st_dev == directory.stat().st_dev)
    if fits() or fits(size_of(here)):
        make_room(pg, needed)
    if not fits():
        raise PostgresError(
            f"{directory} has no room for {needed >> 20} MB of forked WAL, so the rewind does "
            "not begin. Free some space, or give the fork up with `ha reinit`"
        )


def _write(fork: Fork, wal: LocalWal, past: list[Span]) -> None:
    size = fork.segment_bytes
    draft = fork.path.with_name(_DRAFT)
    delete(draft)
    make_directory(draft.parent)
    needed = sum(span.end - span.begin + span.begin % size for span in fork.spans)
    _require_room(wal.pg, draft.parent, needed)
    make_directory(draft)
    try:
        for span in fork.spans:
            for start in _segment_starts(span, size):
                # From the segment's start, so that it can be replayed on a backup. What lies
                # past the end is recycled WAL, and becomes a hole.
                copy = draft / segment_name(span.timeline, start, size)
                with copy.open("wb") as file:
                    for begin, end in _chunks(start, min(start + size, span.end)):
                        file.write(wal.read(past, begin, end) or b"")
                    file.truncate(size)
        for history in wal.directory.glob("*.history"):
            shutil.copy(history, draft)
        (draft / _MANIFEST).write_text(json.dumps(fork.manifest(), indent=2) + "\n")
        sync_trees(draft)
    except OSError:
        delete(draft)
        raise
    draft.rename(fork.path)
    sync(fork.path.parent)


def make_room(pg: PostgresConfig, needed_bytes: int = 0) -> list[Path]:
    """Deletes what was kept for the record while its disk is short of space, and says what.

    Directories moved aside go first, then forks, each oldest first. With enough space this
    costs a few system calls, so it can be called on every cycle while PostgreSQL runs.
    """
    deleted = []
    with reporting("make room on the disk"):
        draft = state_dir(pg) / "forks" / _DRAFT  # left by an agent that was killed
        if draft.exists() and is_short(draft, needed_bytes):
            delete(draft)
            deleted.append(draft)
        work = unfinished(pg)
        for home in moved_aside(pg):
            moving = work is not None and work.destination == home.name
            if not moving and any(is_short(part, needed_bytes) for part in parts_of(home)):
                discard(home)
                deleted.append(home)
        for path in _directories(pg):
            if is_short(path, needed_bytes):
                log.warning("deleting the saved fork %s: the disk is nearly full", path)
                delete(path)
                deleted.append(path)
    return deleted
