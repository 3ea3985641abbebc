"""What a data directory holds, and the steps that fill one."""

import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from ha.config.model import PostgresConfig
from ha.postgres.aside import contents_of, linked_directories, mount_points, move_aside
from ha.postgres.control import read_control
from ha.postgres.files import (
    delete,
    entries,
    exists,
    make_directory,
    read_file,
    remove_file,
    sync,
    sync_trees,
)
from ha.postgres.processes import require_stopped
from ha.postgres.programs import PostgresError, reporting
from ha.postgres.segments import record_end
from ha.postgres.statedir import mark, read_json, state_dir, unfinished, unmark, write_json

__all__ = [
    "Contents",
    "Kind",
    "inspect",
    "move_aside",
    "read_dynamic",
    "recall",
    "remember",
    "write_dynamic",
]


class Kind(Enum):
    EMPTY = "empty"
    INCOMPLETE = "incomplete"  # our own work on it was interrupted: never started
    FOREIGN = "foreign"  # files, but no cluster: never touched
    READY = "ready"


@dataclass(frozen=True, slots=True)
class Contents:
    kind: Kind
    detail: str = ""  # for the operator, when INCOMPLETE or FOREIGN
    system_id: str = ""
    major: int = 0
    state: str = ""
    timeline: int = 0
    checkpoint_lsn: int = 0
    clean_end: int | None = None  # of the WAL of a cleanly stopped primary
    standby_signal: bool = False
    minimums: Mapping[str, int] = field(default_factory=dict)


def inspect(pg: PostgresConfig) -> Contents:
    with reporting(f"read {pg.data_dir}"):
        names = [path.name for path in entries(pg.data_dir)]
        if "PG_VERSION" not in names:  # mount points stay behind when the rest is moved aside
            emptied = {path.name for path in mount_points(pg.data_dir) if not contents_of(path)}
            names = [name for name in names if name not in emptied]
        work = unfinished(pg)
        if work and (names or any(entries(path) for path in work.outside)):
            return Contents(Kind.INCOMPLETE, f"a {work.step} of {pg.data_dir} did not finish")
        if not names:
            return Contents(Kind.EMPTY)
        version = (read_file(pg.data_dir / "PG_VERSION") or "").strip()
        if not version.isdigit() or not exists(pg.data_dir / "global/pg_control"):
            found = ", ".join(names[:3])
            return Contents(Kind.FOREIGN, f"{pg.data_dir} holds files ({found}) but no cluster")
    control = read_control(pg)
    clean_end = None
    if control.state == "shut down" and "standby.signal" not in names and not control.inconsistent:
        sizes = control.segment_bytes, control.page_bytes
        clean_end = record_end(pg, control.checkpoint_timeline, control.checkpoint_lsn, *sizes)
    return Contents(
        Kind.READY,
        system_id=control.system_id,
        major=int(version),
        state=control.state,
        timeline=control.timeline,
        checkpoint_lsn=control.checkpoint_lsn,
        clean_end=clean_end,
        standby_signal="standby.signal" in names,
        minimums=control.minimums,
    )


def remember(pg: PostgresConfig, memory: Mapping[str, Any]) -> bool:
    """Replaces this node's memory; False if the disk refused. It outlasts the data directory."""
    return write_json(state_dir(pg) / "memory.json", memory)


def recall(pg: PostgresConfig) -> dict[str, Any]:
    return read_json(state_dir(pg) / "memory.json") or {}


def write_dynamic(pg: PostgresConfig, config: Mapping[str, Any]) -> bool:
    """Caches `/config` where Patroni does. False if there is no cluster yet to put it in."""
    if unfinished(pg) or not (pg.data_dir / "PG_VERSION").exists():
        return False
    return write_json(pg.data_dir / "patroni.dynamic.json", config)


def read_dynamic(pg: PostgresConfig) -> dict[str, Any] | None:
    return read_json(pg.data_dir / "patroni.dynamic.json")


def set_signal(pg: PostgresConfig, wanted: str | None) -> None:
    """Leaves `standby.signal`, `recovery.signal` or neither, durably."""
    with reporting(f"write to {pg.data_dir}"):
        if wanted and not exists(pg.data_dir / wanted):
            (pg.data_dir / wanted).touch(0o600)
            sync(pg.data_dir)
        for other in {"standby.signal", "recovery.signal"} - {wanted}:
            remove_file(pg.data_dir / other)


def begin_filling(pg: PostgresConfig, step: str, outside: Sequence[Path] = ()) -> None:
    """Marks the directory INCOMPLETE. `outside` is where WAL and tablespaces may be put."""
    require_stopped(pg)
    with reporting(f"create {pg.data_dir}"):
        mark(pg, step, [path for path in outside if not entries(path)])
        make_directory(pg.data_dir.resolve())


def abandon_filling(pg: PostgresConfig) -> None:
    """Deletes what a failed step wrote. Only for a directory that was empty before the step."""
    with reporting(f"clear {pg.data_dir}"):
        work = unfinished(pg)
        for directory in (*(work.outside if work else ()), pg.data_dir):
            mounts = mount_points(directory)
            for path in contents_of(directory):
                for part in contents_of(path) if path in mounts else [path]:
                    delete(part)
            for emptied in filter(exists, (*mounts, directory)):  # each may be on its own disk
                sync(emptied)
    unmark(pg)


def fix_permissions(pg: PostgresConfig) -> None:
    """PostgreSQL starts only in a directory of mode 0700 or 0750."""
    if stat.S_IMODE(pg.data_dir.stat().st_mode) & 0o027:
        pg.data_dir.chmod(0o700)


def require_cluster(pg: PostgresConfig) -> None:
    if not exists(pg.data_dir / "global/pg_control"):
        raise PostgresError(f"the command succeeded but left no cluster in {pg.data_dir}")


def finish_filling(pg: PostgresConfig) -> None:
    """Flushes the directory, and only then lets it count as READY."""
    with reporting(f"flush {pg.data_dir}"):
        require_cluster(pg)
        sync_trees(pg.data_dir, *linked_directories(pg.data_dir))
    unmark(pg)


def wal_directories(options: Sequence[str]) -> list[Path]:
    """Where the options of initdb or pg_basebackup put the WAL."""
    pairs = (option.partition("=") for option in options)
    return [Path(value) for name, _, value in pairs if name == "--waldir"]
