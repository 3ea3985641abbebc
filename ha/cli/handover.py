"""`ha switchover`, `ha failover` and `ha cancel switchover`."""

from collections.abc import Iterator
from datetime import datetime

from ha.cli.connection import ETCD_TIMEOUT_S, Connection, members_named
from ha.cli.output import Exit, Outcome, Refusal, confirm, names, progress, size
from ha.cli.survey import Node, Survey
from ha.core.cluster import FAILOVER, LEADER, Request
from ha.etcd.fields import present
from ha.etcd.keys import iso_time


async def switch_over(
    connection: Connection, candidate: str | None, at: datetime | None, yes: bool
) -> Outcome:
    survey = await connection.survey()
    leader = survey.leader
    if leader is None:
        raise Refusal("there is no leader to switch over from; see `ha why`")
    if not leader.answers:
        raise Refusal(f"the leader, {leader.name}, does not answer: {leader.error}")
    if candidate is not None:
        candidate = _successor(survey, candidate).name
    move = f"from {leader.name} to {candidate or 'the best standby'}"
    when = at.isoformat() if at else None
    confirm(f"Switch {survey.scope} over {move} {f'at {when}' if at else 'now'}?", yes)
    body = present(leader=leader.name, candidate=candidate, scheduled_at=when)
    await connection.order(leader, "POST", "switchover", body, _patience(survey))
    if at:
        data = {"from": leader.name, "to": candidate, "scheduled_at": when}
        return Outcome(data, [f"The switchover {move} is scheduled at {when}."])
    return await _new_leader(connection, survey, candidate)


async def fail_over(connection: Connection, candidate: str, yes: bool) -> Outcome:
    survey = await connection.survey()
    node = _successor(survey, candidate)
    if not node.answers:
        raise Refusal(f"{node.name} does not answer: {node.error}")
    stakes = list(at_stake(survey, node))
    progress(*stakes)
    confirm(f"Make {node.name} the leader of {survey.scope}?", yes)
    # The candidate is asked, because the leader may be the reason for this command.
    await connection.order(node, "POST", "failover", {"candidate": node.name}, _patience(survey))
    outcome = await _new_leader(connection, survey, node.name)
    return Outcome(outcome.data | {"at_stake": stakes}, outcome.lines, outcome.code)


def at_stake(survey: Survey, candidate: Node) -> Iterator[str]:
    """What a failover to this member could lose, from all that can be seen."""
    name, mine, leader = candidate.name, candidate.latest, survey.leader
    if leader and leader.is_primary and candidate.streams:
        yield f"{leader.name} is running, and {name} streams: a clean handover loses nothing."
        yield "If the old leader fails on the way, the commits that were not yet sent can be lost."
        yield f"`ha switchover --candidate {name}` does the same, and keeps the safety checks."
        return
    losses = []
    if loses := candidate.own(str, "blocker", "loses"):
        yield f"{name} waits because {candidate.own(str, 'blocker', 'reason')}."
        losses.append(loses)
    if mine.position is None:
        losses.append(f"an unknown amount: {name} does not know its position")
    elif lag := survey.lag(mine.position):
        losses.append(f"at least {size(lag)} of WAL that the last leader wrote")
    others = [node for node in survey.nodes.values() if node is not candidate]
    for other in (node.latest for node in others if node.answers):
        if other.timeline > mine.timeline > 0:
            losses.append(f"all of timeline {other.timeline}, which {other.name} is on")
        elif mine.position and (ahead := (other.position or 0) - mine.position) > 0:
            losses.append(f"{size(ahead)} of WAL that {other.name} has and {name} lacks")
    silent = {node.name for node in others if not node.answers or node.latest.position is None}
    if sync := survey.cluster.sync:
        silent |= {sync.leader, *sync.voters} - survey.nodes.keys() - {""}
    if silent:
        losses.append(f"any commit held only by {names(silent)}, whose position is unknown")
    if losses:
        yield f"A failover to {name} can lose:"
        yield from (f"  - {loss}" for loss in losses)
    else:
        yield f"No member that answers is ahead of {name}; commits held only elsewhere are lost."


async def cancel_switchover(connection: Connection) -> Outcome:
    """Through etcd, so that it works while the leader is out of reach."""
    cluster = await connection.read()
    request = cluster.request
    if request is None or request.scheduled_at is None:
        raise Refusal("no switchover is scheduled")
    expect = cluster.unchanged(FAILOVER, LEADER)
    after = await connection.store.write(expect, {FAILOVER: Request()}, ETCD_TIMEOUT_S)
    if after.request is not None or after.leader != cluster.leader:
        raise Refusal("the schedule or the leader has just changed; see `ha list`")
    at = iso_time(request.scheduled_at)
    data = {"from": request.leader, "to": request.candidate, "cancelled": at}
    return Outcome(data, [f"The switchover at {at} is cancelled."])


def _successor(survey: Survey, name: str) -> Node:
    (node,) = members_named(survey, [name])
    if node is survey.leader and node.is_primary:
        raise Refusal(f"{node.name} is the leader already")
    return node


def _patience(survey: Survey) -> float:
    """Longer than a member waits for a new leader before it replies."""
    settings = survey.settings
    return settings.ttl + 2 * (settings.loop_wait + settings.retry_timeout) + 30


async def _new_leader(connection: Connection, before: Survey, wanted: str | None) -> Outcome:
    previous = before.cluster.leader

    def pending(survey: Survey) -> str | None:
        leader = survey.leader
        if leader is None or (leader.name == previous != wanted):
            return "a new leader"
        return None if leader.is_primary else f"{leader.name} to become a primary"

    leader = (await connection.settle(pending, _patience(before))).cluster.leader
    data = {"from": previous, "to": leader}
    if wanted not in (None, leader):
        return Outcome(data, [f"{leader} became the leader, not {wanted}."], Exit.FAILED)
    return Outcome(data, [f"{leader} is the leader now."])
