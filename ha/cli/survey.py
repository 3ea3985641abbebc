"""What was learned about a cluster from etcd and from its members, as plain values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ha.cli.output import Exit, Refusal, names
from ha.config import settings_from
from ha.core.cluster import Cluster, Member, Roster
from ha.core.settings import Settings
from ha.etcd.keys import spelled

T = TypeVar("T")


def dig(document: object, kind: type[T], *path: str) -> T | None:
    """The value at a path in a member's JSON, or None if it is absent or of another type."""
    for key in path:
        document = document.get(key) if isinstance(document, Mapping) else None
    if kind is float and type(document) is int:
        document = float(document)
    return document if type(document) is kind else None


@dataclass(frozen=True, slots=True)
class Node:
    """One member: its key in etcd, if it has one, and its answer to `GET /patroni`, if any."""

    name: str
    api_url: str
    key: Member | None = None
    status: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None  # why it gave no answer

    @property
    def answers(self) -> bool:
        return self.error is None

    @property
    def is_present(self) -> bool:
        """False for a member that is only remembered, as in `/failsafe`."""
        return self.key is not None or self.answers

    @property
    def latest(self) -> Member:
        """Its key, brought up to date by its answer."""
        key = self.key or Member(self.name, self.api_url, "", state="unknown")
        if not self.answers:
            return key
        status, role = self.status, dig(self.status, str, "role") or key.role
        received = dig(status, int, "xlog", "received_location") or None
        replayed = dig(status, int, "xlog", "replayed_location") or None
        written = dig(status, int, "xlog", "location")
        return Member(
            self.name,
            self.api_url,
            key.conn_url,
            state=dig(status, str, "state") or key.state,
            role="primary" if role == "master" else role,
            timeline=dig(status, int, "timeline") or 0,
            replication_state=dig(status, str, "replication_state"),
            is_ha="ha" in status,
            vouched=key.vouched,
            handicap=key.handicap,
            tags=key.tags,
            details=status,
            position=written or max(received or 0, replayed or 0) or None,
            received=received,
            replayed=replayed,
        )

    @property
    def agent(self) -> str | None:
        if not self.is_present:
            return None
        return "ha" if self.latest.is_ha else "patroni"

    @property
    def host(self) -> str:
        return urlsplit(self.latest.conn_url or self.api_url).hostname or ""

    @property
    def is_primary(self) -> bool:
        return self.answers and self.latest.running and self.latest.role == "primary"

    @property
    def streams(self) -> bool:
        return self.answers and self.latest.replication_state == "streaming"

    @property
    def follows(self) -> bool:
        """Streams, or reads the archive if its tags ask for that."""
        if self.latest.tags.nostream:
            return self.answers and self.latest.running
        return self.streams

    @property
    def may_vote(self) -> bool:
        """The leader may list it as a voter at any time."""
        tags = self.latest.tags
        return self.key is not None and tags.sync_priority > 0 and not tags.nostream

    @property
    def writes_wait(self) -> bool:
        return bool(self.own(bool, "writes_wait"))

    @property
    def gated(self) -> bool:
        return bool(self.own(bool, "gated"))

    def detail(self, kind: type[T], *path: str) -> T | None:
        return dig(self.latest.details, kind, *path)

    def own(self, kind: type[T], *path: str) -> T | None:
        """A field that only `ha` reports."""
        return dig(self.status, kind, "ha", *path)


@dataclass(frozen=True, slots=True)
class Survey:
    scope: str
    cluster: Cluster  # empty if etcd could not be read
    nodes: Mapping[str, Node]
    etcd_error: str | None = None

    @property
    def settings(self) -> Settings:
        return settings_from(self.cluster.config)[0]

    @property
    def leader(self) -> Node | None:
        return self.nodes.get(self.cluster.leader or "")

    @property
    def standbys(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.name != self.cluster.leader]

    @property
    def voters(self) -> frozenset[str]:
        sync = self.cluster.sync
        return sync.voters if sync and self.settings.synchronous else frozenset()

    @property
    def roster(self) -> Roster:
        return self.cluster.roster or Roster()

    @property
    def present(self) -> set[str]:
        return {name for name, node in self.nodes.items() if node.is_present}

    @property
    def gone(self) -> list[str]:
        """The members of the roster that have no key and give no answer."""
        return sorted(self.roster.members.keys() - self.present)

    @property
    def head(self) -> int:
        """The furthest position that the leader is known to have reached."""
        position = self.leader.latest.position if self.leader else None
        return max(position or 0, self.cluster.status.position)

    def named(self, wanted: Iterable[str]) -> list[Node]:
        """In any case of letters. Raises `Refusal` for a name that is no member's."""
        found = dict.fromkeys(spelled(name, self.nodes) for name in wanted)
        if unknown := found.keys() - self.nodes.keys():
            known = f"the members are {names(self.nodes) or 'none'}"
            raise Refusal(f"no member is called {names(unknown)}; {known}", Exit.USAGE)
        return [self.nodes[name] for name in found]

    def lag(self, position: int | None) -> int | None:
        return None if position is None or not self.head else max(0, self.head - position)
