"""The permit: the one deadline until which this node may take writes.

It is the earlier of the leader key's lease and the peer lease, each counted from when its request
was sent. Every `/sync` value that is, or may yet become, current binds it. The guard enforces it.
"""

from ha.core.actions import SERVER, Arm, Disarm, SendHeartbeat
from ha.core.cluster import Sync
from ha.core.local import Role
from ha.core.messages import Heartbeat
from ha.core.state import NEVER, State, Tenure
from ha.core.turn import Turn

FENCE_MARGIN = 0.13  # the kernel timer's delay, and 100 ms for signals to arrive
CLOCK_DRIFT = 0.01  # the most that two clocks' rates may differ
HEARTBEATS_PER_LEASE = 10


def safe_until(sent: float, duration: float) -> float:
    return sent + duration * (1 - CLOCK_DRIFT) - FENCE_MARGIN


def promised_since(tenure: Tenure, sync: Sync) -> float:
    """When the oldest of the promises that this value needs was asked for."""
    sent = sorted((tenure.promises.get(name, NEVER) for name in sync.voters), reverse=True)
    return sent[sync.copies - 1] if 0 < sync.copies <= len(sent) else NEVER


def binding_leases(state: State, tenure: Tenure) -> list[Sync]:
    return [sync for sync in (state.view.sync, *tenure.unconfirmed) if sync and sync.peer_lease]


def deadline(state: State, tenure: Tenure) -> float:
    until = tenure.key_until
    for sync in binding_leases(state, tenure):
        until = min(until, safe_until(promised_since(tenure, sync), sync.peer_lease))
    return max(until, tenure.inherited)


def note_lapse(state: State, now: float) -> None:
    """Runs before anything that could extend the permit, so that a lapse is final."""
    tenure = state.tenure
    if tenure and not tenure.lapsed:
        fired = state.guard is not None and state.guard.fired
        tenure.lapsed = fired or now >= deadline(state, tenure)


def unguarded(state: State, tenure: Tenure) -> bool:
    """A pause suspends the fence, but only once no peer lease could replace this node."""
    return state.settings.pause and not binding_leases(state, tenure)


def guard_agrees(state: State, tenure: Tenure) -> bool:
    """Whether the guard will fence no later than the permit now allows."""
    if unguarded(state, tenure) or (state.local.pid is None and SERVER not in state.running):
        return True
    guard, arming = state.guard, state.running.get("guard")
    if guard is None or guard.deadline is None or guard.pid != state.local.pid:
        return False
    if isinstance(arming, Disarm):
        return False
    latest = max(guard.deadline, arming.deadline if isinstance(arming, Arm) else NEVER)
    return latest <= deadline(state, tenure)


def keep_guard(turn: Turn) -> None:
    state = turn.state
    tenure, guard, local = state.tenure, state.guard, state.local
    if local.pid is None:
        if not state.disarmed and turn.idle(SERVER):
            turn.do(Disarm())
    elif tenure is None:
        if guard is None and local.role is Role.STANDBY:
            turn.do(Disarm())
    elif unguarded(state, tenure):
        if not state.disarmed:
            turn.do(Disarm(reason="disarming the guard: the cluster is paused"))
    elif not tenure.lapsed:
        until = deadline(state, tenure)
        turn.reached(until)
        if guard is None or (guard.deadline, guard.pid) != (until, local.pid):
            turn.do(Arm(until, local.pid))


def send_heartbeats(turn: Turn, tenure: Tenure) -> None:
    """To every member that could vote, so that promises are held before they are needed."""
    state = turn.state
    leases = [sync.peer_lease for sync in binding_leases(state, tenure)]
    if state.settings.peer_lease and state.settings.synchronous:
        leases.append(state.settings.peer_lease)
    if not leases:
        return
    lease = min(leases)
    if not turn.reached(tenure.heartbeat_at + lease / HEARTBEATS_PER_LEASE):
        return
    tenure.heartbeat_at = turn.now
    turn.reached(turn.now + lease / HEARTBEATS_PER_LEASE)
    heartbeat = Heartbeat(state.name, state.node.conn_url)
    for name, member in state.known.items():
        if member.is_ha and name != state.name:
            turn.do(SendHeartbeat(name, member.api_url, lease, heartbeat))
