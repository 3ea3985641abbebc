"""A strict primary whose voters are gone acknowledges nothing. They may only be cut off from it.

The primary says in its member key that it is starved. Each voter then tries to reach it and the
other members, and publishes whom it cannot. If enough of them could elect one of their own, the
primary hands over. Otherwise it stays, and serves reads.
"""

import shlex

from ha.core.actions import Reach
from ha.core.cluster import Roster
from ha.core.local import Role
from ha.core.roster import could_vote
from ha.core.standbys import agent_silent, patience, streams_here
from ha.core.state import Ending, State, Tenure
from ha.core.succession import why_unfit
from ha.core.turn import Turn

REACH_EVERY = 0.25
END_STRICT_MODE = "ha config edit --set synchronous_mode_strict=false"


def starved_for(state: State, tenure: Tenure, now: float) -> float:
    """How long too few voters have both confirmed WAL and answered heartbeats."""
    sync, local = state.view.sync, state.local
    if not (state.strict and sync and sync.voters and local.role is Role.PRIMARY):
        return 0

    def lost_for(name: str) -> float:
        member, behind = state.known.get(name), local.at - tenure.behind_since.get(name, local.at)
        heartbeats = state.settings.peer_lease and member is not None and member.is_ha
        return max(behind, now - tenure.promises.get(name, tenure.since) if heartbeats else 0)

    return sorted(map(lost_for, sync.voters))[sync.copies - 1]


def note_starvation(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    tenure.starved = starved_for(state, tenure, turn.now) >= patience(state) / 2
    names = state.local.names_in_force
    too_few = len(names.names - tenure.behind_since.keys()) < names.count
    tenure.writes_wait = state.strict and (names.blocks_writes or (tenure.starved and too_few))
    if tenure.writes_wait:
        loses = "nothing now; later commits have one copy until a standby is back"
        reason = "writes wait for a standby, as strict mode is in force"
        turn.wait(reason, _override(state, tenure, turn.now), loses)


def _override(state: State, tenure: Tenure, now: float) -> str:
    """Only a member whose agent is gone can be removed."""
    roster, others = state.roster, state.roster.members.keys() - {state.name}
    gone = [n for n in others if n not in state.view.members or agent_silent(state, tenure, n, now)]
    gone = sorted(name for name in gone if roster.members[name])
    left = Roster({name: votes for name, votes in roster.members.items() if name not in gone})
    if state.settings.sync_strict or left.makes_strict:
        return END_STRICT_MODE
    return removal_of(*gone)


def removal_of(*names: str) -> str:
    """The command that takes these members out of the roster."""
    dashes = ["--"] * any(name.startswith("-") for name in names)
    return shlex.join(["ha", "member", "remove", *dashes, *names])


def _is_well(state: State, tenure: Tenure, name: str, now: float) -> bool:
    return name in _others(state) and not (
        name in tenure.behind_since or agent_silent(state, tenure, name, now)
    )


def _others(state: State) -> set[str]:
    """The members besides the leader that could confirm a commit."""
    view = state.view
    voters = view.sync.voters if view.sync else frozenset()
    able = {name for name, member in view.members.items() if could_vote(member) or name in voters}
    return able - {view.leader}


def ending(turn: Turn, tenure: Tenure) -> Ending | None:
    state = turn.state
    view, sync = state.view, state.view.sync
    if sync is None or not tenure.starved or tenure.unconfirmed:
        return None
    # A standby that still keeps up will be made a voter instead.
    if any(streams_here(state, n) and _is_well(state, tenure, n, turn.now) for n in view.members):
        return None
    cut_off = {
        name: member
        for name, member in view.members.items()
        if name in sync.voters and state.name in member.unreachable and member.running
    }
    # The winner needs enough voters to be elected, and a standby to acknowledge anything.
    electable = any(
        why_unfit(member, state.settings, sync) is None
        and len(cut_off.keys() - member.unreachable) > sync.quorum
        and _others(state) - member.unreachable - {name}
        for name, member in cut_off.items()
    )
    # If they elected nobody last time, another try would only interrupt the reads again.
    if not electable or not turn.reached(state.gave_way_at + state.settings.ttl):
        return None
    if not turn.reached(turn.now + patience(state) - starved_for(state, tenure, turn.now)):
        return None
    state.gave_way_at = turn.now
    reason = f"writes wait for {', '.join(sorted(cut_off))}, which cannot reach this node"
    return Ending(reason, hand_over=True, stand_back=True)


def probe_starved_leader(turn: Turn) -> None:
    state = turn.state
    view = state.view
    leader = view.members.get(view.leader or "")
    if not (leader and leader.starved and view.sync and state.is_voter):
        state.unreachable, state.reaching_since = {}, None
        return
    if state.reaching_since is None:
        state.reaching_since = turn.now
    if turn.reached(state.reached_at + REACH_EVERY):
        state.reached_at = turn.now
        for name in sorted({leader.name, *_others(state)} - {state.name}):
            turn.do(Reach(name, view.members[name].conn_url, 0.4 * patience(state)))


def unreachable(state: State) -> frozenset[str]:
    """A member that has not answered yet counts as unreachable, once the leader does."""
    view = state.view
    if not (view.sync and state.unreachable.get(view.leader or "")):
        return frozenset()
    others = {view.sync.leader, *_others(state)} - {state.name}
    return frozenset(name for name in others if state.unreachable.get(name, True))
