"""Whether the server has room to write."""

import asyncio
import os
from contextlib import suppress

from ha.config.model import PostgresConfig

_FULL_BELOW_BYTES = 1 << 20
_EVERY_S = 0.4


class Room:
    """Measures in the background, since one hung tablespace must not hold up a look."""

    def __init__(self) -> None:
        self._full = False
        self._measured_at = float("-inf")
        self._measuring: asyncio.Task[None] | None = None

    def is_full(self, pg: PostgresConfig, now: float) -> bool:
        idle = self._measuring is None or self._measuring.done()
        if idle and now > self._measured_at + _EVERY_S:
            self._measured_at = now
            self._measuring = asyncio.create_task(asyncio.to_thread(self._measure, pg))
        return self._full

    def _measure(self, pg: PostgresConfig) -> None:
        """With its WAL recycled, a server on a full disk stays up and only fails its INSERTs."""
        paths = (pg.data_dir, pg.data_dir / "pg_wal")
        full = False
        with suppress(OSError):  # a clone is under way, or the disk fails
            disks = map(os.statvfs, (*paths, *pg.data_dir.glob("pg_tblspc/*")))
            full = any(d.f_blocks and d.f_bavail * d.f_frsize < _FULL_BELOW_BYTES for d in disks)
        self._full = full
