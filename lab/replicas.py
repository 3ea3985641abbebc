"""Reads what each node holds, for the checkers that compare them."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lab.cluster import Cluster
from lab.errors import LabError
from lab.host import ADMITTED, CommandFailed
from lab.provision import in_parallel
from lab.workloads import Workloads

_READINGS = 5
_END_LONG_QUERIES = """
SELECT pg_cancel_backend(pid) FROM pg_stat_activity
WHERE application_name = 'lab-report' AND state = 'active'
"""


class Replicas:
    def __init__(self, cluster: Cluster, workloads: Workloads, note: Callable[..., None]) -> None:
        self._cluster = cluster
        self._workloads = workloads
        self._note = note
        self._identities: dict[str, str] = {}
        self._began = 0.0
        self.rounds = 0

    def remember_identities(self) -> None:
        """Those that the run begins with. They are recorded once there are later ones."""
        nodes = self._cluster.nodes
        self._began = self._cluster.watch.now()
        self._identities = dict(
            zip(nodes, in_parallel(self._cluster.data_identity, nodes), strict=True)
        )

    def note_identities(self) -> None:
        """A node that is down or half cloned is passed over, and shows at its next reading."""
        for node, identity in self._identities.items():
            self._note("data", t=self._began, node=node, identity=identity)
        self._identities = {}

        def note(node: str) -> None:
            with suppress(CommandFailed):
                self._note("data", node=node, identity=self._cluster.data_identity(node))

        in_parallel(note, self._cluster.nodes)

    def compare(self) -> None:
        """Records the rows of all but the delayed standby, while the clients stand still."""
        self.rounds += 1
        try:
            with self._workloads.suspended():
                digests = self._steady_digests()
            in_parallel(self.note_poison, digests)
        except LabError as error:
            self._note("round", number=self.rounds, digests={}, detail=str(error))
            raise
        self._note("round", number=self.rounds, digests=digests)

    def _steady_digests(self) -> dict[str, Any]:
        """A commit may still be under way, so a difference counts once it is read twice."""
        earlier, failure = None, "its rows kept changing"
        for _ in range(_READINGS):
            try:
                digests = self._digests()
            except CommandFailed as error:
                failure = str(error)
                self._cluster.wait_healthy()
                continue
            first, *others = digests.values()
            if digests == earlier or all(other == first for other in others):
                return digests
            earlier = digests
        raise LabError(f"The nodes could not be compared: {failure}.")

    def _digests(self) -> dict[str, Any]:
        cluster = self._cluster
        if cluster.stand.production:  # they hold up replay
            in_parallel(lambda node: cluster[node].sql(_END_LONG_QUERIES), cluster.standbys)
        cluster.wait_replayed()
        nodes = cluster.stand.ordinary_nodes
        read = in_parallel(lambda node: cluster[node].sql("SELECT lab_digests()"), nodes)
        return dict(zip(nodes, map(json.loads, read), strict=True))

    def note_poison(self, node: str) -> None:
        if self._cluster.stand.production:
            rows = int(self._cluster[node].sql("SELECT lab_poisoned()"))
            self._note("poison", node=node, rows=rows)

    def examine(self, node: str) -> None:
        """The last and closest look, once the clients have stopped and the node has caught up."""
        host = self._cluster[node]
        self._note("digest", node=node, value=host.sql("SELECT md5(lab_digests()::text)"))
        self.note_poison(node)
        try:
            check = ["pg_amcheck", "-h", "/run/postgresql", "--heapallindexed", "postgres"]
            said = host.run(*check, user="postgres", env=ADMITTED)
            self._note("amcheck", node=node, clean=True, detail=said)
        except CommandFailed as error:
            self._note("amcheck", node=node, clean=False, detail=str(error))
