"""A member's side of the protocol: promises to the leader, seals for candidates, failsafe.

A promise and a seal exclude each other. A seal needs the last promise to have run out, and a
sealed voter promises nothing until the revision that it sealed can no longer be elected on.
"""

from enum import Enum
from urllib.parse import urlsplit

from ha.core.actions import SERVER, Write
from ha.core.cluster import SYNC, Cluster
from ha.core.local import Data, Role
from ha.core.messages import FailsafeCall, Heartbeat, Report, Seal
from ha.core.state import FailsafePromise, Sealed, State
from ha.core.succession import Unfit
from ha.core.turn import Turn


class FailsafeAnswer(Enum):
    ACCEPTED = "Accepted"
    LEADING = "Running as a leader"
    MODE_OFF = "Failsafe mode is off"


def address_of(conn_url: str) -> str:
    return urlsplit(conn_url).netloc


def attached_to(state: State, conn_url: str) -> bool:
    upstream = state.local.upstream
    return upstream is not None and upstream.address == address_of(conn_url)


def accept_heartbeat(state: State, heartbeat: Heartbeat, now: float) -> bool:
    if state.has_view:
        sync = state.view.sync
        if sync is None or sync.leader != heartbeat.leader:
            return False
    elif not attached_to(state, heartbeat.conn_url):
        return False  # it may have been sealed before it restarted
    if state.sealed:
        state.sealed.heard_leader = True
        return False
    state.promised_at = now
    return True


def accept_seal(state: State, seal: Seal, now: float) -> None:
    highest = max(state.view.revision_of(SYNC), state.sealed.revision if state.sealed else 0)
    if not state.has_view or state.tenure or seal.revision < highest:
        return
    if now < state.promised_at + seal.peer_lease:
        return
    if state.sealed is None or state.sealed.revision != seal.revision:
        state.sealed = Sealed(seal.revision, now)


def accept_failsafe(state: State, call: FailsafeCall, now: float) -> FailsafeAnswer:
    if not state.settings.failsafe_mode:
        return FailsafeAnswer.MODE_OFF
    if state.claim or has_permit(state):
        return FailsafeAnswer.LEADING
    until = now + max(state.settings.ttl, call.ttl)
    state.failsafe_promise = FailsafePromise(now, until, call.name, call)
    if state.sealed:
        state.sealed.heard_leader = True
    return FailsafeAnswer.ACCEPTED


def has_permit(state: State) -> bool:
    return not state.tenure.fenced if state.tenure else state.local.role is Role.PRIMARY


def handicap(state: State) -> str | None:
    """Published, so that no leader hands over to this node."""
    if state.node.watchdog_failed:
        return Unfit.WATCHDOG.value
    return "its disk is full" if state.local.disk_full else None


def unfit_to_lead(state: State, now: float) -> str | None:
    listed = state.view.failsafe
    if state.node.tags.failover_priority <= 0:
        return "its tags forbid failover"
    if state.stopping:
        return "it is shutting down"
    if state.tenure and state.tenure.abandoned:
        return "its PostgreSQL does not stop"
    if state.node.watchdog_failed:
        return Unfit.WATCHDOG
    if state.local.data is not Data.READY or (state.damage and not state.is_voter):
        return "its data directory needs repair"
    if state.settings.failsafe_mode and listed and state.name not in listed:
        return "it is missing from /failsafe"
    if now < state.stand_back_until:
        return "it has just given up the lead"
    if state.etcd_lost(now):
        return "it cannot reach etcd"
    return None


def sealed_position(state: State, now: float) -> int | None:
    """The position that a candidate must reach, if this node's word can be trusted."""
    sealed, local = state.sealed, state.local
    if sealed is None or not local.memory.vouched or local.data is not Data.READY:
        return None
    if SERVER not in state.running and local.final_position is not None:
        sealed.position = local.final_position
    # A seal assumed at start does not prove that the promise before it has run out.
    sync = state.view.sync
    same = sync is not None and state.view.revision_of(SYNC) == sealed.revision
    promising = sync is not None and same and now < state.promised_at + sync.peer_lease
    return None if promising else sealed.position


def report(state: State, now: float) -> Report:
    local = state.local
    return Report(
        is_ha=True,
        has_permit=has_permit(state),
        may_lead=local.position is not None and unfit_to_lead(state, now) is None,
        # With a full disk it comes last, but can still serve reads if nobody else may lead.
        priority=0 if local.disk_full else state.node.tags.failover_priority,
        has_data=local.data is Data.READY,
        timeline=local.timeline,
        # A server that will not stop has no position that anyone could rely on.
        position=None if state.tenure and state.tenure.abandoned else local.position,
        epoch=local.memory.epoch,
        silent_for=now - state.promised_at,
        sealed_revision=state.sealed.revision if state.sealed else 0,
        sealed_position=sealed_position(state, now),
        delayed=state.delayed,
        instance=state.node.instance,
    )


def resume_seal(state: State, first: Cluster, now: float) -> None:
    """A voter that starts away from its leader may have given its word before the restart."""
    if first.sync and state.name in first.sync.voters:
        leader = first.members.get(first.sync.leader)
        if leader is None or not attached_to(state, leader.conn_url):
            state.sealed = Sealed(first.revision_of(SYNC), now)


def review_promises(state: State, sent: float) -> None:
    """Drops what the new view, read from `sent` on, shows to be void."""
    view, sealed, promise = state.view, state.sealed, state.failsafe_promise
    if sealed:
        revision = view.revision_of(SYNC)
        # A lower revision in a read that began after the seal means that etcd lost data.
        if revision > sealed.revision or (revision < sealed.revision and sent > sealed.at):
            state.sealed = None
    if promise and sent >= promise.since:
        promise.leader = promise.leader or view.leader
        if view.handed_over or view.leader not in (None, promise.leader):
            state.failsafe_promise = None


def void_needless_seal(turn: Turn) -> None:
    """Under a running leader, moves `/sync` to a new revision, on which nobody is sealed."""
    state = turn.state
    view, sealed = state.view, state.sealed
    if sealed is None or view.sync is None or view.revision_of(SYNC) != sealed.revision:
        return
    replaceable = view.leader in (None, state.name) or (
        view.leader == view.sync.leader and view.sync.peer_lease > 0
    )
    if sealed.heard_leader or (not replaceable and state.view_sent >= sealed.at):
        reason = "rewriting /sync to void this node's seal: the leader is running"
        turn.do(Write(view.unchanged(SYNC), {SYNC: view.sync}, reason=reason))
