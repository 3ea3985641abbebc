"""`/switchover` and `/failover`. The answers keep Patroni's words, which scripts match."""

import logging
from typing import Any

from aiohttp import web

from ha.clock import now
from ha.core import standbys
from ha.core.cluster import FAILOVER, LEADER, Cluster, Request
from ha.core.events import Signal
from ha.core.settings import SyncMode
from ha.core.state import State
from ha.core.succession import why_unfit
from ha.etcd.fields import optional
from ha.rest.agent import Agent
from ha.rest.bodies import Refusal, checking_request, future_time, read_object, text_reply

log = logging.getLogger(__name__)


async def change_leader(agent: Agent, request: web.BaseRequest) -> web.Response:
    state = agent.state
    order = _order_from(await read_object(request), request.path, state.settings.pause)
    action = "switchover" if order.leader else "failover"
    cluster = await agent.store.read(state.settings.retry_timeout)
    if order.scheduled_at is None and (obstacle := _obstacle(state, cluster, order, action)):
        raise Refusal(412, obstacle)
    after = await _write(agent, cluster, order)
    if after is None or after.request not in (order, None):
        raise Refusal(503, f"The cluster changed before the {action} was recorded; try again")
    log.info("%s asked for a %s to %r", request.remote, action, order.candidate or "any standby")
    if order.scheduled_at is not None:
        return text_reply(202, "Switchover scheduled")
    return await _outcome(agent, after.revision, cluster.leader, order, action)


async def cancel_scheduled(agent: Agent, _: web.BaseRequest) -> web.Response:
    cluster = await agent.store.read(agent.state.settings.retry_timeout)
    if cluster.request is None or cluster.request.scheduled_at is None:
        return text_reply(404, "no switchover is scheduled")
    after = await _write(agent, cluster, Request())
    if after is None or after.request is not None:
        raise Refusal(409, "The scheduled switchover has just changed; try again")
    return text_reply(200, "scheduled switchover deleted")


async def _write(agent: Agent, cluster: Cluster, order: Request) -> Cluster | None:
    """The cluster afterwards, or None if the key was left as it was."""
    expect, timeout = cluster.unchanged(LEADER, FAILOVER), agent.state.settings.retry_timeout
    after = await agent.store.write(expect, {FAILOVER: order}, timeout)
    agent.signal(Signal.CHANGED)
    return None if after.revision_of(FAILOVER) == cluster.revision_of(FAILOVER) else after


def _order_from(body: dict[str, Any], path: str, paused: bool) -> Request:
    with checking_request():
        leader = optional(body, "leader", str) or None
        candidate = optional(body, "candidate", str) or optional(body, "member", str) or None
    at, is_failover = body.get("scheduled_at"), path.startswith("/failover")
    mistakes = (
        (is_failover and not candidate, "A failover needs a candidate"),
        (not is_failover and not leader, "A switchover needs the name of the leader"),
        (is_failover and at, "A failover cannot be scheduled"),
        (paused and at, "A switchover cannot be scheduled while the cluster is paused"),
        (paused and not candidate, "A paused cluster needs a named candidate"),
        (leader == candidate, "The candidate is the leader"),
    )
    for made, text in mistakes:
        if made:
            raise Refusal(400, text)
    return Request(leader, candidate, future_time(at, "switchover").timestamp() if at else None)


def _obstacle(state: State, cluster: Cluster, order: Request, action: str) -> str | None:
    if order.leader and order.leader != cluster.leader:
        return "leader name does not match"
    if order.candidate is None:
        cause = None if _successors(state, cluster) else "no good candidates have been found"
    else:
        cause = _unfit(state, cluster, order.candidate, forced=order.leader is None)
    return cause and f"{action} is not possible: {cause}"


def _successors(state: State, cluster: Cluster) -> set[str]:
    """Exact on the leader. Elsewhere a guess from the keys, and the leader has the last word."""
    if state.tenure:
        return standbys.successors(state, state.tenure, now())
    sync = cluster.sync if state.settings.synchronous else None
    return {
        name
        for name, member in cluster.members.items()
        if name != cluster.leader and why_unfit(member, state.settings, sync) is None
    }


def _unfit(state: State, cluster: Cluster, name: str, forced: bool) -> str | None:
    member, leader = cluster.members.get(name), cluster.members.get(cluster.leader or "")
    if member is None:
        return f"{name} is not a member"
    if name == cluster.leader:
        return f"{name} is the leader"
    if member.tags.failover_priority <= 0:
        return f"the tags of {name} forbid failover"
    if cluster.leader is None:
        return f"{name} has no data" if member.role == "uninitialized" else None
    if not member.running:
        return f"{name} is not running"
    if name in _successors(state, cluster):
        return None
    if not state.settings.synchronous:
        return None if forced else f"{name} is too far behind"
    if forced and not state.tenure:
        return None  # the key may be a dead leader's
    if leader and not leader.is_ha and state.settings.sync_mode is SyncMode.PRIORITY:
        return f"{name} is not the synchronous standby"
    # The leader makes a streaming candidate a voter before it leaves.
    return None if member.replication_state == "streaming" else f"{name} is not streaming"


async def _outcome(
    agent: Agent, revision: int, previous: str | None, order: Request, action: str
) -> web.Response:
    state = agent.state

    def settled() -> bool:
        view = state.view
        if view.revision < revision or view.leader is None:
            return False
        if view.leader == previous:
            return view.request is None
        member = view.members.get(view.leader)
        return member is not None and member.serves

    if not await agent.until(settled, 2 * max(10, state.settings.loop_wait)):
        return text_reply(503, f"{action.title()} status unknown")
    winner, done = state.view.leader, "switched over" if order.leader else "failed over"
    if winner in (previous, None):
        return text_reply(503, f"{action.title()} failed")
    if order.candidate in (None, winner):
        return text_reply(200, f'Successfully {done} to "{winner}"')
    return text_reply(200, f'{done.capitalize()} to "{winner}" instead of "{order.candidate}"')
