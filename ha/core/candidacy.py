"""The conditions on which this node may acquire, for each position that it can be in."""

from dataclasses import replace

from ha.core import promises, voters
from ha.core.actions import SERVER, Write
from ha.core.cluster import FAILOVER, INITIALIZE, ROSTER, SYNC, Request, Sync
from ha.core.key import key_changes, lost_wal
from ha.core.local import NO_WAIT, Role, Takeover
from ha.core.messages import Seal
from ha.core.permit import safe_until
from ha.core.polls import (
    answers_in,
    etcd_forgot,
    everyone_asked,
    requested,
    rivals_in,
    vote_of,
)
from ha.core.ranking import blocked, is_ahead, my_turn
from ha.core.roster import is_lone_survivor
from ha.core.standbys import names_for
from ha.core.state import Claim, Election, State
from ha.core.turn import Turn


def _overruled(state: State) -> bool:
    request = state.view.request
    return requested(state) and request is not None and request.leader is None


def stand(turn: Turn, election: Election) -> None:
    """Picks the rules that this node stands under."""
    state = turn.state
    sync = state.sync
    # An operator's failover skips the checks, but a lossless election gets its chance first.
    if _overruled(state) and state.view.leader is None:
        lossless = sync is not None and state.name in sync.voters
        if not lossless or turn.reached(election.began + state.settings.patience):
            if my_turn(turn, election, rivals_in(election), may_lose=True):
                acquire(turn, election)
            return
    if etcd_forgot(state):
        _stand_after_data_loss(turn, election)
    elif sync is None:
        _stand_without_voters(turn, election)
    elif sync.leader == state.name:
        _stand_again(turn, election, sync)
    elif state.name in sync.voters and state.local.role is not Role.PRIMARY:
        _stand_as_voter(turn, election, sync)
    else:
        safe = ", ".join(sorted({*sync.voters, sync.leader})) or "nobody, as /sync is damaged,"
        blocked(turn, f"only {safe} can be sure to hold every commit", "any that it never got")


def _stand_after_data_loss(turn: Turn, election: Election) -> None:
    state = turn.state
    answers = answers_in(election)
    missing = sorted(
        name
        for name in state.local.memory.members.keys() - {state.name}
        if name not in answers or (answers[name].has_data and answers[name].position is None)
    )
    if missing:
        reason = f"etcd has lost the cluster's keys, and {', '.join(missing)} may hold newer data"
        blocked(turn, reason, "any that only those members hold")
    elif everyone_asked(state, election) and my_turn(turn, election, rivals_in(election)):
        acquire(turn, election)


def _stand_without_voters(turn: Turn, election: Election) -> None:
    state = turn.state
    view, local = state.view, state.local
    if local.position is None:
        turn.wait("PostgreSQL has not told its position yet")
    elif (lag := view.status.position - local.position) > state.settings.maximum_lag_on_failover:
        blocked(turn, "it lags by more than maximum_lag_on_failover", f"{lag} bytes of WAL")
    elif local.timeline < view.timeline:
        reason = f"it is on timeline {local.timeline}, and the cluster on {view.timeline}"
        blocked(turn, reason, "all on the later timelines")
    elif local.role is Role.PRIMARY and view.leader == state.name:
        acquire(turn, election)
    elif everyone_asked(state, election):
        # While the key names this node nobody else campaigns, so there is no one to defer to.
        rivals = rivals_in(election)
        if view.leader == state.name:
            rivals = {name: replace(r, may_lead=False) for name, r in rivals.items()}
        if my_turn(turn, election, rivals, may_lose=True):
            acquire(turn, election)


