"""Everything that one agent knows. It is lost in a restart, and safety never needs it back."""

from dataclasses import dataclass, field
from enum import Enum, auto

from ha.core.actions import Action
from ha.core.cluster import Cluster, Member, Roster, Sync
from ha.core.events import Damage, Guarded, Node
from ha.core.local import Local, StandbyNames, Takeover
from ha.core.messages import FailsafeCall, Report
from ha.core.settings import Settings
from ha.core.wal_files import NO_FILES, WalFiles

NEVER = float("-inf")
DEMOTION_GRACE = 1.0  # sessions end at once; only the shutdown checkpoint may be cut short


@dataclass(frozen=True, slots=True)
class Blocker:
    """Why a node waits, the command that overrides it, and what that would lose."""

    reason: str
    override: str = ""
    loses: str = ""


@dataclass(frozen=True, slots=True)
class Lease:
    id: int
    ttl: float
    sent: float
    confirmed: float


@dataclass(frozen=True, slots=True)
class Ending:
    reason: str
    grace: float = 0  # for a clean shutdown
    planned: bool = False
    hand_over: bool = False
    stand_back: bool = False  # the others get `retry_timeout` to take over
    illness: bool = False  # its cause may lie with the clients, and follow the lead
    last: bool = False  # nobody can take over


@dataclass(slots=True)
class Round:
    """One failsafe round: the members yet to accept, with their failed attempts."""

    sent: float
    waiting: dict[str, int]


@dataclass(slots=True)
class Claim:
    """An attempt to acquire. It may commit until one of the revisions in `basis` moves."""

    basis: dict[str, int]
    lease: Lease
    first_names: StandbyNames
    replaced: Sync | None
    takeover: Takeover | None
    sent: float
    requested: bool
    after_illness: bool
    resumes: bool  # this node was the last leader too


@dataclass(slots=True)
class Tenure:
    """One unbroken permit."""

    since: float
    claim: Claim | None = None  # None when adopted from the guard
    inherited: float = NEVER  # the guard's deadline, from before the agent restarted
    key_until: float = NEVER
    promises: dict[str, float] = field(default_factory=dict)  # when each heartbeat was sent
    unconfirmed: list[Sync | None] = field(default_factory=list)  # writes that may yet commit
    lapsed: bool = False
    ending: Ending | None = None
    ending_since: float | None = None
    abandoned: bool = False  # PostgreSQL will not stop, so the guard must end it and the key expire
    fenced: bool = False  # abandoned, and past the guard's deadline
    heartbeat_at: float = NEVER

    round: Round | None = None
    round_at: float = NEVER
    failsafe_sent: dict[str, str] = field(default_factory=dict)
    heard_positions: dict[str, int] = field(default_factory=dict)

    next_timeline: tuple[int, str] | None = None  # and why, if numbers are skipped
    prepared: bool = False  # `pre_promote` has passed
    promoting: bool = False  # from here on this node may have taken writes
    served: bool = False  # was a ready primary since PostgreSQL last started
    unwell_since: float | None = None
    well_since: float | None = None
    full_since: float | None = None
    inherited_illness: bool = False  # both end once it has been well for `ttl`
    has_crashed: bool = False
    last_position: int = 0

    flushed: dict[str, int] = field(default_factory=dict)
    behind_since: dict[str, float] = field(default_factory=dict)
    names_since: float = NEVER
    proof: tuple[StandbyNames, int] | None = None  # a position read under these names
    starved: bool = False
    writes_wait: bool = False
    stopped_cleanly: bool = False
    resumed: tuple[float, int] | None = None  # when a gated server came up, and at what position
    request_since: float | None = None
    status_at: float = NEVER


@dataclass(slots=True)
class Election:
    began: float
    basis: dict[str, int]
    cause: str
    silent_for: float
    reports: dict[str, Report | None] = field(default_factory=dict)  # None: it did not answer
    polled_at: dict[str, float] = field(default_factory=dict)
    sealing: bool = False
    ranked_at: float | None = None
    standing: bool = False  # wants its own position final
    source: Member | None = None  # the member that it catches up from


@dataclass(slots=True)
class Sealed:
    revision: int
    at: float
    position: int | None = None
    heard_leader: bool = False


@dataclass(slots=True)
class FailsafePromise:
    since: float
    until: float
    leader: str | None = None
    call: FailsafeCall | None = None  # None: assumed, because the agent has just started


