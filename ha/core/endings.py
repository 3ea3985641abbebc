"""Why a tenure ends, and how."""

from ha.core import failsafe, illness, permit, starvation
from ha.core.actions import (
    SERVER,
    Note,
    Publish,
    Stop,
)
from ha.core.cluster import (
    FAILOVER,
    LEADER,
    Request,
)
from ha.core.follower import stop_grace
from ha.core.local import Data, Role
from ha.core.standbys import successors
from ha.core.state import DEMOTION_GRACE, Ending, State, Tenure
from ha.core.turn import Turn


def forced_ending(state: State, tenure: Tenure) -> Ending | None:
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


def chosen_ending(turn: Turn, tenure: Tenure) -> Ending | None:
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
        last = not successors(state, tenure, turn.now)
        grace = stop_grace(settings)
        return Ending("the agent is stopping", grace, planned=True, hand_over=True, last=last)
    if cause := failsafe.outlast_etcd(turn, tenure):
        return Ending(cause, DEMOTION_GRACE)
    return (
        illness.ending(turn, tenure) or starvation.ending(turn, tenure) or _switchover(turn, tenure)
    )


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


def step_down(turn: Turn, tenure: Tenure, ending: Ending) -> None:
    """The tenure is over only once no process could still take a write."""
    state = turn.state
    guard = state.guard
    left_running = permit.unguarded(state, tenure) and not ending.planned and state.disarmed
    if tenure.ending_since is None:
        tenure.ending_since = turn.now
    # A hook, a checkpoint and the shutdown may each use up the grace. A hung disk never ends.
    if turn.reached(tenure.ending_since + 3 * ending.grace + state.settings.retry_timeout):
        tenure.lapsed = tenure.abandoned = True
        if guard and guard.deadline is not None:  # what SIGKILL has not ended yet cannot commit
            tenure.fenced = turn.reached(guard.deadline + permit.FENCE_MARGIN)
    if state.local.pid is not None and not left_running:
        turn.insist(
            Stop(ending.grace, ending.planned, ending.last, reason=f"demoting: {ending.reason}")
        )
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
