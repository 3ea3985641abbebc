"""What a node without a permit does with its PostgreSQL: fill it, start it, steer it, mend it."""

from ha.core.actions import (
    SERVER,
    Admit,
    Change,
    Clone,
    Detach,
    Follow,
    Initialize,
    Leased,
    MoveAside,
    Rejoin,
    StartStandby,
    Stop,
    Write,
)
from ha.core.admission import waits_gated
from ha.core.cluster import INITIALIZE, LEADER, Member
from ha.core.events import Damage
from ha.core.local import Data, Role, Upstream
from ha.core.polls import etcd_forgot
from ha.core.promises import address_of
from ha.core.settings import Settings
from ha.core.state import State
from ha.core.turn import Turn

RELAUNCH_AFTER = 1.0  # a server that dies at once is not started in a tight loop
REJOIN_AFTER = 0.5
RECHECK_AFTER = 2.0  # an attached standby that does not stream is compared again


def stop_grace(settings: Settings) -> float:
    return max(0, settings.primary_stop_timeout) or settings.ttl


def launch(turn: Turn, start: Change) -> bool:
    state = turn.state
    launched = turn.reached(state.launched_at + RELAUNCH_AFTER) and turn.do(start)
    if launched:
        state.launched_at = turn.now
    return launched


def restart_if_asked(turn: Turn) -> bool:
    state = turn.state
    if state.restarting is not None:
        reason = "stopping PostgreSQL: an operator asked for a restart"
        turn.do(Stop(stop_grace(state.settings), planned=True, reason=reason))
    return state.restarting is not None


def finish_shutdown(turn: Turn) -> None:
    """One that an earlier agent began may hang, with nobody to make it immediate."""
    state = turn.state
    if state.local.closing and not state.settings.pause:
        turn.do(Stop(stop_grace(state.settings), reason="finishing a shutdown that is under way"))


def current_leader(state: State, now: float) -> Member | None:
    """The other node that leads: by its key, or by a failsafe call since the key was read."""
    promise = state.failsafe_promise
    leader = state.view.leader
    call = promise.call if promise and now < promise.until else None
    if promise and call and (leader is None or promise.since > state.view_sent):
        return Member(call.name, call.api_url, call.conn_url, "running", "primary")
    return state.known.get(leader) if leader and leader != state.name else None


def follow(turn: Turn) -> None:
    state = turn.state
    local, guard = state.local, state.guard
    leader = current_leader(state, turn.now)
    armed = guard is not None and (guard.fired or guard.deadline is not None)
    if local.pid is not None and armed:
        turn.insist(Stop(0, reason="stopping PostgreSQL: its permit ran out"))
    elif local.role is Role.PRIMARY:
        _stop_unless_adopting(turn)
    elif state.stopping:
        if local.pid is not None and not state.settings.pause:
            reason = "stopping PostgreSQL: the agent is stopping"
            turn.insist(Stop(stop_grace(state.settings), planned=True, reason=reason))
        elif not isinstance(state.running.get(SERVER), Stop):
            turn.cancel(SERVER)
    elif local.pid is not None:
        _steer(turn, leader)
    elif state.settings.pause and not state.start_wanted:
        turn.wait("the cluster is paused, so PostgreSQL stays stopped", "ha resume")
    elif not state.has_view and not state.etcd_lost(turn.now):
        turn.wait("waiting for etcd")
    elif armed or not turn.idle("guard") or not turn.idle("memory"):
        return
    elif local.data is Data.READY and state.damage is not Damage.BEYOND_REPAIR:
        _start(turn, leader)
    else:
        _fill(turn, leader)


def _stop_unless_adopting(turn: Turn) -> None:
    state = turn.state
    if state.settings.pause:
        return
    since, holder = state.adopting_since, state.view.leader
    if holder not in (None, state.name):
        why = f"{holder} is the leader"
    elif since is None or turn.reached(since + state.settings.retry_timeout):
        why = "it has no permit"
    else:
        return
    turn.insist(Stop(0, reason=f"stopping PostgreSQL, which runs as a primary: {why}"))


def _may_replace_data(turn: Turn) -> bool:
    """An election may count on a listed voter's WAL. Strict mode may never unlist it."""
    state = turn.state
    if state.sealed or (state.is_voter and not state.strict):
        turn.wait("waiting for the leader to unlist this voter before its data is replaced")
        return False
    return True


