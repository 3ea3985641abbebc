import asyncio
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from ha.core.cluster import Request, Sync
from ha.core.events import Signal
from ha.core.settings import Tags
from ha.etcd.client import KeyValue, Listing, TxnResult
from ha.etcd.errors import EtcdError
from ha.etcd.keys import encode
from ha.etcd.store import Store
from ha.rest import server
from tests.support.rest import StandIn, member

LATER = "2099-01-01T00:00:00+02:00"


class Keys:
    """Stands in for the etcd client, so that a test can win a race on purpose."""

    def __init__(self, view, prefix):
        self.values, self.revision, self.prefix = {}, view.revision, prefix
        self.before_write = lambda: None
        for key, value in {"leader": view.leader, "sync": view.sync, "config": view.config}.items():
            self.put(key, value)
        for name, value in view.members.items():
            self.put(f"members/{name}", value)

    def put(self, key, value):
        self._put(self.prefix + key, encode(key, value))

    def _put(self, key, value):
        self.revision += 1
        self.values[key] = KeyValue(key, value, self.revision, 0)

    async def read(self, prefix, timeout):
        return Listing(self.revision, tuple(self.values.values()), 1)

    async def transact(self, expect, changes, prefix, timeout):
        self.before_write()
        revisions = {key: item.mod_revision for key, item in self.values.items()}
        if holds := all(revisions.get(key, 0) == at for key, at in expect.items()):
            for change in changes:
                self._put(change.key, change.value)
        return TxnResult(holds, await self.read(prefix, timeout))


@pytest.fixture
async def node(request, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "TICK_S", 0.02)
    node = StandIn(getattr(request, "param", "a"), tmp_path)
    node.keys = Keys(node.state.view, node.config.prefix)
    node.store = Store(node.keys, node.config.prefix)
    async with node.serving():
        yield node


on_a_standby = pytest.mark.parametrize("node", ["b"], indirect=True)


async def begun(node, method, path, body):
    """The request, once it has signalled the agent."""
    asking = asyncio.create_task(node.ask(method, path, json=body))
    assert await node.until(lambda: node.signals, 5)
    node.state.view = await node.store.read(1)
    return asking


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        ("/switchover", {"candidate": "b"}, 400),
        ("/switchover", {"leader": "a", "candidate": "a"}, 400),
        ("/switchover", {"leader": ["a"]}, 400),
        ("/switchover", {"leader": "a", "scheduled_at": "2099-01-01T00:00"}, 400),
        ("/switchover", {"leader": "a", "scheduled_at": "2001-01-01T00:00Z"}, 422),
        ("/switchover", {"leader": "a", "scheduled_at": "soon"}, 422),
        ("/switchover", {"leader": "b"}, 412),
        ("/switchover", {"leader": "a", "candidate": "z"}, 412),
        ("/failover", {"leader": "a"}, 400),
        ("/failover", {"candidate": "a"}, 412),
        ("/failover", {"candidate": "b", "scheduled_at": LATER}, 400),
        ("/restart", {"role": "king"}, 400),
        ("/restart", {"colour": 1}, 400),
        ("/restart", {"timeout": -1}, 400),
        ("/restart", {"postgres_version": 17.1}, 400),
        ("/restart", {"role": "replica"}, 503),
        ("/restart", {"postgres_version": "17.4"}, 503),
        ("/restart", {"restart_pending": True}, 503),
        ("/reinitialize", {"force": True}, 503),
        ("/sigterm", {}, 501),
    ],
)
async def test_refused_commands_change_nothing(node, path, body, code):
    revision = node.keys.revision
    assert await node.code(path, "POST", json=body) == code
    assert (node.signals, node.keys.revision) == ([], revision)


@pytest.mark.parametrize(
    "change", [{"tags": Tags(0), "details": {"tags": {"nofailover": True}}}, {"state": "stopped"}]
)
async def test_an_unfit_candidate_is_refused(node, change):
    node.keys.put("members/b", member("b", **change))
    assert await node.code("/failover", "POST", json={"candidate": "b"}) == 412


@on_a_standby
@pytest.mark.parametrize(
    "change", [{"details": {"tags": {"nofailover": True}}}, {"state": "stopped"}]
)
async def test_a_standby_judges_the_successors_from_the_keys(node, change):
    node.keys.put("sync", Sync("a", frozenset("c")))  # b is fit, but no voter
    node.keys.put("members/c", member("c", **change))
    assert await node.code("/switchover", "POST", json={"leader": "a"}) == 412
    node.keys.put("members/c", member("c"))
    asking = await begun(node, "POST", "/switchover", {"leader": "a"})
    node.view(leader="c", request=None, members={"c": member("c", role="primary")})
    assert (await asking).status == 200


