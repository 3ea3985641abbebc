"""Faults that an experiment spells out itself."""

from dataclasses import dataclass

from lab.cluster import Cluster
from lab.faults.base import Fault
from lab.files import DATA_DIR
from lab.host import CommandFailed, Host

# Settings that a fault gives the superuser must not keep the lab from undoing it.
_ENVIRONMENT = {
    "PGDATA": DATA_DIR,
    "PGHOST": "/run/postgresql",
    "PGUSER": "postgres",
    "PGOPTIONS": "-c statement_timeout=0 -c synchronous_commit=local",
}


@dataclass
class Script(Fault):
    """Shell scripts, run as root: `do` makes the fault, `proof` must succeed, `heals` ends it.

    With no `proof`, that `do` succeeded is the proof.
    """

    NAME = "script"

    name: str = NAME
    do: str = ""
    proof: str = ""
    heals: str = ""

    @property
    def title(self) -> str:
        return self.name

    def _run(self, cluster: Cluster, host: Host, text: str) -> bool:
        host.run("bash", "-ec", text, env=_ENVIRONMENT | cluster.etcd_environment())
        return True

    def inject(self, cluster: Cluster, host: Host) -> None:
        self._run(cluster, host, self.do)

    def holds(self, cluster: Cluster, host: Host) -> bool:
        try:
            return not self.proof or self._run(cluster, host, self.proof)
        except CommandFailed:
            return False

    def heal(self, cluster: Cluster, host: Host) -> None:
        if self.heals:
            self._run(cluster, host, self.heals)


@dataclass
class Sql(Script):
    """The same in SQL, one statement a line. `proof` must return true."""

    def _run(self, cluster: Cluster, host: Host, text: str) -> bool:
        statements = [f"--command={line}" for line in text.splitlines() if line.strip()]
        psql = ["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", *statements]
        return host.run(*psql, user="postgres", env=_ENVIRONMENT) == "t"
