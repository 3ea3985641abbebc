"""WAL segments set aside for the archive, where no checkpoint, rewind or clone removes them.

The spool is `<data_dir>.ha/unarchived`, on the disk of `pg_wal` if possible, so that a hard link
can stand in for a copy. `NAME.ready` says that the segment is known to be unarchived. It is empty
if this node wrote the segment as the primary.
"""

import errno
import shutil
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.aside import is_short, nearest
from ha.postgres.control import Control
from ha.postgres.files import entries, exists, make_directory, sync
from ha.postgres.segments import SEGMENT, is_whole
from ha.postgres.statedir import beside, state_dir

_NAME = "unarchived"
_DRAFT = "draft"
READY = ".ready"


def spool_dir(pg: PostgresConfig) -> Path:
    return state_dir(pg) / _NAME


def make_spool(pg: PostgresConfig) -> Path:
    spool, wal = spool_dir(pg), pg.data_dir / "pg_wal"
    if not spool.is_symlink() and not exists(spool):
        elsewhere = wal.is_symlink() and wal.stat().st_dev != nearest(spool).stat().st_dev
        if elsewhere and not wal.resolve().is_mount() and (near := beside(wal)):
            make_directory(spool.parent)
            spool.symlink_to(near / _NAME)
            sync(spool.parent)
    make_directory(spool.resolve())
    return spool


def spooled(pg: PostgresConfig) -> list[Path]:
    return [path for path in entries(spool_dir(pg)) if SEGMENT.fullmatch(path.name)]


def mark_of(segment: Path) -> Path:
    return segment.with_name(segment.name + READY)


def put(pg: PostgresConfig, control: Control, segment: Path, *, link: bool, ready: bool) -> bool:
    """Whether the spool has the segment now. A `link` suits only one that nothing will recycle."""
    target = make_spool(pg) / segment.name
    if ready:
        mark_of(target).touch(0o600)
    if not is_whole(target, control):
        target.unlink(missing_ok=True)
        if not (link and _link(segment, target)) and not _copy(segment, target, control):
            mark_of(target).unlink(missing_ok=True)
            return False
    if not link:  # whoever links many flushes once
        sync(target.parent)
    return True


def _link(segment: Path, target: Path) -> bool:
    try:
        target.hardlink_to(segment)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _copy(segment: Path, target: Path, control: Control) -> bool:
    if is_short(target.parent, control.segment_bytes):
        return False
    draft = target.with_name(_DRAFT)
    try:
        shutil.copy(segment, draft)
        sync(draft)
        # PostgreSQL renames a segment before it reuses it, so one that kept its name was unchanged.
        if not is_whole(segment, control):
            return False
        draft.rename(target)
    finally:
        draft.unlink(missing_ok=True)
    return True


def drop(segment: Path) -> None:
    segment.unlink(missing_ok=True)
    mark_of(segment).unlink(missing_ok=True)
