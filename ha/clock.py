"""The one clock that permits, promises and the guard share."""

import time


def now() -> float:
    """Seconds since boot. Unlike the monotonic clock, it keeps counting through a suspend."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