async def test_a_switchover_ends_when_the_new_primary_runs(node):
    node.view(sync=Sync("a"))  # b is no voter yet, but it streams
    assert await node.code("/switchover", "POST", json={"leader": "a"}) == 412
    asking = await begun(node, "POST", "/switchover", {"leader": "a", "member": "b"})
    assert node.state.view.request == Request("a", "b")
    node.view(leader="b", request=None)
    assert not await node.until(asking.done, 0.05)
    node.view(members={"b": member("b", role="primary")})
    reply = await asking
    assert (reply.status, reply.text) == (200, 'Successfully switched over to "b"')


async def test_a_dropped_request_is_a_failure(node):
    asking = await begun(node, "POST", "/failover", {"candidate": "c"})
    node.view(request=None)
    reply = await asking
    assert (reply.status, reply.text) == (503, "Failover failed")


async def test_a_request_is_not_left_for_the_next_leader(node):
    node.keys.before_write = lambda: node.keys.put("leader", "c")
    assert await node.code("/failover", "POST", json={"candidate": "b"}) == 503
    assert (await node.store.read(1)).request is None


async def test_a_scheduled_switchover_can_be_cancelled(node):
    assert (
        await node.code("/switchover", "POST", json={"leader": "a", "scheduled_at": LATER}) == 202
    )
    at = datetime.fromisoformat(LATER).timestamp()
    assert (await node.store.read(1)).request == Request("a", None, at)
    assert [await node.code("/switchover", "DELETE") for _ in range(2)] == [200, 404]


async def test_a_restart_waits_for_a_new_ready_postmaster(node):
    asking = await begun(node, "POST", "/restart", {"postgres_version": "17.10", "timeout": "1min"})
    assert await node.code("/restart", "POST") == 503
    node.local(pid=101, ready=False)
    assert not await node.until(asking.done, 0.05)
    node.local(ready=True)
    assert ((await asking).status, node.signals) == (200, [Signal.RESTART])


async def test_a_scheduled_restart(node):
    async def schedule(at):
        return await node.code("/restart", "POST", json={"schedule": at})

    assert [await schedule(LATER), await schedule(LATER)] == [202, 409]
    status = json.loads((await node.ask("GET", "/patroni")).text)
    assert status["scheduled_restart"] == {"schedule": LATER}
    assert [await node.code("/restart", "DELETE") for _ in range(2)] == [200, 404]
    assert node.signals == []
    assert await schedule((datetime.now(UTC) + timedelta(seconds=1)).isoformat()) == 202
    assert await node.until(lambda: node.signals == [Signal.RESTART], 5)
    assert node.state.node.details == {}
    node.settings(pause=True)
    assert await schedule(LATER) == 500


@on_a_standby
async def test_reinitialize_needs_a_leader(node):
    view = node.state.view
    node.state.view = replace(view, leader=None)
    assert await node.code("/reinitialize", "POST") == 503
    node.state.view = view
    assert await node.code("/reinitialize", "POST") == 200
    assert node.signals == [Signal.REINITIALIZE]


async def test_reload(node):
    assert (await node.code("/reload", "POST"), node.reloads) == (202, 1)


@pytest.mark.parametrize(
    ("method", "expected"),
    [("PATCH", {"synchronous_mode": "quorum", "ttl": 40}), ("PUT", {"ttl": 40})],
)
async def test_config_changes(node, method, expected):
    reply = await (await begun(node, method, "/config", {"ttl": 40}))
    assert json.loads(reply.text) == node.state.view.config == expected


async def test_config_refusals(node):
    async def patch(body):
        return await node.code("/config", "PATCH", json=body)

    def fail():
        raise EtcdError("no answer")

    assert await patch({"ttl": "40s"}) == 400
    assert await patch({"standby_cluster": {"host": "127.0.0.1"}}) == 400
    node.keys.before_write = lambda: node.keys.put("config", {"ttl": 50})
    assert await patch({"ttl": 40}) == 409
    node.keys.before_write = fail
    assert await node.code("/config", "PUT", json={"ttl": 40}) == 502
    del node.keys.values["/service/demo/config"]
    assert await patch({"ttl": 40}) == 503
