"""Keeps the node's configuration, keys and certificates through a rewind.

pg_rewind replaces them with the primary's. They wait on disk, since the agent may be killed.
"""

import os
import re
import shutil
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.files import (
    SPARE,
    delete,
    entries,
    make_directory,
    move_entries,
    sync,
    sync_trees,
)
from ha.postgres.statedir import state_dir

# Of the files at the top of a data directory, these describe the data. The rest are the node's.
_OF_THE_DATA = re.compile(
    r"PG_VERSION|pg_wal|backup_(label|manifest).*|tablespace_map.*|postmaster\.pid|\w+\.signal|"
    + re.escape(SPARE)
)
_MOST_BYTES = 1 << 20


def _kept(pg: PostgresConfig) -> Path:
    return state_dir(pg) / "own-files"


def _own(top: Path) -> list[Path]:
    included = [] if (top / "conf.d").is_symlink() else entries(top / "conf.d")
    return [
        path
        for path in (*entries(top), *included)
        if not _OF_THE_DATA.fullmatch(path.name)
        and (path.is_symlink() or (path.is_file() and path.stat().st_size <= _MOST_BYTES))
    ]


def _move(path: Path, source: Path, destination: Path) -> None:
    move_entries([path], destination / path.parent.relative_to(source))


def forget(pg: PostgresConfig) -> None:
    """What an earlier rewind left behind must not pass for the files of the next."""
    delete(_kept(pg))


def keep(pg: PostgresConfig) -> None:
    """pg_rewind gives up halfway at a link or a read-only file, such as a TLS key.

    So those are moved out of its way, which also keeps their owner. The rest are copied.
    """
    own, draft = _own(pg.data_dir), _kept(pg).with_suffix(".partial")
    in_the_way = [path for path in own if path.is_symlink() or not os.access(path, os.W_OK)]
    delete(draft)
    make_directory(draft)
    for path in set(own) - set(in_the_way):
        copy = draft / path.relative_to(pg.data_dir)
        make_directory(copy.parent)
        shutil.copy2(path, copy)
    sync_trees(draft)
    sync(draft.rename(_kept(pg)).parent)
    for path in in_the_way:
        _move(path, pg.data_dir, _kept(pg))


def put_back(pg: PostgresConfig) -> None:
    """After an interrupted rewind they go aside with the rest of the directory."""
    kept = _kept(pg)
    for path in _own(kept):
        if path.is_symlink():  # the primary may have a directory there
            delete(pg.data_dir / path.relative_to(kept))
        _move(path, kept, pg.data_dir)
    delete(kept)
