import asyncio
import socket
import threading
from contextlib import suppress
from dataclasses import replace

import pytest

from ha.config.model import CtlConfig, Login, Tls
from ha.core.actions import Poll, SendHeartbeat
from ha.core.messages import Heartbeat
from ha.errors import HaError
from ha.rest import access, bodies, connections, names, server
from ha.rest.peers import PeerError, Peers
from ha.tls import client_context
from tests.support.certificates import make_certificates
from tests.support.rest import StandIn

DATABASE = "postgres://127.0.1.1:5432/postgres"
BEAT = {"scope": "demo", "to": "b", "leader": "a", "conn_url": DATABASE}
LOCAL, MEMBER, STRANGER, ADMIN = "127.0.0.1", "127.0.1.1", "127.0.2.1", "127.0.3.1"
LOGIN = Login("admin", "pä:ss")


@pytest.fixture
async def node(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "TICK_S", 0.02)
    async with StandIn("b", tmp_path).serving() as node:
        yield node


def beat(node):
    return SendHeartbeat("b", node.config.rest.api_url, 5, Heartbeat("a", DATABASE))


async def connect(node, data=b"", source=LOCAL):
    port = node.config.rest.listen.port
    reader, writer = await asyncio.open_connection(LOCAL, port, local_addr=(source, 0))
    writer.write(data)
    return reader, writer


async def first_line(node, data):
    reader, writer = await connect(node, data)
    try:
        return await asyncio.wait_for(reader.readline(), 5)
    finally:
        writer.close()


@pytest.mark.parametrize(
    ("rest", "level", "commands", "heartbeats"),
    [
        ({}, "members", {LOCAL, MEMBER}, {LOCAL, MEMBER}),
        ({"allowlist": ("127.0.3.0/24",)}, "protected", {ADMIN}, {ADMIN, MEMBER}),
        (
            {"allowlist": (ADMIN,), "allowlist_include_members": True},
            "protected",
            {ADMIN, MEMBER},
            {ADMIN, MEMBER},
        ),
    ],
)
async def test_addresses(tmp_path, monkeypatch, rest, level, commands, heartbeats):
    monkeypatch.setattr(access, "LOOPBACK", (LOCAL,))  # so that the rest of 127/8 is foreign
    async with StandIn("b", tmp_path, **rest).serving() as node:
        for source in (LOCAL, MEMBER, STRANGER, ADMIN):
            assert await node.code("/replica", source=source) == 200
            code = await node.code("/reload", "POST", source=source)
            assert code == (202 if source in commands else 403)
            code = await node.code("/ha/heartbeat", "POST", source=source, json=BEAT)
            assert code == (204 if source in heartbeats else 403)
        assert access.level(node.config.rest) == level


async def test_every_change_needs_the_password(tmp_path):
    async with StandIn("b", tmp_path, login=LOGIN).serving() as node:
        wrong = {"Authorization": access.basic_auth(Login("admin", "other"))}
        posts = "ha/heartbeat ha/seal failsafe switchover failover restart reinitialize reload"
        routes = [("POST", path) for path in posts.split()]
        routes += [("PATCH", "config"), ("PUT", "config")]
        routes += [("DELETE", "restart"), ("DELETE", "switchover")]
        for method, path in routes:
            assert await node.code(f"/{path}", method, json=BEAT) == 401
            assert await node.code(f"/{path}", method, json=BEAT, headers=wrong) == 401
        async with Peers(replace(node.config, ctl=CtlConfig(login=LOGIN))) as peers:
            await peers.heartbeat(beat(node))


async def test_client_certificates_and_their_renewal(tmp_path):
    old = make_certificates(tmp_path)
    node = StandIn("b", tmp_path, tls=old.server, verify_client="optional")
    config = replace(node.config, ctl=CtlConfig(old.client))
    async with node.serving(), Peers(config) as peers:
        anonymous = client_context(Tls(old.client.ca))
        assert await node.code("/replica", ssl=anonymous) == 200
        assert await node.code("/ha/heartbeat", "POST", json=BEAT, ssl=anonymous) == 403
        await peers.heartbeat(beat(node))
        make_certificates(tmp_path)
        node.server.reload()
        with pytest.raises(PeerError, match="certificate"):
            await peers.heartbeat(beat(node))
        peers.reload(config)
        await peers.heartbeat(beat(node))
        assert (await peers.poll(Poll("b", node.config.rest.api_url, 5, None))).is_ha