def _fill(turn: Turn, leader: Member | None) -> None:
    state = turn.state
    data = state.local.data
    if data is Data.FOREIGN:
        turn.wait("the data directory holds files but no PostgreSQL cluster; it is left alone")
    elif data is Data.UNREADABLE:
        turn.wait("the data directory cannot be read; the log says why")
    elif data is Data.INCOMPLETE and not (state.node.clones_over_data and leader):
        turn.do(MoveAside(reason="moving the data directory aside: it was left half written"))
    elif leader is None or not leader.serves:
        if data is Data.EMPTY and state.view.system_id and state.node.clones_without_leader:
            reason = "restoring a backup: there is no running leader to clone"
            turn.do(Clone(None, state.view.system_id, reason=reason))
        elif data is Data.EMPTY and leader is None:
            _bootstrap(turn)
        else:
            turn.wait("waiting for a running leader to clone from")
    elif not _may_replace_data(turn):
        return
    elif data is Data.READY and not state.node.clones_over_data:
        turn.do(MoveAside(reason="moving the data directory aside for a new clone"))
    else:
        donors = (m for m in state.view.members.values() if m.tags.clonefrom and m.running)
        failed_before = (SERVER, Clone) in state.backoff
        source = leader if failed_before else next(donors, leader)
        reason = f"cloning {source.name}: this node has no usable data"
        turn.do(Clone(source, state.view.system_id or "", reason=reason))


def _bootstrap(turn: Turn) -> None:
    state = turn.state
    view, lease = state.view, state.lease
    with_data = sorted(n for n, m in state.known.items() if m.role != "uninitialized")
    if lease is None or not state.has_view:
        turn.wait("waiting for etcd")
    elif view.system_id == "" and view.leases.get(INITIALIZE) == lease.id:
        turn.do(Initialize(reason="creating a new cluster: this node won /initialize"))
    elif INITIALIZE in view.revisions or view.leader or with_data:
        turn.wait("the data directory is empty: waiting for a leader to clone from")
    elif not state.node.may_bootstrap or state.node.tags.failover_priority <= 0:
        turn.wait("there is no cluster yet, and this node's configuration may not create one")
    else:
        # On the lease, so that the others get their turn if this node dies.
        changes = {INITIALIZE: Leased("", lease.id)}
        reason = "asking to create the cluster: etcd knows of none"
        turn.do(Write(view.unchanged(INITIALIZE, LEADER), changes, reason=reason))


def _source(turn: Turn, leader: Member) -> tuple[Member, Upstream]:
    state = turn.state
    tags, request = state.node.tags, state.view.request
    if tags.nostream:
        return leader, Upstream("")
    source = state.view.members.get(tags.replicatefrom or "")
    wanted_as_leader = request is not None and request.candidate == state.name
    usable = source and source.name != state.name and source.replication_state
    if not source or not usable or wanted_as_leader or not turn.reached(state.cascade_after):
        source = leader
    return source, Upstream(address_of(source.conn_url), state.node.use_slots)


def _start(turn: Turn, leader: Member | None) -> None:
    state = turn.state
    local, node, election = state.local, state.node, state.election
    if leader and leader.serves and not state.sealed and not state.etcd_lost(turn.now):
        if state.damage and not node.may_rewind:
            if node.may_replace_diverged:
                state.damage = Damage.BEYOND_REPAIR
                _fill(turn, leader)
            else:
                turn.wait(
                    f"its WAL has diverged from {leader.name}'s, and use_pg_rewind is off",
                    f"ha reinit {state.name}",
                    "nothing: the old directory is moved aside",
                )
            return
        if state.damage and not _may_replace_data(turn):
            return
        # A standby that cannot reach the leader is more use running: it can vote.
        if state.damage or local.was_primary or (SERVER, Rejoin) not in state.backoff:
            may_rewind = node.may_rewind and (bool(state.damage) or not state.is_voter)
            upstream = _source(turn, leader)[1]
            reason = f"rejoining as a standby of {leader.name}"
            if turn.reached(state.followed_at + REJOIN_AFTER) or state.damage:
                turn.do(Rejoin(leader, upstream, may_rewind, reason=reason))
            return
    elif local.was_primary and not state.etcd_lost(turn.now):
        if leader or (state.view.leader == state.name and election is None) or state.claim:
            return
        if election and not turn.reached(election.began + _stays_down(state)):
            return
    reason = "starting PostgreSQL in recovery: there is no leader to rejoin"
    launch(
        turn, StartStandby(state.sealed is not None, waits_gated(state, turn.now), reason=reason)
    )


