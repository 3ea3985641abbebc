"""The cluster as the observer sees it at one moment."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lab.stand import DELAY_S

_SILENT_AFTER_S = 1.5
_TRUE = ("true", "on", "yes", "1")


@dataclass(frozen=True)
class Settings:
    """What `/config` asks for, with Patroni's defaults."""

    ttl: float
    loop_wait: float
    retry_timeout: float
    synchronous_mode: str  # "off", "on" or "quorum"
    synchronous_node_count: int
    failsafe_mode: bool
    peer_lease: float

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Settings":
        mode = str(config.get("synchronous_mode")).lower()
        mode = mode if mode == "quorum" else "on" if mode in _TRUE else "off"
        return cls(
            ttl=max(20, float(config.get("ttl", 30))),
            loop_wait=float(config.get("loop_wait", 10)),
            retry_timeout=float(config.get("retry_timeout", 10)),
            synchronous_mode=mode,
            synchronous_node_count=int(config.get("synchronous_node_count", 1)),
            failsafe_mode=str(config.get("failsafe_mode")).lower() in _TRUE,
            peer_lease=0 if mode == "off" else float(config.get("peer_lease") or 0),
        )

    @property
    def synchronous(self) -> bool:
        return self.synchronous_mode != "off"


@dataclass(frozen=True)
class Present:
    t: float
    keys: Mapping[str, str]
    roles: Mapping[str, Mapping[str, Any]]
    lease_left: float | None
    etcd_answers: bool

    @property
    def leader(self) -> str | None:
        return self.keys.get("leader")

    @property
    def settings(self) -> Settings:
        return Settings.of(self.json("config"))

    @property
    def voters(self) -> list[str]:
        return [name for name in (self.json("sync").get("sync_standby") or "").split(",") if name]

    def json(self, key: str) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(value := json.loads(self.keys.get(key, "{}")), dict):
                return value
        return {}

    def role(self, node: str) -> str:
        seen = self.roles.get(node)
        return seen["role"] if seen and seen["t"] > self.t - _SILENT_AFTER_S else "down"

    def trouble(self, nodes: list[str], delayed: str = "") -> str | None:
        """What keeps the cluster from being whole and ready to fail over.

        `delayed` is the one of the nodes that is kept behind.
        """
        leader = self.leader
        if not self.etcd_answers or "config" not in self.keys:
            return "etcd holds no cluster"
        if leader is None or self.role(leader) != "primary":
            return "there is no primary"
        for node in nodes:
            member, timeline = self.json(f"members/{node}"), self.roles[leader]["timeline"]
            if node == delayed:
                if not self._follows_late(node):
                    return f"{node} neither streams nor replays"
            elif node != leader and self.role(node) != "streaming":
                return f"{node} is not streaming"
            elif self.roles[node]["timeline"] != timeline or member.get("timeline") != timeline:
                return f"{node} is not on timeline {timeline}"
            if member.get("state") != "running" or "checkpoint_after_promote" in member:
                return f"{node}'s member key does not say that it is running"
        if self.settings.failsafe_mode and self.json("failsafe").keys() != set(nodes):
            return "/failsafe does not list every node"
        return self._trouble_with_voters([node for node in nodes if node != leader])

    def _follows_late(self, node: str) -> bool:
        """A delayed standby streams only once it has replayed the WAL that it already has."""
        role = self.role(node)
        replays = role == "standby" and self.roles[node]["moved"] > self.t - 2 * DELAY_S
        return replays or role == "streaming"

    def _trouble_with_voters(self, standbys: list[str]) -> str | None:
        settings, sync = self.settings, self.json("sync")
        if not settings.synchronous:
            return "/sync still lists voters" if self.voters else None
        members = {node: self.json(f"members/{node}") for node in [*standbys, self.leader]}
        tagged = {node: member.get("tags", {}) for node, member in members.items()}
        unsure = ("nosync", "nofailover", "replicatefrom", "sync_priority", "failover_priority")
        wanted = sum(not any(tag in tagged[node] for tag in unsure) for node in standbys)
        if settings.synchronous_mode == "on":
            wanted = min(wanted, settings.synchronous_node_count)
        if sync.get("leader") != self.leader or len(self.voters) < wanted:
            return f"/sync does not list {wanted} voters"
        all_ha = all("agent" in member for member in members.values())
        if all_ha and self.voters and bool(settings.peer_lease) != bool(sync.get("peer_lease")):
            return "/sync does not declare the peer lease that /config asks for"
        return None
