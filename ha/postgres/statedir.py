"""The agent's own directory beside the data, which no clone copies and no rewind overwrites."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ha.config.model import PostgresConfig
from ha.postgres.files import exists, make_directory, read_file, remove_file, write_file
from ha.postgres.programs import reporting

log = logging.getLogger(__name__)


def beside(directory: Path) -> Path | None:
    """`<directory>.ha`, if it exists or can be made."""
    real = directory.resolve()
    sibling = real.with_name(f"{real.name}.ha")
    nearest = next(path for path in (sibling, *sibling.parents) if path.exists())
    return sibling if os.access(nearest, os.W_OK) else None


def state_dir(pg: PostgresConfig) -> Path:
    """`<data_dir>.ha`, or a place in the user's home where that cannot be made."""
    real = pg.data_dir.resolve()
    sibling = real.with_name(f"{real.name}.ha")
    if exists(sibling):
        return sibling
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    distant = Path(home, "ha", quote(str(real), safe=""))
    return distant if os.access(distant, os.F_OK) or not beside(real) else sibling


def read_json(path: Path) -> dict[str, Any] | None:
    """None if the file is absent or, with a warning, is not a JSON object."""
    with reporting(f"read {path}"):
        text = read_file(path)
    if text is None:
        return None
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    log.warning("ignoring %s, which is not a JSON object", path)
    return None


def write_json(path: Path, value: Mapping[str, Any]) -> bool:
    """Whether it is on disk. A failure is logged: the agent must go on working."""
    try:
        make_directory(path.parent)
        write_file(path, json.dumps(value, sort_keys=True), vital=True)
    except OSError as error:
        log.warning("cannot write %s: %s", path, error)
        return False
    return True


@dataclass(frozen=True, slots=True)
class Unfinished:
    """Work on the data directory that has begun, and leaves it unusable until it ends."""

    step: str  # bootstrap, clone, rewind or move
    outside: tuple[Path, ...] = ()  # empty WAL and tablespace directories that it may fill
    destination: str = ""  # of a move


def unfinished(pg: PostgresConfig) -> Unfinished | None:
    path = state_dir(pg) / "incomplete.json"
    if not exists(path):
        return None
    noted = read_json(path) or {}
    outside = tuple(map(Path, noted.get("outside", ())))
    return Unfinished(noted.get("step", "change"), outside, noted.get("destination", ""))


def mark(
    pg: PostgresConfig, step: str, outside: Sequence[Path] = (), destination: str = ""
) -> None:
    path = state_dir(pg) / "incomplete.json"
    noted = {"step": step, "outside": list(map(str, outside)), "destination": destination}
    with reporting(f"write {path}"):
        make_directory(path.parent)
        write_file(path, json.dumps(noted), vital=True)


def unmark(pg: PostgresConfig) -> None:
    with reporting("mark the data directory as complete"):
        remove_file(state_dir(pg) / "incomplete.json")


@dataclass(frozen=True, slots=True)
class UnprovenClone:
    """A clone that has never caught up. If it cannot, its method gives way to the next."""

    method: str
    starts: int = 0


def unproven_clone(pg: PostgresConfig) -> UnprovenClone | None:
    noted = read_json(state_dir(pg) / "clone.json") or {}
    method, starts = noted.get("method"), noted.get("starts")
    return UnprovenClone(method, starts) if type(method) is str and type(starts) is int else None


def note_clone(pg: PostgresConfig, clone: UnprovenClone | None) -> None:
    path = state_dir(pg) / "clone.json"
    if clone:
        write_json(path, asdict(clone))
    else:
        with reporting(f"remove {path}"):
            remove_file(path)
