"""Follows the observer's output: the present, the clock, and the events for a history."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from lab.history import Event
from lab.host import Host, lines_of, wait_until
from lab.present import Present


class Watch:
    def __init__(self, client: Host) -> None:
        self.listener: Callable[[Event], None] | None = None
        self.last_renewal: Event | None = None
        self._present: Present | None = None
        self._offset = float("-inf")
        self._stream = client.container.attach(stream=True, stderr=False)
        threading.Thread(target=self._read, daemon=True).start()
        wait_until(lambda: self._present, 30, "The lab's observer did not start")

    @property
    def present(self) -> Present:
        assert self._present
        return self._present

    def now(self) -> float:
        """The monotonic clock of the kernel that runs the containers, wherever that is."""
        return time.monotonic() + self._offset

    def _read(self) -> None:
        with suppress(OSError):
            for line in lines_of(self._stream):
                arrived = time.monotonic()
                try:
                    event = json.loads(line)
                except ValueError:  # the stream may begin in the middle of a line
                    continue
                if event["kind"] == "present":
                    del event["kind"]
                    # No line arrives before it was printed, so the quickest one is the truest.
                    self._offset = max(self._offset, event["t"] - arrived)
                    self._present = Present(**event)
                    continue
                if event["kind"] == "renewal":
                    self.last_renewal = event
                if listener := self.listener:
                    listener(event)

    def close(self) -> None:
        with suppress(OSError):
            self._stream.close()
