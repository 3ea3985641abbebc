"""Faults of etcd as a service. Single members are hosts like any other."""

import json
from contextlib import suppress
from dataclasses import dataclass

from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.faults.machine import Kill
from lab.files import PREFIX
from lab.host import CommandFailed, Host

_BALLAST = "/lab/ballast"
_BALLAST_PUTS = 1000


def _revision(cluster: Cluster) -> int:
    return int(json.loads(cluster.etcdctl("get", PREFIX))["header"]["revision"])


def _refuses(cluster: Cluster, complaint: str, *arguments: str) -> bool:
    try:
        cluster.etcdctl(*arguments)
    except CommandFailed as error:
        return complaint in str(error)
    return False


@dataclass
class QuorumLoss(Kill):
    """Kills two of the three etcd members."""

    NAME = "etcd-quorum-loss"

    target: str = "etcd1,etcd2"

    def aim(self, cluster: Cluster) -> None:
        if not cluster.stand.etcd_apart:
            raise LabError("With etcd on the database hosts, a quorum loss kills databases too.")
        super().aim(cluster)


@dataclass
class RevokeLease(Fault):
    """etcd drops a member's live lease, and with it its keys."""

    NAME = "etcd-revoke"

    def inject(self, cluster: Cluster, host: Host) -> None:
        found = json.loads(cluster.etcdctl("get", f"{PREFIX}members/{host.name}")).get("kvs")
        if not found:
            raise LabError(f"{host.name} has no lease to revoke.")
        self._lease = f"{found[0]['lease']:x}"
        cluster.etcdctl("lease", "revoke", self._lease)

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return bool(json.loads(cluster.etcdctl("lease", "timetolive", self._lease))["ttl"] < 0)


@dataclass
class Compact(Fault):
    """Compacts etcd's history up to now, which breaks any watch that resumes from before."""

    NAME = "etcd-compact"

    target: str = "etcd-leader"

    def inject(self, cluster: Cluster, host: Host) -> None:
        cluster.etcdctl("put", _BALLAST, "")
        self._revision = _revision(cluster)
        cluster.etcdctl("compact", str(self._revision))

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return _refuses(cluster, "compacted", "get", PREFIX, f"--rev={self._revision - 1}")


@dataclass
class FullQuota(Fault):
    """Fills etcd until it raises NOSPACE and refuses every write."""

    NAME = "etcd-full"

    target: str = "etcd-leader"

    def inject(self, cluster: Cluster, host: Host) -> None:
        fill = f"head -c 1400000 /dev/zero | etcdctl put {_BALLAST}"
        script = f"for _ in $(seq {_BALLAST_PUTS}); do {fill} || break; done"
        cluster["client"].run("sh", "-c", script, env=cluster.etcd_environment())

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return "alarms" in json.loads(cluster.etcdctl("alarm", "list"))

    def heal(self, cluster: Cluster, host: Host) -> None:
        cluster.etcdctl("del", _BALLAST)
        with suppress(CommandFailed):  # it may be compacted already
            cluster.etcdctl("compact", "--physical", str(_revision(cluster)))
        # One by one: a member may not yet know the token of a login at another.
        for name in cluster.stand.etcd_names:
            if cluster[name].status == "running":
                cluster.etcdctl("defrag", hosts=[name])
        cluster.etcdctl("alarm", "disarm")


@dataclass
class Wipe(Fault):
    """Deletes all the cluster's keys."""

    NAME = "etcd-wipe"

    target: str = "etcd-leader"

    def inject(self, cluster: Cluster, host: Host) -> None:
        self._deleted = json.loads(cluster.etcdctl("del", "--prefix", PREFIX)).get("deleted", 0)

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return bool(self._deleted)
