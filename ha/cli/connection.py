"""A command's way to etcd and to the members' REST ports."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import aiohttp
import orjson

from ha.cli.output import Exit, Refusal, progress, without_login
from ha.cli.survey import Node, Survey, dig
from ha.clock import now
from ha.config import ClientConfig, load_client
from ha.config.model import EtcdConfig
from ha.core.cluster import Cluster
from ha.etcd.client import EtcdClient, EtcdError
from ha.etcd.store import Store
from ha.rest.access import basic_auth
from ha.tls import client_context

ETCD_TIMEOUT_S = 2.5  # outlasts an election in etcd
MEMBER_TIMEOUT_S = 1.5
ORDER_TIMEOUT_S = 10.0
POLL_S = 0.2
REPLY_LIMIT_BYTES = 2**20
_HINTS = {
    401: " (check ctl.authentication or restapi.authentication)",
    403: " (check its restapi.allowlist and ctl.certfile, or run this on a member's host)",
}


class NoAnswer(Refusal):
    """A member did not answer. If the request was `sent`, it may have been carried out."""

    def __init__(self, cause: str, sent: bool = True) -> None:
        super().__init__(cause, Exit.UNKNOWN)
        self.sent = sent


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    text: str

    def document(self) -> dict[str, Any]:
        try:
            return dig(orjson.loads(self.text), dict) or {}
        except ValueError:
            return {}


@dataclass(frozen=True, slots=True)
class Connection:
    path: Path | None
    config: ClientConfig
    store: Store
    http: aiohttp.ClientSession

    async def read(self) -> Cluster:
        cluster = await self.store.read(ETCD_TIMEOUT_S)
        if not cluster.revisions:
            raise Refusal(f"etcd holds nothing under {self.config.prefix}; check `scope`")
        return cluster

    def damage_of(self, cluster: Cluster, key: str) -> str | None:
        """Why the key cannot be read, where that must not pass for its absence."""
        start = f"{self.config.prefix}{key} "
        return next((sentence for sentence in cluster.damaged if sentence.startswith(start)), None)

    async def survey(self) -> Survey:
        return await self.survey_of(await self.read())

    async def survey_of(self, cluster: Cluster, others: Mapping[str, str] = {}) -> Survey:
        """Asks every member that etcd names, and `others`, at once."""
        urls = {**others, **(cluster.failsafe or {})}
        urls |= {name: member.api_url for name, member in cluster.members.items()}
        asked = (Node(name, urls[name], cluster.members.get(name)) for name in sorted(urls))
        nodes = await asyncio.gather(*map(self.ask, asked))
        return Survey(self.config.scope, cluster, {node.name: node for node in nodes})

    async def ask(self, node: Node) -> Node:
        """The member with a fresh answer, or the reason why it gave none."""
        try:
            reply = await self.request("GET", node.api_url, "patroni")
        except NoAnswer as error:
            return replace(node, status={}, error=str(error))
        status = reply.document()
        if not dig(status, str, "state"):
            return replace(node, status={}, error=f"its reply (HTTP {reply.status}) is no status")
        name, scope = (dig(status, str, "patroni", key) for key in ("name", "scope"))
        pairs = ((name, node.name), (scope, self.config.scope))
        if any(said and expected and said != expected for said, expected in pairs):
            return replace(node, status={}, error=f"{name} of {scope} answers at its address")
        return replace(node, name=node.name or name or node.api_url, status=status, error=None)

    async def request(
        self,
        method: str,
        api_url: str,
        path: str,
        body: Mapping[str, Any] | None = None,
        timeout: float = MEMBER_TIMEOUT_S,
    ) -> Reply:
        """Raises `NoAnswer`. Reads need no password, so they carry none."""
        login, headers = self.config.ctl.login, {}
        if login and method != "GET":
            headers["Authorization"] = basic_auth(login)
        limits = aiohttp.ClientTimeout(total=timeout, connect=MEMBER_TIMEOUT_S)
        try:
            url = urljoin(without_login(api_url), path)
            async with self.http.request(
                method, url, json=body, headers=headers, timeout=limits, allow_redirects=False
            ) as response:
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > REPLY_LIMIT_BYTES:
                        raise NoAnswer("its reply is over 1 MiB")
                return Reply(response.status, content.decode(errors="replace").strip())
        except aiohttp.ConnectionTimeoutError:
            raise NoAnswer(f"no connection in {MEMBER_TIMEOUT_S:g} s", sent=False) from None
        except (aiohttp.ClientConnectorError, ValueError) as error:
            raise NoAnswer(str(error), sent=False) from None
        except TimeoutError:
            raise NoAnswer(f"no answer in {timeout:g} s") from None
        except aiohttp.ClientError as error:
            raise NoAnswer(str(error)) from None

    async def order(
        self,
        node: Node,
        method: str,
        path: str,
        body: Mapping[str, Any] | None = None,
        timeout: float = ORDER_TIMEOUT_S,
    ) -> str:
        """Asks a member for a change, once. Returns its words, or raises `Refusal`."""
        try:
            async with _ticking(lambda: f"waiting for {node.name} to reply"):
                reply = await self.request(method, node.api_url, path, body, timeout)
        except NoAnswer as error:
            if not error.sent:
                raise Refusal(f"cannot reach {node.name}: {error}") from None
            doubt = "it may have acted all the same; see `ha list`"
            raise Refusal(f"{node.name}: {error}; {doubt}", Exit.UNKNOWN) from None
        words = " ".join(reply.text.split())[:500]
        if reply.status in (200, 202):
            return words
        hint = _HINTS.get(reply.status, "")
        code = Exit.UNKNOWN if reply.status == 503 and "status unknown" in words else Exit.FAILED
        raise Refusal(f"{node.name} refused (HTTP {reply.status}): {words}{hint}", code)

    async def settle(self, pending: Callable[[Survey], str | None], timeout: float) -> Survey:
        """Looks again and again until `pending` names nothing more to wait for."""
        awaited: str | None = "an answer from etcd"
        try:
            async with asyncio.timeout(timeout), _ticking(lambda: f"waiting for {awaited}"):
                while True:
                    with suppress(EtcdError):
                        survey = await self.survey()
                        if (awaited := pending(survey)) is None:
                            return survey
                    await asyncio.sleep(POLL_S)
        except TimeoutError:
            message = f"the change was accepted, but {timeout:g} s passed waiting for {awaited}"
            raise Refusal(message, Exit.UNKNOWN) from None


@asynccontextmanager
async def _ticking(describe: Callable[[], str]) -> AsyncIterator[None]:
    """Shows progress once something has taken a second, and then ever more rarely."""

    async def tick() -> None:
        began, pause = now(), 1.0
        while True:
            await asyncio.sleep(pause)
            progress(f"  {now() - began:.0f} s: {describe()}")
            pause = min(2 * pause, 15)

    ticker = asyncio.create_task(tick())
    try:
        yield
    finally:
        ticker.cancel()


@asynccontextmanager
async def connect(path: Path | None, needs_etcd: bool) -> AsyncIterator[Connection]:
    if path or any(variable.startswith("PATRONI_") for variable in os.environ):
        config = load_client(path, os.environ)
    elif needs_etcd:
        raise Refusal("name the cluster's YAML with -c FILE, or set HA_CONFIG_FILE", Exit.USAGE)
    else:
        config = ClientConfig(scope="", prefix="", etcd=EtcdConfig(urls=()))
    ctl = config.ctl
    # aiohttp has already loaded the system's authorities, which is slow.
    as_default = not (ctl.tls.ca or ctl.tls.cert or ctl.insecure)
    context = as_default or client_context(ctl.tls, ctl.insecure)
    # A kept connection could go stale during a prompt, and a change must not be sent twice.
    connector = aiohttp.TCPConnector(ssl=context, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http, EtcdClient(config.etcd) as etcd:
        yield Connection(path, config, Store(etcd, config.prefix), http)
