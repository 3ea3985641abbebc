"""Positions in the WAL and the timelines that they lie on. Pure."""

import re
from dataclasses import dataclass

from ha.core.wal_files import Range, WalFiles, history_of
from ha.core.wal_files import format_lsn as format_lsn
from ha.postgres.programs import PostgresError

_LSN = re.compile(r"([0-9A-Fa-f]{1,8})/([0-9A-Fa-f]{1,8})")


def parse_lsn(text: str) -> int:
    if not (match := _LSN.fullmatch(text.strip())):
        raise PostgresError(f"{text[:40]!r} is not a WAL position")
    return int(match[1], 16) << 32 | int(match[2], 16)


def segment_name(timeline: int, lsn: int, segment_bytes: int) -> str:
    return f"{timeline:08X}{lsn >> 32:08X}{(lsn & 0xFFFFFFFF) // segment_bytes:08X}"


def timeline_of(name: str) -> int:
    """Of a segment or a history file."""
    return int(name[:8], 16)


def segment_start(name: str, segment_bytes: int) -> int:
    return (int(name[8:16], 16) << 32) + int(name[16:24], 16) * segment_bytes


def history_name(timeline: int) -> str:
    return f"{timeline:08X}.history"


@dataclass(frozen=True, slots=True)
class Switch:
    """One line of a history file: `timeline` ended at `lsn`."""

    timeline: int
    lsn: int
    reason: str


def parse_history(text: str) -> list[Switch]:
    switches = []
    for line in text.split("\n"):
        fields = line.strip().split(None, 2)
        if not fields or fields[0].startswith("#"):
            continue
        if len(fields) < 2 or not re.fullmatch("[0-9]{1,10}", fields[0]):
            raise PostgresError(f"{line[:80]!r} is not a line of a timeline history")
        # The name of a restore point may be in any encoding, and is published as JSON.
        reason = "".join(fields[2:]).encode(errors="replace").decode()
        switches.append(Switch(int(fields[0]), parse_lsn(fields[1]), reason))
    return switches


@dataclass(frozen=True, slots=True)
class Span:
    """The part of one timeline that a server's WAL runs through."""

    timeline: int
    begin: int
    end: int


def lineage(history: list[Switch], timeline: int, end: int) -> list[Span]:
    """A server's whole past, oldest first, given the history file of its timeline."""
    ends = [(switch.timeline, switch.lsn) for switch in history] + [(timeline, end)]
    begins = [0] + [switch.lsn for switch in history]
    return [Span(number, begin, lsn) for (number, lsn), begin in zip(ends, begins, strict=True)]


def shared_past(ours: list[Span], theirs: list[Span]) -> list[Span]:
    """What two lineages have in common, as far as timeline numbers and positions can tell."""
    shared = []
    for our, their in zip(ours, theirs, strict=False):
        if (our.timeline, our.begin) != (their.timeline, their.begin):
            break
        shared.append(Span(our.timeline, our.begin, min(our.end, their.end)))
    return shared


def whole_segments(past: list[Span], segment_bytes: int) -> WalFiles:
    """The segments that a restore of this history reads, up to the last complete one."""
    size = segment_bytes
    return WalFiles.of((s.timeline, s.begin - s.begin % size, s.end - s.end % size) for s in past)


def name_of(file: Range, segment_bytes: int) -> str:
    timeline, begin, _ = file
    return segment_name(timeline, begin, segment_bytes) if begin else history_name(timeline)


def range_of(name: str, segment_bytes: int) -> Range:
    timeline = timeline_of(name)
    if name.endswith(".history"):
        return history_of(timeline)
    begin = segment_start(name, segment_bytes)
    return timeline, begin, begin + segment_bytes
