"""Faults of single processes on a database host, and what an operator does to them."""

import time
from dataclasses import dataclass
from typing import ClassVar

from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.files import DATA_DIR
from lab.host import Host

# Each prints process ids.
_FINDERS = {
    "agent": "cat /run/lab/agent.pid",
    "guard": "pgrep -f '^[^ ]*python.*guard/process.py'",
    "postmaster": f"head -1 {DATA_DIR}/postmaster.pid",
    "postgres": "pgrep -x postgres",
}
_QUIET_S = 0.7  # starting a command in a container would take a core from the failover
AGENT_RUNS = "kill -0 $(cat /run/lab/agent.pid)"
START_AGENT = "/opt/images/start-agent"
ENSURE_AGENT = f"{AGENT_RUNS} 2>/dev/null || {START_AGENT}"


class Refused(LabError):
    """An agent answered an operator's request with no."""


@dataclass
class Signalled(Fault):
    """`process` is `agent`, `guard`, `postmaster` or `postgres` (all of it), or several with +."""

    SIGNAL: ClassVar[str]

    process: str = "agent"

    def _record(self) -> str:
        return f"/run/lab/{self.NAME}-{self.process}"

    def inject(self, cluster: Cluster, host: Host) -> None:
        names = self.process.split("+")
        if unknown := set(names) - _FINDERS.keys():
            raise LabError(f"No process {unknown.pop()!r}: choose from {', '.join(_FINDERS)}.")
        find = " && ".join(_FINDERS[name] for name in names)
        # Not `cat >`: its copy inside the kernel can fail on fuse-overlayfs.
        note = f'pids=$({find}); echo "$pids" >{self._record()}'
        host.shell(f"{note}; kill -{self.SIGNAL} $pids || :")

    def _states(self, host: Host) -> str:
        time.sleep(_QUIET_S)
        return host.shell(f"ps -o state= -p $(paste -sd, {self._record()}) || :")


@dataclass
class KillProcess(Signalled):
    """kill -9 of the agent, the guard or PostgreSQL. The heal starts a dead agent again."""

    NAME = "kill-process"
    SIGNAL = "KILL"

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return not self._states(host).strip("Z\n")

    def heal(self, cluster: Cluster, host: Host) -> None:
        host.shell(ENSURE_AGENT)


@dataclass
class StopAgent(KillProcess):
    """SIGTERM to the agent, as `systemctl stop` sends it."""

    NAME = "stop-agent"
    SIGNAL = "TERM"
    PATIENCE = 4  # a clean shutdown waits for the disk and the archive


@dataclass
class FreezeProcess(Signalled):
    """SIGSTOP to the agent, the guard or PostgreSQL."""

    NAME = "freeze-process"
    SIGNAL = "STOP"

    def holds(self, cluster: Cluster, host: Host) -> bool:
        # The fence may already have ended a process that was frozen.
        return not self._states(host).strip("TZ\n")

    def heal(self, cluster: Cluster, host: Host) -> None:
        host.succeeds(f"kill -CONT $(cat {self._record()})")


@dataclass
class Switchover(Fault):
    """Asks the leader to hand over, to `candidate` if one is named."""

    NAME = "switchover"

    candidate: str = ""

    def inject(self, cluster: Cluster, host: Host) -> None:
        body = {"leader": host.name, **({"candidate": self.candidate} if self.candidate else {})}
        status, text = cluster.rest(host.name, "POST", "/switchover", body)
        if status != 200:
            raise Refused(f"{host.name} refused the switchover with {status}: {text}")

    def holds(self, cluster: Cluster, host: Host) -> bool:
        return cluster.present.leader not in (None, host.name)
