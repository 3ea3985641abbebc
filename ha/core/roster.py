"""The roster: the cluster's members, dead ones included. Only an operator takes one out."""

from collections.abc import Iterable

from ha.core.actions import Publish
from ha.core.cluster import LEADER, ROSTER, Member, Roster
from ha.core.standbys import streams_here
from ha.core.state import State, Tenure
from ha.core.turn import Turn


def could_vote(member: Member) -> bool:
    """After a failover, a delayed standby does not stream until its delay has passed."""
    return member.tags.sync_priority > 0 and not member.tags.nostream and not member.delayed


def _has_caught_up(state: State, tenure: Tenure, member: Member) -> bool:
    if member.name == state.name:
        return True
    if member.tags.replicatefrom or member.tags.nostream:  # the leader does not see its progress
        return member.running and member.replication_state is not None
    return streams_here(state, member.name) and member.name not in tenure.behind_since


def keep_roster(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    view, roster = state.view, state.roster
    members = dict(roster.members)
    for name, member in view.members.items():
        if name in members or _has_caught_up(state, tenure, member):
            # Patroni publishes `nosync` while it shuts down.
            members[name] = could_vote(member) or (not member.is_ha and members.get(name, False))
    wanted = Roster(members, roster.suspended and not (view.sync and view.sync.voters))
    if members and wanted != view.roster:
        reason = f"writing /roster: {', '.join(sorted(members))}"
        if roster.suspended and not wanted.suspended:
            reason += "; a voter is back, so strict mode applies again"
        turn.do(Publish(view.unchanged(LEADER, ROSTER), {ROSTER: wanted}, reason=reason))


def is_lone_survivor(roster: Roster, others_that_answer: Iterable[str]) -> bool:
    return not any(roster.members.get(name) for name in others_that_answer)
