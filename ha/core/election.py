"""Taking over: trigger, ask, seal, choose, acquire.

Every candidate runs this on its own. Nothing here has to agree with the others' conclusions,
because an acquisition is conditional on the revisions that all its evidence was gathered for.
"""

from ha.core import promises
from ha.core.candidacy import stand
from ha.core.cluster import INITIALIZE
from ha.core.local import Data, Role
from ha.core.polls import answers_in, etcd_forgot, peers_of, poll_members, requested
from ha.core.state import Election
from ha.core.turn import Turn


def campaign(turn: Turn) -> None:
    state = turn.state
    cause = _trigger(turn)
    if cause is None:
        state.election = None
        return
    election = state.election
    if election is None or election.basis != state.view.basis:
        sync = state.view.sync
        silent_for = turn.now - state.promised_at if sync and sync.peer_lease else 0
        election = state.election = Election(turn.now, state.view.basis, cause, silent_for)
    turn.look_eagerly(election.began)
    if unfit := promises.unfit_to_lead(state, turn.now):
        turn.reached(state.stand_back_until)
        turn.wait(f"{cause}, but this node may not lead: {unfit}")
        election.standing, election.source = False, None
        return
    if _nobody_else_writes(turn, election):
        stand(turn, election)
    poll_members(turn, election)


def _trigger(turn: Turn) -> str | None:
    state = turn.state
    view, sync, lease = state.view, state.sync, state.lease
    if not state.has_view or state.local.data is not Data.READY:
        return None
    if view.system_id == "" and (lease is None or view.leases.get(INITIALIZE) != lease.id):
        return None
    if state.settings.pause and state.local.role is not Role.PRIMARY and not requested(state):
        if view.leader is None:
            turn.wait("there is no leader, but the cluster is paused", "ha resume")
        return None
    if view.leader == state.name:
        return "the leader key names this node, which has no permit"
    if view.handed_over:
        return f"{view.status.released_by} handed over"
    if view.leader is None:
        return "the leader key is gone" if view.system_id else "etcd holds no cluster"
    leased = sync and sync.peer_lease and sync.leader == view.leader and state.name in sync.voters
    if sync and leased and turn.reached(state.promised_at + sync.peer_lease):
        return f"{view.leader} sent no heartbeat for {sync.peer_lease:g} s"
    return None


def _nobody_else_writes(turn: Turn, election: Election) -> bool:
    """The checks for a key that is gone. A peer lease has its own, in `_ask_and_seal`."""
    state = turn.state
    view, answers = state.view, answers_in(election)
    if view.leader is not None and not etcd_forgot(state):
        return True
    if holders := sorted(name for name, report in answers.items() if report.has_permit):
        turn.wait(f"{election.cause}, but {holders[0]} may still be taking writes")
        return False
    promise = state.failsafe_promise
    if promise and promise.call is None and view.failsafe:
        denied = view.failsafe.keys() - {state.name} <= answers.keys()
        if denied or (state.sync and state.sync.leader == state.name):
            promise = None
    if promise and (promise.call or view.failsafe) and not turn.reached(promise.until):
        turn.wait(f"{election.cause}, but {promise.leader or 'a leader'} may be in failsafe mode")
        return False
    if view.handed_over or (state.sync and state.sync.peer_lease):
        return True
    return peers_of(state).keys() <= election.reports.keys()
