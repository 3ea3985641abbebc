"""Damaged values in etcd and garbage from a member: the primary stays, and the key is named."""

import json
import signal
import socketserver
import threading
from base64 import b64encode
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from ha.config import load
from ha.core.actions import CallFailsafe, Poll, SendHeartbeat
from ha.core.messages import FailsafeCall, Heartbeat, Seal
from ha.rest.peers import PeerError, Peers
from tests.support.agents import Agents, eventually
from tests.support.members import ha

PREFIX = "/service/demo/"
NOWHERE = '"api_url":"http://127.0.0.1:1/patroni","conn_url":"postgres://127.0.0.1:1/postgres"'
# Each value of a key has another cause, since the log does not repeat itself.
DAMAGE = {
    "leader": [b"\xff\x00", b"a\n", b""],
    "initialize": [b"garbage", b"\xff"],
    "sync": [
        b'{"leader":"a","sync_st',
        b'{"leader":"a","sync_standby":"b","peer_lease":0.001}',
        b'{"leader":"a\\u0000","sync_standby":"b"}',
    ],
    "config": [
        b'{"ttl":NaN}',
        json.dumps({f"key_{n}": 1 for n in range(50_000)}).encode(),
        b"[" * 100_000,
    ],
    "status": [b'{"optime":-1}', b'{"retain_slots":["\\ud800"]}'],
    "history": [b"[[1]]"],
    "failover": [b'{"member":"b","scheduled_at":"soon"}'],
    "failsafe": [b'{"\\ud800":"http://127.0.0.1:1/patroni"}', b'{"a":"http://["}'],
    "members/a": [b"null", b'{"api_url":7}'],
    "members/b": [b'{%b,"tags":{"x":1e999}}' % NOWHERE.encode(), b"\x00"],
}

LEFT_ALONE = ("config", "history", "failover")


def reply(body, status=b"200 OK"):
    return b"HTTP/1.1 %b\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


GARBAGE = [
    b"",
    b"\x00\xff" * 100,
    b"HTTP/1.1 2040 OK\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n{",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\nzz\r\n",
    b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}",
    b"HTTP/1.1 200 OK\r\nlsn: -1\r\nContent-Length: 8\r\n\r\nAccepted",
    b"HTTP/1.1 200 OK\r\n" + b"x: y\r\n" * 20_000,
    reply(b"\xff\x1b[2J", b"500 \xff"),
    reply(b"[" * 60_000),
    reply(b" " * 2**21),
    reply(b'{"state":"running","patroni":{"scope":"demo"},"xlog":{"location":1e999}}'),
    reply(b'{"state":"running","patroni":{"scope":"demo"},"ha":{"report":[],"slots":{"a":[]}}}'),
]


class Babbler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            path = self.request.recv(65536).partition(b" HTTP")[0].decode()
            self.server.asked[path] += 1
            self.request.sendall(GARBAGE[self.server.asked[path] % len(GARBAGE)])


