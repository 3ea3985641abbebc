import asyncio
import shutil
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from aiohttp import web

from ha.config.model import EtcdConfig, Login, Tls
from ha.etcd.client import Delete, EtcdClient, EtcdError, EtcdRefused, LeaseGone, Put
from ha.etcd.gateway import REPLY_LIMIT_BYTES
from ha.tls import TlsError, client_context
from tests.support.certificates import make_certificates
from tests.support.etcd import EtcdCluster
from tests.support.programs import free_port

ROOT = Login("root", "correct horse")
CHEAP_LOGIN = "--bcrypt-cost=4"
PATIENCE_S = 10


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    with EtcdCluster(tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster


@pytest.fixture
async def client(single):
    async with EtcdClient(single.config) as client:
        yield client


@pytest.fixture
def trio(tmp_path):
    with EtcdCluster(tmp_path, size=3) as cluster:
        yield cluster


def config_of(*members):
    return EtcdConfig(tuple(member.url for member in members))


async def put(client, key, value=b"v", lease=0):
    return await client.transact({}, [Put(key, value, lease)], key, PATIENCE_S)


@asynccontextmanager
async def watching(client, prefix):
    """Yields a function that waits for the next wake-up; the first has already come."""
    woken = asyncio.Event()

    async def wake_up():
        await asyncio.wait_for(woken.wait(), PATIENCE_S)
        woken.clear()

    watch = asyncio.create_task(client.watch(prefix, woken.set))
    try:
        await wake_up()
        yield wake_up
        assert not watch.done()
    finally:
        watch.cancel()


@asynccontextmanager
async def web_server(handler):
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.01)
    await runner.setup()
    port = free_port()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await runner.cleanup()


def failure(status, code, text):
    """As etcd 3.6 words it, with no `error` field."""
    return web.json_response({"code": code, "message": f"etcdserver: {text}"}, status=status)


def slow_writes(member, delay_s, paths):
    """A proxy before a real member that holds back its replies to transactions."""

    async def handler(request):
        path = request.path.removeprefix("/v3/")
        paths.append(path)
        reply = await asyncio.to_thread(member.post, path, await request.json())
        await asyncio.sleep(delay_s if path == "kv/txn" else 0)
        return web.json_response(reply)

    return web_server(handler)


async def test_reads_exactly_the_prefix(client):
    for key, value in {"/a/é": b"\xff\0", "/a/empty": b"", "/a0": b"x", "/a": b"x"}.items():
        await put(client, key, value)
    listing = await client.read("/a/", PATIENCE_S)
    assert {kv.key: kv.value for kv in listing.values} == {"/a/é": b"\xff\0", "/a/empty": b""}
    assert listing.revision > max(kv.mod_revision for kv in listing.values)
    assert listing.cluster_id
    assert (await client.read("/nothing/", PATIENCE_S)).values == ()


async def test_a_transaction_compares_revisions_and_shows_the_state_after_it(client):
    created = await client.transact({"/t/k": 0}, [Put("/t/k", b"1")], "/t/", PATIENCE_S)
    (kv,) = created.listing.values
    assert created.succeeded
    assert (kv.value, kv.mod_revision) == (b"1", created.listing.revision)

    for stale in (0, kv.mod_revision - 1):
        lost = await client.transact({"/t/k": stale}, [Put("/t/k", b"2")], "/t/", PATIENCE_S)
        assert (lost.succeeded, lost.listing.values) == (False, (kv,))

    changes = [Delete("/t/k"), Put("/t/other", b"3")]
    moved = await client.transact({"/t/k": kv.mod_revision}, changes, "/t/", PATIENCE_S)
    assert [kv.key for kv in moved.listing.values] == ["/t/other"]


async def test_a_transaction_needs_a_change(client):
    with pytest.raises(ValueError, match="without changes"):
        await client.transact({"/t/k": 0}, [], "/t/", PATIENCE_S)


async def test_life_of_a_lease(client):
    lease = await client.grant(30, PATIENCE_S)
    assert (await put(client, "/leased", lease=lease)).listing.values[0].lease == lease
    assert await client.keep_alive(lease, PATIENCE_S) == 30

    await client.revoke(lease, PATIENCE_S)
    await client.revoke(lease, PATIENCE_S)
    assert (await client.read("/leased", PATIENCE_S)).values == ()
    with pytest.raises(LeaseGone):
        await client.keep_alive(lease, PATIENCE_S)
    with pytest.raises(LeaseGone):
        await put(client, "/leased", lease=lease)


