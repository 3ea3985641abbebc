"""What became of the clients' writes."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from lab.history import Event, History


class IdSet:
    """The ids of a `snapshot` or `final` event, which lists them as inclusive ranges."""

    def __init__(self, ranges: Iterable[Sequence[int]]) -> None:
        self._firsts: list[int] = []
        self._lasts: list[int] = []
        for first, last in sorted(map(tuple, ranges)):
            if self._lasts and first <= self._lasts[-1]:
                self._lasts[-1] = max(last, self._lasts[-1])
            else:
                self._firsts.append(first)
                self._lasts.append(last)

    def __contains__(self, write_id: int) -> bool:
        index = bisect_right(self._firsts, write_id) - 1
        return index >= 0 and write_id <= self._lasts[index]


def writes_that_ended(history: History, outcome: str) -> list[Event]:
    return [write for write in history.of("write") if write["outcome"] == outcome]


def final_read(history: History) -> Event | None:
    return history.of("final")[-1] if history.of("final") else None


def missing_writes(history: History, outcome: str) -> list[Event]:
    """The writes with this outcome that the final primary lacks; none if it was not read."""
    final = final_read(history)
    if final is None:
        return []
    kept = IdSet(final["ids"])
    return [write for write in writes_that_ended(history, outcome) if write["id"] not in kept]


def lost_writes(history: History, outcome: str = "acknowledged") -> list[Event]:
    """The missing writes that had ended when the final primary was read."""
    final = final_read(history)
    if final is None:
        return []
    return [write for write in missing_writes(history, outcome) if write["end"] <= final["t"]]
