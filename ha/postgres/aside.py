"""Moves a data directory out of the way, whole and startable, instead of deleting it."""

import errno
import logging
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres import ownfiles
from ha.postgres.files import (
    delete,
    entries,
    make_directory,
    move_entries,
    read_file,
    sync,
    walk,
)
from ha.postgres.processes import require_stopped
from ha.postgres.programs import PostgresError, reporting
from ha.postgres.statedir import beside, mark, state_dir, unfinished, unmark, unproven_clone

log = logging.getLogger(__name__)

KEPT = 2
# Unfinished copies are counted apart, so that failing clones cannot push real data out.
_PARTIAL = ".partial"
_ABSENT = "ha-no-such-file"
_NAME = re.compile(r"[0-9]{6}-.*")


def reserve_bytes(path: Path) -> int:
    """The free space that nothing kept for the record may take from the database."""
    return min(shutil.disk_usage(path).total // 10, 5 << 30)


def floor_bytes(path: Path) -> int:
    """The free space that a clone or a saved fork leaves to whatever else uses the disk."""
    return reserve_bytes(path) // 10


def nearest(path: Path) -> Path:
    """The path or its closest parent that exists, and so the disk that it would be on."""
    return next(found for found in (path, *path.parents) if found.exists())


def size_of(roots: Iterable[Path]) -> int:
    """The bytes that these trees take up."""
    return sum(path.lstat().st_blocks * 512 for root in roots for path in walk(root))


def linked_directories(data_dir: Path) -> list[Path]:
    """The links to WAL and tablespaces that live elsewhere."""
    links = [data_dir / "pg_wal", *entries(data_dir / "pg_tblspc")]
    return [link for link in links if link.is_symlink() and link.is_dir()]


def moved_aside(pg: PostgresConfig) -> list[Path]:
    """In the order in which they give way: unfinished copies, then the oldest."""
    found = [path for path in entries(state_dir(pg) / "aside") if _NAME.fullmatch(path.name)]
    return sorted(found, key=lambda path: path.suffix != _PARTIAL)


def superseded(pg: PostgresConfig) -> list[Path]:
    """All but the newest real directory, which is this node's only data until a clone ends."""
    found = moved_aside(pg)
    return found[:-1] if found and found[-1].suffix != _PARTIAL else found


def move_aside(pg: PostgresConfig, reason: str) -> Path:
    """Leaves the data directory empty and returns where its contents are now.

    The directory itself stays, since it may be a mount point or the target of a link.
    An interrupted move shows as INCOMPLETE, and the next call completes it.
    """
    require_stopped(pg)
    with reporting(f"move {pg.data_dir} aside"):
        before = unfinished(pg)
        if before and before.step == "rewind":
            ownfiles.put_back(pg)
        partial = before is not None and before.step in ("bootstrap", "clone")
        partial |= unproven_clone(pg) is not None
        name = (before and before.destination) or _next_name(pg, reason, partial)
        home = state_dir(pg) / "aside" / name
        partial = home.suffix == _PARTIAL  # also when this completes an interrupted move
        make_directory(home.parent)
        unlinked = before.outside if before else ()
        moves = _plan(pg, home, unlinked)
        for _, sources, destination in moves:
            _require_room(sources, destination)
        mark(pg, "move", unlinked, name)
        for link, sources, destination in moves:
            move_entries(sources, destination)
            if link:
                _point(link, destination)
        unmark(pg)
        alike = [path for path in moved_aside(pg) if (path.suffix == _PARTIAL) == partial]
        for old in alike[: -1 if partial else -KEPT]:
            discard(old)
    return home / "data"


def _next_name(pg: PostgresConfig, reason: str, partial: bool) -> str:
    # Numbered, not dated: the order must survive a step of the clock.
    number = max((int(path.name[:6]) for path in moved_aside(pg)), default=0) + 1
    words = "-".join(re.findall("[a-z0-9]+", reason.lower()))[:60]
    return f"{number:06}-{words}{_PARTIAL if partial else ''}"


def _plan(
    pg: PostgresConfig, home: Path, unlinked: tuple[Path, ...]
) -> list[tuple[Path | None, list[Path], Path]]:
    """Each step is a link to update, what to move, and where to. The data directory is last."""
    major = (read_file(pg.data_dir / "PG_VERSION") or "").strip()
    links = {link.resolve(): link for link in linked_directories(pg.data_dir)}
    moves: list[tuple[Path | None, list[Path], Path]] = []
    for directory in dict.fromkeys([*links, *(path.resolve() for path in unlinked)]):
        inside = directory.is_relative_to(pg.data_dir.resolve())
        if inside or home.name in directory.parts or not directory.exists():
            continue
        link = links.get(directory)
        sources = contents_of(directory)
        if link and link.name != "pg_wal" and major:
            # Servers of other major versions may keep their files in the same tablespace.
            sources = [path for path in sources if path.name.startswith(f"PG_{major}_")]
        label = re.sub(r"\W", "_", str(directory))
        near = None if directory.is_mount() else beside(directory)
        destination = near / home.name if near else home / label
        if near:
            moves.append((home / label, [], destination))  # so that `discard` finds it
        moves.append((link, sources, destination))
    # A mount point, such as a pg_wal on a disk of its own, cannot be moved, only emptied.
    mounts = mount_points(pg.data_dir)
    moves += [(None, contents_of(mount), home / "data" / mount.name) for mount in mounts]
    own = [path for path in contents_of(pg.data_dir) if path not in mounts]
    return [*moves, (None, own, home / "data")]


def contents_of(directory: Path) -> list[Path]:
    return [path for path in entries(directory) if path.name != "lost+found"]


def mount_points(data_dir: Path) -> list[Path]:
    directories = [
        path for path in contents_of(data_dir) if path.is_dir() and not path.is_symlink()
    ]
    return [path for path in directories if _crosses_mounts(path, data_dir, by_device=False)]


def _require_room(sources: list[Path], destination: Path) -> None:
    disk = nearest(destination)
    if not sources or not _crosses_mounts(sources[0].parent, disk):
        return
    needed = sum(path.lstat().st_size for source in sources for path in walk(source))
    # An interrupted copy is overwritten.
    begun = size_of(path for source in sources if (path := destination / source.name).exists())
    if shutil.disk_usage(disk).free + begun < needed + reserve_bytes(disk):
        raise PostgresError(
            f"cannot move {sources[0].parent} aside: it is a file system of its own, and "
            f"{disk} has no room for a copy of {needed >> 20} MB. Empty it by hand, or use "
            "a subdirectory of the mount point"
        )


def _crosses_mounts(source: Path, target: Path, by_device: bool = True) -> bool:
    """A bind mount shares its device number, yet no rename leaves it.

    The kernel says so before it looks for the file.
    """
    try:
        (source / _ABSENT).rename(target / _ABSENT)
    except OSError as error:
        other_device = by_device and source.stat().st_dev != target.stat().st_dev
        return error.errno == errno.EXDEV or other_device
    return False


def _point(link: Path, target: Path) -> None:
    make_directory(link.parent)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    sync(link.parent)


def is_short(path: Path, needed_bytes: int = 0) -> bool:
    return shutil.disk_usage(path).free < reserve_bytes(path) + needed_bytes


def parts_of(home: Path) -> list[Path]:
    """The data directory and its parts on other disks."""
    return [part for part in entries(home) if part.exists()]


def discard(home: Path) -> None:
    """Deletes one directory that was moved aside, with its parts on other disks."""
    log.warning("deleting %s, which was moved aside earlier", home)
    for part in entries(home):
        if part.is_symlink() and part.readlink().name == home.name:
            delete(part.readlink())
    delete(home)
