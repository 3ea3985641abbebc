"""Quick looks into pg_wal, for what neither SQL nor pg_control tells."""

import re
import sys

from ha.config.model import PostgresConfig
from ha.postgres.files import entries
from ha.postgres.lsn import segment_name
from ha.postgres.programs import reporting

SEGMENT = re.compile("[0-9A-F]{24}")
_ALIGNMENT = 8
_PAGE_HEADER_BYTES = 24
_SEGMENT_HEADER_BYTES = 40


def newest_timeline(pg: PostgresConfig) -> int:
    """The timeline of the last WAL written here; pg_control learns of it only later."""
    with reporting(f"list the WAL in {pg.data_dir}"):
        names = [path.name for path in entries(pg.data_dir / "pg_wal")]
    return max((int(name[:8], 16) for name in names if SEGMENT.fullmatch(name)), default=0)


def record_end(
    pg: PostgresConfig, timeline: int, begin: int, segment_bytes: int, page_bytes: int
) -> int:
    """Where the record at or just after `begin` ends, by the length in its header."""

    def past_header(position: int) -> int:
        if position % page_bytes:
            return position
        first_page = position % segment_bytes == 0
        return position + (_SEGMENT_HEADER_BYTES if first_page else _PAGE_HEADER_BYTES)

    position = past_header(begin)
    path = pg.data_dir / "pg_wal" / segment_name(timeline, position, segment_bytes)
    with reporting(f"read {path}"), path.open("rb") as segment:
        segment.seek(position % segment_bytes)
        left = int.from_bytes(segment.read(4), sys.byteorder)
    while left > 0:
        position = past_header(position)
        on_page = min(left, page_bytes - position % page_bytes)
        position, left = position + on_page, left - on_page
    return position + -position % _ALIGNMENT
