"""Aims a second fault into the recovery from a first. A miss is a mark, not an error."""

from collections.abc import Sequence

from lab.errors import LabError
from lab.faults import Fault
from lab.faults.process import Refused
from lab.files import DATA_DIR
from lab.host import Program, comes_true
from lab.provision import in_parallel
from lab.run import Run

PHASES = ("promotion", "rewind", "inconsistent", "clone")

_TARGETS = ("node", "source", "peer")
_UNDER_A_PEER_LEASE_S = 15
_REJOIN_BEGINS_S = 20
_POLL_S = 0.005


def _failover_timeout_s(run: Run) -> float:
    if run.cluster.present.json("sync").get("peer_lease"):
        return _UNDER_A_PEER_LEASE_S
    return run.settings.ttl + 2 * run.settings.loop_wait


def await_failover(run: Run, old: str) -> None:
    """Goes on without one: other faults may rightly hold it up."""

    def happened() -> bool:
        present = run.cluster.present
        return present.leader != old and present.role(present.leader or "") == "primary"

    if not comes_true(happened, _failover_timeout_s(run), _POLL_S):
        run.mark("no failover yet", old)


def attempt(run: Run, fault: Fault) -> bool:
    """Injects an operator's request, which a troubled cluster may rightly refuse."""
    try:
        run.inject(fault)
    except Refused as refusal:
        run.active.remove(fault)
        run.mark(f"{fault.title} did not happen: {refusal}")
        return False
    return True


class Trap:
    """Watches `nodes` for a phase. Set it before the step that starts the recovery.

    `inconsistent` is the time after a rewind in which the node has not yet replayed enough WAL.
    The trap closes `after` seconds into the phase.
    """

    def __init__(self, run: Run, phase: str, nodes: Sequence[str], after: float = 0) -> None:
        if phase not in PHASES:
            raise LabError(f"No phase {phase!r}: choose one of {', '.join(PHASES)}.")
        self._run = run
        self._phase = phase
        self._after = after
        self._said: dict[str, list[str]] = {node: [] for node in nodes}
        self._watchers: dict[str, Program] = {}
        self._sprung: Fault | None = None
        in_parallel(self._arm, nodes)

    def _arm(self, node: str) -> None:
        host, said = self._run.cluster[node], self._said[node]
        if node in self._watchers or host.status != "running":
            return
        command = ["python", "-m", "lab.inside.phase", self._phase, str(self._after), DATA_DIR]
        self._watchers[node] = host.spawn(command, said.append)
        self._watchers[node].wait(lambda: bool(said))
        if said[:1] != ["armed"]:
            raise LabError(f"The watcher on {node} did not start: {' '.join(said)}")

    def spring(self, fault: Fault, at: str = "node") -> bool:
        """Waits for the phase, and injects the fault. True if it landed within the phase.

        `at` is the recovering `node`, its `source` (the leader), or a `peer` that is neither.
        """
        if at not in _TARGETS:
            raise LabError(f"A trap aims at one of {', '.join(_TARGETS)}, not {at!r}.")
        try:
            in_parallel(self._arm, self._said)  # those that were down or frozen
            node, miss = self._strike(fault, at)
        finally:
            in_parallel(lambda watcher: watcher.stop(), self._watchers.values())
        outcome = f"missed: {miss}" if miss else "hit"
        self._run.mark(f"the aim at the phase {self._phase} {outcome}", node)
        return not miss

    def heal(self) -> None:
        if self._sprung in self._run.active:
            self._run.heal(self._sprung)

    def _strike(self, fault: Fault, at: str) -> tuple[str | None, str]:
        """The recovering node, and why the aim missed, if it did."""
        promoting = self._phase == "promotion"
        timeout_s = _failover_timeout_s(self._run) if promoting else _REJOIN_BEGINS_S
        recovered = comes_true(lambda: self._reporter() or self._recovered(), timeout_s, _POLL_S)
        node = self._reporter()
        if node is None:
            return None, "the recovery had none" if recovered else f"none within {timeout_s:g} s"
        said = self._said[node]
        if said[1] not in ("caught", "over"):
            raise LabError(f"The watcher on {node} failed: {' '.join(said[1:])}")
        target = self._target(node, at)
        if target is None:
            return node, f"it has no {at} that runs"
        in_time = said[-1] == "caught"
        fault.target = target
        if not attempt(self._run, fault):
            return node, "the request was refused"
        self._sprung = fault
        return node, "" if in_time else "the fault came just after it"

    def _reporter(self) -> str | None:
        return next((node for node, said in self._said.items() if len(said) > 1), None)

    def _recovered(self) -> bool:
        present = self._run.cluster.present
        leads = present.leader in self._said and present.role(present.leader or "") == "primary"
        if self._phase == "promotion":
            return leads
        return leads or all(present.role(node) == "streaming" for node in self._said)

    def _target(self, node: str, at: str) -> str | None:
        if at == "node":
            return node
        cluster = self._run.cluster
        leader = cluster.present.leader
        if at == "source":
            names = [leader] if leader else []
        else:
            following = ("standby", "streaming")
            names = [name for name in cluster.standbys if cluster.present.role(name) in following]
        return next((n for n in names if n != node and cluster[n].status == "running"), None)
