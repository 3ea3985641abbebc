"""What a node observes of its own PostgreSQL and disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ha.core.cluster import Fork, Roster


class Data(Enum):
    EMPTY = auto()
    INCOMPLETE = auto()  # an interrupted initdb, clone or rewind
    FOREIGN = auto()  # files, but no cluster
    UNREADABLE = auto()
    READY = auto()


class Role(Enum):
    STOPPED = auto()  # the postmaster and all its children are gone
    STANDBY = auto()
    PRIMARY = auto()  # includes a server that is only about to accept writes


@dataclass(frozen=True, slots=True)
class StandbyNames:
    """`synchronous_standby_names`: each commit waits for `count` of `names`."""

    names: frozenset[str] = frozenset()
    count: int = 0
    any_of: bool = False

    @property
    def blocks_writes(self) -> bool:
        return self.count > len(self.names)


NO_WAIT = StandbyNames()
WAIT_FOREVER = StandbyNames(count=1)


@dataclass(frozen=True, slots=True)
class Upstream:
    address: str  # "host:port"; empty for a standby that only reads the archive
    use_slot: bool = False


@dataclass(frozen=True, slots=True)
class Sender:
    """A standby, as the server that it streams from sees it."""

    streaming: bool
    flushed: int


@dataclass(frozen=True, slots=True)
class Archiver:
    """A primary's archiver, as far as the primary's own timeline goes."""

    timeline: int
    forks: tuple[Fork, ...]
    segment_bytes: int
    position: int  # the start of the first segment that it has not archived
    history_pending: bool


@dataclass(frozen=True, slots=True)
class Takeover:
    """Why and how this node last became the leader. Phases are in seconds."""

    wall_time: float
    previous: str | None
    cause: str
    phases: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class Memory:
    """What a node keeps on disk beside its data. A replaced directory starts with none."""

    vouched: bool = False
    epoch: int = 0
    members: Mapping[str, str] = field(default_factory=dict)  # name to API URL
    takeover: Takeover | None = None
    roster: Roster = field(default_factory=Roster)


@dataclass(frozen=True, slots=True)
class Local:
    at: float  # when the look began
    data: Data = Data.EMPTY
    system_id: str = ""
    memory: Memory = Memory()
    role: Role = Role.STOPPED
    pid: int | None = None
    was_primary: bool = False  # stopped, and last ran as a primary
    ready: bool = False  # has answered in this role since it started
    answering: bool = False  # answered this look; the fields below rest on it
    stuck: bool = False  # answers old sessions, but cannot flush WAL or accept new ones
    disk_full: bool = False
    closing: bool = False  # a shutdown has begun
    refusing: bool = False  # is up, but will not let the agent in: full, or a wrong password
    timeline: int = 0
    position: int | None = None  # of a stopped server: known only for a cleanly stopped primary
    stale_files: bool = False  # the configuration changed since the files were written
    gated: bool = False  # admits the agents and the standbys, but no client
    archives: bool = False  # `archive_mode` is `on`, so only the primary archives
    archiver: Archiver | None = None  # outlasts the server's stop
    slots: Mapping[str, int] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)  # published, never decided on

    upstream: Upstream | None = None  # from the files, so known for a stopped server too
    streaming: bool = False
    restoring: bool = False  # not streaming, with a restore_command in force
    detached: bool = False  # nothing more can arrive: no upstream, archive or WAL receiver
    drained: bool = False  # has replayed every complete record that it holds
    replay_held: bool = False  # by a pause or a query
    replay_delayed: bool = False  # `recovery_min_apply_delay` is in force
    received: int | None = None
    replayed: int | None = None

    names_written: StandbyNames | None = None  # None leaves the setting to the user
    names_in_force: StandbyNames = NO_WAIT
    senders: Mapping[str, Sender] = field(default_factory=dict)
    history: tuple[Fork, ...] = ()

    @property
    def final_position(self) -> int | None:
        """At or past all WAL that this standby ever confirmed, and no more can come.

        After a restart nothing counts as received, and only the end of replay tells.
        """
        known = self.drained or self.received is not None
        return self.position if self.detached and known else None
