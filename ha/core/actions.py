"""What the core asks the outside to do.

Each action ends in one `Done` event. At most one action runs in a lane; one without a lane never
waits for another. An action with a reason is a decision, and is logged.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from ha.core.cluster import Archived, Member
from ha.core.local import Memory, StandbyNames, Upstream
from ha.core.messages import FailsafeCall, Heartbeat, Seal
from ha.core.wal_files import Range, WalFiles

SERVER = "server"


@dataclass(frozen=True, slots=True)
class Action:
    LANE: ClassVar[str | None] = None
    MAX_BACKOFF: ClassVar[float] = 1.0

    reason: str = field(default="", kw_only=True, compare=False)

    @property
    def lane(self) -> str | None:
        return self.LANE


@dataclass(frozen=True, slots=True)
class Note(Action):
    """Only says its reason."""


@dataclass(frozen=True, slots=True)
class Cancel(Action):
    """Ends the action in a lane early; that action still reports `Done`."""

    target: str


@dataclass(frozen=True, slots=True)
class Exit(Action):
    failed: bool = False


# etcd


@dataclass(frozen=True, slots=True)
class Read(Action):
    """Gives a `Cluster`."""

    LANE = "read"
    MAX_BACKOFF = 0.25


@dataclass(frozen=True, slots=True)
class Renew(Action):
    """Keeps the lease alive, or gets a new one if there is none or it is gone. Gives `Granted`."""

    LANE = "lease"
    MAX_BACKOFF = 0.25
    lease: int | None
    ttl: float


@dataclass(frozen=True, slots=True)
class Revoke(Action):
    LANE = "lease"
    lease: int


@dataclass(frozen=True, slots=True)
class Leased:
    value: object
    lease: int


@dataclass(frozen=True, slots=True)
class Write(Action):
    """One transaction; None deletes a key. Gives the `Cluster` after it, applied or not."""

    LANE = "write"
    MAX_BACKOFF = 0.25
    expect: Mapping[str, int]
    changes: Mapping[str, object]


@dataclass(frozen=True, slots=True)
class Publish(Write):
    """A write that no election waits for, in a lane of its key."""

    MAX_BACKOFF = 1.0

    @property
    def lane(self) -> str:
        return "publish " + next(iter(self.changes))


# The guard


@dataclass(frozen=True, slots=True)
class Arm(Action):
    """Gives `Guarded`."""

    LANE = "guard"
    MAX_BACKOFF = 0.05
    deadline: float
    pid: int


@dataclass(frozen=True, slots=True)
class Disarm(Action):
    """Gives `Guarded`."""

    LANE = "guard"


# Other members


@dataclass(frozen=True, slots=True)
class Call(Action):
    name: str
    api_url: str
    timeout: float


@dataclass(frozen=True, slots=True)
class SendHeartbeat(Call):
    """Succeeds if the member promised."""

    heartbeat: Heartbeat


@dataclass(frozen=True, slots=True)
class Poll(Call):
    """Gives a `Report`. Without a seal it has no side effect."""

    MAX_BACKOFF = 0.25
    seal: Seal | None

    @property
    def lane(self) -> str:
        return f"{'seal' if self.seal else 'ask'} {self.name}"


@dataclass(frozen=True, slots=True)
class CallFailsafe(Call):
    """Succeeds if the member accepted, and gives its position if it has one."""

    MAX_BACKOFF = 0.05
    call: FailsafeCall

    @property
    def lane(self) -> str:
        return f"failsafe {self.name}"


@dataclass(frozen=True, slots=True)
class Identify(Call):
    """Gives the `Report` of whoever answers under this node's own name and address."""

    LANE = "identify"


@dataclass(frozen=True, slots=True)
class Reach(Action):
    """Gives whether a member's PostgreSQL answers a knock. It does not log in."""

    name: str
    conn_url: str
    timeout: float

    @property
    def lane(self) -> str:
        return f"reach {self.name}"


# The archive


@dataclass(frozen=True, slots=True)
class KeepWal(Action):
    """Sets the listed files aside, and keeps the last `behind` bytes of WAL. Gives `Kept`."""

    LANE = "keep wal"
    MAX_BACKOFF = 10.0
    archived: Archived | None
    listed: WalFiles
    behind: int


@dataclass(frozen=True, slots=True)
class ArchiveWal(Action):
    """Gives those of the files that it has archived, or found in the archive."""

    LANE = "archive"
    MAX_BACKOFF = 5.0
    files: WalFiles
    held: bool = True  # False: it only looks for them


