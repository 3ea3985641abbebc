"""Taking over: trigger, ask, seal, choose, acquire.

Every candidate runs this on its own. Nothing here has to agree with the others' conclusions,
because an acquisition is conditional on the revisions that all its evidence was gathered for.
"""

from dataclasses import replace

from ha.core import promises, voters
from ha.core.actions import SERVER, Poll, Write
from ha.core.cluster import FAILOVER, INITIALIZE, SYNC, Request, Sync
from ha.core.leader import key_changes
from ha.core.local import NO_WAIT, Data, Role, Takeover
from ha.core.messages import Report, Seal
from ha.core.permit import safe_until
from ha.core.standbys import names_for
from ha.core.state import Claim, Election, State
from ha.core.turn import Turn

POLL_TIMEOUT = 1.0
SETTLED_POLL = 0.1  # of a member whose answer the election does not wait for
WAL_PAGE = 8192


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
        _stand(turn, election)
    _poll(turn, election)


def _trigger(turn: Turn) -> str | None:
    state = turn.state
    view, sync, lease = state.view, state.sync, state.lease
    if not state.has_view or state.local.data is not Data.READY:
        return None
    if view.system_id == "" and (lease is None or view.leases.get(INITIALIZE) != lease.id):
        return None
    if state.settings.pause and state.local.role is not Role.PRIMARY and not _requested(state):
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


def _requested(state: State) -> bool:
    request = state.view.request
    return request is not None and request.candidate == state.name


def _etcd_forgot(state: State) -> bool:
    return not state.view.system_id or state.view.epoch < state.local.memory.epoch


def _peers(state: State) -> dict[str, str]:
    peers = {**state.local.memory.members, **(state.view.failsafe or {})}
    peers.update((name, member.api_url) for name, member in state.known.items())
    peers.pop(state.name, None)
    return peers


def _poll(turn: Turn, election: Election) -> None:
    state = turn.state
    sync = state.view.sync
    for name, api_url in _peers(state).items():
        member, seal = state.known.get(name), None
        if election.sealing and sync and name in sync.voters and (not member or member.is_ha):
            seal = Seal(election.basis[SYNC], sync.peer_lease)
        poll = Poll(name, api_url, POLL_TIMEOUT, seal)
        last = election.polled_at.get(poll.lane)
        pace, report = turn.pace(election.began), election.reports.get(name)
        if sync and (name not in sync.voters or (report and _vote(state, election, report))):
            pace = max(pace, SETTLED_POLL)
        if (last is None or turn.reached(last + pace)) and turn.do(poll):
            election.polled_at[poll.lane] = turn.now


def _answers(election: Election) -> dict[str, Report]:
    return {name: report for name, report in election.reports.items() if report}


def _nobody_else_writes(turn: Turn, election: Election) -> bool:
    """The checks for a key that is gone. A peer lease has its own, in `_ask_and_seal`."""
    state = turn.state
    view, answers = state.view, _answers(election)
    if view.leader is not None and not _etcd_forgot(state):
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
    return _peers(state).keys() <= election.reports.keys()


def _stand(turn: Turn, election: Election) -> None:
    """Picks the rules that this node stands under."""
    state = turn.state
    sync, request = state.sync, state.view.request
    overruled = _requested(state) and request is not None and request.leader is None
    # An operator's failover skips the checks, but a lossless election gets its chance first.
    if overruled and state.view.leader is None:
        lossless = sync is not None and state.name in sync.voters
        if not lossless or turn.reached(election.began + state.settings.patience):
            if _my_turn(turn, election, _rivals(election), may_lose=True):
                _acquire(turn, election)
            return
    if _etcd_forgot(state):
        _stand_after_data_loss(turn, election)
    elif sync is None:
        _stand_without_voters(turn, election)
    elif sync.leader == state.name:
        _stand_again(turn, election, sync)
    elif state.name in sync.voters and state.local.role is not Role.PRIMARY:
        _stand_as_voter(turn, election, sync)
    else:
        safe = ", ".join(sorted({*sync.voters, sync.leader})) or "nobody, as /sync is damaged,"
        _blocked(turn, f"only {safe} can be sure to hold every commit", "any that it never got")


def _blocked(turn: Turn, reason: str, commits: str) -> None:
    override = f"ha failover --candidate {turn.state.name}"
    turn.wait(reason, override, f"acknowledged commits: {commits}")


def _rivals(election: Election) -> dict[str, Report]:
    return {name: r for name, r in _answers(election).items() if r.position is not None}


def _everyone_asked(state: State, election: Election) -> bool:
    return _peers(state).keys() - {state.view.status.released_by} <= election.reports.keys()