async def test_a_watch_survives_compaction_and_a_restart(single, client):
    (member,) = single.members
    async with watching(client, "/w/") as wake_up:
        revision = (await put(client, "/w/k")).listing.revision
        await wake_up()
        member.post("kv/compaction", {"revision": revision})
        member.kill()
        member.start()
        await wake_up()
        await put(client, "/w/k")
        await wake_up()


async def test_requests_and_the_watch_leave_a_frozen_member(trio):
    leader = trio.leader()
    follower = next(member for member in trio.members if member is not leader)
    async with EtcdClient(config_of(follower, leader)) as client, watching(client, "/") as wake_up:
        follower.freeze()
        lease = await client.grant(30, PATIENCE_S)
        await put(client, "/k", lease=lease)
        await wake_up()
        assert await client.keep_alive(lease, PATIENCE_S) == 30

        frozen, healthy = await client.health(1)
        assert (frozen.reachable, frozen.error) == (False, "no answer in 1 s")
        assert (healthy.reachable, healthy.is_leader, healthy.alarms) == (True, True, ())
        assert healthy.version.startswith("3.")
        assert healthy.db_size > 0


async def test_requests_get_through_an_election_and_a_write_is_applied_once(trio):
    leader = trio.leader()
    survivors = [member for member in trio.members if member is not leader]
    async with EtcdClient(config_of(leader, *survivors)) as client:
        lease = await client.grant(30, PATIENCE_S)
        before = await client.read("/", PATIENCE_S)
        leader.freeze()
        # etcd itself gives up on a request that it forwarded to the old leader after 7 s.
        result, ttl, _ = await asyncio.gather(
            client.transact({"/k": 0}, [Put("/k", b"v")], "/", 6.5),
            client.keep_alive(lease, 6.5),
            client.read("/", 6.5),
        )
        assert ttl == 30
        assert [kv.value for kv in result.listing.values] == [b"v"]
        assert (await client.read("/", PATIENCE_S)).revision == before.revision + 1

        survivors[0].kill()
        with pytest.raises(EtcdError, match=f"{survivors[0].url}: cannot connect") as caught:
            await client.read("/", 0.5)
        assert not isinstance(caught.value, EtcdRefused)


async def test_a_slow_member_is_not_flooded_with_writes(single):
    paths = []
    async with (
        slow_writes(single.members[0], 0.6, paths) as url,
        EtcdClient(EtcdConfig((url,))) as client,
    ):
        await client.read("/", PATIENCE_S)
        began = time.monotonic()
        await put(client, "/slow")
        assert 1 <= paths.count("kv/txn") <= 1 + (time.monotonic() - began)


async def test_a_copy_that_came_second_keeps_its_connection(single):
    connections = set()

    async def slow(request):
        connections.add(request.transport)
        await asyncio.sleep(0.2)
        return web.json_response({"header": {"revision": "1", "cluster_id": "1"}})

    async with web_server(slow) as url, EtcdClient(EtcdConfig((url,))) as client:
        await client.read("/", PATIENCE_S)
        await asyncio.sleep(0.3)
        assert len(connections) > 1 and not any(one.is_closing() for one in connections)


async def test_a_refusal_is_not_definite_while_another_copy_is_unanswered(single):
    async def silent(_):
        await asyncio.sleep(PATIENCE_S)

    async with web_server(silent) as url, EtcdClient(EtcdConfig((url, *single.config.urls))) as c:
        with pytest.raises(EtcdError, match="another copy") as caught:
            await put(c, "/doubt", lease=1)
        assert not isinstance(caught.value, EtcdRefused)


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, b"<html>"),
        (200, b"[]"),
        (200, b"{}"),
        (200, b'{"header": {"revision": "x"}, "TTL": "x"}'),
        (404, b'{"code": 5, "message": "Not Found"}'),
        (502, b""),
    ],
)
async def test_a_malformed_reply_is_neither_an_answer_nor_a_refusal(single, status, body):
    async def handler(_):
        return web.Response(status=status, body=body)

    async with web_server(handler) as url:
        async with EtcdClient(EtcdConfig((url,))) as client:
            errors = await asyncio.gather(
                client.read("/", 0.1), client.keep_alive(1, 0.1), return_exceptions=True
            )
            assert [type(error) for error in errors] == [EtcdError, EtcdError]
        async with EtcdClient(EtcdConfig((url, *single.config.urls))) as client:
            assert (await client.read("/", PATIENCE_S)).cluster_id


async def test_a_huge_reply_is_cut_off():
    async def handler(_):
        return web.Response(body=b" " * (REPLY_LIMIT_BYTES + 1))

    async with web_server(handler) as url, EtcdClient(EtcdConfig((url,))) as client:
        (health,) = await client.health(PATIENCE_S)
        assert "larger than" in health.error


