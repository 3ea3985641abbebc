"""`ha switchover`, `ha failover` and `ha cancel switchover`."""

from datetime import datetime

from ha.cli.connection import ETCD_TIMEOUT_S, Connection
from ha.cli.output import Exit, Outcome, Refusal, confirm, progress
from ha.cli.stakes import at_stake
from ha.cli.strictness import override_of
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
    return _result(survey, await _new_leader(connection, survey, candidate), candidate)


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
    after = await _new_leader(connection, survey, node.name)
    outcome = _result(survey, after, node.name)
    lines, suspended = list(outcome.lines), after.roster.suspended
    if suspended:
        lines.append(
            "Strict mode (auto) is suspended until a voter returns: commits have one copy."
        )
    data = outcome.data | {"at_stake": stakes, "strict_suspended": suspended}
    return Outcome(data, lines, outcome.code)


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
    (node,) = survey.named([name])
    if node is survey.leader and node.is_primary:
        text = f"{node.name} is the leader already"
        if node.writes_wait:
            text += f", and its writes wait for a standby. To accept one copy: {override_of(node)}"
        elif node.gated:
            text += ", and keeps clients out until a voter has caught up; see `ha why`"
        raise Refusal(text)
    return node


def _patience(survey: Survey) -> float:
    """Longer than a member waits for a new leader before it replies."""
    settings = survey.settings
    return settings.ttl + 2 * (settings.loop_wait + settings.retry_timeout) + 30


async def _new_leader(connection: Connection, before: Survey, wanted: str | None) -> Survey:
    previous = before.cluster.leader

    def pending(survey: Survey) -> str | None:
        leader = survey.leader
        if leader is None or (leader.name == previous != wanted):
            return "a new leader"
        return None if leader.is_primary else f"{leader.name} to become a primary"

    return await connection.settle(pending, _patience(before))


def _result(before: Survey, after: Survey, wanted: str | None) -> Outcome:
    leader = after.cluster.leader
    data = {"from": before.cluster.leader, "to": leader}
    if wanted not in (None, leader):
        return Outcome(data, [f"{leader} became the leader, not {wanted}."], Exit.FAILED)
    return Outcome(data, [f"{leader} is the leader now."])
