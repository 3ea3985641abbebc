"""Faults of a whole container."""

from dataclasses import dataclass

from lab import disks
from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.faults.network import Partition
from lab.host import Host
from lab.present import Present
from lab.provision import in_parallel

_SMALLEST_SEGMENT_BYTES = 1 << 20


def _surely_flushed(present: Present, node: str) -> int | None:
    """A standby replays only WAL that it has flushed, and a primary sends no other."""
    seen, role = present.roles, present.role(node)
    streaming = [name for name in seen if present.role(name) == "streaming"]
    followers = [name for name in streaming if seen[name]["timeline"] == seen[node]["timeline"]]
    witnesses = followers if role == "primary" else [node] if role == "streaming" else []
    position: int = max((seen[name]["lsn"] or 0 for name in witnesses), default=0)
    # What lies before the start of a segment may be padding.
    return position if position % _SMALLEST_SEGMENT_BYTES else None


def _on_an_image(cluster: Cluster, host: Host) -> bool:
    return cluster.stand.power_cuts and host.name in cluster.nodes


@dataclass
class Kill(Fault):
    """kill -9 of the container. The kernel resets its connections, so its peers know at once."""

    NAME = "kill"

    def inject(self, cluster: Cluster, host: Host) -> None:
        host.container.kill()

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return host.status == "exited"

    def heal(self, cluster: Cluster, host: Host) -> None:
        if _on_an_image(cluster, host):
            disks.check_attached(cluster.docker, cluster.name, host.name, cluster["client"])
        host.container.start()


@dataclass
class PowerOff(Kill):
    """The host vanishes without a word: its link is cut first, then it is killed.

    With --power-cuts, a database node also loses whatever it had not synced to its disk.
    """

    NAME = "power-off"
    drops_unsynced = False

    def apply(self, cluster: Cluster) -> None:
        hosts = [cluster[name] for name in self.hosts]
        nodes = [host for host in hosts if _on_an_image(cluster, host)]
        if not nodes:
            super().apply(cluster)
            return
        flushed = [
            (node, at) for node in nodes if (at := _surely_flushed(cluster.present, node.name))
        ]
        in_parallel(lambda host: Partition(host.name).inject(cluster, host), hosts)
        try:
            # Paused, so that none sees an I/O error.
            in_parallel(Host.pause, hosts)
            disks.cut(cluster.docker, cluster.name, nodes)
        finally:
            in_parallel(lambda host: host.container.kill(), hosts)
        self.prove(cluster)
        for node in nodes:
            disks.wait_unmounted(cluster.docker, cluster.name, node.name, cluster["client"])
        self.drops_unsynced = True

        def check(claim: tuple[Host, int]) -> dict[str, object]:
            kept = disks.holds_wal(cluster.docker, cluster.name, *claim)
            return {"node": claim[0].name, "position": claim[1], "kept": kept}

        self.flushed = in_parallel(check, flushed)

    def inject(self, cluster: Cluster, host: Host) -> None:
        Partition(host.name).inject(cluster, host)  # the rules die with the container
        super().inject(cluster, host)


@dataclass
class Freeze(Fault):
    """Every process of the container stands still, as in a stalled virtual machine."""

    NAME = "freeze"
    FREEZES = True

    def inject(self, cluster: Cluster, host: Host) -> None:
        host.pause()

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return host.status == "paused"

    def heal(self, cluster: Cluster, host: Host) -> None:
        host.container.unpause()


@dataclass
class ClockStep(Fault):
    """Steps the wall clock of the node's agent and PostgreSQL by `seconds`, with libfaketime."""

    NAME = "clock-step"

    seconds: int = 300

    def inject(self, cluster: Cluster, host: Host) -> None:
        if not cluster.stand.fake_clock or host.name not in cluster.nodes:
            raise LabError("Only a database node's faked clock may be stepped: use --fake-clock.")
        host.put({"clock": f"{self.seconds:+}\n"})

    def holds(self, cluster: Cluster, host: Host) -> bool:
        faked = float(host.sql("SELECT extract(epoch FROM clock_timestamp())"))
        return abs(faked - float(host.run("date", "+%s.%N")) - self.seconds) < 5

    def heal(self, cluster: Cluster, host: Host) -> None:
        host.put({"clock": "+0\n"})
