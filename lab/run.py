"""One run of an experiment: the API that experiments and the pytest fixture are written against."""

import json
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from docker.errors import DockerException

from lab.backups import Backups
from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults import Fault
from lab.history import Event, History, Recorder
from lab.host import wait_until
from lab.judge import Figures, Verdict, judge, measure
from lab.present import Settings
from lab.provision import in_parallel
from lab.replicas import Replicas
from lab.workloads import Workloads

F = TypeVar("F", bound=Fault)

_BREAKAGE = (LabError, DockerException, OSError)  # a request to Docker times out with an OSError


class Run:
    """From `begin` on, a client tries every node 50 times a second and each node is probed."""

    def __init__(
        self, cluster: Cluster, recorder: Recorder, seed: int, script: Path | None = None
    ) -> None:
        self.cluster = cluster
        self.random = random.Random(seed)
        self.settings: Settings = cluster.present.settings
        self.first_leader = cluster.leader
        self.active: list[Fault] = []
        self.workloads = Workloads(cluster, self.record)
        self._replicas = Replicas(cluster, self.workloads, self._note)
        self._backups = Backups(cluster, self.workloads, self._note)
        self._recorder = recorder
        self._script = script
        self._acknowledged: dict[str, float] = {}  # a client's last write, by node
        self._probed: dict[str, Event] = {}
        self._stopped = False
        self._figures: Figures | None = None

    def prepare(self) -> None:
        """What must be there before the measuring starts."""
        self.workloads.create_tables()
        if self.cluster.stand.production:
            self._backups.take_first()
            self.cluster.wait_for_delayed()  # the clients need their tables there too
        self._replicas.remember_identities()

    def begin(self) -> None:
        cluster, t = self.cluster, self.now()
        cluster.watch.listener = self.record
        present = cluster.present
        for key, value in present.keys.items():
            self.record({"kind": "key", "t": t, "key": key, "value": value})
        for node in cluster.nodes:
            seen = present.roles[node]
            self._note("role", node=node, role=seen["role"], timeline=seen["timeline"])
        if cluster.watch.last_renewal:
            self.record(cluster.watch.last_renewal)
        self.workloads.client("client", "outside")
        self.workloads.keep_probing()
        self.wait(
            lambda: bool(self._acknowledged) and len(self._probed) == len(cluster.nodes),
            "The clients did not start",
        )

    def record(self, event: Event) -> None:
        if event["kind"] == "probe":
            self._probed[event["node"]] = event
        elif (event.get("client"), event.get("outcome")) == ("outside", "acknowledged"):
            self._acknowledged[event["node"]] = event["t"]
        self._recorder.record(event)

    def _note(self, kind: str, **fields: object) -> None:
        self.record({"kind": kind, "t": self.now(), **fields})

    # What is there

    def now(self) -> float:
        return self.cluster.watch.now()

    @property
    def leader(self) -> str:
        return self.cluster.leader

    @property
    def standbys(self) -> list[str]:
        return self.cluster.standbys

    @property
    def history(self) -> History:
        return self._recorder.history()

    @property
    def verdict(self) -> Verdict:
        return judge(self.history)

    def takes_writes(self, node: str) -> bool:
        """Whether its loopback probe succeeded within the last half second."""
        probe = self._probed[node]
        return bool(probe["outcome"] == "acknowledged" and probe["end"] > self.now() - 0.5)

    # More load

    def pgbench(self, clients: int = 4) -> None:
        """Runs pgbench against the leader, with the script of `--pgbench` if there is one."""
        self.workloads.pgbench(clients, self._script)

    def insert_inside(self, node: str) -> None:
        """One INSERT each 0.5 s on the node's own loopback, which no partition stops."""
        self.workloads.client(node, "inside")

    def bank(self) -> None:
        """Transfers whose total must not change, and reads that must not go back in time."""
        self.workloads.client("client", "bank")

    def production(self) -> None:
        """WAL, updates all over a table, prepared transactions, and long queries on standbys."""
        if not self.cluster.stand.production:
            raise LabError("The production workloads need a production stand: use --production.")
        self.workloads.production()
        self.mark("production")

    # Faults

    def at_phase(self, seconds: float | None = None) -> None:
        """Waits until that long after a renewal of the leader's lease, or for a random phase.

        Under a peer lease the renewals do not matter, and the phase is always random.
        """
        cycle = self.settings.loop_wait
        if seconds is None or self.settings.peer_lease or seconds >= cycle:
            time.sleep(0.3 + self.random.uniform(0, 1 if self.settings.peer_lease else cycle))
            return
        watch = self.cluster.watch

        def due() -> float:
            return float(watch.last_renewal["t"] if watch.last_renewal else "-inf") + seconds

        self.wait(lambda: due() > self.now(), "The leader did not renew its lease")
        time.sleep(max(0, due() - self.now()))

    def inject(self, fault: F) -> F:
        """Returns once the fault is proved to hold; a fault that does nothing breaks the run."""
        fault.aim(self.cluster)
        t = self.now()
        self.active.append(fault)
        fault.apply(self.cluster)
        fields = {"name": fault.title, "targets": fault.hosts, "freezes": fault.FREEZES}
        damage = {
            "replaces_data": fault.REPLACES_DATA,
            "drops_unsynced": getattr(fault, "drops_unsynced", False),
        }
        self._note("fault", t=t, confirmed=self.now(), **fields, **damage)
        for claim in getattr(fault, "flushed", ()):
            self._note("flushed", **claim)
        return fault

    def heal(self, *faults: Fault) -> None:
        """Heals these faults, or all of them."""
        for fault in faults or self.active[::-1]:
            self.active.remove(fault)
            fault.undo(self.cluster)
            self._note("heal", name=fault.title, targets=fault.hosts)
        self.workloads.keep_probing()

    # Waiting

    def sleep(self, seconds: float) -> None:
        time.sleep(max(0, seconds))

    def wait(self, condition: Callable[[], object], failure: str, timeout_s: float = 0) -> None:
        """Breaks the run, with `failure` as the cause, if it is not so in time (3 x `ttl`)."""
        wait_until(condition, timeout_s or 3 * self.settings.ttl, failure)

    def wait_for_writes(self) -> None:
        """Until a write sent from now on has been acknowledged to a client."""
        t = self.now()
        self.wait(lambda: max(self._acknowledged.values()) > t, "No write was acknowledged")

    def wait_for_new_leader(self, old: str | None = None) -> str:
        """Until a node other than `old` (the first leader) leads and acknowledges a write."""
        old, t = old or self.first_leader, self.now()

        def serving() -> bool:
            leader = self.cluster.present.leader
            return leader not in (None, old) and self._acknowledged.get(leader or "", 0) > t

        self.wait(serving, "No new leader acknowledged a write")
        return self.leader

    def wait_for_demotion(self, node: str) -> None:
        self.wait(lambda: self._probed[node]["outcome"] == "failed", f"{node} did not demote")

    # Ending

    def mark(self, name: str, node: str | None = None) -> None:
        """Adds a line to the timeline. Figures count from the mark "start", if there is one."""
        self._note("mark", name=name, node=node)

    def figure(self, name: str, value: float, unit: str) -> None:
        self._note("figure", name=name, value=value, unit=unit)

    def snapshot(self, node: str) -> list[list[int]]:
        """The ids of the clients' writes that the node holds now, as ranges."""
        ids = self.workloads.ids_on(node)
        self._note("snapshot", node=node, ids=ids)
        return ids

    def stop_timing(self) -> None:
        """Ends the part that timings are taken from; safety is judged to the very end."""
        if not self._stopped:
            self._stopped = True
            self.mark("stop")

    def measure_divergence(self) -> None:
        """How far the first leader's WAL runs past the fork. Call it before that node rejoins."""
        if self.cluster.stand.production or self.cluster.stand.power_cuts:
            self.mark("the fork is not measured: the client cannot read this stand's WAL")
            return
        leader = self.cluster[self.leader]
        timeline = int(leader.sql("SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)"), 16)
        history = leader.sql(f"SELECT pg_read_file('pg_wal/{timeline:08X}.history')")
        ended, fork = history.splitlines()[-1].split()[:2]
        self.workloads.start("client", "divergence", self.first_leader, ended, fork)
        self.wait(lambda: self.history.of("divergence"), "The old WAL could not be read")

    def settle(self, timeout_s: float = 120) -> None:
        """Heals every fault, and demands a whole cluster that takes writes."""
        self.heal()
        self.wait_for_writes()
        self.cluster.wait_healthy(timeout_s)
        self.cluster.wait_for_etcd()

    def check_round(self) -> None:
        """After `settle`: notes any clone, compares the nodes' rows, and backs up now and then."""
        self._replicas.note_identities()
        if self.cluster.stand.production:
            # First, so that the comparison waits until the standbys have the backup's end.
            self._backups.take_if_due()
        self._replicas.compare()

    def _recover(self) -> None:
        self.stop_timing()
        present, old = self.cluster.present, self.first_leader
        if present.leader not in (None, old) and present.role(old) != "streaming":
            self.mark("rejoin", old)
        self.settle()

    def finish(self, check_replicas: bool = False) -> Figures:
        """Recovers, stops the clients and reads the final primary. Later calls only repeat it."""
        if self._figures is None:
            self._recover()
            self._note_phases(self._read_final())
            if check_replicas:
                self._check_replicas()
            self._figures = measure(self.history)
        return self._figures

    def _read_final(self) -> str:
        """Stops the clients, and notes what the leader holds. Returns its name."""
        self.workloads.stop()
        leader = self.leader
        self.workloads.commit_prepared(leader)
        self._note("final", node=leader, ids=self.workloads.ids_on(leader))
        return leader

    def _note_phases(self, leader: str) -> None:
        if leader != self.first_leader:
            status = json.loads(self.cluster.rest(leader, "GET", "/patroni")[1])
            if takeover := status.get("ha", {}).get("last_takeover"):
                self._note("phases", node=leader, seconds=takeover["phases"])

    def _check_replicas(self) -> None:
        cluster = self.cluster
        if cluster.stand.production or self._replicas.rounds:
            self._replicas.note_identities()
        # Until a checkpoint, a standby takes a crashed primary's transactions for running ones,
        # and amcheck there reports their rows as corrupt.
        cluster[self.leader].sql("CHECKPOINT")
        cluster.wait_replayed()
        in_parallel(self._replicas.examine, cluster.stand.ordinary_nodes)
        if cluster.stand.production:
            self._backups.restore()
            cluster.wait_for_delayed()
            self._replicas.examine(cluster.stand.delayed_node)

    def expect(self, text: str, passed: object, detail: str = "") -> None:
        """Records an expectation. The run goes on, and fails at the end if any did not hold."""
        self._note("expectation", text=text, passed=bool(passed), detail=detail)

    @contextmanager
    def expecting(self, text: str) -> Iterator[None]:
        """Makes an expectation of the waits in the block, which would otherwise break the run."""
        try:
            yield
        except LabError as error:
            self.expect(text, False, str(error))
        else:
            self.expect(text, True)

    def expect_between(
        self, text: str, seconds: float | None, least: float = 0, most: float = float("inf")
    ) -> None:
        detail = "not measured" if seconds is None else f"{seconds:.2f} s"
        self.expect(text, seconds is not None and least <= seconds <= most, detail)

    def expect_safe(self) -> None:
        """No acknowledged write lost, never two writers, and every other checker content."""
        self.finish()
        for finding in self.verdict.findings:
            self.expect(f"Safe: {finding.checker}", finding.outcome == "safe", finding.detail)

    def expect_undisturbed(self) -> None:
        figures = self.finish()
        self.expect("The leader does not change", figures.leader_changes == 0)
        self.expect("The primary is never demoted", figures.demotions == 0)
        self.expect_safe()

    def examine_wreck(self) -> None:
        """Reads what a run that broke still can. Each step may fail without stopping the next."""
        self._stop_and_read()
        cluster, history = self.cluster, self.history
        if cluster.stand.production or self._replicas.rounds:
            with suppress(*_BREAKAGE):
                self._replicas.note_identities()
        if cluster.stand.production:
            for node in cluster.nodes:
                with suppress(*_BREAKAGE):
                    self._replicas.note_poison(node)
            # An archive that a fault still holds up proves nothing.
            if history.of("final") and not history.of("restore") and not self.active:
                with suppress(*_BREAKAGE):
                    self._backups.restore()

    def abandon(self) -> None:
        """Stops what still runs, whether or not the run got to its end."""
        self._stop_and_read()
        self.cluster.watch.listener = None

    def _stop_and_read(self) -> None:
        with suppress(*_BREAKAGE):
            self.workloads.stop()
            # A cluster that never became whole may still have a primary to judge.
            present = self.cluster.present
            if not self.history.of("final") and present.role(present.leader or "") == "primary":
                self._read_final()
