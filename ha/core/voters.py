"""Keeps `/sync` and `synchronous_standby_names` in step.

The invariant: any `quorum + 1` voters together hold every acknowledged commit, and include a
node that each future commit must wait for. `covers` states the second half. The first half is
kept by never shrinking the voters or the quorum without a proof of catch-up. Only one of the two
settings is ever in flight.
"""

from dataclasses import replace

from ha.core import permit
from ha.core.actions import SERVER, Prove, SetNames, Write
from ha.core.cluster import LEADER, SYNC, Sync
from ha.core.local import NO_WAIT, Local, StandbyNames
from ha.core.settings import SyncMode
from ha.core.standbys import names_for, streams_here, wanted_names
from ha.core.state import NEVER, State, Tenure
from ha.core.turn import Turn

SOLE_VOTER_FACTOR = 3  # time for an etcd election, in case that voter's host led etcd


def covers(sync: Sync, names: StandbyNames) -> bool:
    if not sync.voters or names.blocks_writes:
        return True
    return names.count > 0 and sync.quorum >= len(sync.voters | names.names) - names.count


def widened(sync: Sync, target: StandbyNames) -> Sync:
    """Lists the newcomers, raising the quorum by as many: they may hold nothing yet."""
    voters = sync.voters | target.names
    quorum = max(sync.quorum + len(voters - sync.voters), len(voters) - target.count)
    return replace(sync, voters=voters, quorum=quorum)


def listing(leader: str, names: StandbyNames) -> Sync:
    return Sync(leader, names.names, max(0, len(names.names) - names.count))


def names_to_start_with(state: State, tenure: Tenure) -> StandbyNames | None:
    """What commits wait for from the first one on."""
    sync = state.view.sync
    if sync and sync.voters:
        return names_for(state, sync.voters, sync.copies)
    if not state.settings.synchronous:
        return None
    return tenure.claim.first_names if tenure.claim else names_for(state, frozenset())


def caught_up(local: Local, target: StandbyNames, position: int) -> bool:
    senders = [local.senders[name] for name in target.names if name in local.senders]
    return sum(sender.flushed >= position for sender in senders) >= target.count


def keep_voters(turn: Turn, tenure: Tenure) -> None:
    """Takes at most one step towards the wanted voters."""
    state = turn.state
    local, sync = state.local, state.view.sync
    if tenure.unconfirmed or not turn.idle(SERVER) or not local.answering:
        return
    if sync is None and not state.settings.synchronous:
        if local.names_written is not None:
            turn.do(SetNames(None, reason="synchronous mode is off: commits wait for nobody"))
        return
    names = local.names_in_force
    if sync is None or sync.leader != state.name:
        propose(turn, tenure, Sync(state.name))
    elif not covers(sync, names) or not covers(sync, local.names_written or names):
        turn.wait("synchronous_standby_names was changed from outside: withdrawing the voters")
        propose(turn, tenure, Sync(state.name))
    elif not state.settings.synchronous:
        propose(turn, tenure, None)
    else:
        _step_towards(turn, tenure, sync, wanted_names(turn, tenure, sync))


def _step_towards(turn: Turn, tenure: Tenure, sync: Sync, target: StandbyNames) -> None:
    state = turn.state
    goal = listing(state.name, target)
    may_list = all(streams_here(state, name) for name in target.names - sync.voters)
    if covers(sync, target):
        step = target
    elif target == NO_WAIT:
        propose(turn, tenure, goal)
        return
    elif state.settings.sync_mode is SyncMode.QUORUM:
        if may_list:
            propose(turn, tenure, widened(sync, target))
        return
    else:
        # Patroni ignores the quorum in this mode, so wait for old and new voters alike instead.
        both = sync.voters | target.names
        step = StandbyNames(both, len(both))

    local = state.local
    if step != local.names_in_force or step != local.names_written:
        tenure.proof = None
        turn.do(SetNames(step, reason=f"commits will wait for {_describe(step)}"))
    elif (sync.voters, sync.quorum) != (goal.voters, goal.quorum) and not target.blocks_writes:
        turn.look_within(0.05)
        if tenure.proof is None or tenure.proof[0] != step:
            turn.do(Prove(step))
        elif may_list and caught_up(local, target, tenure.proof[1]):
            propose(turn, tenure, goal)


def _describe(names: StandbyNames) -> str:
    if names.blocks_writes:
        return f"{names.count} standbys, more than there are (strict mode)"
    return f"{names.count} of {', '.join(sorted(names.names))}" if names.count else "nobody"


def lease_for(turn: Turn, tenure: Tenure, sync: Sync) -> float:
    """The peer lease that this value may declare now, or 0."""
    state = turn.state
    settings = state.settings
    if settings.pause or not settings.synchronous or not sync.voters:
        return 0
    if not all(name in state.known and state.known[name].is_ha for name in sync.voters):
        return 0
    lease = settings.peer_lease * (1 if sync.quorum else SOLE_VOTER_FACTOR)
    # Declaring needs fresher promises than keeping, so that the lease does not flap.
    slack = lease / 2 if sync.peer_lease == lease else lease / 4
    return 0 if turn.reached(permit.promised_since(tenure, sync) + slack) else lease


def keep_peer_lease(turn: Turn, tenure: Tenure) -> None:
    """Declares or withdraws the lease, leaving the voters alone."""
    sync = turn.state.view.sync
    if sync is None or sync.leader != turn.state.name:
        return
    lease = lease_for(turn, tenure, sync)
    if lease != sync.peer_lease and (not lease or not tenure.unconfirmed):
        propose(turn, tenure, sync)


def propose(turn: Turn, tenure: Tenure, sync: Sync | None) -> None:
    """From here on the value binds the permit; `write_proposal` sends it."""
    if tenure.key_until == NEVER:
        return  # a restarted leader first rewrites /sync unchanged, to end its earlier writes
    if sync is not None:
        sync = replace(sync, peer_lease=lease_for(turn, tenure, sync))
    if sync in tenure.unconfirmed:
        tenure.unconfirmed.remove(sync)
    tenure.unconfirmed.append(sync)
    if sync and sync.peer_lease:
        tenure.inherited = NEVER


def write_proposal(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    if not tenure.unconfirmed or state.view.leader != state.name:
        return
    sync = tenure.unconfirmed[-1]
    if sync and sync.peer_lease and not permit.guard_agrees(state, tenure):
        return
    if sync is None:
        reason = "removing /sync: synchronous mode is off"
    else:
        voters = ", ".join(sorted(sync.voters)) or "none"
        lease = f"{sync.peer_lease:g} s" if sync.peer_lease else "none"
        reason = f"writing /sync: voters {voters}, quorum {sync.quorum}, peer lease {lease}"
    turn.do(Write(state.view.unchanged(LEADER, SYNC), {SYNC: sync}, reason=reason))
