"""The promises, checked against what the servers did. No agent's opinion counts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ha.core.cluster import LEADER, SYNC, Cluster
from ha.core.settings import SyncMode
from lab.simulator.loop import Violation
from lab.simulator.postgres import Postgres
from lab.simulator.wal import Wal

if TYPE_CHECKING:
    from lab.simulator.world import World


class Judge:
    def __init__(self, world: World) -> None:
        self._world = world
        self.durable = world.settings.synchronous
        self.takeovers = 0
        self.last_commit: tuple[Postgres | None, float] = None, 0
        self._terms = 0
        self._promised: dict[int, Wal] = {}  # each term's last acknowledged commit
        self._reigns: list[tuple[int, str, Wal]] = []  # term, primary, and its WAL at the start

    def saw_keys(self, before: Cluster, view: Cluster) -> None:
        if view.leader and view.revision_of(LEADER) != before.revision_of(LEADER):
            self._terms += 1
            self._world.hosts[view.leader].term = self._terms
        if not self._world.settings.synchronous:
            self.durable = False
            self._promised.clear()
        elif view.sync and view.revision_of(SYNC) != before.revision_of(SYNC):
            server = self._world.hosts[view.sync.leader].postgres
            self.durable = self.durable or server.writable

    def saw_primary(self, server: Postgres) -> None:
        name = server.host.name
        self.takeovers += bool(self._reigns) and self._reigns[-1][1] != name
        self._reigns.append((server.term, name, server.wal))
        for term, commit in self._promised.items():
            if term <= server.term:
                self._require(name, server.wal, commit)
        self.count_writers()

    def saw_commit(self, server: Postgres, commit: Wal) -> None:
        self.last_commit = server, self._world.loop.now
        if self.durable and not (server.term < self._terms and server.names is None):
            self._promised[server.term] = commit
            for term, name, wal in self._reigns:
                if term > server.term:
                    self._require(name, wal, commit)

    def require_all_commits(self, server: Postgres) -> None:
        for commit in self._promised.values():
            self._require(server.host.name, server.wal, commit)

    def _require(self, name: str, wal: Wal, commit: Wal) -> None:
        if not wal.holds(commit):
            where = f"{commit.end} on timeline {commit.timeline}"
            raise Violation("durability", f"{name} leads without the commit at {where}")

    def count_writers(self) -> None:
        world = self._world
        writers = [host for host in world.hosts.values() if host.postgres.writable]
        if len(writers) > 1 and world.fence_works:
            now = world.loop.now
            bound = [h.name for h in writers if not h.paused_fence and now > h.key_dropped_until]
            if len(bound) > 1:
                raise Violation("one writer", f"{' and '.join(bound)} both accept writes")

    def unhealthy(self) -> str | None:
        """What keeps the cluster from full health, if anything."""
        world = self._world
        view, settings = world.etcd.view, world.settings
        server, at = self.last_commit
        if server is None or not server.writable or at < world.loop.now - 0.2:
            return "no primary acknowledges commits"
        if view.leader != server.host.name or server.host.guard.deadline is None:
            return "the primary lacks the key or a guard"
        for name, host in world.hosts.items():
            if name not in view.members or not host.postgres.memory.vouched:
                return f"{name} is not a full member"
            if host is not server.host and host.postgres.source != (server, server.pid):
                return f"{name} does not stream from the primary"
        if settings.failsafe_mode and (view.failsafe or {}).keys() != world.hosts.keys():
            return "/failsafe is out of date"
        if not settings.synchronous:
            return "/sync is still there" if view.sync else None
        standbys = len(world.hosts) - 1
        copies = min(standbys, settings.sync_node_count)
        voters = standbys if settings.sync_mode is SyncMode.QUORUM else copies
        sync = view.sync
        if not sync or (len(sync.voters), sync.copies) != (voters, copies):
            return f"the voters are not back: {sync}"
        if (server.names_obeyed.names, server.names_obeyed.count) != (sync.voters, copies):
            return "commits do not wait for the voters"
        if bool(sync.peer_lease) != bool(settings.peer_lease and voters):
            return "the peer lease is not as configured"
        return None
