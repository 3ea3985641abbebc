"""Folds one event into the state. It starts nothing; `decide` does that."""

from dataclasses import replace

from ha.core import failsafe, illness, permit, promises, slots, standbys, timelines
from ha.core.actions import (
    SERVER,
    Action,
    ArchiveWal,
    Arm,
    AskArchive,
    CallFailsafe,
    Clone,
    Disarm,
    Follow,
    Identify,
    MoveAside,
    Poll,
    PrePromote,
    Prove,
    Reach,
    Rejoin,
    Revoke,
    SendHeartbeat,
    SetNames,
    StartStandby,
    Write,
)
from ha.core.cluster import FAILSAFE, LEADER, SYNC, Cluster
from ha.core.events import Damage, Done, Event, Failed, Granted, Guarded, Kept, Node, Signal
from ha.core.local import Data, Local, Role
from ha.core.messages import Report
from ha.core.state import NEVER, Answerer, Ending, FailsafePromise, Lease, State, Tenure
from ha.core.wal_files import WalFiles

FIRST_BACKOFF = 0.02


def begin(node: Node, local: Local, guard: Guarded, now: float) -> State:
    """A new agent assumes that it has just given every promise that it could have given."""
    state = State(
        node=node,
        local=local,
        guard=guard,
        started=now,
        promised_at=now,
        adopting_since=now if local.role is Role.PRIMARY else None,
        failsafe_promise=FailsafePromise(now, now + node.settings.ttl),
    )
    if guard.deadline is not None and not guard.fired and local.pid is not None:
        state.tenure = Tenure(now, inherited=guard.deadline, prepared=True, promoting=True)
        state.adopting_since = None
        _saw_local(state, local, now)
    return state


def observe(state: State, event: Event, now: float) -> None:
    permit.note_lapse(state, now)
    match event:
        case Done():
            _finished(state, event, now)
        case Local():
            _saw_local(state, event, now)
        case Guarded():
            state.guard = event
        case Node():
            _reconfigured(state, event, now)
        case Signal.CHANGED:
            state.changed_at = now
        case Signal.SHUT_DOWN:
            state.stopping = True
        case Signal.RESTART:
            state.restarting, state.start_wanted = state.local.pid, True
        case Signal.REINITIALIZE if state.tenure is None:
            state.damage, state.start_wanted = Damage.BEYOND_REPAIR, True


def _reconfigured(state: State, node: Node, now: float) -> None:
    if state.settings.pause and not node.settings.pause and state.local.role is Role.PRIMARY:
        state.adopting_since = now
    promise = state.failsafe_promise
    if promise and promise.call is None:
        promise.until = max(promise.until, promise.since + node.settings.ttl)
    state.node = node


def _finished(state: State, done: Done, now: float) -> None:
    action, result, tenure = done.action, done.result, state.tenure
    failed = result if isinstance(result, Failed) else None
    _free_lane(state, action, failed, now)
    match result:
        case Cluster():
            _saw_cluster(state, result, done.began, now)
        case Local():
            _saw_local(state, result, now)
        case Guarded():
            state.guard = result
        case Granted():
            _granted(state, Lease(result.lease, result.ttl, done.began, now))
        case Kept():
            state.backlog.held, state.backlog.unlisted = result.held, result.unlisted
        case Failed(damage=Damage()):
            if state.election is None and state.damage is not Damage.BEYOND_REPAIR:
                state.damage = result.damage
    match action:
        case SendHeartbeat() if tenure and not failed and done.began >= tenure.since:
            tenure.promises[action.name] = max(tenure.promises.get(action.name, NEVER), done.began)
        case Poll() if state.election and done.began >= state.election.began:
            state.election.reports[action.name] = result if isinstance(result, Report) else None
        case Identify() if isinstance(result, Report):
            ours = result.is_ha and result.instance == state.node.instance
            state.answerer = Answerer.THIS_AGENT if ours else Answerer.ANOTHER_AGENT
        case Identify() if state.answerer is Answerer.UNKNOWN:
            state.answerer = Answerer.NOBODY
        case Reach() if not failed and done.began >= (state.reaching_since or now):
            state.unreachable[action.name] = not result
        case AskArchive() if not failed:
            timelines.note_answer(state, action, bool(result), done.began)
        case ArchiveWal() if isinstance(result, WalFiles):
            if not action.held:  # the search goes on for as long as it finds files
                state.backlog.searched_at = NEVER
            state.backlog.archived |= result
        case CallFailsafe():
            failsafe.note_answer(state, action, done)
        case Arm() | Disarm() if failed:
            state.guard = None
        case Write() if failed:
            state.lease_doubted = True
        case Revoke():
            state.lease = None
        case Prove() if tenure and isinstance(result, int) and done.began >= tenure.names_since:
            tenure.proof = action.names, result
        case SetNames() if tenure:
            tenure.proof, tenure.names_since = None, now
        case PrePromote() if tenure:
            tenure.prepared = not failed
            if failed and not tenure.ending:
                tenure.ending = Ending("pre_promote failed", hand_over=True, stand_back=True)
        case Follow():
            state.followed_at, state.not_behind = now, frozenset()
            if isinstance(result, int) and action.source.name == state.view.leader:
                state.catch_up_to = result
            if failed and not failed.cancelled and action.source.name != state.view.leader:
                state.cascade_after = now + state.settings.ttl
        case StartStandby():
            state.backoff.pop((SERVER, Rejoin), None)  # the two take turns
        case Rejoin() if not failed:
            state.damage, state.followed_at = None, now
        case MoveAside() | Clone() if not failed:
            state.damage = None


