"""A command's way to etcd and to the members' REST ports."""

import asyncio
import json
import os
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import aiohttp

from ha.cli.output import Exit, Refusal, names, without_login
from ha.cli.survey import Node, Survey, dig
from ha.config import ClientConfig, load_client
from ha.core.cluster import Cluster
from ha.etcd.client import EtcdClient
from ha.etcd.keys import spelled
from ha.etcd.store import Store
from ha.tls import client_context

ETCD_TIMEOUT_S = 2.5  # outlasts an election in etcd
MEMBER_TIMEOUT_S = 1.5
POLL_S = 0.2
REPLY_LIMIT_BYTES = 2**20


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
            return dig(json.loads(self.text), dict) or {}
        except (ValueError, RecursionError):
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
        if scope not in (None, self.config.scope) or (node.name and name not in (None, node.name)):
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
            headers["Authorization"] = _basic(f"{login.username}:{login.password}")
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

    async def until(self, node: Node, done: Callable[[Node], bool], timeout: float) -> bool:
        """Asks a member again and again."""
        try:
            async with asyncio.timeout(timeout):
                while not done(await self.ask(node)):
                    await asyncio.sleep(POLL_S)
        except TimeoutError:
            return False
        return True


def _basic(credentials: str) -> str:
    return f"Basic {b64encode(credentials.encode()).decode()}"


def members_named(survey: Survey, wanted: Iterable[str]) -> list[Node]:
    found = dict.fromkeys(spelled(name, survey.nodes) for name in wanted)
    if unknown := found.keys() - survey.nodes.keys():
        known = names(survey.nodes) or "none"
        raise Refusal(f"no member is called {names(unknown)}; the members are {known}", Exit.USAGE)
    return [survey.nodes[name] for name in found]


@asynccontextmanager
async def connect(path: Path | None) -> AsyncIterator[Connection]:
    if path is None and not any(variable.startswith("PATRONI_") for variable in os.environ):
        raise Refusal("name the cluster's YAML with -c FILE, or set HA_CONFIG_FILE", Exit.USAGE)
    config = load_client(path, os.environ)
    context = client_context(config.ctl.tls, config.ctl.insecure)
    # A kept connection could go stale during a prompt, and a change must not be sent twice.
    connector = aiohttp.TCPConnector(ssl=context, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http, EtcdClient(config.etcd) as etcd:
        yield Connection(path, config, Store(etcd, config.prefix), http)
