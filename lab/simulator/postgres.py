"""One PostgreSQL server and its data directory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ha.core.local import NO_WAIT, Data, Local, Memory, Role, Sender, StandbyNames, Upstream
from lab.simulator.wal import RECORD, Wal

if TYPE_CHECKING:
    from lab.simulator.host import Host


class Postgres:
    def __init__(self, host: Host) -> None:
        self.host, self.world = host, host.world
        self.replay_delay = 0.0
        self.checkpointer_delay = 0.0
        self.disk_full = False
        self.term = 0  # the acquisition under which it last became a primary
        self.erase()
        self._reset_process()

    def erase(self) -> None:
        self.data, self.system_id, self.memory = Data.EMPTY, "", Memory()
        self.wal = Wal()
        self.in_recovery = self.clean = self.gated = False
        self.upstream: Upstream | None = None
        self.names: StandbyNames | None = None

    def _reset_process(self) -> None:
        self.pid: int | None = None
        self.ready = self.closing = self.hung = self.has_received = False
        self.source: tuple[Postgres, int | None] | None = None
        self.senders: dict[str, int] = {}
        self.names_obeyed = NO_WAIT  # by the backends; SQL shows `names` before that
        self.replayed, self.replayed_at, self.acknowledged = 0, 0.0, 0

    @property
    def role(self) -> Role:
        if self.pid is None:
            return Role.STOPPED
        return Role.STANDBY if self.in_recovery else Role.PRIMARY

    @property
    def serving(self) -> bool:
        return self.ready and not self.hung and not self.host.frozen

    @property
    def writable(self) -> bool:
        return not self.in_recovery and self.serving and not self.closing

    @property
    def unstoppable(self) -> bool:
        return self.role is Role.PRIMARY and not (self.world.fence_works or self.world.healed)

    def start(self, pid: int, names: StandbyNames | None) -> None:
        self.pid, self.clean, self.names, self.names_obeyed = pid, False, names, names or NO_WAIT
        self.replayed = max(1, self.wal.end - 30 * RECORD)
        opens_in = self.world.random.uniform(0.03, 0.12)
        self.replayed_at = self.world.loop.now + opens_in + self.replay_delay
        self.world.loop.after(opens_in, self._open, pid)

    def _open(self, pid: int) -> None:
        if self.pid == pid:
            self.ready = True
            if not self.in_recovery:
                self.begin_reign()

    def begin_reign(self) -> None:
        self.term, self.acknowledged = self.host.term, self.wal.end
        self.world.judge.saw_primary(self)

    def kill(self) -> None:
        if self.pid is not None:
            self._reset_process()
            if self.host.agent:
                self.host.agent.notice_exit()

    def set_names(self, names: StandbyNames | None) -> None:
        self.names = names
        self.world.loop.after(0.005 + self.checkpointer_delay, self._obey_names, self.pid)

    def _obey_names(self, pid: int | None) -> None:
        if self.pid == pid:
            self.names_obeyed = self.names or NO_WAIT

    def attach(self, upstream: Upstream | None) -> None:
        self.upstream, self.source = upstream, None

    def position(self) -> int:
        if not self.in_recovery or self.world.loop.now >= self.replayed_at:
            self.replayed = self.wal.end
        return self.wal.end if self.has_received else self.replayed

    def receive(self) -> None:
        """Streams what it can. Across a cut link, neither end notices anything."""
        world = self.world
        if self.upstream is None or not self.serving:
            return
        source = world.by_address[self.upstream.address].postgres
        if source.hung or not world.network.carries_wal(source.host, self.host):
            return
        if not source.ready or not source.wal.holds(self.wal):
            self.source = None
            if source.ready and not source.in_recovery and not self.wal.holds(source.wal):
                # A standby past the fork still tells its own position, and that releases commits.
                source.acknowledge({self.host.name: self.wal.end})
        elif self.position() == self.wal.end:  # a restarted standby first replays what it has
            self.source, self.has_received = (source, source.pid), True
            if self.wal != source.wal:
                self.wal, self.replayed_at = source.wal, world.loop.now + self.replay_delay
            source.senders[self.host.name] = self.wal.end

    def drop_closed_senders(self) -> None:
        for name in list(self.senders):
            peer = self.world.hosts[name]
            closed = peer.postgres.source != (self, self.pid)
            if closed and self.world.network.carries_wal(self.host, peer):
                del self.senders[name]

    def acknowledge(self, passing: dict[str, int] | None = None) -> None:
        names, position = self.names_obeyed, self.wal.end
        if names.count:
            senders = self.senders | passing if passing else self.senders
            flushed = sorted(at for name, at in senders.items() if name in names.names)
            position = min(position, flushed[-names.count]) if len(flushed) >= names.count else 0
        if position > self.acknowledged:
            self.acknowledged = position
            self.world.judge.saw_commit(self, Wal(self.wal.branches, position))

    def look(self, at: float) -> Local:
        stopped_primary = self.pid is None and self.data is Data.READY and not self.in_recovery
        answering = self.ready and not self.hung and not self.closing
        standby = answering and self.in_recovery
        position = self.position() if answering or (stopped_primary and self.clean) else None
        return Local(
            at=at,
            data=self.data,
            system_id=self.system_id,
            memory=self.memory,
            role=self.role,
            pid=self.pid,
            was_primary=stopped_primary,
            ready=self.ready,
            answering=answering,
            closing=self.closing and self.pid is not None,
            disk_full=self.disk_full,
            gated=self.gated,
            timeline=self.wal.timeline,
            position=position,
            upstream=self.upstream,
            streaming=standby and self.source is not None,
            detached=standby and self.upstream is None,
            drained=standby and self.replayed == self.wal.end,
            received=self.wal.end if standby and self.has_received else None,
            replayed=self.replayed if standby else None,
            names_written=self.names,
            names_in_force=(answering and self.names) or NO_WAIT,
            senders={n: Sender(True, at) for n, at in self.senders.items()} if answering else {},
            history=self.wal.forks if answering and not standby else (),
        )
