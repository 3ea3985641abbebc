"""Runs the rules once: from what is known now, to what should be started now."""

from ha.core import (
    archive,
    election,
    follower,
    identity,
    key,
    leader,
    permit,
    promises,
    slots,
    starvation,
    timelines,
    upkeep,
)
from ha.core.actions import SERVER, Exit, Note, Revoke
from ha.core.state import State
from ha.core.turn import Turn


def decide(state: State, now: float, wall_time: float) -> Turn:
    """Call again after each event and each answer to a member, and at `Turn.wake_at`."""
    turn = Turn(state, now, wall_time)
    permit.note_lapse(state, now)
    if state.tenure:
        leader.lead(turn, state.tenure)
    if state.tenure or identity.belongs_here(turn):
        if state.tenure is None:
            if not key.release_key(turn):
                election.campaign(turn)
            promises.void_needless_seal(turn)
            follower.follow(turn)
        starvation.probe_starved_leader(turn)
        follower.finish_shutdown(turn)
        if state.leaving_since is None:
            upkeep.publish_member(turn)
            upkeep.keep_files(turn)
            upkeep.keep_memory(turn)
            upkeep.keep_room(turn)
            slots.keep_slots(turn)
            archive.keep_archive(turn)
            timelines.watch_archive(turn)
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
