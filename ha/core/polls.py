"""What a candidate asks the other members, and what it makes of their answers."""

from ha.core.actions import Poll
from ha.core.cluster import SYNC
from ha.core.messages import Report, Seal
from ha.core.state import Election, State
from ha.core.turn import Turn

POLL_TIMEOUT = 1.0
SETTLED_POLL = 0.1  # of a member whose answer the election does not wait for


def requested(state: State) -> bool:
    request = state.view.request
    return request is not None and request.candidate == state.name


def etcd_forgot(state: State) -> bool:
    return not state.view.system_id or state.view.epoch < state.local.memory.epoch


def peers_of(state: State) -> dict[str, str]:
    peers = {**state.local.memory.members, **(state.view.failsafe or {})}
    peers.update((name, member.api_url) for name, member in state.known.items())
    peers.pop(state.name, None)
    return peers


def poll_members(turn: Turn, election: Election) -> None:
    state = turn.state
    sync = state.view.sync
    for name, api_url in peers_of(state).items():
        member, seal = state.known.get(name), None
        if election.sealing and sync and name in sync.voters and (not member or member.is_ha):
            seal = Seal(election.basis[SYNC], sync.peer_lease)
        poll = Poll(name, api_url, POLL_TIMEOUT, seal)
        last = election.polled_at.get(poll.lane)
        pace, report = turn.pace(election.began), election.reports.get(name)
        if sync and (name not in sync.voters or (report and vote_of(state, election, report))):
            pace = max(pace, SETTLED_POLL)
        if (last is None or turn.reached(last + pace)) and turn.do(poll):
            election.polled_at[poll.lane] = turn.now


def answers_in(election: Election) -> dict[str, Report]:
    return {name: report for name, report in election.reports.items() if report}


def rivals_in(election: Election) -> dict[str, Report]:
    return {name: r for name, r in answers_in(election).items() if r.position is not None}


def everyone_asked(state: State, election: Election) -> bool:
    return peers_of(state).keys() - {state.view.status.released_by} <= election.reports.keys()


def vote_of(state: State, election: Election, report: Report) -> int | None:
    if not report.is_ha:  # Patroni cannot seal; a leader without its key has stopped
        return report.position if state.view.leader is None and not report.has_permit else None
    lease = state.view.sync.peer_lease if state.view.sync else 0
    sealed = report.sealed_revision == election.basis[SYNC] and report.silent_for >= lease
    return report.sealed_position if sealed else None
