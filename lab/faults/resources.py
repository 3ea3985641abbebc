"""Faults that use up a host's processor or disk."""

from dataclasses import dataclass

from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.host import Host

_LIMIT_S = 1800
_MOST_PROCESSES = 64
_FILLER = "/var/lib/postgresql/filler"


@dataclass
class Busy(Fault):
    """Runs `processes` busy loops beside the agent, shared out among the hosts."""

    NAME = "busy"

    processes: int = 16

    def _share(self, host: Host) -> int:
        return len(range(self.hosts.index(host.name), self.processes, len(self.hosts)))

    def inject(self, cluster: Cluster, host: Host) -> None:
        if not len(self.hosts) <= self.processes <= _MOST_PROCESSES:
            raise LabError(f"Ask for one busy process a host, up to {_MOST_PROCESSES} in all.")
        burn = f"timeout {_LIMIT_S} sha256sum /dev/zero >/dev/null 2>&1 &"
        host.shell(f"for _ in $(seq {self._share(host)}); do {burn} done")

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return int(host.shell("pgrep -cx sha256sum || :")) >= self._share(host)

    def heal(self, cluster: Cluster, host: Host) -> None:
        host.succeeds("pkill -x sha256sum")


@dataclass
class FullDisk(Fault):
    """Fills the node's volume, which must be a small one, and takes whatever is freed."""

    NAME = "full-disk"

    def inject(self, cluster: Cluster, host: Host) -> None:
        if not cluster.stand.small_disk or host.name not in cluster.nodes:
            raise LabError("Only a database node's small volume may be filled: use --small-disk.")
        fill = f"head -c 1G /dev/zero >>{_FILLER}"
        host.succeeds(fill)
        host.shell(f"timeout {_LIMIT_S} sh -c 'while sleep 0.1; do {fill}; done' >/dev/null 2>&1 &")

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return not host.succeeds(f"head -c 1M /dev/zero >>{_FILLER}")

    def heal(self, cluster: Cluster, host: Host) -> None:
        # `timeout` passes the signal on to all that it started.
        host.succeeds(f"pkill -f '^timeout.*{_FILLER}' && pidwait -f '^timeout.*{_FILLER}'")
        host.run("rm", "-f", _FILLER)
