"""The clients that insert unique ids, and report what became of each."""

import itertools
import random
import threading
from typing import Any

from lab.inside.common import emit, now, ticks
from lab.inside.link import Link

# No standby attaches, confirms a commit and leaves again in less.
_NO_VISIT_S = 0.05
_AFTER_COMMIT = b"""
SELECT json_build_array(lab_unguarded(), count(*)) FROM pg_stat_get_wal_senders()
WHERE flush_lsn > $1::pg_lsn
"""
_PREPARED = b"""
SELECT json_build_array(count(*), json_agg(gid) FILTER (
         WHERE prepared < now() - split_part(gid, '-', 3)::int * interval '1 s'))
FROM pg_prepared_xacts WHERE gid LIKE 'lab-%' HAVING NOT pg_is_in_recovery()
"""
_MOST_PREPARED = 16


class Writer:
    """A write that is under way at the end is reported as unknown."""

    def __init__(self, client: str, first_id: int, watched: bool = False) -> None:
        self._client = client
        self._watched = watched
        self._ids = itertools.count(first_id)
        self._in_flight: dict[int, tuple[float, str | None]] = {}
        self._lock = threading.Lock()
        self._reported_at = now()

    def write_to(self, node: str | None, link: Link, period_s: float) -> None:
        """Each node has a thread, so that one that hangs keeps no write from the others."""
        for _ in ticks(period_s):
            if not link.open():
                continue
            write_id, sent = self._begin(node), now()
            xid, unguarded, position = self._write(link, write_id)
            with self._lock:
                if xid is None:
                    self._report(write_id, "unknown", **({"warned": True} if link.warned else {}))
                elif xid:
                    self._report(write_id, "warning" if link.warned else "acknowledged", xid=xid)
                elif now() > self._reported_at + 2 * period_s:
                    self._report(write_id, "failed")  # a standby's refusal matters in an outage
                self._in_flight.pop(write_id, None)
            if unguarded and not link.warned:
                _count_copies(link, sent, unguarded, position, node=node, id=write_id)

    def prepare_on(self, node: str, link: Link, period_s: float) -> None:
        """Writes in two phases. Whichever node leads commits them in time, some after a failover.

        None is ever rolled back, so a write counts as acknowledged once it is prepared.
        """
        for _ in ticks(period_s):
            if not (link.open() and (state := link.ask(_PREPARED))):
                continue
            count, due = state
            committed = all(link.tell(f"COMMIT PREPARED '{gid}'") for gid in due or [])
            if not committed or count >= _MOST_PREPARED:
                continue
            write_id, open_s = self._begin(node), random.choice((1, 1, 1, 1, 10, 30))
            prepared = link.tell(
                f"BEGIN; INSERT INTO lab_writes VALUES ({write_id});"
                f" PREPARE TRANSACTION 'lab-{write_id}-{open_s}'"
            )
            with self._lock:
                done = "warning" if link.warned else "acknowledged"
                self._report(write_id, done if prepared else "unknown")

    def _begin(self, node: str | None) -> int:
        with self._lock:
            write_id = next(self._ids)
            self._in_flight[write_id] = now(), node
        return write_id

    def _write(self, link: Link, write_id: int) -> Any:
        if self._watched:
            return link.ask(b"SELECT lab_watched_write($1)", write_id) or (None, None, None)
        return link.ask(b"SELECT to_json(lab_write($1))", write_id), None, None

    def _report(self, write_id: int, outcome: str, **more: int) -> None:
        sent, node = self._in_flight.pop(write_id)
        end = self._reported_at = now()
        fields = {"client": self._client, "id": write_id, "node": node, "outcome": outcome}
        emit("write", sent, end=end, **fields, **more)

    def end(self) -> None:
        self._lock.acquire()  # for good: nothing more may be sent
        for write_id in list(self._in_flight):
            self._report(write_id, "unknown")


def _count_copies(link: Link, sent: float, before: str, position: str, **write: object) -> None:
    """Reports a commit that had nobody to wait for, both before it and after it."""
    after, standbys = link.ask(_AFTER_COMMIT, position) or (before, None)
    no_visit = standbys is not None and now() - sent < _NO_VISIT_S
    if after == before and (before == "no names" or no_visit):
        emit("unawaited", sent, **write, reason=before, standbys=standbys)
