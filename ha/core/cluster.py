"""What one linearizable read of etcd says about the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ha.core.settings import Tags
from ha.core.wal_files import NO_FILES, WalFiles

LEADER = "leader"
SYNC = "sync"
INITIALIZE = "initialize"
CONFIG = "config"
STATUS = "status"
HISTORY = "history"
FAILOVER = "failover"
FAILSAFE = "failsafe"
ROSTER = "roster"
UNARCHIVED = "unarchived"
MEMBERS = "members/"

STRICT_FROM = 3  # members that could vote, under `synchronous_mode_strict: auto`


@dataclass(frozen=True, slots=True)
class Member:
    name: str
    api_url: str
    conn_url: str
    state: str = "stopped"
    role: str = "uninitialized"
    timeline: int = 0
    replication_state: str | None = None
    is_ha: bool = False  # understands heartbeats and seals, unlike Patroni
    vouched: bool = True  # has caught up since its data directory was last replaced
    handicap: str | None = None  # why, in its own view, it should not be handed the lead
    tags: Tags = field(default_factory=Tags)
    details: Mapping[str, Any] = field(default_factory=dict)  # published, never decided on
    position: int | None = None
    received: int | None = None
    replayed: int | None = None
    delayed: bool = False  # by `recovery_min_apply_delay`
    starved: bool = False  # a strict primary that has lost its voters
    unreachable: frozenset[str] = frozenset()  # from this voter, while the leader is starved
    unarchived: WalFiles = NO_FILES  # those of `/unarchived` that it holds

    @property
    def running(self) -> bool:
        return self.state == "running"

    @property
    def serves(self) -> bool:
        return self.running and self.role == "primary"


@dataclass(frozen=True, slots=True)
class Sync:
    """Any `quorum + 1` voters together hold every commit that `leader` acknowledged."""

    leader: str  # empty when the value is damaged: then nobody can be proven safe
    voters: frozenset[str] = frozenset()
    quorum: int = 0
    peer_lease: float = 0

    @property
    def copies(self) -> int:
        """How many voters each commit waits for, and how many promises the peer lease needs."""
        return len(self.voters) - self.quorum


@dataclass(frozen=True, slots=True)
class Roster:
    members: Mapping[str, bool] = field(default_factory=dict)  # and whether each could vote
    suspended: bool = False  # by `ha failover` onto a lone survivor, until a voter returns

    @property
    def makes_strict(self) -> bool:
        return not self.suspended and sum(self.members.values()) >= STRICT_FROM


@dataclass(frozen=True, slots=True)
class Archived:
    """How far the leader's archiver has come."""

    timeline: int
    begin: int  # of that timeline
    position: int  # the start of the first segment that is not archived
    history_pending: bool = False  # the timeline's history file is not archived either
    since: int = 0  # no leader kept account of the WAL before this


@dataclass(frozen=True, slots=True)
class Status:
    position: int = 0
    slots: Mapping[str, int] = field(default_factory=dict)
    retain_slots: frozenset[str] = frozenset()
    released_by: str | None = None  # set by a handover, removed by the next leader
    fell_ill: bool = False  # that handover was for a PostgreSQL that crashed or hung
    archived: Archived | None = None
    skipped_to: int = 0  # the last timeline that a promotion took by skipping numbers


@dataclass(frozen=True, slots=True)
class Request:
    """An operator's switchover (it names the leader) or failover (it does not)."""

    leader: str | None = None
    candidate: str | None = None
    scheduled_at: float | None = None  # seconds since the epoch


@dataclass(frozen=True, slots=True)
class Fork:
    """The end of one timeline."""

    timeline: int
    position: int
    reason: str
    time: str | None = None
    new_leader: str | None = None


@dataclass(frozen=True, slots=True)
class Cluster:
    revision: int = 0
    revisions: Mapping[str, int] = field(default_factory=dict)  # of each key that exists
    leases: Mapping[str, int] = field(default_factory=dict)
    leader: str | None = None
    system_id: str | None = None  # empty while a node bootstraps
    sync: Sync | None = None
    members: Mapping[str, Member] = field(default_factory=dict)
    status: Status = Status()
    request: Request | None = None
    failsafe: Mapping[str, str] | None = None
    history: tuple[Fork, ...] = ()
    config: Mapping[str, Any] | None = None
    roster: Roster | None = None
    unarchived: WalFiles = NO_FILES
    damaged: tuple[str, ...] = ()  # one sentence for each value that could not be read

    def revision_of(self, key: str) -> int:
        return self.revisions.get(key, 0)

    def unchanged(self, *keys: str) -> dict[str, int]:
        return {key: self.revisions.get(key, 0) for key in keys}

    @property
    def basis(self) -> dict[str, int]:
        """What an election rests on. Every acquisition rewrites all three keys.

        `/initialize` is among them so that a leader key that came and went is noticed even
        without synchronous mode.
        """
        return self.unchanged(LEADER, SYNC, INITIALIZE)

    @property
    def epoch(self) -> int:
        """Only falls when etcd has lost data."""
        return max(self.revision_of(SYNC), self.revision_of(INITIALIZE))

    @property
    def timeline(self) -> int:
        return self.history[-1].timeline + 1 if self.history else 0

    @property
    def handed_over(self) -> bool:
        return self.leader is None and self.status.released_by is not None
