"""`/restart`, now or at a set time."""

import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from ha.config.values import SECONDS
from ha.core.events import Signal
from ha.core.follower import stop_grace
from ha.core.local import Data, Role
from ha.core.upkeep import as_member
from ha.rest.agent import Agent
from ha.rest.bodies import Refusal, future_time, read_object, text_reply

log = logging.getLogger(__name__)

_FIELDS = ("schedule", "role", "postgres_version", "timeout", "restart_pending")


class Restarts:
    """As in Patroni, a schedule lives in the agent's memory and ends with it."""

    def __init__(self) -> None:
        self._scheduled: dict[str, Any] | None = None

    async def post(self, agent: Agent, request: web.BaseRequest) -> web.Response:
        order = await read_object(request, required=False)
        if "schedule" in order and agent.state.settings.pause:
            raise Refusal(500, "A restart cannot be scheduled while the cluster is paused")
        order = _checked(order)
        if "schedule" not in order:
            return await _restart(agent, order)
        if self._scheduled:
            raise Refusal(409, "Another restart is already scheduled")
        self._schedule(agent, order | {"postmaster_start_time": _started(agent)})
        return text_reply(202, "Restart scheduled")

    async def delete(self, agent: Agent, _: web.BaseRequest) -> web.Response:
        if self._scheduled is None:
            return text_reply(404, "no restarts are scheduled")
        self._schedule(agent, None)
        return text_reply(200, "scheduled restart deleted")

    def run_due(self, agent: Agent) -> None:
        order = self._scheduled
        if order is None or datetime.now(UTC) < datetime.fromisoformat(order["schedule"]):
            return
        self._schedule(agent, None)
        obstacle = _obstacle(agent, order)
        if agent.state.settings.pause:
            obstacle = "the cluster is paused"
        elif order["postmaster_start_time"] != _started(agent):
            obstacle = "PostgreSQL has been restarted or stopped since"
        if obstacle:
            log.info("dropping the scheduled restart: %s", obstacle)
        else:
            agent.signal(Signal.RESTART)

    def _schedule(self, agent: Agent, order: dict[str, Any] | None) -> None:
        self._scheduled = order
        agent.announce({"scheduled_restart": order} if order else {})


def _started(agent: Agent) -> str | None:
    moment = agent.server_facts.get("postmaster_start_time")
    return str(moment) if moment else None


def _checked(order: Mapping[str, Any]) -> dict[str, Any]:
    checked = dict(order)
    if unknown := [name for name in order if name not in _FIELDS]:
        raise Refusal(400, f"Unknown filter {unknown[0]}; there are {', '.join(_FIELDS)}")
    if order.get("role", "primary") not in ("primary", "standby_leader", "replica"):
        raise Refusal(400, "The role must be primary, standby_leader or replica")
    if "postgres_version" in order:
        _version_number(order["postgres_version"])
    if "timeout" in order:
        match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(ms|s|min|h|d)?", str(order["timeout"]))
        checked["timeout"] = round(float(match[1]) * SECONDS[match[2] or "s"]) if match else 0
        if not checked["timeout"]:
            raise Refusal(400, "The timeout must be a positive number of seconds")
    if "schedule" in order:
        checked["schedule"] = future_time(order["schedule"], "restart").isoformat()
    return checked


def _version_number(version: object) -> int:
    """Only text will do: as a number, 17.10 is 17.1."""
    match = isinstance(version, str) and re.fullmatch(r"(\d{2})\.(\d{1,2})", version)
    if not match:
        raise Refusal(400, 'Write postgres_version as text, such as "17.4"')
    return int(match[1]) * 10000 + int(match[2])


def _obstacle(agent: Agent, order: Mapping[str, Any]) -> str | None:
    state, version = agent.state, order.get("postgres_version")
    member = as_member(state)
    if (
        order.get("role", member.role) != member.role
        or (version and agent.server_facts.get("server_version", 0) >= _version_number(version))
        or ("restart_pending" in order and not member.details.get("pending_restart"))
    ):
        return "restart conditions are not satisfied"
    if state.local.data is not Data.READY:
        return "there is no data directory to start"
    return "restart already in progress" if state.restarting is not None else None


async def _restart(agent: Agent, order: Mapping[str, Any]) -> web.Response:
    if obstacle := _obstacle(agent, order):
        raise Refusal(503, obstacle)
    state, before = agent.state, agent.state.local.pid
    agent.signal(Signal.RESTART)

    def back() -> bool:
        local = state.local
        promoted = state.tenure is None or local.role is Role.PRIMARY
        return local.pid not in (None, before) and local.ready and promoted and not local.gated

    usual = stop_grace(state.settings) + agent.config.postgres.pg_ctl_timeout
    timeout = order.get("timeout", usual)
    if await agent.until(back, timeout):
        return text_reply(200, "restarted successfully")
    return text_reply(503, f"PostgreSQL is not back after {timeout:g} s; the agent keeps trying")
