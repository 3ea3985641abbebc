"""Faults that slow a node's disk, or take its data away."""

from dataclasses import dataclass

from lab import disks
from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.faults.machine import PowerOff
from lab.faults.process import Refused
from lab.files import DATA_DIR
from lab.host import CommandFailed, Host

_SHIM = "/opt/lab/lib/slow-disk.so"
_CONTROL = "/dev/shm/lab-slow-disk"  # as in images/slow-disk.c
_LONGEST_S = 5
# Prints how many nanoseconds a flush takes, if the agent or PostgreSQL has the shim too.
_TIME_A_FLUSH = f"""
grep -sqF {_SHIM} /proc/[0-9]*/maps
began=$(date +%s%N)
LD_PRELOAD={_SHIM} sync {_CONTROL}
echo $(($(date +%s%N) - began))
"""


def _only_nodes(fault: Fault, cluster: Cluster) -> None:
    if others := set(fault.hosts) - set(cluster.nodes):
        raise LabError(f"{fault.NAME} is a fault of database nodes, and {min(others)} is none.")


@dataclass
class SlowDisk(Fault):
    """Every fsync of the node's agent and PostgreSQL takes `seconds` longer."""

    NAME = "slow-disk"

    seconds: float = 0.05

    def aim(self, cluster: Cluster) -> None:
        super().aim(cluster)
        _only_nodes(self, cluster)
        if not 0.001 <= self.seconds <= _LONGEST_S:
            raise LabError(f"A slow disk takes 0.001 to {_LONGEST_S} seconds a flush.")

    def inject(self, cluster: Cluster, host: Host) -> None:
        host.shell(f"echo {round(self.seconds * 1e6)} >{_CONTROL}")

    def holds(self, cluster: Cluster, host: Host) -> bool:
        try:
            return int(host.run("sh", "-ec", _TIME_A_FLUSH, user="postgres")) >= self.seconds * 1e9
        except CommandFailed:
            return False

    def heal(self, cluster: Cluster, host: Host) -> None:
        if host.status != "exited":  # the file is in memory
            host.run("rm", "-f", _CONTROL)


@dataclass
class LostDisk(PowerOff):
    """The node loses power, and comes back with an empty disk."""

    NAME = "lost-disk"
    REPLACES_DATA = True

    target: str = "standby"

    def aim(self, cluster: Cluster) -> None:
        super().aim(cluster)
        _only_nodes(self, cluster)

    def apply(self, cluster: Cluster) -> None:
        Fault.apply(self, cluster)  # what is wiped needs no real power cut
        for name in self.hosts:
            if left := disks.wipe(cluster.docker, cluster.name, cluster[name]):
                raise LabError(f"{name}'s disk still holds {', '.join(left)}.")


@dataclass
class Reinit(Fault):
    """An operator has a standby cloned afresh."""

    NAME = "reinit"
    REPLACES_DATA = True

    target: str = "standby"

    def apply(self, cluster: Cluster) -> None:
        self._before = {name: cluster.data_identity(name) for name in self.hosts}
        super().apply(cluster)

    def inject(self, cluster: Cluster, host: Host) -> None:
        status, text = cluster.rest(host.name, "POST", "/reinitialize", {})
        if status != 200:
            raise Refused(f"{host.name} refused to be cloned with {status}: {text}")

    def holds(self, cluster: Cluster, host: Host) -> bool:
        try:
            return cluster.data_identity(host.name) != self._before[host.name]
        except CommandFailed:
            return host.succeeds(f"! test -e {DATA_DIR}/PG_VERSION")
