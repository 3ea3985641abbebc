"""Answers to other members: heartbeats, seals and failsafe calls."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from ha.clock import now
from ha.core import promises
from ha.core.messages import Heartbeat, Seal
from ha.core.promises import FailsafeAnswer
from ha.rest import wire
from ha.rest.agent import Agent
from ha.rest.bodies import Refusal, checking_request, json_reply, read_object, text_reply

SEAL_WAIT_S = 0.3

_FAILSAFE_CODES = {FailsafeAnswer.ACCEPTED: 200, FailsafeAnswer.MODE_OFF: 502}


async def heartbeat(agent: Agent, request: web.BaseRequest) -> web.Response:
    message = await _message(Heartbeat, agent, request)
    if promises.accept_heartbeat(agent.state, message, now()):
        return web.Response(status=204)
    if agent.state.sealed:
        agent.poke()
        return text_reply(409, "This node is sealed")
    return text_reply(409, "This node does not know the sender as its leader")


async def seal(agent: Agent, request: web.BaseRequest) -> web.Response:
    """Holds the reply for a moment, so that one round trip usually brings the final position."""
    message = await _message(Seal, agent, request)
    state = agent.state
    promises.accept_seal(state, message, now())
    agent.poke()

    def settled() -> bool:
        if state.sealed is None or state.sealed.revision != message.revision:
            return True
        return promises.sealed_position(state, now()) is not None

    if not settled():
        await agent.until(settled, SEAL_WAIT_S)
    return json_reply(wire.fields_of(promises.report(state, now())))


async def failsafe(agent: Agent, request: web.BaseRequest) -> web.Response:
    body = await read_object(request)
    if "scope" in body:  # Patroni names no addressee
        _check_addressee(agent, body)
    with checking_request():
        call = wire.failsafe_call_from(body)
    answer = promises.accept_failsafe(agent.state, call, now())
    reply = text_reply(_FAILSAFE_CODES.get(answer, 500), answer.value)
    if answer is FailsafeAnswer.ACCEPTED:
        if position := agent.state.local.position:
            reply.headers["lsn"] = str(position)
        agent.poke()
    return reply


async def _message(kind: type[wire.M], agent: Agent, request: web.BaseRequest) -> wire.M:
    body = await read_object(request)
    _check_addressee(agent, body)
    with checking_request():
        return wire.message_from(kind, body)


def _check_addressee(agent: Agent, body: Mapping[str, Any]) -> None:
    scope, name = agent.config.scope, agent.state.name
    if (body.get("scope"), body.get("to")) != (scope, name):
        raise Refusal(421, f"This is {name} of {scope}")
