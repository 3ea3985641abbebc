"""Runs the rules once: from what is known now, to what should be started now."""

from ha.core import election, follower, key, leader, permit, promises, slots, upkeep
from ha.core.actions import SERVER, Exit, Note, Revoke
from ha.core.cluster import MEMBERS, Member
from ha.core.local import Data
from ha.core.state import State
from ha.core.turn import Turn


def decide(state: State, now: float, wall_time: float) -> Turn:
    """Call again after each event and each answer to a member, and at `Turn.wake_at`."""
    turn = Turn(state, now, wall_time)
    permit.note_lapse(state, now)
    if state.tenure:
        leader.lead(turn, state.tenure)
    if state.tenure or _belongs_here(turn):
        if state.tenure is None:
            if not key.release_key(turn):
                election.campaign(turn)
            promises.void_needless_seal(turn)
            follower.follow(turn)
        follower.finish_shutdown(turn)
        if state.leaving_since is None:
            upkeep.publish_member(turn)
            upkeep.keep_files(turn)
            upkeep.keep_memory(turn)
            upkeep.keep_room(turn)
            slots.keep_slots(turn)
    permit.keep_guard(turn)
    if state.stopping:
        _leave(turn)
    if state.leaving_since is None or state.tenure:
        upkeep.keep_lease(turn)
    upkeep.keep_view(turn)
    upkeep.keep_looking(turn)
    if turn.blocker and (state.blocker is None or state.blocker.reason != turn.blocker.reason):
        turn.do(Note(reason=f"waiting: {turn.blocker.reason}"))
    state.blocker = turn.blocker
    return turn


def _belongs_here(turn: Turn) -> bool:
    """A node with another's name, or another cluster's data, touches nothing."""
    state = turn.state
    view, local = state.view, state.local
    if view.system_id and local.data is Data.READY and local.system_id != view.system_id:
        reason = (
            f"the data directory belongs to system {local.system_id}, "
            f"but this cluster is system {view.system_id}"
        )
        turn.do(Exit(failed=True, reason=reason))
        return False
    if twin := _twin(state):
        alike = f", which PostgreSQL cannot tell from {state.name}," * (twin.name != state.name)
        turn.wait(f"the name {twin.name}{alike} is in use at {twin.api_url}")
        if state.stopping:
            turn.do(Exit())
        return False
    return True


def _twin(state: State) -> Member | None:
    """Names that differ only in case or punctuation would share a slot, or count as one voter."""
    view, own_slot = state.view, slots.slot_name(state.name)
    alike = [m for m in view.members.values() if slots.slot_name(m.name) == own_slot]
    if state.lease is not None and view.leases.get(MEMBERS + state.name) == state.lease.id:
        alike = [member for member in alike if member.name < state.name]  # they came together
    return next((member for member in alike if member.api_url != state.node.api_url), None)


def _leave(turn: Turn) -> None:
    """Exits once PostgreSQL is down, or left running by a pause, and etcd has been told."""
    state = turn.state
    paused = state.settings.pause
    if not turn.idle(SERVER) or (not paused and (state.tenure or state.local.pid is not None)):
        return
    if state.leaving_since is None:
        state.leaving_since = turn.now
    if turn.reached(state.leaving_since + state.settings.retry_timeout):
        turn.do(Exit(reason="exiting without etcd's confirmation"))
    elif paused and state.local.pid is not None:
        if state.disarmed:
            turn.do(Exit(reason="exiting; PostgreSQL keeps running, as the cluster is paused"))
    elif state.lease is None:
        if state.disarmed:
            turn.do(Exit(reason="exiting"))
    elif state.view.leader != state.name:
        turn.do(Revoke(state.lease.id))
