"""Writing the leader key, keeping it, and handing it over."""

from dataclasses import replace

from ha.core import archive, permit
from ha.core.actions import (
    Leased,
    Write,
)
from ha.core.cluster import (
    INITIALIZE,
    LEADER,
    STATUS,
    SYNC,
    Sync,
)
from ha.core.local import Data, Role
from ha.core.state import NEVER, State, Tenure
from ha.core.turn import Turn

WAL_PAGE = 8192
LONG_RECORD = 1 << 20


def key_changes(
    state: State, lease: int, sync: Sync | None, position: int | None
) -> dict[str, object]:
    """What every transaction that writes the leader key writes with it."""
    changes: dict[str, object] = {
        LEADER: Leased(state.name, lease),
        INITIALIZE: state.local.system_id,
    }
    if sync is not None or SYNC in state.view.revisions:
        changes[SYNC] = sync
    # The last leader's position may include WAL that no commit waited for, and that is now void.
    # The new one is what `lost_wal` holds this node to.
    status = state.view.status
    position = position or status.position
    changes[STATUS] = replace(status, position=position, released_by=None, fell_ill=False)
    return changes


def lost_wal(state: State) -> bool:
    """Whether this leader's WAL ends before the position that it was elected at, or published."""
    recorded = state.view.status.position
    # A flush that ended on a page boundary may have cut a record that was never completed.
    slack = 0 if recorded % WAL_PAGE else max(LONG_RECORD, state.settings.maximum_lag_on_failover)
    return (state.local.position or 0) < recorded - slack


def holds_key(turn: Turn, tenure: Tenure) -> bool:
    """Puts the key back on this node's lease if it is missing or on another."""
    state = turn.state
    view, lease = state.view, state.lease
    if lease is None:
        return False
    if view.leader == state.name and view.leases.get(LEADER) == lease.id and view.system_id:
        return tenure.key_until != NEVER
    if permit.guard_agrees(state, tenure):  # the new lease may be a shorter one
        why = "it is on another lease" if view.leader else "it is gone while the permit still runs"
        sync = view.sync
        if sync is None or not sync.leader:
            sync = Sync(state.name) if state.settings.synchronous else None
        changes = key_changes(state, lease.id, sync, tenure.last_position)
        turn.do(Write(view.basis, changes, reason=f"writing the leader key again: {why}"))
    return False


def release_key(turn: Turn) -> bool:
    """Hands over a key that names this node though it has no permit. True while it does so."""
    state = turn.state
    view, ended, settings = state.view, state.ended, state.settings
    if view.leader != state.name or state.claim or state.local.role is Role.PRIMARY:
        return False
    patience = max(settings.primary_start_timeout, settings.retry_timeout)
    if not (
        (ended and ended.ending and ended.ending.hand_over)
        or (state.sync and state.sync.voters)
        or state.local.data is not Data.READY
        or state.node.tags.failover_priority <= 0
        or state.stopping
        or settings.pause
        or (state.blocker and state.blocker.override)  # the override needs the key gone
        or (state.election and turn.reached(state.election.began + patience))
    ):
        return False
    position = state.local.position if state.local.was_primary else None
    position = max(position or 0, view.status.position, ended.last_position if ended else 0)
    fell_ill = bool(ended and ended.ending and ended.ending.illness)
    status = replace(view.status, position=position, released_by=state.name, fell_ill=fell_ill)
    archiver, archived = state.local.archiver, status.archived
    if archiver and archived and archiver.timeline == archived.timeline:
        status = replace(status, archived=archive.progress(archiver, archived))
    changes: dict[str, object] = {LEADER: None, STATUS: status}
    sync = view.sync
    if ended and ended.claim and not ended.promoting and sync and sync.leader == state.name:
        sync = ended.claim.replaced or sync  # it wrote nothing, so the old voters still count
    if sync:
        changes[SYNC] = replace(sync, peer_lease=0)
    turn.do(Write(view.basis, changes, reason="handing over: deleting the leader key"))
    return True
