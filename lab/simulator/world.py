"""A cluster with its clients. Everything that happens in it follows from the seed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, pairwise
from random import Random
from typing import Any

from ha.core.actions import Action
from ha.core.cluster import CONFIG, FAILOVER, LEADER, Cluster, Request
from ha.core.events import Node, Signal
from ha.core.promises import address_of
from ha.core.settings import Settings, SyncMode, Tags
from lab.simulator.etcd import Etcd
from lab.simulator.host import Host
from lab.simulator.judge import Judge
from lab.simulator.loop import Loop, Violation
from lab.simulator.network import ETCD, LOST, Network

DEFAULTS = Settings(peer_lease=2, sync_mode=SyncMode.QUORUM, failsafe_mode=True)
NAMES = "abcdefg"
COMMIT_EVERY = 0.1
RECOVERY_LIMIT = 120


@dataclass
class Hold:
    """Keeps back the requests that match, until they are released or forgotten."""

    matches: Callable[[str, Action], object]
    held: list[Callable[[], None]] = field(default_factory=list)
    active: bool = True

    def release(self) -> None:
        self.active = False
        while self.held:
            self.held.pop(0)()


class World:
    def __init__(self, nodes: int = 3, settings: Settings = DEFAULTS, seed: int = 0) -> None:
        self.random, self.loop, self.settings = Random(seed), Loop(), settings
        self.new_id = count(1).__next__
        self.fence_works = True
        self.healed = False
        self.reaction_time = 0.002  # events this close together share one decision
        self.network = Network(self.random)
        self.etcd = Etcd(self.loop, self._keys_changed)
        self.judge = Judge(self)
        self.transcript: list[tuple[float, str, Action | str]] = []
        self.on_decision: Callable[[Host, Action], None] | None = None
        self._holds: list[Hold] = []
        self._shapes: list[object] = []
        self.hosts = {name: Host(self, self._node(name)) for name in NAMES[:nodes]}
        self.by_address = {address_of(h.node.conn_url): h for h in self.hosts.values()}
        for index, host in enumerate(self.hosts.values()):
            self.loop.after(0.02 * index, host.start_agent)
        self._tick()

    def _node(self, name: str) -> Node:
        api_url, conn_url = f"http://{name}.invalid:8008", f"postgres://{name}.invalid:5432"
        return Node(name, api_url, conn_url, self.settings, config={"settings": self.settings})

    # Clients and replication

    def _tick(self) -> None:
        self.judge.count_writers()
        self.commit()
        shape = self._shape()
        if not self._shapes or self._shapes[-1] != shape:
            self._shapes.append(shape)
        self.loop.after(COMMIT_EVERY * (0.5 + self.random.random()), self._tick)

    def commit(self) -> None:
        """Clients write to every server that lets them."""
        writers = [host.postgres for host in self.hosts.values() if host.postgres.writable]
        for server in writers:
            if not server.gated:
                server.wal = server.wal.appended()
        self.replicate()
        for server in writers:
            server.acknowledge()

    def replicate(self) -> None:
        for host in self.hosts.values():
            host.postgres.receive()
            if host.postgres.senders:
                host.postgres.drop_closed_senders()

    def _keys_changed(self, before: Cluster) -> None:
        view = self.etcd.view
        if view.config:
            self.settings = view.config["settings"]
        self.judge.saw_keys(before, view)
        for name, host in self.hosts.items():
            latency = self.network.latency(ETCD, name)
            if host.agent and latency != LOST and name not in self.network.deaf_watches:
                self.loop.after(latency, host.agent.signal, Signal.CHANGED)

    # What an operator or a fault can do

    def configure(self, **changes: Any) -> None:
        self.settings = replace(self.settings, **changes)
        self.etcd.write({}, {CONFIG: {"settings": self.settings}})

    def switch_over(self, candidate: str | None = None) -> None:
        if self.etcd.view.leader:
            self.etcd.write({}, {FAILOVER: Request(self.etcd.view.leader, candidate)})

    def isolate(self, name: str) -> None:
        self.network.cut(name, ETCD, *self.hosts)

    def drop_leader_key(self) -> None:
        view = self.etcd.view
        if view.leader:
            if not (self.settings.synchronous and view.sync and view.sync.peer_lease):
                self._excuse_leader()
            self.etcd.revoke(view.leases[LEADER])

    def lose_etcd_data(self) -> None:
        self._excuse_leader()
        self.etcd.lose_data()

    def _excuse_leader(self) -> None:
        view = self.etcd.view
        if view.leader:
            self.hosts[view.leader].key_dropped_until = self.etcd.expiry[view.leases[LEADER]]

    def hold(self, matches: Callable[[str, Action], object]) -> Hold:
        self._holds.append(Hold(matches))
        return self._holds[-1]

    def holds_back(
        self, host: Host, action: Action, deliver: Callable[..., None], *args: Any
    ) -> bool:
        for hold in self._holds:
            if hold.active and hold.matches(host.name, action):
                hold.held.append(partial(deliver, *args))
                return True
        return False

    def heal(self) -> None:
        self.say("the faults stop")
        self.on_decision, self.healed = None, True
        self.network.heal()
        self.etcd.resume()
        while self._holds:
            self._holds.pop().release()
        for host in self.hosts.values():
            server = host.postgres
            server.hung, server.replay_delay, server.checkpointer_delay = False, 0, 0
            if host.guard.fired and server.pid == host.guard.pid:
                server.kill()
            host.flaky = server.disk_full = False
            host.retag(Tags())
            host.revive()
        if self.settings.pause:
            self.configure(pause=False)

    def settle(self) -> None:
        """Runs until the cluster is in full health."""
        limit = self.loop.now + RECOVERY_LIMIT
        self.loop.run(0.25)
        while trouble := self.judge.unhealthy():
            if self.loop.now > limit:
                raise Violation("recovery", trouble)
            self.loop.run(0.25)
        self.judge.require_all_commits(self.hosts[self.etcd.view.leader or ""].postgres)

    # What happened

    def say(self, text: str) -> None:
        self.transcript.append((self.loop.now, "*", text))

    def record(self, host: Host, action: Action) -> None:
        if action.reason:
            self.transcript.append((self.loop.now, host.name, action))
            if self.on_decision:
                self.on_decision(host, action)

    def story(self) -> list[str]:
        """Each fault and each decision, leaving out a node's immediate repeats."""
        lines: list[str] = []
        last: dict[str, str] = {}
        for at, name, what in self.transcript:
            text = what if isinstance(what, str) else what.reason
            if name == "*" or last.get(name) != text:
                lines.append(f"{at:8.3f} {name} {text}")
            last[name] = text
        return lines

    def _shape(self) -> object:
        """The cluster's state, without names, positions and times."""
        view, nodes = self.etcd.view, []
        for name, host in self.hosts.items():
            server, state = host.postgres, host.agent.state if host.agent else None
            mind = (not state.tenure, not state.election, not state.sealed) if state else ()
            voter = view.sync is not None and name in view.sync.voters
            body = server.ready, server.in_recovery, server.source is None
            nodes.append((name == view.leader, voter, body, mind))
        sync = view.sync and (view.sync.quorum, view.sync.peer_lease > 0)
        return sync, *sorted(nodes)

    def coverage(self) -> tuple[set[object], set[object]]:
        """The distinct states and transitions seen."""
        return set(self._shapes), set(pairwise(self._shapes))
