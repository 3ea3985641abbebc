"""Keeps recovery from losing a prepared transaction.

A copy, a rewind or an interrupted checkpoint can leave a state file of a transaction that began
after the checkpoint where recovery starts. PostgreSQL means to delete such a file and to replay
the transaction from the WAL. From 17 on it deletes the wrong name, then skips the WAL record
because the file is still there. Promoted, that server no longer knows the transaction.
"""

import asyncio
import re
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.archive_commands import fetched
from ha.postgres.control import Control, read_control
from ha.postgres.divergence import fetch_wal
from ha.postgres.files import entries, remove_file
from ha.postgres.lsn import Span, format_lsn, segment_name
from ha.postgres.programs import PostgresError, finish, reporting
from ha.postgres.segments import past_page_header

_STATE_FILE = re.compile("[0-9A-F]{16}")  # before 17, names have eight digits
_CHECKPOINT = struct.Struct("=26xQ16xQ")  # after the record's header: its redo point, the next xid

_Reader = Callable[[Span], Awaitable[bytes | None]]


async def drop_future_state_files(pg: PostgresConfig, conn_url: str | None = None) -> None:
    """Before any recovery. A restored backup has its checkpoint in the archive or at the source."""
    with reporting(f"read the prepared transactions in {pg.data_dir}"):
        paths = await asyncio.to_thread(entries, pg.data_dir / "pg_twophase")
        if not (paths := [path for path in paths if _STATE_FILE.fullmatch(path.name)]):
            return
        control = await asyncio.to_thread(read_control, pg)
        next_xid = control.next_xid
        if control.unstarted_copy:
            next_xid = await _next_xid_of_label(pg, control, conn_url)
        for path in paths:
            if int(path.name, 16) >= next_xid:
                await finish(remove_file, path)


async def _next_xid_of_label(pg: PostgresConfig, control: Control, conn_url: str | None) -> int:
    size = control.segment_bytes

    def read(segment: Path, span: Span) -> bytes:
        with segment.open("rb") as file:
            file.seek(span.begin % size)
            return file.read(span.end - span.begin)

    async def local(span: Span) -> bytes:
        segment = pg.data_dir / "pg_wal" / segment_name(span.timeline, span.begin, size)
        return await asyncio.to_thread(read, segment, span)

    async def archived(span: Span) -> bytes:
        async with fetched(pg, segment_name(span.timeline, span.begin, size)) as segment:
            return await asyncio.to_thread(read, segment, span)

    streamed: list[_Reader] = [partial(fetch_wal, pg, conn_url)] if conn_url else []
    for reader in (local, *streamed, archived):
        with suppress(OSError, PostgresError, struct.error):
            redo, next_xid = _CHECKPOINT.unpack(await _checkpoint_record(control, reader))
            if redo == control.redo_lsn:
                return int(next_xid)
    where = format_lsn(control.checkpoint_lsn)
    raise PostgresError(f"cannot start yet: the checkpoint at {where} is nowhere to be had")


async def _checkpoint_record(control: Control, reader: _Reader) -> bytes:
    record, position, page = b"", control.checkpoint_lsn, control.page_bytes
    while len(record) < _CHECKPOINT.size:
        begin = past_page_header(position, control.segment_bytes, page)
        position = min(begin + _CHECKPOINT.size - len(record), begin - begin % page + page)
        if not (part := await reader(Span(control.checkpoint_timeline, begin, position))):
            break
        record += part
    return record
