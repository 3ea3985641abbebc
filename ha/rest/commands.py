"""The operators' smaller commands: `/config`, `/reload` and `/reinitialize`."""

import logging

from aiohttp import web

from ha.clock import now
from ha.config import ConfigError, merge_patch
from ha.core.actions import SERVER, Clone, MoveAside, Rejoin
from ha.core.events import Signal
from ha.core.follower import current_leader
from ha.core.promises import has_permit
from ha.etcd.errors import EtcdError
from ha.etcd.store import ConfigConflict, ConfigMissing
from ha.rest.agent import Agent
from ha.rest.bodies import Refusal, json_reply, read_object, text_reply

log = logging.getLogger(__name__)

MAX_CONFIG = 1024 * 1024


async def edit_config(agent: Agent, request: web.BaseRequest) -> web.Response:
    body = await read_object(request, limit=MAX_CONFIG)
    patching = request.method == "PATCH"
    try:
        config = await agent.store.edit_config(
            lambda before: merge_patch(before, body) if patching else body,
            agent.state.settings.retry_timeout,
        )
    except ConfigError as error:
        raise Refusal(400, str(error)) from None
    except ConfigConflict as error:
        raise Refusal(409, str(error)) from None
    except (ConfigMissing, EtcdError) as error:
        raise Refusal(503 if patching else 502, str(error)) from None
    log.info("%s changed /config", request.remote)
    agent.signal(Signal.CHANGED)
    await agent.until(lambda: agent.state.view.config == config, 1)  # for a GET that follows
    return json_reply(config)


async def reload(agent: Agent, _: web.BaseRequest) -> web.Response:
    agent.reload()
    return text_reply(202, "reload scheduled")


async def reinitialize(agent: Agent, request: web.BaseRequest) -> web.Response:
    order = await read_object(request, required=False)
    force, from_leader = (
        str(order.get(name)).lower() in ("true", "on", "yes", "1")
        for name in ("force", "from_leader")
    )
    state = agent.state
    running = state.running.get(SERVER)
    if has_permit(state) or state.claim or state.view.leader == state.name:
        raise Refusal(503, "This node is the leader or a primary, so its data is left alone")
    if current_leader(state, now()) is None:
        raise Refusal(503, "The cluster has no leader to clone from")
    if isinstance(running, Clone | MoveAside):
        raise Refusal(503, "A new clone is already under way")
    if isinstance(running, Rejoin) and not force:
        raise Refusal(503, "rejoin already in progress")  # patronictl then offers to force
    donors = any(member.tags.clonefrom for member in state.view.members.values())
    if from_leader and (donors or any(m.command for m in agent.config.postgres.clone_methods)):
        raise Refusal(400, "from_leader cannot override clonefrom or create_replica_methods")
    log.info("%s asked for a new clone", request.remote)
    agent.signal(Signal.REINITIALIZE)
    return text_reply(200, "reinitialize started")
