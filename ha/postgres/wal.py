"""Reads the WAL in a data directory."""

import asyncio
import re
import tempfile
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.control import Control, read_control
from ha.postgres.files import entries, read_file, remove_file, sync
from ha.postgres.lsn import (
    Span,
    Switch,
    format_lsn,
    history_name,
    lineage,
    parse_history,
    parse_lsn,
    segment_name,
    timeline_of,
)
from ha.postgres.programs import (
    BULK_TIMEOUT_S,
    ENGLISH,
    PostgresError,
    finish,
    last_lines,
    program,
    reporting,
    run,
)
from ha.postgres.segments import SEGMENT, is_page, is_whole

_NO_RECORD = re.compile(r"could not find a valid record|error in WAL record")


_ENDLESS = 1 << 64


class WalMissing(PostgresError):
    """The directory lacks the WAL of its own last checkpoint, so it cannot start."""


def read_history(pg: PostgresConfig, timeline: int) -> list[Switch]:
    return parse_history(read_file(pg.data_dir / "pg_wal" / history_name(timeline)) or "")


def waldump(pg: PostgresConfig, directory: Path, span: Span, segment_bytes: int) -> list[str]:
    """Unless the files are named, it takes the segment size from any, which may be all zeros."""
    return [
        program(pg, "pg_waldump"),
        f"--path={directory}",
        f"--start={format_lsn(span.begin)}",
        f"--end={format_lsn(span.end)}",
        *(segment_name(span.timeline, lsn, segment_bytes) for lsn in (span.begin, span.end - 1)),
    ]


