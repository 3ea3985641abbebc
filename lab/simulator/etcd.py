"""etcd as its clients see it: revisions, leases and transactions over decoded values."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from ha.core import cluster as keys
from ha.core.actions import Leased
from ha.core.cluster import Cluster, Request, Status
from ha.core.events import Failed, Granted
from lab.simulator.loop import Loop


class Etcd:
    def __init__(self, loop: Loop, on_change: Callable[[Cluster], None]) -> None:
        self.view = Cluster(revision=1)
        self.up = True
        self.expiry: dict[int, float] = {}
        self._loop, self._on_change = loop, on_change
        self._ttls: dict[int, float] = {}
        self._ids = count(1)
        self._values: dict[str, Any] = {}

    def renew(self, lease: int | None, ttl: float) -> Granted:
        if lease is None or lease not in self.expiry:
            lease = next(self._ids)
            self._ttls[lease] = ttl
        ttl = self._ttls[lease]
        self.expiry[lease] = self._loop.now + ttl
        self._loop.after(ttl, self._expire, lease)
        return Granted(lease, ttl)

    def _expire(self, lease: int) -> None:
        if self.up and self.expiry.get(lease, 0) <= self._loop.now:
            self.revoke(lease)

    def revoke(self, lease: int) -> None:
        self.expiry.pop(lease, None)
        self.write({}, {key: None for key, held in self.view.leases.items() if held == lease})

    def resume(self) -> None:
        """A new Raft leader starts every lease afresh."""
        if not self.up:
            self.up = True
            for lease in self.expiry:
                self.renew(lease, 0)

    def lose_data(self) -> None:
        self.expiry.clear()
        self._values.clear()
        self._publish(1, {}, {})

    def write(self, expect: Mapping[str, int], changes: Mapping[str, object]) -> Cluster | Failed:
        view = self.view
        if any(view.revision_of(key) != revision for key, revision in expect.items()):
            return view
        if any(isinstance(v, Leased) and v.lease not in self.expiry for v in changes.values()):
            return Failed("requested lease not found")
        if all(value is None and key not in self._values for key, value in changes.items()):
            return view
        revisions, leases = dict(view.revisions), dict(view.leases)
        for key, value in changes.items():
            leases.pop(key, None)
            self._values[key], revisions[key] = value, view.revision + 1
            if isinstance(value, Leased):
                self._values[key], leases[key] = value.value, value.lease
            elif value is None:
                del self._values[key], revisions[key]
        self._publish(view.revision + 1, revisions, leases)
        return self.view

    def _publish(self, revision: int, revisions: dict[str, int], leases: dict[str, int]) -> None:
        values, before = self._values, self.view
        request = values.get(keys.FAILOVER)
        self.view = Cluster(
            revision=revision,
            revisions=revisions,
            leases=leases,
            leader=values.get(keys.LEADER),
            system_id=values.get(keys.INITIALIZE),
            sync=values.get(keys.SYNC),
            members={v.name: v for key, v in values.items() if key.startswith(keys.MEMBERS)},
            status=values.get(keys.STATUS) or Status(),
            request=None if request == Request() else request,
            failsafe=values.get(keys.FAILSAFE),
            history=values.get(keys.HISTORY, ()),
            config=values.get(keys.CONFIG),
            roster=values.get(keys.ROSTER),
        )
        self._on_change(before)
