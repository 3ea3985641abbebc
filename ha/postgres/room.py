"""Whether the server has room to write."""

import os
from contextlib import suppress

from ha.config.model import PostgresConfig

_FULL_BELOW_BYTES = 1 << 20


def disk_full(pg: PostgresConfig) -> bool:
    """With its WAL recycled, a server on a full disk stays up and only fails its INSERTs."""
    for path in (pg.data_dir, pg.data_dir / "pg_wal", *pg.data_dir.glob("pg_tblspc/*")):
        with suppress(OSError):  # a clone or a rewind is under way
            disk = os.statvfs(path)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < _FULL_BELOW_BYTES:
                return True
    return False
