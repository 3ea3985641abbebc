"""What a lab cluster is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from lab.errors import LabError

AGENTS = ("ha", "patroni", "mixed")
PATRONI = "4.1.6"
DELAY_S = 10  # of a production stand's delayed standby

_PATRONI_DEFAULTS = {
    "ttl": 30,
    "loop_wait": 10,
    "retry_timeout": 10,
    "maximum_lag_on_failover": 1048576,
    "synchronous_mode": False,
    "failsafe_mode": False,
}
SHORTEST_TIMINGS = {"ttl": 20, "loop_wait": 1, "retry_timeout": 3}
_TUNED = {"synchronous_mode": "quorum", "failsafe_mode": True, "primary_start_timeout": 0}

# Each is laid over the agent's own defaults for a new cluster.
PROFILES: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {"peer_lease": 0.75},
    "article": _PATRONI_DEFAULTS,
    "short": _PATRONI_DEFAULTS | SHORTEST_TIMINGS,
    "tuned": SHORTEST_TIMINGS | _TUNED | {"peer_lease": 0},
    "field": SHORTEST_TIMINGS | _TUNED | {"peer_lease": 2},
}


@dataclass(frozen=True)
class Stand:
    agent: str = "ha"
    profile: str = "default"
    nodes: int = 3
    postgres: int = 17
    patroni: str = PATRONI
    ha_nodes: int = 1  # how many run `ha` when the agent is "mixed"
    leader: str = ""  # the node that leads when a run begins; any, if empty
    etcd_apart: bool = True  # False: on the first three database hosts
    tls: bool = False  # with client certificates and passwords, for etcd, REST and PostgreSQL
    small_disk: bool = False  # a volume in memory, which a fault may fill
    fake_clock: bool = False  # the nodes run under libfaketime, so a fault may step their clocks
    proxy: bool = False  # HAProxy even if no port is asked for
    scale: int = 5  # of pgbench
    dcs: Mapping[str, Any] = field(default_factory=dict)  # laid over the profile
    local: Mapping[str, Any] = field(default_factory=dict)  # laid over every node's file
    tags: Mapping[str, Any] = field(default_factory=dict)  # of the last ordinary node
    label: str = ""  # names it in reports
    production: bool = False  # with an archive, backups and one more node, a delayed standby
    power_cuts: bool = False  # on disk images, so that a power cut drops what was not synced
    ha_from: str = ""  # a commit or a wheel: another build of `ha`
    ha_from_nodes: int = 0  # how many nodes run that build, from the first; 0 means all

    def __post_init__(self) -> None:
        if self.agent not in AGENTS:
            raise LabError(f"No agent {self.agent!r}: choose one of {', '.join(AGENTS)}.")
        if self.profile not in PROFILES:
            raise LabError(f"No profile {self.profile!r}: choose one of {', '.join(PROFILES)}.")
        if not 2 <= self.nodes <= 7:
            raise LabError(f"A lab cluster has 2 to 7 nodes, not {self.nodes}.")
        if self.leader not in ("", *self.ordinary_nodes):
            known = ", ".join(self.ordinary_nodes)
            raise LabError(f"No node {self.leader!r} can lead: choose one of {known}.")
        if not self.etcd_apart and self.nodes < 3:
            raise LabError("etcd on the database hosts needs at least 3 nodes.")
        if self.ha_from and self.agent == "patroni":
            raise LabError("--ha-from names a build of ha, and this cluster runs only Patroni.")
        if self.ha_from_nodes and not self.ha_from:
            raise LabError("--ha-from-nodes needs --ha-from.")
        if not 0 <= self.ha_from_nodes <= len(self.node_names):
            raise LabError(f"--ha-from-nodes takes 0 to {len(self.node_names)} on this cluster.")

    @property
    def ordinary_nodes(self) -> list[str]:
        """Those that may lead."""
        return [f"pg{number}" for number in range(1, self.nodes + 1)]

    @property
    def delayed_node(self) -> str:
        return f"pg{self.nodes + 1}" if self.production else ""

    @property
    def node_names(self) -> list[str]:
        return self.ordinary_nodes + ([self.delayed_node] if self.production else [])

    @property
    def etcd_names(self) -> list[str]:
        return ["etcd1", "etcd2", "etcd3"] if self.etcd_apart else self.node_names[:3]

    @property
    def title(self) -> str:
        """The profile, with whatever else sets this stand apart in a report."""
        build = f"ha from {self.build}" + f" on {self.ha_from_nodes}" * bool(self.ha_from_nodes)
        if self.label:
            return f"{self.label}, {build}" if self.ha_from else self.label
        marks = {
            f"{self.nodes} nodes": self.nodes != Stand.nodes,
            f"PostgreSQL {self.postgres}": self.postgres != Stand.postgres,
            f"ha on {self.ha_nodes}": self.agent == "mixed",
            f"{self.leader} leads": bool(self.leader),
            "etcd on the nodes": not self.etcd_apart,
            "TLS": self.tls,
            "production": self.production,
            "real power cuts": self.power_cuts,
            build: bool(self.ha_from),
        }
        return ", ".join([self.profile, *(text for text in marks if marks[text])])

    @property
    def build(self) -> str:
        """`ha_from` without the folder of a wheel."""
        return PurePath(self.ha_from).name if self.ha_from.endswith(".whl") else self.ha_from

    def agent_of(self, node: str) -> str:
        """One of "ha", "patroni" and "ha-other", which is the build that `ha_from` names."""
        index = self.node_names.index(node)
        if self.agent == "patroni" or (self.agent == "mixed" and index >= self.ha_nodes):
            return "patroni"
        other = self.ha_from and index < (self.ha_from_nodes or len(self.node_names))
        return "ha-other" if other else "ha"
