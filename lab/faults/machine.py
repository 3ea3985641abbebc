"""Faults of a whole container."""

from dataclasses import dataclass

from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.faults.network import Partition
from lab.host import Host


@dataclass
class Kill(Fault):
    """kill -9 of the container. The kernel resets its connections, so its peers know at once."""

    NAME = "kill"

    def inject(self, cluster: Cluster, host: Host) -> None:
        host.container.kill()

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return host.status == "exited"

    def heal(self, cluster: Cluster, host: Host) -> None:
        host.container.start()


@dataclass
class PowerOff(Kill):
    """The host vanishes without a word: its link is cut first, then it is killed."""

    NAME = "power-off"

    def inject(self, cluster: Cluster, host: Host) -> None:
        Partition(host.name).inject(cluster, host)  # the rules die with the container
        super().inject(cluster, host)


@dataclass
class Freeze(Fault):
    """Every process of the container stands still, as in a stalled virtual machine."""

    NAME = "freeze"
    FREEZES = True

    def inject(self, cluster: Cluster, host: Host) -> None:
        host.container.pause()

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