def _stand_again(turn: Turn, election: Election, sync: Sync) -> None:
    """The node that `/sync` names holds every commit, unless its disk went back in time."""
    state = turn.state
    local = state.local
    if local.role is not Role.PRIMARY:
        if sync.voters and not turn.reached(election.began + state.settings.patience):
            turn.wait("letting the voters go first")
            return
        election.standing = True
    if local.position is None or (local.role is Role.STANDBY and not local.drained):
        turn.wait("PostgreSQL is still replaying its WAL")
        return
    # Only what happened since this node acquired speaks against it; the election voided the rest.
    view = state.view
    outvoted = view.history and view.history[-1].new_leader not in (None, state.name)
    rivals = {
        name: report
        for name, report in rivals_in(election).items()
        if report.epoch is None or report.epoch >= view.revision_of(INITIALIZE)
    }
    ahead = [name for name, r in rivals.items() if is_ahead(r, state, True)]
    if local.role is Role.PRIMARY:  # it moves on, so a later report proves nothing
        ahead = [name for name, r in rivals.items() if r.timeline > local.timeline]
    if lost_wal(state) or (not outvoted and local.timeline < state.view.timeline):
        blocked(turn, "its data is older than what it once published", "all since then")
    elif ahead:
        blocked(turn, f"{ahead[0]} is ahead of this node", f"those that only {ahead[0]} holds")
    elif state.view.leader == state.name or everyone_asked(state, election):
        acquire(turn, election, replace(sync, peer_lease=0))


def _stand_as_voter(turn: Turn, election: Election, sync: Sync) -> None:
    state = turn.state
    if not _ask_and_seal(turn, election, sync):
        return
    sealed = {
        name: replace(report, position=position)
        for name, report in answers_in(election).items()
        if name in sync.voters and (position := vote_of(state, election, report)) is not None
    }
    mine = promises.sealed_position(state, turn.now)
    if mine is not None:
        state.not_behind_at = turn.now
        state.not_behind = frozenset(
            n for n, report in sealed.items() if (report.position or 0) >= mine
        )
    if not state.local.memory.vouched:
        blocked(turn, "it has not caught up since its data was replaced", "any that it lacks")
    elif mine is None or len(sealed) < sync.quorum:
        missing = ", ".join(sorted(sync.voters - sealed.keys() - ({state.name} if mine else set())))
        reason = f"it needs the final positions of {sync.quorum + 1} voters, and lacks {missing}"
        blocked(turn, reason, f"any that only {missing} and {sync.leader} hold")
    elif my_turn(turn, election, sealed):
        others = sync.voters - {state.name}
        level = all(name in sealed and sealed[name].position == mine for name in others)
        names = names_for(state, others if level else frozenset())
        acquire(turn, election, voters.listing(state.name, names))


def _ask_and_seal(turn: Turn, election: Election, sync: Sync) -> bool:
    """Seals nobody until enough voters are free, so that one deaf voter disturbs nothing."""
    state = turn.state
    if not turn.reached(state.promised_at + sync.peer_lease):
        turn.wait(f"{election.cause}, but {sync.leader} still has this node's promise")
        return False
    if not election.sealing and sync.peer_lease:
        free = [
            name
            for name, report in answers_in(election).items()
            if name in sync.voters and (not report.is_ha or report.silent_for >= sync.peer_lease)
        ]
        if len(free) < sync.quorum:
            needed = f"it needs {sync.quorum + 1} voters that answer and hear no leader"
            blocked(turn, f"{election.cause}; {needed}", "any that only the silent voters hold")
            return False
    election.sealing = True
    promises.accept_seal(state, Seal(election.basis[SYNC], sync.peer_lease), turn.now)
    return state.sealed is not None and state.sealed.revision == election.basis[SYNC]


def acquire(turn: Turn, election: Election, sync: Sync | None = None) -> None:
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
        first_names = names_for(state, others)
    changes = key_changes(state, lease.id, sync, state.local.position)
    if view.request:
        changes[FAILOVER] = Request()
    reason = f"taking the lead: {election.cause}"
    if _overruled(state) and state.strict and not settings.sync_strict:
        if not everyone_asked(state, election):
            return
        if is_lone_survivor(state.roster, answers_in(election)):
            changes[ROSTER], first_names = replace(state.roster, suspended=True), NO_WAIT
            reason += "; as a lone survivor it takes writes with one copy until a voter returns"
    if not turn.do(Write(election.basis, changes, reason=reason)):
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
        requested=requested(state),
        after_illness=view.status.fell_ill and view.status.released_by != state.name,
        resumes=view.sync is None or view.sync.leader == state.name,
    )
