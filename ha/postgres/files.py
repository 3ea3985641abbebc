"""Durable file operations."""

import errno
import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

# Backup tools skip names that begin with pgsql_tmp.
SPARE = "pgsql_tmp.ha-spare"
_SPARE_BYTES = 64 * 1024
_SYNC_THREADS = 16
_spare_lock = threading.Lock()


def exists(path: Path) -> bool:
    """Raises if it cannot tell, where the standard library says no."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def read_file(path: Path) -> str | None:
    """None if absent. Bytes that are not UTF-8 come back unchanged through `write_file`."""
    try:
        return os.fsdecode(path.read_bytes())
    except FileNotFoundError:
        return None


def write_file(path: Path, text: str, *, vital: bool = False) -> bool:
    """Replaces the file atomically and durably, with mode 0600, unless it already says this.

    A vital file can be replaced on a full disk too, through blocks set aside beforehand.
    """
    spare = path.with_name(SPARE)
    changed = read_file(path) != text
    if changed:
        data = os.fsencode(text)
        try:
            _replace(path, data)
        except OSError as error:
            if not (vital and error.errno in (errno.ENOSPC, errno.EDQUOT) and spare.exists()):
                raise
            _replace_with_spare(path, data, spare)
        sync(path.parent)
    if vital:
        with _spare_lock, suppress(OSError), open(spare, "ab", opener=_private) as file:
            if file.tell() < _SPARE_BYTES:
                os.posix_fallocate(file.fileno(), 0, _SPARE_BYTES)
    return changed


def remove_file(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.unlink()
        sync(path.parent)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _draft(path: Path) -> Path:
    draft = path.with_name(f"pgsql_tmp.{path.name}.{threading.get_native_id()}")
    draft.unlink(missing_ok=True)
    return draft


def _fill(path: Path, mode: str, data: bytes) -> None:
    with open(path, mode, opener=_private) as file:
        file.write(data)
        file.truncate()
        os.fsync(file.fileno())


def _replace(path: Path, data: bytes) -> None:
    draft = _draft(path)
    try:
        _fill(draft, "xb", data)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def _replace_with_spare(path: Path, data: bytes, spare: Path) -> None:
    """The old file becomes the next spare: freed blocks would go to whatever filled the disk."""
    with _spare_lock:
        _fill(spare, "r+b", data)
        draft = spare.replace(_draft(path))
        if not path.is_symlink():
            with suppress(OSError):
                spare.hardlink_to(path)
        draft.replace(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync(path.parent)


def entries(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except FileNotFoundError:
        return []


def walk(root: Path) -> Iterator[Path]:
    """The root with its directories and regular files. Links below it are not followed."""
    yield root
    if root.is_dir():
        with os.scandir(root) as found:
            for entry in found:
                if entry.name == "lost+found" and not os.access(entry, os.R_OK):
                    continue  # the file system's own, at the top of a mount
                if entry.is_dir(follow_symlinks=False):
                    yield from walk(Path(entry))
                elif entry.is_file(follow_symlinks=False):
                    yield Path(entry)


def sync_trees(*roots: Path) -> None:
    """Flushes side by side, so that many files share each journal commit and cache flush."""
    paths = [path for root in roots for path in walk(root)]

    def sync_share(first: int) -> None:
        for path in paths[first::_SYNC_THREADS]:
            with suppress(PermissionError):  # not written by us
                sync(path)

    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(sync_share, range(_SYNC_THREADS)))


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def move_entries(sources: list[Path], destination: Path) -> None:
    """Durably, and across disks too."""
    make_directory(destination)
    for source in sources:
        target = destination / source.name
        try:
            source.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy_over(source, target)
            if not target.is_symlink():
                sync_trees(target)
            sync(destination)
            delete(source)
    sync(destination)
    if sources:
        sync(sources[0].parent)


def _copy_over(source: Path, target: Path) -> None:
    """An interrupted move leaves links and read-only files, and some only in the target."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir(mode=0o700, exist_ok=True)
        for path in entries(source):
            _copy_over(path, target / path.name)
        shutil.copystat(source, target)
    else:
        target.unlink(missing_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)
