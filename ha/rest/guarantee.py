"""What the cluster promises right now about durability, one writer and failover time."""

from dataclasses import dataclass
from enum import StrEnum

from ha.core.cluster import Sync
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


@dataclass(frozen=True, slots=True)
class Guarantee:
    level: Level
    sentence: str


def guarantee(sync: Sync | None, settings: Settings, leader: str | None, fenced: bool) -> Guarantee:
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
    return Guarantee(level, f"{durability}; {writer}; {failover}.")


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