async def test_names_are_looked_up_aside_and_outlive_dns(node, monkeypatch):
    answer, may_answer, lookups = [(0, 0, 0, "", (LOCAL, 0))], threading.Event(), []

    def getaddrinfo(host, port, type, flags):
        if not flags:
            may_answer.wait(5)
            lookups.append(host)
        if flags or not answer:
            raise socket.gaierror
        return answer

    monkeypatch.setattr(names, "REFRESH_S", 0)
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    cache = names.Names()
    assert cache.known("db.invalid") == ()
    may_answer.set()
    assert await cache.resolve("db.invalid") == (LOCAL,)
    answer.clear()
    assert await node.until(lambda: cache.known("db.invalid") and lookups[1:], 5)
    with pytest.raises(OSError, match="cannot resolve"):
        await cache.resolve("other.invalid")
    assert cache.known("db.invalid") == (LOCAL,)


async def test_a_taken_port_is_one_clear_error(node):
    with pytest.raises(HaError, match=r"\(restapi.listen\): address already in use$"):
        async with server.serve(node):
            pass


def post(path, body, length=None):
    head = f"POST {path} HTTP/1.1\r\nHost: b\r\nContent-Length: {length or len(body)}\r\n\r\n"
    return head.encode() + body


BAD_REQUESTS = {
    "not http": (b"\x16\x03\x01 hello\r\n\r\n", b"400"),
    "bad header": (b"GET / HTTP/1.1\r\nAuthorization : secret\r\n\r\n", b"400"),
    "long header": (b"GET / HTTP/1.1\r\nA: " + b"a" * 20_000 + b"\r\n\r\n", b"400"),
    "no length": (b"POST /failover HTTP/1.1\r\nHost: b\r\n\r\n", b"411"),
    "not json": (post("/ha/seal", b"{"), b"400"),
    "a list": (post("/ha/seal", b"[1]"), b"400"),
    "deep": (post("/restart", b'{"a":' * 500 + b"1" + b"}" * 500), b"400"),
    "negative": (
        post("/ha/seal", b'{"scope":"demo","to":"b","revision":9,"peer_lease":-1}'),
        b"400",
    ),
    "large": (post("/ha/heartbeat", b"", 65537), b"413"),
    "large config": (post("/config", b"", 2**20 + 1).replace(b"POST", b"PUT"), b"413"),
    "many values": (post("/restart", b'{"a":[' + b"1," * 5000 + b"1]}"), b"413"),
    "long text": (post("/restart", b'{"a":"' + b"a" * 9000 + b'"}'), b"413"),
    "slow body": (post("/ha/seal", b"{", 9), b"408"),
}


@pytest.mark.parametrize(("data", "code"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
async def test_bad_requests_are_refused_and_not_logged(node, monkeypatch, caplog, data, code):
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_S", 0.05)
    assert (await first_line(node, data)).split()[1] == code
    assert not caplog.records


async def test_haproxys_bare_check_is_answered(node):
    assert b" 200 " in await first_line(node, b"OPTIONS /replica HTTP/1.0\r\n\r\n")


@pytest.mark.parametrize("secure", [False, True])
async def test_a_silent_caller_is_dropped(tmp_path, monkeypatch, secure):
    monkeypatch.setattr(server, "TICK_S", 0.02)
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 0.05)
    tls = make_certificates(tmp_path).server if secure else Tls()
    async with StandIn("b", tmp_path, tls=tls).serving() as node:
        assert await first_line(node, b"") == b""


async def test_idle_callers_cannot_crowd_out_a_heartbeat(node, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 20)
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 60)
    early_reader, early = await connect(node, source=MEMBER)
    crowd = [await connect(node, b"GET / HT", STRANGER) for _ in range(60)]
    async with Peers(node.config) as peers:
        await peers.heartbeat(beat(node))
    early.write(b"HEAD /replica HTTP/1.0\r\n\r\n")
    assert b" 200 " in await early_reader.readline()
    for reader, _ in crowd[:40]:
        with suppress(ConnectionResetError):
            assert await asyncio.wait_for(reader.read(), 5) == b""
    for writer in (early, *(writer for _, writer in crowd)):
        writer.close()
