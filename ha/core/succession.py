"""Whether a standby is fit to succeed the leader, as far as others can tell from outside."""

from enum import StrEnum

from ha.core.cluster import Member, Sync
from ha.core.settings import Settings


class Unfit(StrEnum):
    STOPPED = "it is not running"
    TAGGED = "its tags forbid failover"
    WATCHDOG = "its watchdog is required and cannot be used"
    NO_VOTER = "it is not a voter"
    LAGGING = "it lags by more than maximum_lag_on_failover"
    OLD_TIMELINE = "it is on an old timeline"


def why_unfit(
    member: Member, settings: Settings, sync: Sync | None, lag: int = 0, timeline: int = 0
) -> str | None:
    """`sync` is None without a synchronous mode. `timeline` is the cluster's.

    A caller that cannot be sure of the lag or the timeline leaves it out, and it bars nobody.
    """
    if not member.running:
        return Unfit.STOPPED
    if member.tags.failover_priority <= 0:
        return Unfit.TAGGED
    if member.handicap:
        return member.handicap
    if sync:  # the election proves that a voter holds every commit, whatever its lag
        return None if member.name in sync.voters else Unfit.NO_VOTER
    if lag > settings.maximum_lag_on_failover:
        return Unfit.LAGGING
    return Unfit.OLD_TIMELINE if member.timeline < timeline else None
