"""Faults that use up a host's processor or disk."""

from dataclasses import dataclass

from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.host import Host

_LIMIT_S = 1800
_MOST_PROCESSES = 64
_FILLER = "/var/lib/postgresql/filler"
_CPU_PERIOD_US = 100_000
_THROTTLED = "cat /sys/fs/cgroup/cpu.stat /sys/fs/cgroup/cpu/cpu.stat 2>&1 | grep nr_throttled"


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
class CpuLimit(Fault):
    """The whole host gets only `cores`, a fraction of one."""

    NAME = "cpu-limit"

    cores: float = 0.25

    def aim(self, cluster: Cluster) -> None:
        super().aim(cluster)
        if not 0.05 <= self.cores <= 0.9:
            raise LabError("A CPU limit is 0.05 to 0.9 cores.")

    def inject(self, cluster: Cluster, host: Host) -> None:
        quota = round(self.cores * _CPU_PERIOD_US)
        host.container.update(cpu_period=_CPU_PERIOD_US, cpu_quota=quota)

    def holds(self, cluster: Cluster, host: Host) -> bool:
        counts = host.shell(f"{_THROTTLED}; timeout 0.3 yes >/dev/null || :; {_THROTTLED}")
        before, after = counts.splitlines()
        return before != after

    def heal(self, cluster: Cluster, host: Host) -> None:
        host.container.update(cpu_quota=-1)


@dataclass
class FullDisk(Fault):
    """Fills the node's small volume or disk image, and takes whatever is freed."""

    NAME = "full-disk"

    def inject(self, cluster: Cluster, host: Host) -> None:
        stand = cluster.stand
        if not (stand.small_disk or stand.power_cuts) or host.name not in cluster.nodes:
            raise LabError("Only a database node's small volume may be filled: use --small-disk.")
        fill = f"head -c 1G /dev/zero >>{_FILLER}"
        if stand.power_cuts:  # ext4 keeps what it could allocate, and the image stays sparse
            fill = f"fallocate -l 4G {_FILLER}.ahead; {fill}"
        host.succeeds(f"set +e; {fill}")
        host.shell(f"timeout {_LIMIT_S} sh -c 'while sleep 0.1; do {fill}; done' >/dev/null 2>&1 &")

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return not host.succeeds(f"head -c 1M /dev/zero >>{_FILLER}")

    def heal(self, cluster: Cluster, host: Host) -> None:
        # `timeout` passes the signal on to all that it started.
        host.succeeds(f"pkill -f '^timeout.*{_FILLER}' && pidwait -f '^timeout.*{_FILLER}'")
        host.run("rm", "-f", _FILLER, f"{_FILLER}.ahead")
