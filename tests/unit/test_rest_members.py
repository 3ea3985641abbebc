import asyncio
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest

from ha.clock import now
from ha.core.actions import CallFailsafe, Poll, SendHeartbeat
from ha.core.messages import FailsafeCall, Heartbeat, Report, Seal
from ha.rest.lines import KEPT_OPEN
from ha.rest.peers import PeerError, Peers
from tests.support.programs import free_port
from tests.support.rest import POSITION, SYNC_REVISION, StandIn, member

A = member("a")
BEAT = Heartbeat("a", A.conn_url)
CALL = FailsafeCall("a", A.conn_url, A.api_url, {"b": 7}, 30)
SEAL = Seal(SYNC_REVISION, 2)
PROMISE = b"HTTP/1.1 204 No Content\r\n\r\n"


@pytest.fixture
async def standby(tmp_path):
    async with StandIn("b", tmp_path).serving() as node:
        node.url = node.config.rest.api_url
        yield node


@pytest.fixture
async def peers(tmp_path):
    async with Peers(StandIn("a", tmp_path).config) as peers:
        yield peers


@asynccontextmanager
async def scripted(answer):
    """A member whose reply is `answer(number of the connection)`; None is silence."""
    writers = []

    async def talk(reader, writer):
        number = len(writers)
        writers.append(writer)
        with suppress(OSError):
            while await reader.read(65536):
                writer.write(answer(number) or b"")

    async with await asyncio.start_server(talk, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/patroni"
        for writer in writers:
            writer.close()


def ok(body):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


async def test_a_heartbeat_gets_a_promise_only_for_the_leader(standby, peers):
    sent = now()
    with pytest.raises(PeerError, match="409"):
        await peers.heartbeat(SendHeartbeat("b", standby.url, 5, Heartbeat("c", A.conn_url)))
    assert standby.state.promised_at < sent
    await peers.heartbeat(SendHeartbeat("b", standby.url, 5, BEAT))
    assert standby.state.promised_at > sent and standby.pokes == 0


@pytest.mark.parametrize(("scope", "name"), [("other", "b"), ("demo", "c")])
async def test_a_call_meant_for_another_node_counts_for_nothing(standby, scope, name):
    standby.state.promised_at = long_ago = now() - 60
    async with Peers(replace(standby.config, scope=scope)) as peers:
        for call in (
            peers.heartbeat(SendHeartbeat(name, standby.url, 5, BEAT)),
            peers.poll(Poll(name, standby.url, 5, None)),
            peers.poll(Poll(name, standby.url, 5, SEAL)),
            peers.failsafe(CallFailsafe(name, standby.url, 5, CALL)),
        ):
            with pytest.raises(PeerError, match=r"This is b of demo|not from"):
                await call
    assert (standby.state.promised_at, standby.state.sealed) == (long_ago, None)


async def test_a_seal_waits_out_the_promise_and_brings_the_final_position(standby, peers):
    seal = Poll("b", standby.url, 5, SEAL)
    assert (await peers.poll(seal)).sealed_revision == 0
    standby.state.promised_at -= 2
    assert (await peers.poll(replace(seal, seal=None))).silent_for >= 2
    assert standby.state.sealed is None

    report = await peers.poll(seal)
    assert (report.sealed_revision, report.sealed_position) == (SYNC_REVISION, None)
    standby.poke = lambda: asyncio.get_running_loop().call_soon(
        lambda: standby.local(detached=True)
    )
    assert (await peers.poll(seal)).sealed_position == POSITION
    with pytest.raises(PeerError, match="sealed"):
        await peers.heartbeat(SendHeartbeat("b", standby.url, 5, BEAT))


async def test_failsafe_answers(standby, peers, tmp_path):
    assert await peers.failsafe(CallFailsafe("b", standby.url, 5, CALL)) == POSITION
    assert standby.state.failsafe_promise.call == CALL
    from_patroni = {"name": "a", "conn_url": A.conn_url, "api_url": A.api_url, "slots": None}
    reply = await standby.ask("POST", "/failsafe", json=from_patroni)
    assert (reply.status, reply.text, reply.headers["lsn"]) == (200, "Accepted", str(POSITION))
    standby.settings(failsafe_mode=False)
    assert await standby.code("/failsafe", "POST", json=from_patroni) == 502
    async with StandIn("a", tmp_path).serving() as leader:
        assert await leader.code("/failsafe", "POST", json=from_patroni) == 500


async def test_heartbeats_rotate_and_pass_a_stalled_connection(peers):
    used, stalled = [], set()

    def answer(number):
        used.append(number)
        return None if number in stalled else PROMISE

    async with scripted(answer) as url:
        beat = SendHeartbeat("b", url, 30, BEAT)
        for _ in range(2 * KEPT_OPEN):
            await peers.heartbeat(beat)
        assert used == 2 * list(range(KEPT_OPEN))
        stalled.add(0)
        waiting = asyncio.create_task(peers.heartbeat(beat))
        await asyncio.sleep(0)
        for _ in range(2 * KEPT_OPEN):
            await peers.heartbeat(beat)
        assert not waiting.done()
        waiting.cancel()
        await asyncio.wait([waiting])
        stalled.clear()
        for _ in range(2 * KEPT_OPEN):
            await peers.heartbeat(beat)
        assert used.count(0) == 3  # its reply could still come, so it is never used again


@pytest.mark.parametrize(
    "reply",
    [
        None,
        b"nonsense\r\n\r\n",
        ok(b"accepted"),
        ok(b'{"is_ha": true, "has_permit": 0, "may_lead": true}'),
        ok(b" " * 1_000_000),
        b"HTTP/1.1 307 Moved\r\nLocation: /patroni\r\nContent-Length: 0\r\n\r\n",
    ],
    ids=["silent", "not http", "other text", "wrong type", "oversized", "redirect"],
)
async def test_a_bad_reply_is_an_error(peers, reply):
    asked = []
    async with scripted(lambda number: asked.append(number) or reply) as url:
        for call in (
            peers.heartbeat(SendHeartbeat("b", url, 0.2, BEAT)),
            peers.poll(Poll("b", url, 0.2, None)),
            peers.poll(Poll("b", url, 0.2, SEAL)),
            peers.failsafe(CallFailsafe("b", url, 0.2, CALL)),
        ):
            with pytest.raises(PeerError):
                await call
    assert len(asked) <= 4


async def test_a_closed_port_is_an_error(peers):
    url = f"http://127.0.0.1:{free_port()}/patroni"
    with pytest.raises(PeerError, match="cannot reach b"):
        await peers.heartbeat(SendHeartbeat("b", url, 5, BEAT))
    with pytest.raises(PeerError, match="cannot reach b"):
        await peers.poll(Poll("b", url, 5, None))


async def test_reports_of_patroni_members(peers):
    async def report(**status):
        body = json.dumps({"patroni": {"scope": "demo", "name": "b"}, **status}).encode()
        async with scripted(lambda _: ok(body)) as url:
            return await peers.poll(Poll("b", url, 5, None))

    xlog = {"received_location": 9, "replayed_location": 8}
    expected = Report(False, False, True, priority=3, timeline=2, position=9)
    assert await report(xlog=xlog, timeline=2, tags={"failover_priority": 3}) == expected
    assert not (await report(xlog=xlog, tags={"nofailover": True})).may_lead
    assert not (await report(xlog=xlog, watchdog_failed=True)).may_lead
    assert (await report(role="master", xlog={"location": 5})).has_permit
    for unreachable in ({}, {"xlog": xlog | {"received_location": None}}):
        with pytest.raises(PeerError, match="no WAL position"):
            await report(**unreachable)
