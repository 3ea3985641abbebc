"""Keeps the server's own logs through a rewind, which would replace them with the primary's."""

import logging
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.conf import settings_in_files
from ha.postgres.files import delete, entries, exists, move_entries
from ha.postgres.programs import reporting
from ha.postgres.statedir import state_dir

log = logging.getLogger(__name__)

_DATA = ("base", "global")


def _kept(pg: PostgresConfig) -> Path:
    return state_dir(pg) / "logs"


def _log_directory(pg: PostgresConfig) -> Path | None:
    """Only one that a rewind would reach."""
    top = pg.data_dir.resolve()
    directory = (top / settings_in_files(pg).get("log_directory", "log")).resolve()
    if directory == top or not directory.is_relative_to(top):
        return None
    first = directory.relative_to(top).parts[0]
    is_data = first in _DATA or (first.startswith("pg_") and "log" not in first.split("_")[1:2])
    return None if is_data else directory


def take_out(pg: PostgresConfig) -> None:
    with reporting("set the server's logs aside"):
        if (directory := _log_directory(pg)) and (logs := entries(directory)):
            move_entries(logs, _kept(pg))


def drop_copied(pg: PostgresConfig) -> None:
    """The primary's logs would pass for this node's own."""
    with reporting("remove the primary's logs"):
        directory = _log_directory(pg)
        for path in entries(directory) if directory else ():
            delete(path)


def put_back(pg: PostgresConfig) -> None:
    """After an interrupted rewind they go into the next clone."""
    try:
        if exists(_kept(pg)) and (directory := _log_directory(pg)):
            move_entries(entries(_kept(pg)), directory)
            _kept(pg).rmdir()
    except OSError as error:
        log.warning("the server's earlier logs stay in %s: %s", _kept(pg), error)