class Answerer(Enum):
    """Who answers at this node's own REST address."""

    UNKNOWN = auto()
    NOBODY = auto()
    THIS_AGENT = auto()
    ANOTHER_AGENT = auto()


@dataclass(slots=True)
class Backlog:
    """This node's part in archiving the files of `/unarchived`."""

    listed: WalFiles = NO_FILES
    grew_at: float = NEVER
    held: WalFiles = NO_FILES
    unlisted: WalFiles = NO_FILES
    archived: WalFiles = NO_FILES  # by this node, and still listed
    kept_at: float = NEVER
    searched_at: float = NEVER


@dataclass(slots=True)
class Timelines:
    """What the archive has said about its timelines."""

    highest: int = 0
    asked_at: float = NEVER
    answered_at: float = NEVER  # it had none beyond the highest
    sure_at: float = NEVER  # the same, and it gave the witness
    near_since: float | None = None


@dataclass(slots=True)
class State:
    node: Node
    local: Local
    guard: Guarded | None  # None while unknown
    started: float
    promised_at: float
    adopting_since: float | None  # a primary found running may stay up while it gets a permit
    failsafe_promise: FailsafePromise | None

    view: Cluster = field(default_factory=Cluster)
    has_view: bool = False
    view_sent: float = NEVER
    view_received: float = NEVER
    changed_at: float = NEVER
    known: dict[str, Member] = field(default_factory=dict)  # outlives the members' keys

    lease: Lease | None = None
    lease_doubted: bool = False
    renewing_since: float | None = None

    tenure: Tenure | None = None
    claim: Claim | None = None
    election: Election | None = None
    sealed: Sealed | None = None
    takeover: Takeover | None = None
    ended: Tenure | None = None  # the last tenure, until its key is gone
    stand_back_until: float = NEVER
    gave_way_at: float = NEVER  # to voters that could not reach this node
    reaching_since: float | None = None
    reached_at: float = NEVER
    unreachable: dict[str, bool] = field(default_factory=dict)

    answerer: Answerer = Answerer.UNKNOWN
    identified_at: float = NEVER
    backlog: Backlog = field(default_factory=Backlog)
    timelines: Timelines = field(default_factory=Timelines)

    damage: Damage | None = None
    not_behind_at: float = NEVER
    not_behind: frozenset[str] = frozenset()  # voters that sealed at or past this node's position
    catch_up_to: int | None = None
    followed_at: float = NEVER
    cascade_after: float = NEVER  # until then it streams from the leader, as its source failed it
    launched_at: float = NEVER
    restarting: int | None = None  # the postmaster that an operator wants replaced
    start_wanted: bool = False  # an operator's command, which a pause does not hold up
    stopping: bool = False
    leaving_since: float | None = None

    looking_since: float | None = None
    published_at: float = NEVER
    slots_kept: tuple[object, ...] = ()
    slots_at: float = NEVER
    room_at: float = NEVER
    slot_seen: dict[str, float] = field(default_factory=dict)

    running: dict[str, Action] = field(default_factory=dict)
    cancelled: set[str] = field(default_factory=set)
    backoff: dict[tuple[str, type], tuple[float, float]] = field(default_factory=dict)
    blocker: Blocker | None = None

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def settings(self) -> Settings:
        return self.node.settings

    @property
    def sync(self) -> Sync | None:
        """The `/sync` value that elections follow. Its lease binds even if the mode is off now."""
        sync = self.view.sync
        return sync if self.node.settings.synchronous or (sync and sync.peer_lease) else None

    @property
    def roster(self) -> Roster:
        """As remembered, if etcd has lost it."""
        return self.view.roster or self.local.memory.roster

    @property
    def strict(self) -> bool:
        """Whether commits wait for a standby even when there is none."""
        settings = self.node.settings
        automatic = settings.sync_strict_auto and self.roster.makes_strict
        return settings.synchronous and (settings.sync_strict or automatic)

    @property
    def delayed(self) -> bool:
        return self.node.delayed or self.local.replay_delayed

    @property
    def is_voter(self) -> bool:
        return self.view.sync is not None and self.node.name in self.view.sync.voters

    @property
    def disarmed(self) -> bool:
        return self.guard is not None and self.guard.deadline is None and not self.guard.fired

    def supersedes(self, view: Cluster, sent: float) -> bool:
        """A read that began after the last one ended is newer even if etcd has lost data."""
        return view.revision >= self.view.revision or sent > self.view_received

    def etcd_lost(self, now: float) -> bool:
        since = self.renewing_since
        return since is not None and now >= since + self.node.settings.retry_timeout
