"""What a node does while it holds a permit, and how that ends."""

from dataclasses import replace
from datetime import UTC, datetime

from ha.core import failsafe, permit, slots, voters
from ha.core.actions import (
    SERVER,
    Leased,
    Note,
    PrePromote,
    Promote,
    Publish,
    StartPrimary,
    StartStandby,
    Stop,
    Write,
)
from ha.core.cluster import (
    CONFIG,
    FAILOVER,
    HISTORY,
    INITIALIZE,
    LEADER,
    STATUS,
    SYNC,
    Request,
    Status,
    Sync,
)
from ha.core.follower import launch, restart_if_asked, stop_grace
from ha.core.local import Data, Role
from ha.core.standbys import successors
from ha.core.state import NEVER, Ending, State, Tenure
from ha.core.turn import Turn

WATCHFUL_LOOK = 0.1  # while a voter is falling behind
DEMOTION_GRACE = 1.0  # sessions end at once; only the shutdown checkpoint may be cut short


def lead(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    if tenure.behind_since:
        turn.look_within(WATCHFUL_LOOK)
    tenure.ending = _forced_ending(state, tenure) or tenure.ending or _chosen_ending(turn, tenure)
    if not tenure.lapsed:
        permit.send_heartbeats(turn, tenure)
    if tenure.ending:
        _step_down(turn, tenure, tenure.ending)
        return
    if not state.has_view or not _holds_key(turn, tenure):
        return
    if tenure.promoting:  # a promotion would have to wait for the declaration
        voters.keep_peer_lease(turn, tenure)
    if state.local.role is Role.PRIMARY and state.local.ready:
        if not restart_if_asked(turn):
            voters.keep_voters(turn, tenure)
        _publish_history(turn)
    else:
        _become_primary(turn, tenure)
    voters.write_proposal(turn, tenure)
    failsafe.keep_list(turn, tenure)
    _publish_status(turn, tenure)


def key_changes(state: State, lease: int, sync: Sync | None) -> dict[str, object]:
    """What every transaction that writes the leader key writes with it."""
    changes: dict[str, object] = {
        LEADER: Leased(state.name, lease),
        INITIALIZE: state.local.system_id,
    }
    if sync is not None or SYNC in state.view.revisions:
        changes[SYNC] = sync
    # The last leader's position may include WAL that no commit waited for, and that is now void.
    status = state.view.status
    position = min(status.position, state.local.position or status.position)
    if status.released_by or position < status.position:
        changes[STATUS] = replace(status, position=position, released_by=None)
    return changes


def _holds_key(turn: Turn, tenure: Tenure) -> bool:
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
        changes = key_changes(state, lease.id, sync)
        turn.do(Write(view.basis, changes, reason=f"writing the leader key again: {why}"))
    return False


def _forced_ending(state: State, tenure: Tenure) -> Ending | None:
    view = state.view
    for named in (view.leader, view.sync.leader if view.sync else None):
        if named and named != state.name:
            return Ending(f"etcd names {named} as the leader")
    if view.system_id and view.system_id != state.local.system_id:
        return Ending("etcd holds another cluster's system identifier")
    if tenure.lapsed:
        handing_over = tenure.ending is not None and tenure.ending.hand_over
        return Ending("the permit ran out", hand_over=handing_over)
    return None


def _chosen_ending(turn: Turn, tenure: Tenure) -> Ending | None:
    state = turn.state
    settings, local = state.settings, state.local
    if local.data is not Data.READY:
        return Ending("the data directory is gone or cannot be read", hand_over=True)
    if settings.pause:
        ordered = state.start_wanted or (tenure.claim and tenure.claim.requested)
        if local.role is not Role.PRIMARY and not (ordered and not tenure.served):
            return Ending("the cluster is paused and this node is not a primary", hand_over=True)
        return _switchover(turn, tenure)
    if state.stopping:
        return Ending("the agent is stopping", stop_grace(settings), planned=True, hand_over=True)
    if cause := failsafe.outlast_etcd(turn, tenure):
        return Ending(cause, DEMOTION_GRACE)
    return _illness(turn, tenure) or _switchover(turn, tenure)


def _illness(turn: Turn, tenure: Tenure) -> Ending | None:
    state = turn.state
    settings = state.settings
    since = state.looking_since if tenure.unwell_since is None else tenure.unwell_since
    if since is None:
        return None
    crashed = tenure.served and state.local.pid is None and not state.start_wanted
    # Without voters a failover loses commits, so the local server gets its chance first.
    if crashed and (state.sync or not settings.primary_start_timeout):
        ending = Ending("PostgreSQL has stopped", hand_over=True)
        return ending if successors(state, tenure, turn.now) else None
    if tenure.served and state.local.pid is not None and not state.restarting:
        limit, symptom = settings.retry_timeout, "could not answer or flush"
    else:
        limit = max(settings.primary_start_timeout, settings.retry_timeout)
        symptom = "did not become a primary"
        if state.sync and not state.start_wanted:
            limit = settings.retry_timeout
    if turn.reached(since + limit) and successors(state, tenure, turn.now):
        return Ending(f"PostgreSQL {symptom} for {limit:g} s", hand_over=True, stand_back=True)
    return None


def _switchover(turn: Turn, tenure: Tenure) -> Ending | None:
    state = turn.state
    request, settings = state.view.request, state.settings
    if request is None:
        tenure.request_since = None
        return None
    overdue = 0.0
    if request.leader not in (None, state.name) or request.candidate == state.name:
        return _drop_request(turn, "it was meant for another leader")
    if request.scheduled_at is not None:
        overdue = turn.wall_time - request.scheduled_at
        if settings.pause or not turn.reached(turn.now - overdue):
            return None
    if tenure.request_since is None:
        if overdue > 1.5 * settings.loop_wait:
            return _drop_request(turn, "its time has long passed")
        tenure.request_since = turn.now
    fit = successors(state, tenure, turn.now)
    if request.candidate:
        member = state.view.members.get(request.candidate)
        forced = request.leader is None and not state.sync and member and member.running
        fit = {request.candidate} if forced else fit & {request.candidate}
    elif settings.pause:
        return _drop_request(turn, "a paused cluster needs a named candidate")
    if fit and not tenure.unconfirmed:
        reason = f"an operator asked for a switchover to {request.candidate or 'any standby'}"
        return Ending(reason, stop_grace(settings), planned=True, hand_over=True, stand_back=True)
    if turn.reached(tenure.request_since + settings.retry_timeout):
        return _drop_request(turn, "no standby is fit to take over")
    return None


def _drop_request(turn: Turn, why: str) -> Ending | None:
    expect = turn.state.view.unchanged(LEADER, FAILOVER)
    turn.do(Publish(expect, {FAILOVER: Request()}, reason=f"dropping the switchover: {why}"))
    return None


def _step_down(turn: Turn, tenure: Tenure, ending: Ending) -> None:
    """The tenure is over only once no process could still take a write."""
    state = turn.state
    guard = state.guard
    disarmed = guard is not None and guard.deadline is None and not guard.fired
    left_running = permit.unguarded(state, tenure) and not ending.planned and disarmed
    if tenure.ending_since is None:
        tenure.ending_since = turn.now
    # A hook, a checkpoint and the shutdown may each use up the grace. A hung disk never ends.
    if turn.reached(tenure.ending_since + 3 * ending.grace + state.settings.retry_timeout):
        tenure.lapsed = tenure.abandoned = True
    if state.local.pid is not None and not left_running:
        turn.insist(Stop(ending.grace, ending.planned, reason=f"demoting: {ending.reason}"))
    elif not turn.idle(SERVER):
        if not isinstance(state.running[SERVER], Stop):
            turn.cancel(SERVER)
    else:
        state.tenure, state.ended = None, tenure
        state.followed_at = turn.now  # rejoining waits a moment: first the others must attach
        state.start_wanted = ending.planned and not state.stopping
        if ending.stand_back:
            state.stand_back_until = turn.now + state.settings.retry_timeout
        turn.do(Note(reason=f"no longer the leader: {ending.reason}"))


def _become_primary(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    local = state.local
    turn.look_eagerly(tenure.unwell_since or turn.now)
    if tenure.unconfirmed or local.role is Role.PRIMARY:
        return
    names = voters.names_to_start_with(state, tenure)
    if local.pid is None:
        if local.position is None:
            launch(turn, StartStandby(True, reason="starting PostgreSQL in recovery"))
        elif state.guard and state.guard.deadline is None and turn.idle("guard"):
            until = None if permit.unguarded(state, tenure) else permit.deadline(state, tenure)
            reason = "starting PostgreSQL as the primary: it was stopped cleanly"
            tenure.promoting |= launch(turn, StartPrimary(until, names, reason=reason))
    elif local.position is None:
        return
    elif state.node.has_pre_promote and not tenure.prepared:
        turn.do(PrePromote(reason="running pre_promote"))
    elif permit.guard_agrees(state, tenure):
        tenure.promoting |= turn.do(Promote(names, reason="promoting: this node holds the permit"))


def _publish_status(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    view = state.view
    if CONFIG not in view.revisions:
        reason = "writing /config: etcd has none"
        turn.do(Publish(view.unchanged(CONFIG), {CONFIG: state.node.config}, reason=reason))
    if state.local.role is not Role.PRIMARY or not state.local.answering:
        return
    retained = frozenset(state.slot_seen if state.node.use_slots else ())
    due = turn.reached(tenure.status_at + state.settings.loop_wait)
    if due or retained != view.status.retain_slots:
        status = Status(tenure.last_position, slots.positions(state), retained)
        expect = view.unchanged(LEADER, STATUS)
        if status == view.status or turn.do(Publish(expect, {STATUS: status})):
            tenure.status_at = turn.now


def _publish_history(turn: Turn) -> None:
    state = turn.state
    view, forks = state.view, state.local.history
    if not forks:
        return
    # A predecessor's promotion may have picked the same number.
    if view.timeline == forks[-1].timeline + 1 and view.history[-1].new_leader == state.name:
        return
    recorded = {(fork.timeline, fork.position): fork for fork in view.history}
    time = datetime.fromtimestamp(turn.wall_time, UTC).isoformat()
    history = (
        *(recorded.get((fork.timeline, fork.position), fork) for fork in forks[:-1]),
        replace(forks[-1], time=time, new_leader=state.name),
    )[-state.settings.max_timelines_history :]
    turn.do(Publish(view.unchanged(LEADER, HISTORY), {HISTORY: history}))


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
    position = position or max(view.status.position, ended.last_position if ended else 0)
    changes: dict[str, object] = {
        LEADER: None,
        STATUS: replace(view.status, position=position, released_by=state.name),
    }
    sync = view.sync
    if ended and ended.claim and not ended.promoting and sync and sync.leader == state.name:
        sync = ended.claim.replaced or sync  # it wrote nothing, so the old voters still count
    if sync:
        changes[SYNC] = replace(sync, peer_lease=0)
    turn.do(Write(view.basis, changes, reason="handing over: deleting the leader key"))
    return True
