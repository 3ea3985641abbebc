"""What the cluster promises right now about durability, one writer and failover time."""

from dataclasses import dataclass
from enum import StrEnum

from ha.core.cluster import STRICT_FROM, Roster, Sync
from ha.core.settings import Settings


class Level(StrEnum):
    """The weakest point of the promise. The first that applies is the level."""

    PAUSED = "paused"
    NO_LEADER = "no-leader"
    UNFENCED = "unfenced"
    ASYNCHRONOUS = "asynchronous"
    NO_FAILOVER = "no-failover"
    SYNCHRONOUS = "synchronous"
    PEER_LEASE = "peer-lease"


class Strictness(StrEnum):
    """Whether commits wait for a standby even when there is none. Only `ON` promises that."""

    ON = "on"
    OFF = "off"
    # The rest are states of `synchronous_mode_strict: auto`.
    TOO_FEW = "too-few-members"
    SUSPENDED = "suspended"
    MISREAD = "read-as-false"
    UNCONFIRMED = "unconfirmed"


_ONE_DISK = "With no standby left, commits may rest on one disk"
_COPIES = {
    Strictness.ON: "Strict mode is in force: no commit is acknowledged from one disk alone.",
    Strictness.OFF: f"{_ONE_DISK}: strict mode is off.",
    Strictness.TOO_FEW: (
        f"{_ONE_DISK}: `auto` is not strict until the roster has {STRICT_FROM} members that could"
        " vote."
    ),
    Strictness.SUSPENDED: f"{_ONE_DISK}: `ha failover` has suspended `auto` until a voter returns.",
    Strictness.MISREAD: f"{_ONE_DISK}: the leader (Patroni or an old `ha`) reads `auto` as false.",
    Strictness.UNCONFIRMED: "`auto` calls for strict mode, which only a leader itself can confirm.",
}


@dataclass(frozen=True, slots=True)
class Service:
    """What the leader does for want of a standby."""

    strictness: Strictness
    writes_wait: bool = False
    gated: bool = False

    @property
    def hindrances(self) -> list[str]:
        found = {
            "Writes are blocked until a standby confirms them.": self.writes_wait,
            "Clients are kept out until a voter holds all of the leader's WAL.": self.gated,
        }
        return [sentence for sentence, applies in found.items() if applies]


@dataclass(frozen=True, slots=True)
class Guarantee:
    level: Level
    sentence: str
    service: Service


def strictness(settings: Settings, roster: Roster, said: bool | None, misreads: bool) -> Strictness:
    """`said` is the leader's own `State.strict`; `misreads`, that it takes `auto` for false."""
    if said:
        return Strictness.ON
    if not settings.synchronous:
        return Strictness.OFF
    if not settings.sync_strict_auto:  # every agent reads true and false alike
        return Strictness.ON if settings.sync_strict and said is None else Strictness.OFF
    if misreads:
        return Strictness.MISREAD
    if roster.suspended:
        return Strictness.SUSPENDED
    return Strictness.UNCONFIRMED if roster.makes_strict else Strictness.TOO_FEW


def guarantee(
    sync: Sync | None, settings: Settings, leader: str | None, fenced: bool, service: Service
) -> Guarantee:
    """`fenced` says whether a guard stands behind the leader."""
    level, durability, failover = _replication(sync, settings)
    writer = "two nodes never take writes at once"
    if settings.pause:
        level, failover = Level.PAUSED, "nothing fails over by itself"
        writer = "the cluster is paused, so nothing prevents a second primary"
    elif leader is None:
        level, failover = Level.NO_LEADER, "there is no leader now"
    elif not fenced:
        level = Level.UNFENCED
        writer = f"no guard stops {leader} from taking writes if its agent hangs"
    sentences = [f"{durability}; {writer}; {failover}."]
    if settings.synchronous:
        sentences.append(_COPIES[service.strictness])
    return Guarantee(level, " ".join(sentences + service.hindrances), service)


def _replication(sync: Sync | None, settings: Settings) -> tuple[Level, str, str]:
    by_key = f"a lost primary is replaced in about {settings.ttl:g} s (ttl)"
    if not settings.synchronous:
        return Level.ASYNCHRONOUS, "A failover can lose the latest acknowledged commits", by_key
    if sync is None:
        return Level.ASYNCHRONOUS, "Until /sync is written, a failover can lose commits", by_key
    if not sync.leader:
        durability = "No standby is known to hold every commit, as /sync is damaged"
        return Level.NO_FAILOVER, durability, "a lost primary is not replaced"
    if not sync.voters:
        durability = f"Only {sync.leader} is sure to hold every acknowledged commit"
        return Level.NO_FAILOVER, durability, "if it is lost, the cluster waits for it"
    voters = ", ".join(sorted(sync.voters))
    holders = f"{sync.copies} of {voters}" if sync.quorum else voters
    durability = f"Every acknowledged commit is on {sync.leader} and on {holders}"
    if not sync.peer_lease:
        return Level.SYNCHRONOUS, durability, by_key
    by_lease = f"a lost primary is replaced in about {sync.peer_lease:g} s (the peer lease)"
    return Level.PEER_LEASE, durability, by_lease