def _stand_after_data_loss(turn: Turn, election: Election) -> None:
    state = turn.state
    answers = _answers(election)
    missing = sorted(
        name
        for name in state.local.memory.members.keys() - {state.name}
        if name not in answers or (answers[name].has_data and answers[name].position is None)
    )
    if missing:
        reason = f"etcd has lost the cluster's keys, and {', '.join(missing)} may hold newer data"
        _blocked(turn, reason, "any that only those members hold")
    elif _everyone_asked(state, election) and _my_turn(turn, election, _rivals(election)):
        _acquire(turn, election)


def _stand_without_voters(turn: Turn, election: Election) -> None:
    state = turn.state
    view, local = state.view, state.local
    if local.position is None:
        turn.wait("PostgreSQL has not told its position yet")
    elif (lag := view.status.position - local.position) > state.settings.maximum_lag_on_failover:
        _blocked(turn, "it lags by more than maximum_lag_on_failover", f"{lag} bytes of WAL")
    elif local.timeline < view.timeline:
        reason = f"it is on timeline {local.timeline}, and the cluster on {view.timeline}"
        _blocked(turn, reason, "all on the later timelines")
    elif local.role is Role.PRIMARY and view.leader == state.name:
        _acquire(turn, election)
    elif _everyone_asked(state, election):
        # While the key names this node nobody else campaigns, so there is no one to defer to.
        rivals = _rivals(election)
        if view.leader == state.name:
            rivals = {name: replace(r, may_lead=False) for name, r in rivals.items()}
        if _my_turn(turn, election, rivals, may_lose=True):
            _acquire(turn, election)


def _stand_again(turn: Turn, election: Election, sync: Sync) -> None:
    """The node that `/sync` names holds every commit, unless its disk went back in time."""
    state = turn.state
    local, recorded = state.local, state.view.status.position
    if local.role is not Role.PRIMARY:
        if sync.voters and not turn.reached(election.began + state.settings.patience):
            turn.wait("letting the voters go first")
            return
        election.standing = True
    if local.position is None or (local.role is Role.STANDBY and not local.drained):
        turn.wait("PostgreSQL is still replaying its WAL")
        return
    # A flush that ended on a page boundary may have cut a record that was never completed.
    slack = 0 if recorded % WAL_PAGE else state.settings.maximum_lag_on_failover
    # Only what happened since this node acquired speaks against it; the election voided the rest.
    view = state.view
    outvoted = view.history and view.history[-1].new_leader not in (None, state.name)
    rivals = {
        name: report
        for name, report in _rivals(election).items()
        if report.epoch is None or report.epoch >= view.revision_of(INITIALIZE)
    }
    ahead = [name for name, r in rivals.items() if _is_ahead(r, state, True)]
    if local.role is Role.PRIMARY:  # it moves on, so a later report proves nothing
        ahead = [name for name, r in rivals.items() if r.timeline > local.timeline]
    if local.position < recorded - slack or (not outvoted and local.timeline < state.view.timeline):
        _blocked(turn, "its data is older than what it once published", "all since then")
    elif ahead:
        _blocked(turn, f"{ahead[0]} is ahead of this node", f"those that only {ahead[0]} holds")
    elif state.view.leader == state.name or _everyone_asked(state, election):
        _acquire(turn, election, replace(sync, peer_lease=0))


def _stand_as_voter(turn: Turn, election: Election, sync: Sync) -> None:
    state = turn.state
    if not _ask_and_seal(turn, election, sync):
        return
    sealed = {
        name: replace(report, position=position)
        for name, report in _answers(election).items()
        if name in sync.voters and (position := _vote(state, election, report)) is not None
    }
    mine = promises.sealed_position(state, turn.now)
    if mine is not None:
        state.behind = frozenset(
            n for n, report in sealed.items() if (report.position or 0) >= mine
        )
    if not state.local.memory.vouched:
        _blocked(turn, "it has not caught up since its data was replaced", "any that it lacks")
    elif mine is None or len(sealed) < sync.quorum:
        missing = ", ".join(sorted(sync.voters - sealed.keys() - ({state.name} if mine else set())))
        reason = f"it needs the final positions of {sync.quorum + 1} voters, and lacks {missing}"
        _blocked(turn, reason, f"any that only {missing} and {sync.leader} hold")
    elif _my_turn(turn, election, sealed):
        others = sync.voters - {state.name}
        level = all(name in sealed and sealed[name].position == mine for name in others)
        names = names_for(state.settings, others if level else frozenset())
        _acquire(turn, election, voters.listing(state.name, names))