@pytest.fixture
def babbler():
    """A REST port that goes through `GARBAGE`, for each kind of request."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Babbler) as server:
        server.asked, server.url = Counter(), f"http://127.0.0.1:{server.server_address[1]}/patroni"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Agents(tmp_path_factory.mktemp("damage")) as cluster:
        a, _ = cluster.start("a", "b")
        a.sql("CREATE TABLE t ()")
        yield cluster


@pytest.fixture
def cluster(running):
    """Afterwards the same session on the same primary still writes, and no agent has crashed."""
    a, b = running.nodes
    with a.connect() as session:
        yield running
        assert running.wait_whole() is a
        session.execute("INSERT INTO t DEFAULT VALUES")
    assert running.running == [a, b]
    assert "Traceback" not in a.log + b.log and "demoting" not in a.log


def put(cluster, key, value):
    pair = {"key": (PREFIX + key).encode(errors="surrogateescape"), "value": value}
    cluster.etcd.members[0].post("kv/put", {k: b64encode(v).decode() for k, v in pair.items()})


def problems(cluster):
    result = ha("-c", cluster.nodes[0].file, "doctor", "--json")
    return [finding["text"] for finding in json.loads(result.stdout)["findings"]]


@contextmanager
def frozen(nodes):
    for node in nodes:
        node.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for node in nodes:
            node.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("key", DAMAGE)
def test_the_log_names_a_damaged_key(cluster, key):
    a, before = cluster.nodes[0], cluster.key(key)
    owner = cluster.nodes[key == "members/b"]  # it may repair the key before the other looks
    sentence = f"{PREFIX}{key} is damaged"
    for count, value in enumerate(DAMAGE[key], 1):
        put(cluster, key, value)
        eventually(lambda count=count: owner.log.count(sentence) == count, sentence, 10)
        a.sql("INSERT INTO t DEFAULT VALUES")
        if key in LEFT_ALONE:
            assert any(sentence in text for text in problems(cluster))
        else:
            eventually(lambda: not owner.status()["ha"]["damaged"], f"{key} is written again")
    if key in LEFT_ALONE:
        put(cluster, key, before.encode() or (b"[]" if key == "history" else b"{}"))


def test_the_doctor_names_keys_that_the_agents_have_yet_to_repair(cluster):
    keys = [key for key in DAMAGE if key not in LEFT_ALONE]
    with frozen(cluster.nodes):  # for much less than the peer lease
        for key in keys:
            put(cluster, key, DAMAGE[key][0])
        found = " ".join(problems(cluster))
    assert [key for key in keys if f"{PREFIX}{key} is damaged" not in found] == []
    eventually(lambda: not any("is damaged" in text for text in problems(cluster)), "the repair")


def test_well_formed_nonsense_harms_nobody(cluster):
    a, config = cluster.nodes[0], cluster.json("config")
    for name in ("\0", "\udcff", "'\" ;", "x" * 5000):
        put(cluster, f"members/{name}", b'{%b,"agent":"ha 1","state":"running"}' % NOWHERE.encode())
    put(cluster, "status", b'{"optime":%d,"retain_slots":["\\u0000"],"slots":{"b":1}}' % 2**63)
    parameters = {"work_mem": "much", "max_connections": [], "a b": 1, "x.y": "\0"}
    odd = {"ttl": "soon", "slots": 3, "postgresql": {"parameters": parameters}}
    put(cluster, "config", json.dumps(config | odd).encode())
    eventually(lambda: 'parameter "work_mem"' in a.log and len(cluster.json("failsafe")) == 6)
    assert "/config: ttl: expected a number" in a.log
    assert any("/config: ttl: expected a number" in text for text in problems(cluster))
    assert all(a.passes(path) for path in ("/primary", "/cluster", "/metrics", "/config"))
    put(cluster, "config", json.dumps(config).encode())
    for first, last in (("members/", "members/a"), ("members/c", "members0")):
        cluster.etcdctl("del", PREFIX + first, PREFIX + last)


def test_a_member_that_answers_garbage_is_named_and_never_votes(cluster, babbler):
    member = cluster.json("members/b") | {"api_url": babbler.url}
    put(cluster, "members/c", json.dumps(member).encode())
    for _ in GARBAGE:
        assert any(text.startswith("c does not") for text in problems(cluster))
    eventually(lambda: babbler.asked["POST /ha/heartbeat"] > len(GARBAGE))
    assert cluster.voters == ["b"]
    cluster.etcdctl("del", PREFIX + "members/c")


async def test_no_garbage_passes_for_a_promise_or_a_report(running, babbler):
    url, database = babbler.url, "postgres://127.0.0.1:1/postgres"
    config = load(running.nodes[0].file, {}).resolve(None)
    for call, action in (
        (Peers.heartbeat, SendHeartbeat("c", url, 1, Heartbeat("a", database))),
        (Peers.poll, Poll("c", url, 1, None)),
        (Peers.poll, Poll("c", url, 1, Seal(1, 2))),
        (Peers.failsafe, CallFailsafe("c", url, 1, FailsafeCall("a", database, url))),
    ):
        for _ in GARBAGE:
            async with Peers(config) as peers:  # anew, since the port closes each connection
                with pytest.raises(PeerError, match=r"\bc\b"):
                    await call(peers, action)
    assert len(babbler.asked) == 4 and min(babbler.asked.values()) >= len(GARBAGE)