async def test_a_full_database_fails_writes_and_shows_its_alarm(tmp_path):
    with EtcdCluster(tmp_path) as etcd:
        (member,) = etcd.members
        alarm = {"action": "ACTIVATE", "alarm": "NOSPACE"}
        member.post("maintenance/alarm", alarm | {"memberID": member.status()["leader"]})
        async with EtcdClient(etcd.config) as client:
            with pytest.raises(EtcdError, match=r"space exceeded.*may have been applied") as caught:
                await put(client, "/k")
            assert not isinstance(caught.value, EtcdRefused)
            assert (await client.health(PATIENCE_S))[0].alarms == ("NOSPACE",)

        async def status_for_root_only(request):
            path = request.path.removeprefix("/v3/")
            if path == "maintenance/status":
                return failure(403, 7, "permission denied")
            reply = await asyncio.to_thread(member.post, path, await request.json())
            return web.json_response({"header": {}} | reply)  # 3.4 gives its alarms none

        async with web_server(status_for_root_only) as url, EtcdClient(EtcdConfig((url,))) as c:
            (health,) = await c.health(PATIENCE_S)
            assert (health.error, health.has_leader, health.alarms) == (None, True, ("NOSPACE",))


@pytest.mark.parametrize(("code", "text"), [(9, "not capable"), (8, "too many requests")])
async def test_the_trouble_of_one_member_is_no_refusal(single, code, text):
    async def handler(_):
        return failure(400, code, text)

    async with web_server(handler) as url, EtcdClient(EtcdConfig((url, *single.config.urls))) as c:
        assert (await c.read("/", PATIENCE_S)).cluster_id


async def test_tls_with_client_certificates_and_a_password(tmp_path):
    certificates = make_certificates(tmp_path / "ours")
    with EtcdCluster(tmp_path, certificates=certificates, login=ROOT, flags=[CHEAP_LOGIN]) as etcd:
        async with EtcdClient(etcd.config) as client, watching(client, "/") as wake_up:
            await put(client, "/k")
            await wake_up()

        async with EtcdClient(replace(etcd.config, login=Login("root", "hunter2"))) as client:
            with pytest.raises(EtcdRefused, match="authentication failed") as caught:
                await client.read("/", PATIENCE_S)
            assert "hunter2" not in str(caught.value)

        other_authority = replace(certificates.client, ca=make_certificates(tmp_path).client.ca)
        for tls in (other_authority, Tls(ca=certificates.client.ca)):
            async with EtcdClient(replace(etcd.config, tls=tls)) as client:
                assert not (await client.health(PATIENCE_S))[0].reachable


async def test_logs_in_when_auth_is_turned_on_and_when_the_token_is_forgotten(tmp_path):
    with EtcdCluster(tmp_path, flags=[CHEAP_LOGIN]) as etcd:
        async with EtcdClient(replace(etcd.config, login=ROOT)) as client:
            await put(client, "/k")
            etcd.enable_auth(ROOT)
            await put(client, "/k")
            async with EtcdClient(etcd.config) as anonymous:
                with pytest.raises(EtcdRefused):
                    await anonymous.read("/", PATIENCE_S)


async def test_an_expired_token_is_replaced(tmp_path):
    with EtcdCluster(tmp_path, login=ROOT, flags=[CHEAP_LOGIN, "--auth-token-ttl=1"]) as etcd:
        async with EtcdClient(etcd.config) as reader, EtcdClient(etcd.config) as watcher:
            await put(reader, "/k")
            await put(watcher, "/k")
            await asyncio.sleep(2.2)  # etcd drops expired tokens once a second
            async with watching(watcher, "/") as wake_up:
                await put(reader, "/k")
                await wake_up()


async def test_a_token_from_before_etcd_was_rebuilt_is_replaced(tmp_path):
    with EtcdCluster(tmp_path, flags=[CHEAP_LOGIN]) as etcd:
        (member,) = etcd.members
        async with EtcdClient(replace(etcd.config, login=ROOT)) as client:
            for _ in range(30):  # takes the Raft index in the token past the rebuilt cluster's
                await put(client, "/k")
            etcd.enable_auth(ROOT)
            await put(client, "/k")
            member.kill()
            shutil.rmtree(tmp_path / member.name)
            member.start()
            member.wait_until_ready()
            etcd.enable_auth(ROOT)
            assert (await client.read("/", PATIENCE_S)).values == ()


def test_an_unusable_certificate_is_named(tmp_path):
    certificates = make_certificates(tmp_path)
    with pytest.raises(TlsError, match=r"missing\.pem"):
        client_context(Tls(ca=tmp_path / "missing.pem"))
    with pytest.raises(TlsError, match=r"server\.key"):
        client_context(replace(certificates.client, key=certificates.server.key))