def _free_lane(state: State, action: Action, failed: Failed | None, now: float) -> None:
    lane = action.lane
    if lane is None:
        return
    state.running.pop(lane, None)
    state.cancelled.discard(lane)
    _, delay = state.backoff.pop((lane, type(action)), (now, FIRST_BACKOFF / 2))
    if failed and not failed.cancelled and not failed.damage:
        delay = min(2 * delay, action.MAX_BACKOFF)
        state.backoff[lane, type(action)] = now + delay, delay


def _granted(state: State, lease: Lease) -> None:
    tenure = state.tenure
    if tenure and (state.lease is None or state.lease.id != lease.id):
        until = permit.safe_until(lease.sent, lease.ttl)
        tenure.key_until = min(tenure.key_until, until)
        tenure.inherited = min(tenure.inherited, until)
    state.lease = lease


def _saw_local(state: State, local: Local, now: float) -> None:
    before, tenure = state.local, state.tenure
    if local.at < before.at:
        return
    state.local, state.looking_since = local, None
    if local.pid != before.pid:
        state.catch_up_to = state.restarting = state.adopting_since = None
        state.not_behind = frozenset()
    if local.ready and state.restarting is None and not state.damage:
        state.start_wanted = False
    if local.data is Data.EMPTY:
        state.damage = None
    if tenure is None:
        return
    if local.pid != before.pid or local.names_in_force != before.names_in_force:
        tenure.proof, tenure.names_since = None, now
    standbys.track_progress(state, tenure, before.at)
    illness.track_health(state, tenure, before, now)
    claim = tenure.claim
    if claim and claim.takeover and illness.writable(local):
        phases = {"acquire": tenure.since - claim.sent, "promote": now - tenure.since}
        state.takeover = replace(claim.takeover, phases={**claim.takeover.phases, **phases})
        claim.takeover = None


def _saw_cluster(state: State, view: Cluster, sent: float, now: float) -> None:
    before = state.view
    if not state.supersedes(view, sent):
        return
    if not state.has_view:
        promises.resume_seal(state, view, now)
    state.view, state.has_view = view, True
    state.view_sent, state.view_received = max(sent, state.view_sent), now
    _learn_members(state)
    slots.note_members(state, now)
    promises.review_promises(state, sent)
    if view.leader != state.name:
        state.ended = None
    if view.leader not in (None, state.name):
        state.stand_back_until = NEVER
    else:
        state.damage = None  # no repair can be made without a leader, and this node may be needed
    _settle_claim(state, now)

    tenure, lease = state.tenure, state.lease
    if tenure and view.revision_of(SYNC) != before.revision_of(SYNC):
        tenure.unconfirmed.clear()
    if tenure and view.revision_of(FAILSAFE) != before.revision_of(FAILSAFE):
        tenure.failsafe_sent.clear()
    if lease is None or sent < lease.confirmed:
        return
    ours = view.leader == state.name and view.leases.get(LEADER) == lease.id
    if tenure and ours:
        tenure.key_until = max(tenure.key_until, permit.safe_until(lease.sent, lease.ttl))
    since = state.renewing_since
    if since is not None and lease.sent >= since and (ours or tenure is None):
        state.renewing_since = None


def _learn_members(state: State) -> None:
    """Keeps a vanished member only while the cluster's keys may still refer to it."""
    view = state.view
    if view.leader is not None:
        named = {view.leader, *(view.sync.voters if view.sync else ()), *(view.failsafe or ())}
        state.known = {name: member for name, member in state.known.items() if name in named}
    state.known.update(view.members)


def _settle_claim(state: State, now: float) -> None:
    claim, view = state.claim, state.view
    if claim is None or view.basis == claim.basis:
        return
    state.claim = None
    written = view.revision_of(LEADER) != claim.basis[LEADER]
    if written and view.leader == state.name and view.leases.get(LEADER) == claim.lease.id:
        until = permit.safe_until(claim.lease.sent, claim.lease.ttl)
        state.tenure = Tenure(now, claim, key_until=until, inherited_illness=claim.after_illness)
        state.election = state.ended = state.adopting_since = state.failsafe_promise = None
        state.launched_at, state.not_behind = NEVER, frozenset()
        _saw_local(state, state.local, now)
        state.tenure.unwell_since = None if state.tenure.served else now
