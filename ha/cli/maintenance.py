"""Orders to single members: `ha restart`, `reload`, `reinit` and `cancel restart`."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from ha.cli.connection import Connection
from ha.cli.output import Exit, Outcome, Refusal, confirm, names, progress
from ha.cli.survey import Node, Survey
from ha.etcd.fields import present

SCHEDULE_GAP = timedelta(minutes=1)  # so that one schedule never stops every member at once


@dataclass(frozen=True, slots=True)
class Selection:
    members: Sequence[str] = ()  # none: all
    role: str | None = None  # "primary" or "replica"
    pending: bool = False

    def of(self, survey: Survey) -> list[Node]:
        """Standbys first."""
        nodes = survey.named(self.members or survey.nodes)
        chosen = [
            node
            for node in nodes
            if (self.members or node.is_present)
            and self.role in (None, _role(survey, node))
            and (not self.pending or node.detail(bool, "pending_restart"))
        ]
        if not chosen and not self.pending:
            raise Refusal("no member matches")
        return sorted(chosen, key=lambda node: node is survey.leader)


def _role(survey: Survey, node: Node) -> str:
    return "primary" if node.name == survey.cluster.leader else "replica"


def _result(node: Node, text: str, code: Exit = Exit.OK) -> dict[str, Any]:
    return {"name": node.name, "result": text, "code": code}


def _outcome(results: Sequence[dict[str, Any]]) -> Outcome:
    lines = [f"{result['name']}: {result['result']}" for result in results]
    return Outcome({"members": results}, lines, max(result["code"] for result in results))


async def _attempt(
    connection: Connection, node: Node, request: str, done: str, body: dict[str, Any] | None = None
) -> dict[str, Any]:
    method, path = request.split(" /")
    try:
        await connection.order(node, method, path, body)
    except Refusal as refusal:
        return _result(node, str(refusal), refusal.code)
    return _result(node, done)


async def restart(
    connection: Connection, selection: Selection, at: datetime | None, timeout: float, yes: bool
) -> Outcome:
    survey = await connection.survey()
    nodes = selection.of(survey)
    if not nodes:
        return Outcome({"members": []}, ["No restart is pending."])
    if silent := [node.name for node in nodes if not node.answers]:
        raise Refusal(f"no answer from {names(silent)}; name the members to restart")
    if at:
        return await _schedule(connection, nodes, selection, at, yes)
    order = ", then ".join(node.name for node in nodes)
    warning = " Writes stop while the leader restarts." if survey.leader in nodes else ""
    confirm(f"Restart PostgreSQL on {order}?{warning}", yes)
    results: list[dict[str, Any]] = []
    for node in nodes:
        if results and results[-1]["code"]:
            results.append(_result(node, "not restarted", Exit.FAILED))
            continue
        progress(f"Restarting {node.name}")
        try:
            # With the role, a standby that was promoted meanwhile refuses.
            body = present(role=node.latest.role if node.latest.running else None)
            await connection.order(node, "POST", "restart", body, timeout)
            after = await connection.settle(partial(_not_back, survey, node.name), timeout)
        except Refusal as refusal:
            results.append(_result(node, str(refusal), refusal.code))
        else:
            again = after.nodes[node.name].detail(bool, "pending_restart")
            results.append(_result(node, "restarted" + ("; still pending" if again else "")))
    return _outcome(results)


def _not_back(before: Survey, name: str, survey: Survey) -> str | None:
    node = survey.nodes.get(name)
    if node is None or not node.answers or not node.latest.running:
        return f"{name} to run ({node.latest.state if node else 'no member key'})"
    if node is survey.leader:
        return None if node.is_primary else f"{name} to become a primary"
    if before.leader and not node.follows:
        return f"{name} to stream"
    if name in before.voters and len(survey.voters) < len(before.voters) and before.leader:
        return None if name in survey.voters else f"{name} to be a voter again"
    return None


async def _schedule(
    connection: Connection, nodes: list[Node], selection: Selection, at: datetime, yes: bool
) -> Outcome:
    plan = [(node, (at + turn * SCHEDULE_GAP).isoformat()) for turn, node in enumerate(nodes)]
    confirm(f"Restart {', '.join(f'{node.name} at {when}' for node, when in plan)}?", yes)
    filters = present(role=selection.role, restart_pending=selection.pending or None)
    attempts = (
        _attempt(connection, node, "POST /restart", f"restart at {t}", filters | {"schedule": t})
        for node, t in plan
    )
    return _outcome(await asyncio.gather(*attempts))


async def cancel_restart(connection: Connection, selection: Selection) -> Outcome:
    nodes = selection.of(await connection.survey())
    if not selection.members:
        nodes = [node for node in nodes if node.detail(dict, "scheduled_restart")]
    if not nodes:
        raise Refusal("no restart is scheduled")
    attempts = (_attempt(connection, n, "DELETE /restart", "restart cancelled") for n in nodes)
    return _outcome(await asyncio.gather(*attempts))


async def reload(connection: Connection, selection: Selection) -> Outcome:
    nodes = selection.of(await connection.survey())
    attempts = (_attempt(connection, n, "POST /reload", "reload accepted") for n in nodes)
    return _outcome(await asyncio.gather(*attempts))


async def reinit(
    connection: Connection, name: str, force: bool, timeout: float | None, yes: bool
) -> Outcome:
    """Without a timeout it does not wait for the clone."""
    survey = await connection.survey()
    (node,) = survey.named([name])
    if node is survey.leader:
        raise Refusal(f"{node.name} is the leader; only a standby can be cloned afresh")
    if not node.answers:
        raise Refusal(f"{node.name} does not answer: {node.error}")
    fate = "moved aside" if node.latest.is_ha else "deleted by Patroni"
    confirm(f"Clone {node.name} afresh? Its data directory will be {fate}.", yes)
    await connection.order(node, "POST", "reinitialize", {"force": force}, survey.settings.ttl)
    if timeout is None:
        return _outcome([_result(node, "the clone has begun")])
    started = node.detail(str, "postmaster_start_time")

    def pending(later: Survey) -> str | None:
        new = later.nodes.get(node.name)
        if new and new.follows and new.detail(str, "postmaster_start_time") != started:
            return None
        state = new and (new.own(str, "blocker", "reason") or new.latest.state)
        return f"{node.name} to be cloned and stream ({state or 'no member key'})"

    progress(f"Cloning {node.name}; Ctrl-C ends the wait, not the clone")
    await connection.settle(pending, timeout)
    return _outcome([_result(node, "cloned, and following the leader")])