def _ask_and_seal(turn: Turn, election: Election, sync: Sync) -> bool:
    """Seals nobody until enough voters are free, so that one deaf voter disturbs nothing."""
    state = turn.state
    if not turn.reached(state.promised_at + sync.peer_lease):
        turn.wait(f"{election.cause}, but {sync.leader} still has this node's promise")
        return False
    if not election.sealing and sync.peer_lease:
        free = [
            name
            for name, report in _answers(election).items()
            if name in sync.voters and (not report.is_ha or report.silent_for >= sync.peer_lease)
        ]
        if len(free) < sync.quorum:
            needed = f"it needs {sync.quorum + 1} voters that answer and hear no leader"
            _blocked(turn, f"{election.cause}; {needed}", "any that only the silent voters hold")
            return False
    election.sealing = True
    promises.accept_seal(state, Seal(election.basis[SYNC], sync.peer_lease), turn.now)
    return state.sealed is not None and state.sealed.revision == election.basis[SYNC]


def _vote(state: State, election: Election, report: Report) -> int | None:
    if not report.is_ha:  # Patroni cannot seal; a leader without its key has stopped
        return report.position if state.view.leader is None and not report.has_permit else None
    lease = state.view.sync.peer_lease if state.view.sync else 0
    sealed = report.sealed_revision == election.basis[SYNC] and report.silent_for >= lease
    return report.sealed_position if sealed else None


def _is_ahead(report: Report, state: State, by_timeline_alone: bool = False) -> bool:
    local = state.local
    if report.timeline > local.timeline:
        return True
    if by_timeline_alone and 0 < report.timeline < local.timeline:
        return False
    return (report.position or 0) > (local.position or 0)


def _my_turn(
    turn: Turn, election: Election, rivals: dict[str, Report], may_lose: bool = False
) -> bool:
    """Waits for each better candidate in turn, then catches up from whoever is ahead."""
    state = turn.state
    local, patience = state.local, state.settings.patience
    if local.role is Role.PRIMARY:
        return not any(report.timeline > local.timeline for report in rivals.values())
    if local.position is None:
        turn.wait("PostgreSQL has not told its position yet")
        return False
    if election.ranked_at is None:
        election.ranked_at = turn.now
    wanted = state.view.request.candidate if state.view.request else None

    def rank(item: tuple[str, Report]) -> tuple[object, ...]:
        name, report = item
        return name != wanted, -report.timeline, -(report.position or 0), -report.priority, name

    field = {**rivals, state.name: promises.report(state, turn.now)}
    order = [name for name, report in sorted(field.items(), key=rank) if report.may_lead]
    my_time = election.ranked_at + order.index(state.name) * patience
    election.source = None
    if not turn.reached(my_time):
        turn.wait(f"{order[0]} is the better candidate")
        return False

    # Voters share one history, so among them a higher position always counts.
    ahead = {n: r for n, r in rivals.items() if _is_ahead(r, state, not election.sealing)}
    if ahead and not (may_lose and turn.reached(my_time + patience)):
        best = max(ahead, key=lambda name: (ahead[name].timeline, ahead[name].position))
        election.source = state.known.get(best)
        _blocked(turn, f"{best} is ahead of this node", f"those that only {best} holds")
        return False
    election.standing = True
    return local.role is Role.STOPPED or (local.detached and local.drained)


def _acquire(turn: Turn, election: Election, sync: Sync | None = None) -> None:
    state = turn.state
    view, lease, settings = state.view, state.lease, state.settings
    if lease is None or not turn.idle(SERVER):
        return
    if safe_until(lease.sent, lease.ttl) < turn.now + settings.retry_timeout:
        return  # a renewal is under way
    first_names = NO_WAIT
    if settings.synchronous:
        sync = sync or Sync(state.name)
        others = view.sync.voters - {state.name} if view.sync else frozenset()
        first_names = names_for(settings, others)
    changes = key_changes(state, lease.id, sync)
    if view.request:
        changes[FAILOVER] = Request()
    if not turn.do(Write(election.basis, changes, reason=f"taking the lead: {election.cause}")):
        return
    previous = view.leader or view.status.released_by or (view.sync and view.sync.leader) or None
    phases = {"detect": election.silent_for, "seal": turn.now - election.began}
    takeover = Takeover(turn.wall_time, previous, election.cause, phases)
    state.claim = Claim(
        basis=election.basis,
        lease=lease,
        first_names=first_names,
        replaced=view.sync if election.sealing else None,
        takeover=takeover if view.system_id and state.local.role is not Role.PRIMARY else None,
        sent=state.claim.sent if state.claim else turn.now,
        requested=_requested(state),
    )