@dataclass(frozen=True, slots=True)
class AskArchive(Action):
    """Gives whether the archive has this timeline. Fails unless it can also give the `witness`."""

    LANE = "timelines"
    timeline: int
    for_promotion: bool
    witness: Range | None


# PostgreSQL


@dataclass(frozen=True, slots=True)
class Look(Action):
    """Gives a `Local`."""

    LANE = "look"


@dataclass(frozen=True, slots=True)
class Remember(Action):
    """Preceded, like a `Change`, by a new `Local` when it ends."""

    LANE = "memory"
    MAX_BACKOFF = 10.0
    memory: Memory


@dataclass(frozen=True, slots=True)
class KeepSlots(Action):
    """Creates these physical slots, and advances the idle ones that have a position."""

    LANE = "slots"
    MAX_BACKOFF = 10.0
    slots: Mapping[str, int | None]
    drop_others: bool
    following: bool  # another node leads, so only its logical slots count
    once_existed: frozenset[str]  # logical slots that must not be created afresh


@dataclass(frozen=True, slots=True)
class MakeRoom(Action):
    """Saved forks and directories moved aside give way to the live database."""

    LANE = "room"
    MAX_BACKOFF = 10.0


@dataclass(frozen=True, slots=True)
class Prove(Action):
    """Gives a flush position that was read after `names` came into force in every process."""

    LANE = "prove"
    names: StandbyNames


@dataclass(frozen=True, slots=True)
class Change(Action):
    """Changes the server. However it ends, a `Local` from after it arrives before its `Done`."""

    LANE = SERVER


@dataclass(frozen=True, slots=True)
class Initialize(Change):
    """Leaves a cleanly stopped primary."""

    MAX_BACKOFF = 30.0


@dataclass(frozen=True, slots=True)
class Clone(Change):
    """Leaves a stopped standby that nobody has vouched for."""

    MAX_BACKOFF = 30.0
    source: Member | None  # None: from a backup
    system_id: str = ""


@dataclass(frozen=True, slots=True)
class MoveAside(Change):
    MAX_BACKOFF = 30.0


@dataclass(frozen=True, slots=True)
class StartStandby(Change):
    """Starts in recovery, with the upstream that the files name unless `detached`."""

    detached: bool
    gated: bool = False
    undelay: bool = False  # gives up a replay delay, which only a node about to be promoted does


@dataclass(frozen=True, slots=True)
class StartPrimary(Change):
    """Arms the guard for the new postmaster before that runs, and reports `Guarded` then."""

    deadline: float | None
    names: StandbyNames | None
    gated: bool = False


@dataclass(frozen=True, slots=True)
class Rejoin(Change):
    """Compares a stopped server with the leader, rewinds it if allowed, and starts it attached.

    A rewind withdraws `Memory.vouched` first.
    """

    MAX_BACKOFF = 5.0
    leader: Member
    upstream: Upstream
    may_rewind: bool


@dataclass(frozen=True, slots=True)
class Follow(Change):
    """Attaches a running standby whose WAL is a prefix of the source's, or fails as diverged.

    It leaves any other upstream first, and gives the source's position. A standby past the fork
    must never attach: it would confirm positions whose WAL it does not hold. If the prefix is
    `proven` already, it attaches at once and gives nothing.
    """

    source: Member
    upstream: Upstream
    proven: bool = False
    undelay: bool = False


@dataclass(frozen=True, slots=True)
class Detach(Change):
    """Cuts a standby from every source of WAL, durably, and frees its replay.

    The replay of a delayed standby is left as it is, paused or not, unless `undelay`.
    """

    MAX_BACKOFF = 0.1
    undelay: bool = False


@dataclass(frozen=True, slots=True)
class PrePromote(Change):
    """Runs the user's `pre_promote` command."""


@dataclass(frozen=True, slots=True)
class Promote(Change):
    names: StandbyNames | None
    timeline: int = 0  # the lowest that it may take
    gated: bool = False
    archived: Archived | None = None


@dataclass(frozen=True, slots=True)
class Admit(Change):
    """Lets clients into a gated server."""


@dataclass(frozen=True, slots=True)
class SetNames(Change):
    names: StandbyNames | None


@dataclass(frozen=True, slots=True)
class Reload(Change):
    """Brings the files up to date, keeping the upstream and the standby names."""

    MAX_BACKOFF = 10.0


@dataclass(frozen=True, slots=True)
class Stop(Change):
    """A fast shutdown that turns immediate after `grace`. `planned` checkpoints beforehand.

    It waits for the archiver only if `last`: no node is about to take over its work.
    """

    grace: float
    planned: bool = False
    last: bool = False
