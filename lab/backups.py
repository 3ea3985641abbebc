"""Takes a production stand's backups, and proves them by a restore."""

import json
from collections.abc import Callable

from lab.cluster import Cluster
from lab.host import ADMITTED, CommandFailed, wait_until
from lab.workloads import ID_RANGES, Workloads

_PERIOD_S = 90
# Two full backups are kept, so the restore at the end covers this long at least, or the whole run.
_FULL_PERIOD_S = 1800
_RESTORE_TIMEOUT_S = 2000  # beyond the restore's own limits
_REPOSITORY_EXISTS = "ls /archive/archive/demo/*/*/*.lz4"
_SWITCH = """
SELECT json_build_array(pg_walfile_name(pg_switch_wal() - 1),
  (SELECT bytes_per_wal_segment FROM pg_control_init()),
  CASE timeline WHEN '00000001' THEN '' ELSE pg_read_file('pg_wal/' || timeline || '.history') END)
FROM left(pg_walfile_name(pg_current_wal_lsn()), 8) timeline
"""


class Backups:
    def __init__(self, cluster: Cluster, workloads: Workloads, note: Callable[..., None]) -> None:
        self._cluster = cluster
        self._workloads = workloads
        self._note = note
        self._tried_at = self._full_at = float("-inf")

    def take_first(self) -> None:
        leader = self._cluster[self._cluster.leader]
        leader.sql("SELECT pg_switch_wal()")  # the first segment to arrive creates the repository
        wait_until(lambda: leader.succeeds(_REPOSITORY_EXISTS), 60, "No WAL reached the archive")
        self._take()

    def _take(self) -> str:
        """Backs the leader up. Returns the kind of backup; raises CommandFailed."""
        cluster, now = self._cluster, self._cluster.watch.now()
        kind = "full" if now > self._full_at + _FULL_PERIOD_S else "diff"
        self._tried_at = now
        command = ["/opt/images/pgbackrest", f"--type={kind}", "backup"]
        cluster[cluster.leader].run(*command, user="postgres", env=ADMITTED)
        if kind == "full":
            self._full_at = now
        return kind

    def take_if_due(self) -> None:
        """A failure is recorded and the run goes on: the restore says what it cost."""
        if self._cluster.watch.now() < self._tried_at + _PERIOD_S:
            return
        node = self._cluster.leader
        try:
            self._note("backup", node=node, taken=True, detail=self._take())
        except CommandFailed as error:
            self._note("backup", node=node, taken=False, detail=str(error))

    def restore(self) -> None:
        """Records what the oldest backup and the archive hold. The clients must have stopped."""
        leader = self._cluster[self._cluster.leader]
        leader.sql("SELECT pg_create_restore_point('lab')")  # an empty segment would not switch
        last, segment_bytes, history = json.loads(leader.sql(_SWITCH))
        arguments = (last, str(segment_bytes), history, ID_RANGES)
        program = self._workloads.start("client", "restore", *arguments, user="postgres")
        wait_until(lambda: not program.running, _RESTORE_TIMEOUT_S, "The restore did not end")
