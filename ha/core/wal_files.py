"""Sets of WAL files, as ranges, so that a backlog of any length stays small in etcd."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

Range = tuple[int, int, int]  # a timeline, and the positions where its segments begin and end


def history_of(timeline: int) -> Range:
    """A timeline's history file takes position 0, where there is never any WAL."""
    return timeline, 0, 1


@dataclass(frozen=True, slots=True)
class WalFiles:
    ranges: tuple[Range, ...] = ()  # in order, and none touches another

    @classmethod
    def of(cls, ranges: Iterable[Range]) -> Self:
        merged: list[Range] = []
        for timeline, begin, end in sorted(found for found in ranges if found[1] < found[2]):
            if merged and merged[-1][0] == timeline and begin <= merged[-1][2]:
                merged[-1] = timeline, merged[-1][1], max(end, merged[-1][2])
            else:
                merged.append((timeline, begin, end))
        return cls(tuple(merged))

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __contains__(self, file: Range) -> bool:
        timeline, begin, end = file
        return any(t == timeline and b <= begin and end <= e for t, b, e in self.ranges)

    def __or__(self, other: Self) -> Self:
        return self.of((*self.ranges, *other.ranges))

    def __sub__(self, other: Self) -> Self:
        left = []
        for timeline, begin, end in self.ranges:
            for other_timeline, cut_begin, cut_end in other.ranges:
                if other_timeline == timeline and cut_begin < end and begin < cut_end:
                    left.append((timeline, begin, cut_begin))
                    begin = cut_end
            left.append((timeline, begin, end))
        return self.of(left)

    def __and__(self, other: Self) -> Self:
        return self - (self - other)

    def __str__(self) -> str:
        return ", ".join(
            f"timeline {timeline} from {format_lsn(begin)} to {format_lsn(end)}"
            if begin
            else f"the history of timeline {timeline}"
            for timeline, begin, end in self.ranges
        )


NO_FILES = WalFiles()


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"
