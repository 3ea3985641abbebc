"""A real REST server on loopback, around a hand-built state."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import aiohttp

from ha.clock import now
from ha.config.model import Address, Config, EtcdConfig, Login, PostgresConfig, RestConfig
from ha.core.cluster import Cluster, Member, Status, Sync
from ha.core.events import Guarded, Node
from ha.core.local import Data, Local, Memory, Role, Upstream
from ha.core.observe import begin, observe
from ha.core.settings import Settings, SyncMode
from ha.core.state import Tenure
from ha.rest.server import serve
from tests.support.programs import free_port

SETTINGS = Settings(sync_mode=SyncMode.QUORUM, peer_lease=2, failsafe_mode=True)
STARTED = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
POSITION = 5000
SYNC_REVISION = 7


def member(name, **changes):
    host = f"127.0.1.{ord(name[0]) - ord('a') + 1}"
    standby = Member(
        name,
        f"http://{host}:8008/patroni",
        f"postgres://{host}:5432/postgres",
        "running",
        "replica",
        timeline=1,
        replication_state="streaming",
        is_ha=True,
        position=POSITION,
    )
    return replace(standby, **changes)


class StandIn:
    """Node `a`, which leads, or `b`, which streams from it. No rules run."""

    def __init__(self, name, data_dir, **rest):
        address, login = Address("127.0.0.1", free_port()), Login("postgres")
        postgres = PostgresConfig((), 5432, address, *[data_dir] * 3, *[login] * 3)
        rest = RestConfig(address, address, **rest)
        self.config = Config("demo", name, "/service/demo/", EtcdConfig(()), rest, postgres)
        self.state = _state(name, rest.api_url)
        self.store = None
        self.decided_at = now()
        self.server_facts = {"postmaster_start_time": STARTED, "server_version": 170004}
        self.signals, self.pokes, self.reloads = [], 0, 0

    def poke(self):
        self.pokes += 1

    def signal(self, signal):
        self.signals.append(signal)
        observe(self.state, signal, now())

    def announce(self, details):
        self.state.node = replace(self.state.node, details=details)

    def reload(self):
        self.reloads += 1

    async def until(self, condition, timeout):
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await asyncio.sleep(0.005)
        return condition()

    def local(self, **changes):
        self.state.local = replace(self.state.local, **changes)

    def view(self, **changes):
        self.state.view = replace(self.state.view, **changes)

    def node(self, **changes):
        self.state.node = replace(self.state.node, **changes)

    def settings(self, **changes):
        self.node(settings=replace(self.state.settings, **changes))

    @asynccontextmanager
    async def serving(self):
        async with serve(self) as self.server:
            yield self

    async def ask(self, method, path, source="127.0.0.1", **options):
        url = self.config.rest.api_url.removesuffix("/patroni") + path
        connector = aiohttp.TCPConnector(local_addr=(source, 0))
        async with (
            aiohttp.ClientSession(connector=connector) as session,
            session.request(method, url, **options) as reply,
        ):
            return Reply(reply.status, await reply.text(), reply.headers)

    async def code(self, path, method="GET", **options):
        return (await self.ask(method, path, **options)).status


@dataclass
class Reply:
    status: int
    text: str
    headers: object


def _state(name, api_url):
    moment = now()
    members = {"a": member("a", role="primary", replication_state=None)}
    members |= {other: member(other) for other in "bc"}
    local = Local(moment, Data.READY, "42", Memory(vouched=True), pid=100, timeline=1)
    local = replace(local, ready=True, answering=True, position=POSITION)
    if name == "a":
        local = replace(local, role=Role.PRIMARY)
    else:
        local = replace(local, role=Role.STANDBY, upstream=Upstream("127.0.1.1:5432"))
        local = replace(local, streaming=True, received=POSITION, replayed=POSITION)
    state = begin(Node(name, api_url, members[name].conn_url, SETTINGS), local, Guarded(), moment)
    state.view = Cluster(
        revision=10,
        revisions={"sync": SYNC_REVISION},
        leader="a",
        system_id="42",
        sync=Sync("a", frozenset("bc"), 1, 2),
        members=members,
        status=Status(POSITION),
        config={"synchronous_mode": "quorum"},
    )
    state.has_view, state.view_received, state.known = True, moment, dict(members)
    if name == "a":
        far = moment + 600  # so that no test outlives the permit
        state.tenure = Tenure(moment, key_until=far, promises={"b": far, "c": far})
        state.guard = Guarded(far, 100)
    return state
