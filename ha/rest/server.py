"""The REST server: it admits a request, and finds who answers it."""

import asyncio
import logging
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn, cast

from aiohttp import web

from ha.clock import now
from ha.etcd.errors import EtcdError
from ha.etcd.keys import document_of
from ha.rest import access, commands, health, members, status, switchover, wire
from ha.rest.agent import Agent
from ha.rest.bodies import Refusal, json_reply, text_reply
from ha.rest.cluster import cluster_body
from ha.rest.connections import MEMBER_IDLE_S, Connection, Connections, listen
from ha.rest.metrics import metrics_body
from ha.rest.names import in_own_thread
from ha.rest.restart import Restarts
from ha.tls import server_context

log = logging.getLogger(__name__)

TICK_S = 1.0
_DISK_EVERY_S = 10.0

Handler = Callable[[Agent, web.BaseRequest], Awaitable[web.Response]]

_MEMBER_CALLS: dict[tuple[str, str], Handler] = {
    ("POST", wire.HEARTBEAT_PATH): members.heartbeat,
    ("POST", wire.SEAL_PATH): members.seal,
    ("POST", "/failsafe"): members.failsafe,
}


@asynccontextmanager
async def serve(agent: Agent) -> AsyncIterator["Server"]:
    """Raises `HaError` if the port is taken or a certificate cannot be used."""
    server = Server(agent)
    with listen(agent.config.rest.listen) as listener:
        jobs = (server.connections.accept(listener), server.keep_house(), server.watch_disk())
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            yield server
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await server.connections.close()


class Server:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._addresses = access.Addresses()
        self._health = health.Health()
        self._restarts = Restarts()
        self._disk: tuple[int, int] | None = None
        self._routes: dict[tuple[str, str], Handler] = {
            **_MEMBER_CALLS,
            ("POST", "/switchover"): switchover.change_leader,
            ("POST", "/failover"): switchover.change_leader,
            ("DELETE", "/switchover"): switchover.cancel_scheduled,
            ("POST", "/restart"): self._restarts.post,
            ("DELETE", "/restart"): self._restarts.delete,
            ("POST", "/reinitialize"): commands.reinitialize,
            ("POST", "/reload"): commands.reload,
            ("PATCH", "/config"): commands.edit_config,
            ("PUT", "/config"): commands.edit_config,
        }
        # aiohttp would log each malformed request, quoting headers that may hold a password.
        silent = logging.Logger("aiohttp", logging.CRITICAL)
        http = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            logger=silent,
            auto_decompress=False,
            keepalive_timeout=MEMBER_IDLE_S,
            lingering_time=1,
        )
        self.connections = Connections(http, server_context(agent.config.rest))

    def reload(self) -> None:
        """Reads the certificates again. If that raises `TlsError`, the old ones stay in use."""
        self.connections.tls = server_context(self._agent.config.rest)

    async def keep_house(self) -> NoReturn:
        agent = self._agent
        while True:
            self.connections.drop_overdue()
            self._addresses.refresh(agent.config.rest, agent.state)
            self._health.note(agent.state, now())
            self._restarts.run_due(agent)
            await asyncio.sleep(TICK_S)

    async def watch_disk(self) -> NoReturn:
        while True:
            self._disk = await in_own_thread(self._measure_disk)
            await asyncio.sleep(_DISK_EVERY_S)

    def _measure_disk(self) -> tuple[int, int] | None:
        with suppress(OSError):
            usage = shutil.disk_usage(self._agent.config.postgres.data_dir)
            return usage.free, usage.total
        return None

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        transport = request.transport
        if transport is None or transport.is_closing():
            return web.Response(status=503)
        connection = cast(Connection, transport.get_protocol())
        connection.busy = True
        try:
            if request.method in ("GET", "HEAD", "OPTIONS"):
                reply = self._look(request)
            else:
                reply = await self._change(request, connection)
        except Refusal as refusal:
            reply = text_reply(refusal.status, str(refusal))
            reply.force_close()
            if refusal.status == 401:
                reply.headers["WWW-Authenticate"] = 'Basic realm="ha"'
        except EtcdError as error:
            reply = text_reply(503, str(error))
        except Exception:
            log.exception("cannot answer %s %r", request.method, request.path)
            reply = text_reply(500, "Internal error; see the agent's log")
        finally:
            connection.answered()
        reply.headers.update({"Server": "ha", **self._agent.config.rest.extra_headers})
        return reply

    async def _change(self, request: web.BaseRequest, connection: Connection) -> web.Response:
        agent, route = self._agent, (request.method, request.path.rstrip("/"))
        rest, member_call = agent.config.rest, route in _MEMBER_CALLS
        if route not in self._routes:
            raise Refusal(501, "There is no such command")
        if not self._addresses.allow(connection.address, rest, agent.state, member_call):
            raise Refusal(403, f"Access is denied to {connection.address}; see restapi.allowlist")
        if rest.verify_client != "none" and not request.get_extra_info("peercert"):
            raise Refusal(403, "A client certificate is required")
        if not access.is_authenticated(rest, request.headers.get("Authorization", "")):
            raise Refusal(401, "The user name or password is missing or wrong")
        reply = await self._routes[route](agent, request)
        connection.from_member |= member_call
        return reply

    def _look(self, request: web.BaseRequest) -> web.Response:
        agent, state, moment = self._agent, self._agent.state, now()
        page = request.path.lstrip("/").partition("/")[0]
        if page == "liveness":
            passed = health.is_alive(state, agent.decided_at, moment)
        elif page == "readiness":
            passed = health.is_ready(state, request.query, moment)
        elif request.method == "GET" and (reply := self._page(page, moment)) is not None:
            return reply
        else:
            passed = self._health.passes(state, request.path, request.query, moment)
            if request.method == "GET":
                return json_reply(status.status_body(agent, moment), 200 if passed else 503)
        return web.Response(status=200 if passed else 503)

    def _page(self, page: str, moment: float) -> web.Response | None:
        agent, view = self._agent, self._agent.state.view
        match page:
            case "patroni":
                ours = status.ha_section(agent, moment, self._disk)
                return json_reply(status.status_body(agent, moment) | {"ha": ours})
            case "metrics":
                return text_reply(200, metrics_body(agent, moment))
            case "cluster":
                if not status.etcd_reachable(agent.state, moment):
                    raise Refusal(503, "etcd does not answer")
                return json_reply(cluster_body(view, agent.config.scope))
            case "history":
                return json_reply(document_of(view.history))
            case "config" | "failsafe":
                document = view.config if page == "config" else view.failsafe
                if document is None:
                    raise Refusal(502, f"This node has seen no /{page} in etcd")
                return json_reply(document)
        return None
