"""Raises `wal_keep_size` while the archive is behind, so that a standby keeps the backlog."""

import asyncio
import logging
import shutil

from ha import clock
from ha.config.model import PostgresConfig
from ha.config.spelling import amount
from ha.config.values import MEGABYTES
from ha.core.archive import wal_to_keep
from ha.postgres.aside import is_short, size_of
from ha.postgres.conf import settings_in_files
from ha.postgres.programs import reporting

log = logging.getLogger(__name__)

_MOST_BYTES = 16 << 30
_DISK_SHARE = 4
_LOWER_AFTER_S = 30.0  # or a backlog that comes and goes would cost a reload each time


def _configured(pg: PostgresConfig) -> int:
    return int((amount(pg.parameters.get("wal_keep_size", "0"), MEGABYTES) or 0) * 2**20)


def _limit(pg: PostgresConfig) -> int:
    wal = pg.data_dir / "pg_wal"
    with reporting(f"measure the free space for {wal}"):
        return 0 if is_short(wal) else min(_MOST_BYTES, shutil.disk_usage(wal).total // _DISK_SHARE)


class Retention:
    def __init__(self) -> None:
        self.kept_bytes = 0  # 0: as configured
        self._needed_at = float("-inf")
        self._exceeded = False

    def parameters(self, pg: PostgresConfig) -> dict[str, str]:
        raised = self.kept_bytes > _configured(pg)
        return {"wal_keep_size": f"{self.kept_bytes >> 20}MB"} if raised else {}

    def keep_all(self, pg: PostgresConfig) -> None:
        """Before a start in recovery, until it is known what is archived."""
        self.kept_bytes, self._needed_at = 0, float("-inf")
        with reporting(f"read {pg.data_dir}"):
            mode = (settings_in_files(pg) | dict(pg.parameters)).get("archive_mode", "off")
            if mode.lower() in ("on", "true", "yes", "1"):
                present = size_of([(pg.data_dir / "pg_wal").resolve()])
                self.kept_bytes = present + max(_limit(pg), _configured(pg))

    async def adjust(self, pg: PostgresConfig, behind: int, owed: int, may_lower: bool) -> None:
        """The last `owed` bytes are kept whatever the limit: no other node may have them."""
        configured, now = _configured(pg), clock.now()
        if max(behind, owed) <= configured // 2 and not self.kept_bytes:
            return
        limit = await asyncio.to_thread(_limit, pg)
        wanted = wal_to_keep(behind, owed, configured, limit)
        if behind > wanted and not self._exceeded:
            log.warning(
                "the archive is %d MB behind, and %d MB are kept", behind >> 20, wanted >> 20
            )
        self._exceeded = behind > wanted
        if wanted >= self.kept_bytes:
            self._needed_at = now
        elif not may_lower or (limit and now < self._needed_at + _LOWER_AFTER_S):
            return
        self.kept_bytes = wanted if wanted > configured else 0
