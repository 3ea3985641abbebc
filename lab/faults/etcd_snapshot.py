"""etcd goes back in time, as when an operator restores a backup."""

import json
from dataclasses import dataclass
from typing import Self

from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.host import CommandFailed, Host
from lab.provision import in_parallel

_SNAPSHOT = "/tmp/snapshot.db"
_WITNESS = "/lab/after-the-snapshot"


@dataclass
class Restore(Fault):
    """`Restore.saved(cluster)` takes the snapshot; injecting it restores every member from it."""

    NAME = "etcd-restore"

    target: str = "etcd1,etcd2,etcd3"

    @classmethod
    def saved(cls, cluster: Cluster) -> Self:
        if not cluster.stand.etcd_apart:
            raise LabError("With etcd on the database hosts, a restore restarts databases too.")
        fault = cls()
        cluster.etcdctl("del", _WITNESS)
        cluster.etcdctl("snapshot", "save", _SNAPSHOT, hosts=fault.hosts[:1])
        cluster.etcdctl("put", _WITNESS, "")
        archive = b"".join(cluster["client"].container.get_archive(_SNAPSHOT)[0])
        for name in fault.hosts:
            cluster[name].container.put_archive("/tmp", archive)
        return fault

    def apply(self, cluster: Cluster) -> None:
        in_parallel(lambda name: cluster[name].run("pkill", "-STOP", "-x", "etcd"), self.hosts)
        super().apply(cluster)

    def inject(self, cluster: Cluster, host: Host) -> None:
        peers = ",".join(f"{name}=http://{name}:2380" for name in self.hosts)
        host.shell(
            f"rm -rf /var/lib/etcd/data; etcdctl snapshot restore {_SNAPSHOT} --name {host.name}"
            f" --data-dir /var/lib/etcd/data --initial-cluster {peers}"
            f" --initial-advertise-peer-urls http://{host.name}:2380; chown -R etcd /var/lib/etcd"
        )
        host.container.restart(timeout=0)

    def holds(self, cluster: Cluster, host: Host) -> bool:
        try:
            return "kvs" not in json.loads(cluster.etcdctl("get", _WITNESS, timeout_s=2))
        except CommandFailed:
            return False
