"""Whether a standby can get the WAL that it needs next, and from where.

A standby with an upstream reads the archive only for WAL that the upstream no longer has. The
archive may hold an old primary's fork, or the timelines of a restore drill, and PostgreSQL would
prefer both to the stream.
"""

import asyncio
from dataclasses import dataclass

from ha import clock
from ha.core.local import Local, Role
from ha.postgres.conf import restore_command
from ha.postgres.divergence import Diverged, Source, copy_histories, lacks_wal
from ha.postgres.lsn import format_lsn, segment_name, segment_start
from ha.postgres.programs import PostgresError
from ha.postgres.statedir import unproven_clone
from ha.postgres.wal import LocalWal

_ARCHIVE_PATIENCE_S = 300.0  # it may be slow, or briefly away
_PROOF_S = 0.5
_REWIND_PATIENCE_S = 60.0
_NEW_CLONE_PATIENCE_S = 20.0  # such a directory holds nothing that another clone would not


@dataclass(slots=True)
class Supply:
    """Lives from one start of PostgreSQL to the next."""

    _waiting_for: object = None
    _since: float = 0
    _working_since: float | None = None
    _proven: bool = False
    _rewind_since: float | None = None
    _source_end: int = 0  # when it was first asked
    _passed_at: float | None = None

    def proves_clone(self, local: Local, nostream: bool) -> bool:
        """True once. A WAL receiver also says "streaming" just before it is refused."""
        if not (local.streaming or nostream or local.role is Role.PRIMARY):
            self._working_since = None
        elif self._working_since is None:
            self._working_since = local.at
        elif local.at > self._working_since + _PROOF_S and not self._proven:
            self._proven = True
            return True
        return False

    def has_waited_for_rewind(self) -> bool:
        """Call each time that pg_rewind could not restore a segment."""
        now = clock.now()
        self._rewind_since = self._rewind_since or now
        return now > self._rewind_since + _REWIND_PATIENCE_S

    def is_never_consistent(self, wal: LocalWal, source: Source, replaying: str) -> bool:
        """A backup that ended inside a fork replays all of the source's WAL, and stays closed."""
        now, size = clock.now(), wal.control.segment_bytes
        self._source_end = self._source_end or source.past[-1].end
        if not wal.control.inconsistent or segment_start(replaying, size) <= self._source_end:
            return False
        self._passed_at = self._passed_at or now
        return now > self._passed_at + _PROOF_S

    async def archive_filter(
        self,
        wal: LocalWal,
        conn_url: str,
        source: Source,
        position: int,
        progress: object = None,
        fetching: bool = False,
    ) -> tuple[str, ...] | None:
        """None if the source has the WAL at this position; else what the archive must not give.

        `progress` changes for as long as replay still works through local WAL.
        """
        pg, now = wal.pg, clock.now()
        if not await lacks_wal(pg, conn_url, source, position):
            self._waiting_for = None
            return None
        if (position, progress) != self._waiting_for:
            self._waiting_for, self._since = (position, progress), now
        new = await asyncio.to_thread(unproven_clone, pg)
        patience = _NEW_CLONE_PATIENCE_S if new and not fetching else _ARCHIVE_PATIENCE_S
        if not restore_command(pg) or now > self._since + patience:
            cause = (
                f"the source no longer has the WAL at {format_lsn(position)} that this node needs"
            )
            cause += ", and the archive does not give it" if restore_command(pg) else ""
            raise Diverged(cause, beyond_repair=True) if source.is_primary else PostgresError(cause)
        await copy_histories(pg, conn_url, source.past[-1].timeline)
        # Where a timeline ended, its own segment may go on into the fork.
        size = wal.control.segment_bytes
        ended = [span for span in source.past[:-1] if span.end // size >= position // size]
        return "*.history", *(segment_name(span.timeline, span.end, size) for span in ended)
