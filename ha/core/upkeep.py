"""What every node does all the time: renew its lease, read etcd, publish and remember."""

from dataclasses import replace

from ha.core.actions import (
    SERVER,
    Clone,
    Initialize,
    Leased,
    Look,
    MakeRoom,
    Publish,
    Read,
    Reload,
    Remember,
    Renew,
    Stop,
)
from ha.core.cluster import MEMBERS, Member
from ha.core.local import Data, Memory, Role
from ha.core.promises import attached_to, handicap
from ha.core.settings import Settings
from ha.core.starvation import unreachable
from ha.core.state import NEVER, State
from ha.core.turn import Turn

BUSY_LOOK = 0.2


def renewal_interval(settings: Settings) -> float:
    """Leaves time for `retry_timeout` and a failsafe round before the lease runs out."""
    return min(settings.loop_wait, settings.ttl / 3)


def keep_lease(turn: Turn) -> None:
    """A renewal is a keep-alive and then a read; `renewing_since` spans both."""
    state = turn.state
    lease, ttl = state.lease, state.settings.ttl
    if state.tenure and state.tenure.abandoned:
        return
    if lease is not None and lease.ttl != ttl:
        lease = None
    due = lease is None or turn.reached(lease.sent + renewal_interval(state.settings))
    if (due or state.lease_doubted) and turn.do(Renew(lease.id if lease else None, ttl)):
        state.lease_doubted = False
        if state.renewing_since is None:
            state.renewing_since = turn.now
    if state.renewing_since is not None:
        turn.reached(state.renewing_since + state.settings.retry_timeout)


def keep_view(turn: Turn) -> None:
    state = turn.state
    wanted_from = max(
        state.changed_at,
        state.lease.confirmed if state.lease else NEVER,
        state.sealed.at if state.sealed else NEVER,
    )
    if not state.has_view or state.view_sent < wanted_from:
        turn.do(Read())


def keep_looking(turn: Turn) -> None:
    # A change ends in a look anyway, and extra ones would only slow it down.
    every = turn.look_every if turn.idle(SERVER) else max(turn.look_every, BUSY_LOOK)
    if turn.idle("look") and turn.reached(turn.state.local.at + every):
        turn.do(Look())
        if turn.state.looking_since is None:
            turn.state.looking_since = turn.now


def keep_files(turn: Turn) -> None:
    state = turn.state
    if state.local.stale_files and state.local.pid is not None and state.has_view:
        turn.do(Reload())


def keep_room(turn: Turn) -> None:
    """Not during a change of the server: a rewind may be saving a fork."""
    state = turn.state
    due = turn.now >= state.room_at + state.settings.loop_wait or state.local.disk_full
    fresh = state.local.at > state.room_at
    if due and fresh and state.local.pid is not None and turn.idle(SERVER) and turn.do(MakeRoom()):
        state.room_at = turn.now


def activity(state: State) -> str:
    """The member's state, in Patroni's words."""
    local, running = state.local, state.running.get(SERVER)
    if isinstance(running, Initialize):
        return "initializing new cluster"
    if isinstance(running, Clone):
        return "creating replica"
    if local.pid is None:
        return "stopped"
    if isinstance(running, Stop):
        return "restarting" if state.restarting else "stopping"
    return "running" if local.ready else "starting"


def as_member(state: State) -> Member:
    node, local = state.node, state.local
    role = "primary" if local.role is Role.PRIMARY else "replica"
    if local.data is not Data.READY:
        role = "uninitialized"
    elif local.was_primary:
        role = "primary" if state.tenure else "demoted"
    replication = "streaming" if local.streaming else None
    return Member(
        name=node.name,
        api_url=node.api_url,
        conn_url=node.conn_url,
        state=activity(state),
        role=role,
        timeline=local.timeline,
        replication_state="in archive recovery" if local.restoring else replication,
        is_ha=True,
        vouched=local.memory.vouched,
        handicap=handicap(state),
        tags=node.tags,
        details={**node.details, **local.details},
        position=local.position,
        received=local.received,
        replayed=local.replayed,
        delayed=state.delayed and local.role is not Role.PRIMARY,
        starved=state.tenure is not None and state.tenure.starved,
        unreachable=unreachable(state),
        unarchived=state.backlog.held,
    )


def publish_member(turn: Turn) -> None:
    """At once when something changes, and once a `loop_wait` when only positions move."""
    state = turn.state
    key, lease = MEMBERS + state.name, state.lease
    if lease is None or not state.has_view or not turn.idle("publish " + key):
        return
    member, seen = as_member(state), state.view.members.get(state.name)
    if seen is not None and state.view.leases.get(key) == lease.id:
        if seen == member:
            return
        moved = replace(
            seen, position=member.position, received=member.received, replayed=member.replayed
        )
        if moved == member and not turn.reached(state.published_at + state.settings.loop_wait):
            return
    if turn.do(Publish(state.view.unchanged(key), {key: Leased(member, lease.id)})):
        state.published_at = turn.now


def keep_memory(turn: Turn) -> None:
    """Only a node that leads, or streams under the leader, knows the cluster's present."""
    state = turn.state
    local, view = state.local, state.view
    leading = state.tenure is not None and local.role is Role.PRIMARY
    leader = state.known.get(view.leader or "")
    if leader is None or not turn.idle(SERVER):
        return
    # A restored etcd may name a leader that this node's WAL does not come from.
    under_leader = attached_to(state, leader.conn_url) or state.node.tags.replicatefrom
    if not (leading or (local.streaming and under_leader and leader.name != state.name)):
        return
    target = state.catch_up_to
    caught_up = target is not None and (local.position or 0) >= target
    memory = Memory(
        vouched=leading or local.memory.vouched or caught_up,
        epoch=view.epoch,
        members={name: member.api_url for name, member in state.known.items()},
        takeover=state.takeover or local.memory.takeover,
        roster=state.roster,
    )
    if memory != local.memory:
        turn.do(Remember(memory))
