"""Quick looks into pg_wal, for what neither SQL nor pg_control tells."""

import os
import re
import struct
import sys
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.control import Control
from ha.postgres.files import entries
from ha.postgres.lsn import segment_name, segment_start, timeline_of
from ha.postgres.programs import reporting

SEGMENT = re.compile("[0-9A-F]{24}")
HISTORY = re.compile(r"[0-9A-F]{8}\.history")
_SEGMENT_HEADER = struct.Struct("=8xQ8xQI4x")  # its position, the system, and its size
_PAGE_ADDRESS = struct.Struct("=8xQ")
_ALIGNMENT = 8
_PAGE_HEADER_BYTES = 24
_SEGMENT_HEADER_BYTES = 40


def newest_timeline(pg: PostgresConfig) -> int:
    """The timeline of the last WAL written here; pg_control learns of it only later."""
    with reporting(f"list the WAL in {pg.data_dir}"):
        names = [path.name for path in entries(pg.data_dir / "pg_wal")]
    return max((timeline_of(name) for name in names if SEGMENT.fullmatch(name)), default=0)


def is_whole(segment: Path, control: Control) -> bool:
    """Whether the file is of full size and has begun as the segment that it is named after.

    PostgreSQL prepares segments ahead, full of zeros or of recycled WAL.
    """
    size = control.segment_bytes
    try:
        with segment.open("rb") as file:
            header, length = file.read(_SEGMENT_HEADER.size), os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        return False
    expected = segment_start(segment.name, size), int(control.system_id), size
    return length == size and _SEGMENT_HEADER.unpack(header) == expected


def is_page(page: bytes, position: int) -> bool:
    """Unwritten pages hold zeros, or a recycled file's earlier positions."""
    return len(page) > _PAGE_ADDRESS.size and _PAGE_ADDRESS.unpack_from(page) == (position,)


def past_page_header(position: int, segment_bytes: int, page_bytes: int) -> int:
    if position % page_bytes:
        return position
    first_page = position % segment_bytes == 0
    return position + (_SEGMENT_HEADER_BYTES if first_page else _PAGE_HEADER_BYTES)


def record_end(
    pg: PostgresConfig, timeline: int, begin: int, segment_bytes: int, page_bytes: int
) -> int:
    """Where the record at or just after `begin` ends, by the length in its header."""
    position = past_page_header(begin, segment_bytes, page_bytes)
    path = pg.data_dir / "pg_wal" / segment_name(timeline, position, segment_bytes)
    with reporting(f"read {path}"), path.open("rb") as segment:
        segment.seek(position % segment_bytes)
        left = int.from_bytes(segment.read(4), sys.byteorder)
    while left > 0:
        position = past_page_header(position, segment_bytes, page_bytes)
        on_page = min(left, page_bytes - position % page_bytes)
        position, left = position + on_page, left - on_page
    return position + -position % _ALIGNMENT
