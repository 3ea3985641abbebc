"""What can go wrong in a standby's WAL where two timelines meet.

A new timeline's first segment repeats the old one's up to the switch, and a standby streams it
again from the segment's start. If the primary dies just then, the half-filled file hides the
complete one. A promotion panics on it, and a restart forgets WAL that the standby had confirmed.
"""

import logging
import os
import struct
from itertools import combinations, pairwise
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.files import entries
from ha.postgres.lsn import Switch, segment_name, timeline_of
from ha.postgres.programs import reporting
from ha.postgres.segments import HISTORY, SEGMENT, is_page
from ha.postgres.wal import read_history

log = logging.getLogger(__name__)

_PAGE_BYTES = struct.Struct("=36xI")  # in a segment's first page


def _newest_history(pg: PostgresConfig, names: set[str]) -> tuple[int, list[Switch]]:
    newest = max((timeline_of(name) for name in names if HISTORY.fullmatch(name)), default=0)
    return newest, read_history(pg, newest)


def history_is_ahead(pg: PostgresConfig, timeline: int, position: int) -> bool:
    """A standby fetches a new timeline's history before the WAL that leads up to it.

    Promoted in between, it would name that timeline as its parent, and nobody could follow it.
    """
    with reporting(f"read the timeline history in {pg.data_dir}"):
        _, history = _newest_history(pg, {path.name for path in entries(pg.data_dir / "pg_wal")})
    return any(switch.timeline == timeline for switch in history) and history[-1].lsn > position


def mend_seams(pg: PostgresConfig, replayed: int = 0) -> None:
    """Safe under a running standby. What lies before `replayed` is known to be whole."""
    directory = pg.data_dir / "pg_wal"
    with reporting(f"mend the WAL in {directory}"):
        names = {path.name for path in entries(directory)}
        newest, history = _newest_history(pg, names)
        segment = max(filter(SEGMENT.fullmatch, names), default=None)  # the last to be recycled
        if not history or not segment or not (size := (directory / segment).stat().st_size):
            return
        if any(earlier.lsn > later.lsn for earlier, later in pairwise(history)):
            return  # such a history does not tell where the timelines part
        ends = [(s.timeline, s.lsn) for s in history if s.lsn >= replayed]
        ends = [(old, end) for old, end in ends if segment_name(old, end, size) in names]
        for (old, end), (new, _) in combinations([*ends, (newest, 0)], 2):
            source, target = (segment_name(timeline, end, size) for timeline in (old, new))
            if target in names and _fill(directory / target, directory / source, end, size):
                log.warning("completed the WAL segment %s from %s", target, source)


def _fill(target: Path, source: Path, switch: int, segment_bytes: int) -> bool:
    length = switch % segment_bytes
    first = switch - length
    with source.open("rb") as old, target.open("rb") as new:
        whole, present = old.read(length), new.read(length)
    if whole == present or not is_page(whole, first):
        return False
    (page_bytes,) = _PAGE_BYTES.unpack_from(whole)
    missing = {}
    for at in range(0, length, page_bytes):
        right, found = whole[at : at + page_bytes], present[at : at + page_bytes]
        unfinished = not is_page(found, first + at) or right.startswith(found.rstrip(b"\0"))
        if right != found and unfinished and is_page(right, first + at):
            missing[at] = right
    if missing:  # a file from a read-only archive is complete, and cannot be opened like this
        with target.open("r+b") as new:
            for at, page in missing.items():
                os.pwrite(new.fileno(), page, at)
            os.fsync(new.fileno())
    return bool(missing)
