"""Simulated time: callbacks in the order of their moment, then of their arrival."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any

from lab.errors import LabError


class Violation(LabError):
    """A promise was broken. `rule` says which."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


class Loop:
    def __init__(self) -> None:
        self.now = 0.0
        self._queue: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()

    def after(self, delay: float, call: Callable[..., object], *args: Any) -> None:
        heappush(self._queue, (self.now + delay, next(self._order), call, args))

    def run(self, seconds: float, until: Callable[[], object] | None = None) -> bool:
        """Stops early, and says so, at the first step after which `until` holds."""
        queue, end = self._queue, self.now + seconds
        while not (until and until()):
            if not queue or queue[0][0] > end:
                self.now = end
                return False
            self.now, _, call, args = heappop(queue)
            call(*args)
        return True
