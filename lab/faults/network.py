"""Faults of the network, made inside the target's own container."""

import re
import zlib
from dataclasses import dataclass

from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.host import CommandFailed, Host, wait_until

_DELAY_PORT_OFFSET = 20000
_LATENCY_PORT_OFFSET = 10000
_REST_PORT = 8008
_LONGEST_LATENCY_S = 5


@dataclass
class Disconnect(Fault):
    """`docker network disconnect`: the host loses its interface."""

    NAME = "disconnect"

    def inject(self, cluster: Cluster, host: Host) -> None:
        host.api.disconnect_container_from_network(host.container.id, cluster.name)

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return f"{host.address}/" not in host.run("ip", "-brief", "address")

    def heal(self, cluster: Cluster, host: Host) -> None:
        host.api.connect_container_to_network(host.container.id, cluster.name, host.address)


@dataclass
class Filter(Fault):
    """A fault that is one nftables table. Its counters are the proof."""

    @property
    def table(self) -> str:
        return f"ip lab_{zlib.crc32(self.title.encode())}"

    def load(self, host: Host, **chains: str) -> None:
        kinds = {"prerouting": "nat hook prerouting priority -150"}
        body = "".join(
            f"chain {hook} {{ type {kinds.get(hook, f'filter hook {hook} priority 0')};\n"
            f"{rules}\n}}\n"
            for hook, rules in chains.items()
        )
        host.run("nft", f"table {self.table} {{\n{body}}}")

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return bool(re.search("packets [1-9]", host.run("nft", f"list table {self.table}")))

    def heal(self, cluster: Cluster, host: Host) -> None:
        host.run("nft", f"table {self.table}; delete table {self.table}")


@dataclass
class Partition(Filter):
    """Cuts the host from `peers`: hosts or roles with commas, `nodes`, `etcd`, or `all`.

    `direction` is `both`, `in` or `out`. A `port` narrows the cut. With `refuse`, connections are
    reset instead of left to hang.
    """

    NAME = "partition"

    peers: str = "all"
    direction: str = "both"
    port: int = 0
    refuse: bool = False

    def aim(self, cluster: Cluster) -> None:
        super().aim(cluster)
        if self.direction not in ("both", "in", "out"):
            raise LabError(f"A partition's direction is both, in or out, not {self.direction!r}.")
        if self.peers not in ("all", "nodes", "etcd"):
            self.peers = ",".join(map(cluster.find, self.peers.split(",")))

    def _others(self, cluster: Cluster, host: Host) -> list[Host]:
        groups = {"all": cluster.hosts, "nodes": cluster.nodes, "etcd": cluster.stand.etcd_names}
        names = groups.get(self.peers) or self.peers.split(",")
        return [cluster[name] for name in names if name != host.name]

    def inject(self, cluster: Cluster, host: Host) -> None:
        others = ", ".join(other.address for other in self._others(cluster, host))
        ports = [f"tcp {end} {self.port}" for end in ("sport", "dport")] if self.port else [""]
        chains = {}
        for hook, end, skipped in (("input", "saddr", "out"), ("output", "daddr", "in")):
            if self.direction == skipped:
                continue
            verdict = "meta l4proto tcp reject with tcp reset" if self.refuse else "drop"
            rules = [f"ip {end} {{ {others} }} {port} counter {verdict}" for port in ports]
            chains[hook] = "\n".join((["tcp flags rst accept"] if self.refuse else []) + rules)
        self.load(host, **chains)

    def holds(self, cluster: Cluster, host: Host) -> bool:
        if super().holds(cluster, host):
            return True
        for other in self._others(cluster, host):  # an idle link needs a packet to prove it
            port = self.port or (5432 if other.name in cluster.nodes else 2379)
            host.succeeds(f"timeout 0.1 bash -c '</dev/tcp/{other.address}/{port}'")
        return False


@dataclass
class Loss(Filter):
    """Drops `percent` of the packets that reach the host."""

    NAME = "loss"

    percent: float = 5

    def inject(self, cluster: Cluster, host: Host) -> None:
        share = round(self.percent * 100)
        self.load(host, input=f'iifname != "lo" numgen random mod 10000 < {share} counter drop')


def _start_relay(host: Host, *arguments: object) -> None:
    said: list[str] = []
    host.spawn(["python", "-m", "lab.inside.delay", *map(str, arguments)], said.append)
    wait_until(lambda: "ready" in said, 15, f"The relay on {host.name} did not start")


def _answers_after(asker: Host, host: Host, port: int, seconds: float) -> bool:
    measure = ["python", "-m", "lab.inside.delay", "measure", host.name, str(port)]
    try:
        return float(asker.run(*measure)) >= seconds
    except CommandFailed:
        return False


@dataclass
class Delay(Filter):
    """Holds back the replies from `port` for `seconds`, plus up to `jitter`.

    A relay in user space does it, so connections that were open are reset once.
    """

    NAME = "delay"

    seconds: float = 0.1
    jitter: float = 0
    port: int = 8008

    def inject(self, cluster: Cluster, host: Host) -> None:
        relay = self.port + _DELAY_PORT_OFFSET
        _start_relay(host, "serve", relay, host.address, self.port, self.seconds, self.jitter)
        self.load(
            host,
            prerouting=f"tcp dport {self.port} counter redirect to {relay}",
            input=f'iifname != "lo" tcp dport {self.port} reject with tcp reset',
        )

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return _answers_after(cluster["client"], host, self.port, self.seconds)

    def heal(self, cluster: Cluster, host: Host) -> None:
        super().heal(cluster, host)
        host.succeeds(f"pkill -f '^python.*delay serve {self.port + _DELAY_PORT_OFFSET}'")


@dataclass
class Latency(Filter):
    """Adds `seconds`, plus up to `jitter`, to each round trip of other nodes to this node's
    PostgreSQL and REST ports. Clients and etcd feel none.

    A relay does it, so the nodes' open connections are reset as it begins and as it ends.
    """

    NAME = "latency"

    target: str = "nodes"
    seconds: float = 0.05
    jitter: float = 0

    def aim(self, cluster: Cluster) -> None:
        super().aim(cluster)
        if set(self.hosts) - set(cluster.nodes):
            raise LabError("Latency is between database nodes: for other hosts, use delay.")
        if not (self.seconds > 0 and 0 <= self.jitter <= _LONGEST_LATENCY_S - self.seconds):
            raise LabError(f"Latency with its jitter is up to {_LONGEST_LATENCY_S} seconds.")

    def inject(self, cluster: Cluster, host: Host) -> None:
        ports, offset = (5432, _REST_PORT), _LATENCY_PORT_OFFSET
        _start_relay(host, "link", host.address, self.seconds, self.jitter, offset, *ports)
        others = ", ".join(cluster[name].address for name in cluster.nodes if name != host.name)
        rules = {port: f"ip saddr {{ {others} }} tcp dport {port}" for port in ports}
        self.load(
            host,
            prerouting="\n".join(f"{rules[p]} counter redirect to {p + offset}" for p in ports),
            input="\n".join(f"{rule} reject with tcp reset" for rule in rules.values()),
        )

    def holds(self, cluster: Cluster, host: Host) -> bool:
        others = (cluster[name] for name in cluster.nodes if name != host.name)
        slow = any(_answers_after(other, host, _REST_PORT, self.seconds) for other in others)
        return slow and super().holds(cluster, host)

    def heal(self, cluster: Cluster, host: Host) -> None:
        if host.status != "exited":  # the rules and the relay die with the container
            super().heal(cluster, host)
            host.succeeds("pkill -f '^python.*delay link'")
