"""Finds out whether this node holds WAL that the primary does not."""

import asyncio
import os
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import psycopg
from psycopg import pq

from ha.config.model import PostgresConfig
from ha.postgres.conninfo import Connection, connect
from ha.postgres.control import read_control
from ha.postgres.files import entries, exists, write_file
from ha.postgres.lsn import (
    Span,
    format_lsn,
    history_name,
    lineage,
    parse_history,
    parse_lsn,
    shared_past,
    timeline_of,
)
from ha.postgres.programs import PostgresError, finish, readable, reporting
from ha.postgres.segments import HISTORY
from ha.postgres.wal import LocalWal, WalMissing, read_history

_TIMEOUT_S = 10.0
_SAMPLE_BYTES = 512
_XLOG_DATA_HEADER_BYTES = 25
_WAL_REMOVED = b"58P01"


class Diverged(PostgresError):
    def __init__(self, cause: str, beyond_repair: bool = False) -> None:
        super().__init__(cause)
        self.beyond_repair = beyond_repair  # only a new clone can help


@dataclass(frozen=True, slots=True)
class Source:
    past: list[Span]
    is_primary: bool


@dataclass(frozen=True, slots=True)
class Divergence:
    past: list[Span]  # this node's lineage
    primary_timeline: int
    lsn: int | None  # where the two part, if that can be known
    obstacle: str = ""  # why pg_rewind would not find that place


async def local_wal(pg: PostgresConfig, conn_url: str) -> LocalWal:
    """A restored backup comes without its timeline's history, which is then the source's."""
    wal = await asyncio.to_thread(LocalWal, pg)
    timeline = wal.control.timeline
    if timeline == 1 or await asyncio.to_thread(exists, wal.directory / history_name(timeline)):
        return wal
    if timeline not in (span.timeline for span in (await ask_source(wal, conn_url)).past):
        raise Diverged(f"the source's history has no timeline {timeline}", beyond_repair=True)
    await copy_histories(pg, conn_url, timeline)
    return await asyncio.to_thread(LocalWal, pg)


async def copy_histories(pg: PostgresConfig, conn_url: str, last: int) -> None:
    """Those from this node's timeline on. Recovery finds the last only if no number is missing."""
    first = (await asyncio.to_thread(read_control, pg)).checkpoint_timeline
    async with _replication(pg, conn_url) as connection:
        for timeline in range(max(2, first), last + 1):
            path = pg.data_dir / "pg_wal" / history_name(timeline)
            with reporting(f"write {path}"):
                if not await asyncio.to_thread(exists, path):
                    _, history = await _ask(connection, f"TIMELINE_HISTORY {timeline}")
                    await finish(write_file, path, history)


async def diverged(pg: PostgresConfig, conn_url: str) -> bool:
    """Whether this stopped server cannot simply follow the primary at `conn_url`."""
    wal = await local_wal(pg, conn_url)
    try:
        past = await wal.past()
    except WalMissing:
        return True
    return await compare(wal, past, conn_url) is not None


async def compare_running(
    pg: PostgresConfig, conn_url: str, timeline: int, position: int
) -> tuple[Source, bool]:
    """The source, which may be a standby, and whether this running standby cannot follow it."""
    wal = await asyncio.to_thread(LocalWal, pg)
    past = await asyncio.to_thread(wal.past_at, timeline, position)
    source = await ask_source(wal, conn_url)
    return source, await _compare(wal, past, source.past, conn_url) is not None


async def lacks_wal(pg: PostgresConfig, conn_url: str, source: Source, position: int) -> bool:
    """Whether the source has recycled the WAL that comes after this position."""
    holder = next((span for span in source.past if span.begin <= position < span.end), None)
    if holder is None:
        return False
    return await fetch_wal(pg, conn_url, Span(holder.timeline, position, position + 1)) is None


async def compare(wal: LocalWal, past: list[Span], conn_url: str) -> Divergence | None:
    """For a stopped server. One that can follow the primary is rid of what would mislead it."""
    source = await ask_source(wal, conn_url)
    if not source.is_primary:  # until it is promoted, its timeline is not settled
        raise PostgresError("the leader has not been promoted yet")
    divergence = await _compare(wal, past, source.past, conn_url)
    if divergence is None:
        with reporting(f"write to {wal.directory}"):
            await finish(_drop_dead_ends, wal, past[-1].timeline, source.past)
    return divergence


def _drop_dead_ends(wal: LocalWal, current: int, theirs: list[Span]) -> None:
    for timeline in dead_ends(wal, current, theirs):
        wal.drop_timeline(timeline)


def dead_ends(wal: LocalWal, current: int, theirs: list[Span]) -> list[int]:
    """A promotion that came to nothing may have left its history here, and no record.

    Recovery aims at the newest history that it finds, and never fetches one that it has.
    """
    beginnings = [(span.timeline, span.begin) for span in theirs]
    names = [path.name for path in entries(wal.directory) if HISTORY.fullmatch(path.name)]
    found = []
    for timeline in (timeline_of(name) for name in reversed(names)):
        ours = [(s.timeline, s.begin) for s in lineage(read_history(wal.pg, timeline), timeline, 0)]
        if timeline <= current or ours == beginnings[: len(ours)]:
            break
        found.append(timeline)
    return found


