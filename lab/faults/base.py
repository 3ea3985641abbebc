"""What every fault can do: take hold on a host, prove that it did, and heal."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

from lab.cluster import Cluster
from lab.host import Host, wait_until
from lab.provision import in_parallel

_PROOF_TIMEOUT_S = 15


@dataclass
class Fault(ABC):
    """`target` is a host, a role (`leader`, `standby`, `etcd-leader`), a group (`nodes`, `etcd`),
    or several with commas.
    """

    NAME: ClassVar[str]
    FREEZES: ClassVar[bool] = False
    REPLACES_DATA: ClassVar[bool] = False  # it destroys a node's data on purpose
    PATIENCE: ClassVar[int] = 1  # how many times the usual wait its proof may take

    target: str = "leader"

    @abstractmethod
    def inject(self, cluster: Cluster, host: Host) -> None: ...

    @abstractmethod
    def holds(self, cluster: Cluster, host: Host) -> bool: ...

    def heal(self, cluster: Cluster, host: Host) -> None:  # noqa: B027 - some leave nothing to undo
        pass

    @property
    def hosts(self) -> list[str]:
        return self.target.split(",")

    @property
    def title(self) -> str:
        """The name with the options that differ from their defaults."""
        options = ((f.name, getattr(self, f.name), f.default) for f in fields(self)[1:])
        return " ".join([self.NAME, *(f"{n}={v}" for n, v, default in options if v != default)])

    def aim(self, cluster: Cluster) -> None:
        """Turns roles into names, so that the heal finds the same hosts."""
        groups = {"nodes": cluster.nodes, "etcd": cluster.stand.etcd_names}
        names = (name for word in self.hosts for name in groups.get(word) or [cluster.find(word)])
        self.target = ",".join(dict.fromkeys(names))

    def apply(self, cluster: Cluster) -> None:
        """Raises LabError unless the fault is seen to hold on every host."""
        in_parallel(lambda name: self.inject(cluster, cluster[name]), self.hosts)
        self.prove(cluster)

    def prove(self, cluster: Cluster) -> None:
        in_parallel(
            lambda name: wait_until(
                lambda: self.holds(cluster, cluster[name]),
                _PROOF_TIMEOUT_S * self.PATIENCE,
                f"The fault {self.title} did not take hold on {name}",
            ),
            self.hosts,
        )

    def undo(self, cluster: Cluster) -> None:
        in_parallel(lambda name: self.heal(cluster, cluster[name]), self.hosts)