class LocalWal:
    """What pg_wal held when this was made. Making it, and its plain methods, read the disk."""

    def __init__(self, pg: PostgresConfig) -> None:
        self.pg = pg
        self.control: Control = read_control(pg)
        self.directory = pg.data_dir / "pg_wal"
        self.held_until = _ENDLESS  # `past` lowers it for a copy that still waits for WAL
        self._names = {path.name for path in entries(self.directory)}
        timelines = {timeline_of(name) for name in self._names if SEGMENT.fullmatch(name)}
        self._histories = {
            timeline: read_history(pg, timeline)
            for timeline in sorted(timelines | {self.control.timeline}, reverse=True)
        }

    def segment(self, timeline: int, lsn: int) -> Path | None:
        name = segment_name(timeline, lsn, self.control.segment_bytes)
        return self.directory / name if name in self._names else None

    def holder(self, past: list[Span], lsn: int) -> Path | None:
        """A new timeline's first segment repeats the old one's up to the switch."""
        size = self.control.segment_bytes
        begun = [span for span in past if span.begin // size <= lsn // size]
        return self.segment(begun[-1].timeline, lsn) if begun else None

    def read(self, past: list[Span], begin: int, end: int) -> bytes | None:
        """Bytes within one segment, or None if it is gone."""
        path = self.holder(past, begin)
        if path is None:
            return None
        try:
            with path.open("rb") as file:
                file.seek(begin % self.control.segment_bytes)
                return file.read(end - begin)
        except FileNotFoundError:
            return None

    def last_page(self, past: list[Span], end: int) -> int | None:
        """The last page that was written in the segment that ends here."""
        step = self.control.page_bytes
        for page in range(end - step, end - self.control.segment_bytes - 1, -step):
            if is_page(self.read(past, page, page + step) or b"", page):
                return page
        return None

    def past_at(self, timeline: int, position: int) -> list[Span]:
        """The lineage of a running standby, whose reported timeline may trail its position."""
        for later, history in self._histories.items():
            past = lineage(history, later, position)
            if later > timeline and past[-1].begin < position and self.segment(later, position - 1):
                return past
        return lineage(read_history(self.pg, timeline), timeline, position)

    async def past(self) -> list[Span]:
        """The lineage of a stopped server, up to the end of its last complete record."""
        control = self.control
        for timeline, history in self._histories.items():
            past = lineage(history, timeline, _ENDLESS)
            if timeline < control.timeline or not self.fits(past):
                continue
            begin = max(past[-1].begin, control.checkpoint_lsn)
            end = await self._last_record_end(timeline, begin)
            if end is None and timeline == control.timeline > control.checkpoint_timeline:
                end = begin  # it switched to this timeline and has no record on it yet
            if end is not None:
                if control.inconsistent:
                    self.held_until = end
                return lineage(history, timeline, max(end, control.recovery_lsn))
        if control.unstarted_copy:
            end = max(control.checkpoint_lsn, control.recovery_lsn)
            return lineage(self._histories[control.timeline], control.timeline, end)
        raise WalMissing(
            f"{self.directory} lacks the last checkpoint, at {format_lsn(control.checkpoint_lsn)}"
        )

    def fits(self, past: list[Span]) -> bool:
        """Whether the data files can be recovered along this history, which may yet go on."""
        control = self.control
        ends = {span.timeline: span.end for span in past} | {past[-1].timeline: _ENDLESS}
        return control.checkpoint_lsn < ends.get(
            control.checkpoint_timeline, 0
        ) and control.recovery_lsn <= ends.get(control.recovery_timeline, 0)

    async def reach(self, past: list[Span], start: int) -> int:
        """How far replay from `start` gets along this history with no WAL but the local."""
        # A long record may leave the last segments without the start of any.
        for span in reversed(await asyncio.to_thread(self._unbroken_run, past, start)):
            if end := await self._last_record_end(span.timeline, span.begin):
                return end
        return start

    async def replays(self, past: list[Span], start: int, goal: int) -> bool:
        """Whether every record from `start` to `goal` is sound. Unlike `reach`, it reads all."""
        size = self.control.segment_bytes
        found = await asyncio.to_thread(self._unbroken_run, past, start)
        spans = [span for span in found if span.begin < goal + size]
        if not spans:
            return False

        def link(directory: Path) -> None:
            for span in spans:  # pg_waldump reads the files of one timeline only
                real = self.directory.absolute() / segment_name(span.timeline, span.begin, size)
                (directory / segment_name(1, span.begin, size)).symlink_to(real)

        with tempfile.TemporaryDirectory(prefix="ha-") as name:
            await finish(link, Path(name))
            end = await self._dump(Path(name), Span(1, start, spans[-1].end))
        return end is not None and end >= goal

    def _unbroken_run(self, past: list[Span], start: int) -> list[Span]:
        size = self.control.segment_bytes
        found: list[Span] = []
        while True:
            begin = found[-1].end if found else start
            begun = [span.timeline for span in past if span.begin // size <= begin // size]
            holders = [timeline for timeline in begun if self._is_whole(timeline, begin)]
            if holders:
                found.append(Span(holders[-1], begin, begin - begin % size + size))
            # An earlier timeline's file lacks what follows the switch.
            if not holders or holders[-1] != begun[-1]:
                return found

    def _is_whole(self, timeline: int, lsn: int) -> bool:
        path = self.segment(timeline, lsn)
        with reporting(f"read {path}"):
            return path is not None and is_whole(path, self.control)

    def _run_end(self, timeline: int, begin: int) -> int:
        limit = begin - begin % self.control.segment_bytes
        while self._is_whole(timeline, limit):
            limit += self.control.segment_bytes
        return limit

    async def _last_record_end(self, timeline: int, begin: int) -> int | None:
        # Without an end, pg_waldump waits five seconds for a next segment and reports nothing.
        span = Span(timeline, begin, await asyncio.to_thread(self._run_end, timeline, begin))
        return await self._dump(self.directory, span) if span.end > begin else None

    async def _dump(self, directory: Path, span: Span) -> int | None:
        command = waldump(self.pg, directory, span, self.control.segment_bytes)
        command.insert(1, "--stats")
        output = await run(command, timeout_s=BULK_TIMEOUT_S, env=ENGLISH, check=False)
        if match := re.search(r"WAL statistics between \S+ and (\S+):", output):
            return parse_lsn(match[1])
        if _NO_RECORD.search(output):
            return None
        raise PostgresError(f"pg_waldump failed: {last_lines(output.splitlines())}")

    def drop_timeline(self, timeline: int) -> None:
        """Only for one that was never replayed. With its history, recovery would aim at it."""
        remove_file(self.directory / history_name(timeline))
        self._drop_after(timeline, "")

    def cut(self, timeline: int, lsn: int) -> None:
        """Drops a timeline's WAL after a position. Only for WAL that no data page has seen."""
        size = self.control.segment_bytes
        self._drop_after(timeline, segment_name(timeline, lsn, size))
        if path := self.segment(timeline, lsn):
            path.chmod(path.stat().st_mode | 0o200)  # a file from the archive may be read-only
            with path.open("r+b") as file:
                file.seek(lsn % size)
                file.write(bytes(size - lsn % size))
            sync(path)

    def _drop_after(self, timeline: int, last: str) -> None:
        """Last first, so that an interruption leaves no hole."""
        for name in sorted(self._names, reverse=True):
            if SEGMENT.match(name) and timeline_of(name) == timeline and name > last:
                (self.directory / name).unlink()
                for status in (self.directory / "archive_status").glob(f"{name}.*"):
                    status.unlink()
        sync(self.directory)