def _stays_down(state: State) -> float:
    """An old primary rejoins faster from where it stopped; a clean one may even lead from there."""
    settings = state.settings
    # After etcd has lost data, the voters cannot go on without this node's position.
    voters_go_on = state.sync and state.sync.voters and not etcd_forgot(state)
    others_first = settings.patience if voters_go_on else 0
    return others_first + (settings.retry_timeout if state.local.position is not None else 0)


def _steer(turn: Turn, leader: Member | None) -> None:
    state = turn.state
    local, election = state.local, state.election
    if not local.ready:
        turn.look_eagerly(max(state.launched_at, state.followed_at))
    if restart_if_asked(turn):
        return
    if local.gated and local.answering and not waits_gated(state, turn.now):
        turn.do(Admit(reason="admitting clients: this node is a standby now"))
    if election and election.source:
        upstream = Upstream(address_of(election.source.conn_url))
        if local.upstream != upstream:
            reason = f"catching up from {election.source.name}, which is ahead"
            turn.do(Follow(election.source, upstream, undelay=True, reason=reason))
    elif state.sealed or (election and election.standing):
        _detach(turn)
    elif leader is not None:
        _stream(turn, leader)


def _detach(turn: Turn) -> None:
    state = turn.state
    local = state.local
    undelay = state.delayed and state.election is not None and state.election.standing
    held = (local.replay_held or local.replay_delayed) and (undelay or not state.delayed)
    if local.upstream or (local.answering and (held or not local.detached)):
        reason = "detaching from the old leader, so that this node's position is final"
        turn.insist(Detach(undelay, reason=reason if local.upstream else ""))
    elif isinstance(state.running.get(SERVER), Follow):
        turn.cancel(SERVER)
    if state.sealed and not local.drained:
        turn.look_eagerly(state.sealed.at)


def _is_prefix(state: State, source: Member, now: float) -> bool:
    """Known from the election, which takes the comparison off the failover path."""
    sync, local = state.view.sync, state.local
    if sync is None or sync.leader != source.name or not (local.detached and local.memory.vouched):
        return False
    recent = now < state.not_behind_at + state.settings.patience  # it may since have been rewound
    # Patroni lists voters without proof.
    return source.is_ha and (
        state.name in sync.voters or (recent and source.name in state.not_behind)
    )


def _stream(turn: Turn, leader: Member) -> None:
    state = turn.state
    local = state.local
    source, upstream = _source(turn, leader)
    running = state.running.get(SERVER)
    may_stop = leader.serves and (state.start_wanted or not state.settings.pause)
    if isinstance(running, Follow) and running.upstream != upstream:
        turn.cancel(SERVER)
    elif state.damage:
        if may_stop:
            turn.do(Stop(state.settings.retry_timeout, reason="stopping PostgreSQL for repair"))
    elif not local.ready:
        # Without an upstream it may never get the WAL that it needs to open.
        waited = turn.reached(max(state.launched_at, state.started) + RECHECK_AFTER)
        if local.upstream != upstream and may_stop and waited:
            turn.do(Stop(0, reason=f"stopping PostgreSQL to start it under {source.name}"))
        elif local.upstream == upstream and waited:
            _compare_again(turn, source, upstream)
    elif local.upstream != upstream:
        turn.do(
            Follow(
                source,
                upstream,
                _is_prefix(state, source, turn.now),
                reason=f"following {source.name}",
            )
        )
    elif not local.streaming:
        turn.look_eagerly(state.followed_at)
        _compare_again(turn, source, upstream)
    elif not local.memory.vouched and source is leader:
        turn.look_eagerly(state.followed_at)
        if state.catch_up_to is None:
            turn.do(Follow(source, upstream))


def _compare_again(turn: Turn, source: Member, upstream: Upstream) -> None:
    """The standby may have forked from its source, or need WAL that the source has recycled."""
    if upstream.address and turn.reached(turn.state.followed_at + RECHECK_AFTER):
        turn.do(Follow(source, upstream))