async def _compare(
    wal: LocalWal, past: list[Span], theirs: list[Span], conn_url: str
) -> Divergence | None:
    timeline = theirs[-1].timeline
    shared = shared_past(past, theirs)
    if not shared:
        return Divergence(past, timeline, None, "the two timeline histories have nothing in common")
    common = shared[-1]
    ours = past[len(shared) - 1]
    # Histories cannot tell two promotions apart that took the same number at the same position,
    # nor show a primary that lost WAL and wrote other WAL in its place. The bytes can.
    opening, closing = await asyncio.to_thread(_samples, wal, past, common)
    if await _differs(wal, past, conn_url, opening):
        twice = f"two promotions both chose timeline {common.timeline}"
        return Divergence(past, timeline, common.begin, twice)
    ahead = common.timeline == timeline and ours.end > common.end
    if ahead and wal.control.unstarted_copy and ours == past[-1]:
        return None  # pg_rewind notes how far its source had written, flushed or not
    if ahead or await _differs(wal, past, conn_url, closing):
        lacks = f"the primary lacks WAL that this node has on the same timeline {common.timeline}"
        return Divergence(past, timeline, None, lacks)
    if shared == past:
        return None
    same_number = past[-1].timeline == timeline
    obstacle = f"two promotions both chose timeline {timeline}" if same_number else ""
    return Divergence(past, timeline, common.end, obstacle)


def _samples(wal: LocalWal, past: list[Span], span: Span) -> tuple[Span | None, Span | None]:
    """The first and last bytes that this node holds of a span, each within one segment.

    A promotion's first record holds the time, and every record a checksum and a link back.
    """
    size, begin, end = wal.control.segment_bytes, span.begin, min(span.end, wal.held_until)
    opening_end = min(begin + _SAMPLE_BYTES, end, begin - begin % size + size)
    closing_begin = max(end - _SAMPLE_BYTES, end - end % size)
    # After a switch, the rest of the segment is padding that this node may never have received.
    if closing_begin == end and (page := wal.last_page(past, end)) is not None:
        closing_begin, end = page, page + wal.control.page_bytes
    closing_begin = max(closing_begin, begin)
    return (
        Span(span.timeline, begin, opening_end) if 0 < begin < opening_end else None,
        Span(span.timeline, closing_begin, end) if closing_begin < end else None,
    )


async def _differs(wal: LocalWal, past: list[Span], conn_url: str, sample: Span | None) -> bool:
    """False also where either side no longer has these bytes."""
    if sample is None or wal.control.unstarted_copy:
        return False
    ours = await asyncio.to_thread(wal.read, past, sample.begin, sample.end)
    if not ours:
        return False
    theirs = await fetch_wal(wal.pg, conn_url, sample)
    return theirs is not None and theirs != ours


async def fetch_wal(pg: PostgresConfig, conn_url: str, span: Span) -> bytes | None:
    async with _replication(pg, conn_url) as connection:
        return await _stream(connection.pgconn, span)


def _replication(pg: PostgresConfig, conn_url: str) -> AbstractAsyncContextManager[Connection]:
    return connect(pg, pg.replication, conn_url, timeout_s=_TIMEOUT_S, replication="true")


async def ask_source(wal: LocalWal, conn_url: str) -> Source:
    pg = wal.pg
    async with _replication(pg, conn_url) as connection:
        is_primary = connection.info.parameter_status("in_hot_standby") == "off"
        system_id, timeline, position = (await _ask(connection, "IDENTIFY_SYSTEM"))[:3]
        if system_id != wal.control.system_id:
            raise PostgresError(
                f"{pg.data_dir} belongs to another cluster: its system identifier is "
                f"{wal.control.system_id}, and the primary's is {system_id}"
            )
        history = ""
        if int(timeline) > 1:
            _, history = await _ask(connection, f"TIMELINE_HISTORY {int(timeline)}")
    return Source(lineage(parse_history(history), int(timeline), parse_lsn(position)), is_primary)


async def _ask(connection: Connection, command: str) -> list[str]:
    result = (await connection.execute(command.encode())).pgresult
    assert result
    values = (result.get_value(0, column) or b"" for column in range(result.nfields))
    return [os.fsdecode(value) for value in values]


async def _stream(link: pq.abc.PGconn, span: Span) -> bytes | None:
    """Reads WAL as a standby would, which needs no right but replication. None if it is gone."""

    async def receive() -> None:
        await readable(link.socket)
        link.consume_input()

    async def result() -> pq.abc.PGresult | None:
        while link.is_busy():
            await receive()
        return link.get_result()

    link.send_query(f"START_REPLICATION {format_lsn(span.begin)} TIMELINE {span.timeline}".encode())
    outcome = await result()
    if outcome and outcome.status == pq.ExecStatus.COPY_BOTH:
        data = b""
        while (message := link.get_copy_data(1))[0] >= 0:
            if message[0] == 0:
                await receive()
            elif bytes(message[1][:1]) == b"w":
                data += bytes(message[1][_XLOG_DATA_HEADER_BYTES:])
                if len(data) >= span.end - span.begin:
                    return data[: span.end - span.begin]
        outcome = await result()
    if outcome and outcome.error_field(pq.DiagnosticField.SQLSTATE) == _WAL_REMOVED:
        return None
    raise psycopg.OperationalError(outcome.get_error_message() if outcome else "the stream ended")
