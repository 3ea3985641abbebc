import json
import random
from dataclasses import replace

import pytest
from patroni import dcs

from ha.config import tags_from
from ha.core.cluster import Archived, Cluster, Fork, Member, Request, Roster, Status, Sync
from ha.core.wal_files import WalFiles, history_of
from ha.etcd.client import KeyValue, Listing
from ha.etcd.keys import decode, encode

PREFIX = "/service/demo/"
BARE = Member("Pg1", "http://127.0.0.1:8008/patroni", "postgres://127.0.0.1:5432/postgres")
TAGS = {"nofailover": True, "sync_priority": 3, "zone": "süd"}
FILES = WalFiles.of([(1, 2**24, 2**63), history_of(2), (2**32 - 1, 2**63, 2**64 - 2**24)])
URLS = {"api_url": BARE.api_url, "conn_url": BARE.conn_url}
FULL = replace(
    BARE,
    state="running",
    role="replica",
    timeline=3,
    replication_state="streaming",
    is_ha=True,
    vouched=False,
    tags=tags_from(TAGS),
    details={
        "tags": TAGS,
        "proxy_url": "postgres://127.0.0.1:6432/postgres",
        "pause": True,
        "pending_restart": True,
        "pending_restart_reason": {"max_connections": {"old_value": "100", "new_value": "200"}},
        "scheduled_restart": {"schedule": "2030-01-01T00:00:00+00:00"},
        "checkpoint_after_promote": False,
    },
    position=2**63,
    received=9,
    replayed=8,
    delayed=True,
    starved=True,
    unreachable=frozenset({"a", "b,é"}),
    unarchived=FILES,
)
VALUES = [
    ("leader", "leader", "pg-é"),
    ("initialize", "system_id", ""),
    ("initialize", "system_id", "7301234567890123456"),
    ("sync", "sync", Sync("")),
    ("sync", "sync", Sync("a")),
    ("sync", "sync", Sync("a", frozenset("bc"), 1, 0.1 * 3)),
    ("status", "status", Status()),
    ("status", "status", Status(9, {"b": 0}, frozenset("ab"), "a")),
    ("status", "status", Status(9, archived=Archived(1, 0, 0))),
    ("status", "status", Status(9, archived=Archived(3, 2**24 + 8, 2**63, True, 2**24))),
    ("roster", "roster", Roster()),
    ("roster", "roster", Roster({"a": True, "b, é": False}, suspended=True)),
    ("unarchived", "unarchived", FILES),
    ("failover", "request", Request(candidate="b")),
    ("failover", "request", Request("a", None, 1900000000.25)),
    ("history", "history", (Fork(1, 0, ""), Fork(2, 5, "x", None, "a"), Fork(3, 9, "y", "t", "b"))),
    ("failsafe", "failsafe", {}),
    ("failsafe", "failsafe", {"a": BARE.api_url}),
    ("config", "config", {}),
    ("config", "config", {"ttl": 30, "peer_lease": 0.5, "postgresql": {"pg_hba": ["a"]}}),
]


def read(values):
    def raw(value):
        return value if isinstance(value, bytes) else json.dumps(value).encode()

    items = (KeyValue(PREFIX + key, raw(value), 5, 0) for key, value in values.items())
    return decode(Listing(6, tuple(items), 1), PREFIX)


@pytest.mark.parametrize(("key", "field", "value"), VALUES)
def test_values_read_back_equal(key, field, value):
    assert getattr(read({key: encode(key, value)}), field) == value


@pytest.mark.parametrize("member", [BARE, FULL, replace(BARE, position=0, received=0, replayed=0)])
def test_members_read_back_equal(member):
    assert read({"members/Pg1": encode("members/Pg1", member)}).members == {"Pg1": member}


def test_an_empty_request_clears_the_key():
    assert encode("failover", Request()) == b"{}"
    assert read({"failover": b"{}"}) == Cluster(6, {"failover": 5})


def test_patroni_reads_what_is_written():
    def text(value):
        return encode("", value).decode()

    sync = dcs.SyncState.from_node(1, text(Sync("a", frozenset("cb"), 1, 2)))
    assert (sync.leader, sync.voters, sync.quorum) == ("a", ["b", "c"], 1)
    assert dcs.SyncState.from_node(1, text(Sync(""))).is_empty
    status = dcs.Status.from_node(
        text(Status(9, {"b": 4}, frozenset("b"), "a", False, Archived(1, 0, 8)))
    )
    assert status == (9, {"b": 4}, ["b"])
    request = dcs.Failover.from_node(1, text(Request("a", "b", 1900000000)))
    assert (request.leader, request.candidate) == ("a", "b")
    assert request.scheduled_at.timestamp() == 1900000000
    member = dcs.Member.from_node(1, "Pg1", 1, text(FULL))
    assert (member.patroni_version, member.nofailover, member.lsn) == ((4, 1, 6), True, 2**63)
    assert (member.receive_lsn, member.replay_lsn, member.api_url) == (9, 8, FULL.api_url)


def test_a_patroni_member_and_its_old_words():
    member = {**URLS, "role": "master", "state": "running", "version": "3.3.0", "unknown": 1}
    cluster = read({"members/Pg1": member, "optime/leader": b"77", "members/Pg1/x": b"?"})
    assert cluster.members == {"Pg1": replace(BARE, role="primary", state="running")}
    assert (cluster.status, cluster.damaged) == (Status(77), ())
    assert read({"optime/leader": b"77", "status": {"optime": 0}}).status == Status(0)


def test_names_take_the_members_spelling():
    cluster = read(
        {
            "members/Pg1": encode("", BARE),
            "members/PG2": encode("", BARE),
            "sync": {"leader": "pg1", "sync_standby": "pg2, Gone"},
            "failover": {"leader": "PG1", "member": "pg2"},
        }
    )
    assert cluster.sync == Sync("Pg1", frozenset({"PG2", "Gone"}))
    assert cluster.request == Request("Pg1", "PG2")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({}, None),
        ({"leader": None, "sync_standby": None, "quorum": 0}, None),
        ({"leader": "a", "sync_standby": "*", "quorum": 0}, Sync("a")),
        ({"leader": "a", "sync_standby": "b,c", "quorum": 2}, Sync("")),
        ({"leader": "a", "sync_standby": "b", "quorum": -1}, Sync("")),
        ({"leader": "a", "sync_standby": "b", "peer_lease": float("nan")}, Sync("")),
        ({"leader": "a", "sync_standby": "b", "peer_lease": 0.2}, Sync("")),
        ({"leader": "a", "peer_lease": 2}, Sync("")),
        (b"{", Sync("")),
    ],
)
def test_sync_edge_cases(value, expected):
    cluster = read({"sync": value})
    assert cluster.sync == expected
    assert bool(cluster.damaged) == (expected == Sync(""))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("leader", b"\xff"),
        ("config", b"[]"),
        ("config", b'{"a":' * 100 + b"1" + b"}" * 100),
        ("history", b"[" * 100_000),
        ("status", {"optime": "1"}),
        ("failover", {"member": "a", "scheduled_at": "2030-01-01T00:00"}),
        ("failsafe", {"a": 1}),
        ("members/a", {"api_url": BARE.api_url, "conn_url": "postgres://u:secret@[/"}),
        ("roster", {}),
        ("roster", {"members": ["a"]}),
        ("roster", {"members": {"a": {}}}),
        ("roster", {"members": {"": {"could_vote": True}}}),
        ("roster", {"members": {}, "strict_suspended": "false"}),
        ("unarchived", {}),
        ("unarchived", [[1, 2]]),
        ("unarchived", [[0, 1, 2]]),
        ("unarchived", [[1, -1, 2]]),
        ("status", {"optime": 1, "archived": {"timeline": 1}}),
        ("members/a", URLS | {"unarchived": [[1, 1, "2"]]}),
        ("members/a", URLS | {"unreachable": [1]}),
        ("members/a", URLS | {"starved": 1}),
        ("members/a", URLS | {"delayed": "no"}),
    ],
    ids=range(22),
)
def test_a_damaged_value_is_absent_but_keeps_its_revision(key, value):
    cluster = read({key: value})
    assert replace(cluster, damaged=()) == Cluster(6, {key: 5})
    [sentence] = cluster.damaged
    assert PREFIX + key in sentence and "secret" not in sentence


def test_a_leader_with_an_unprintable_name_counts_only_if_it_is_a_member():
    assert read({"leader": b"a\tb"}).leader is None
    assert read({"leader": b"a\tb", "members/a\tb": encode("", BARE)}).leader == "a\tb"


def test_a_long_history_is_not_too_large():
    assert len(read({"history": [[n, n, "", "", ""] for n in range(10_000)]}).history) == 10_000


def test_a_revision_that_repeats_after_data_loss_is_read_again():
    assert [read({"leader": name}).leader for name in (b"a", b"b")] == ["a", "b"]


def test_no_value_makes_decoding_raise():
    rng = random.Random(1)
    odd = [None, True, -1, 2**70, 1e999, 0.5, "", "\ud800", "http://[", "0001-01-01T00:00+14:00"]
    odd += [[], [[]], {}, {"a": {}}]

    def spoil(node):
        if not (isinstance(node, dict | list) and node) or rng.random() < 0.1:
            return rng.choice(odd)
        at = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[at] = spoil(node[at])
        return node

    samples = [(key, encode(key, value)) for key, _, value in VALUES[3:]]
    samples += [("members/a", encode("", FULL))] * 4
    damaged = 0
    for _ in range(4000):
        key, value = rng.choice(samples)
        if rng.random() < 0.3:
            at = rng.randrange(len(value))
            value = value[:at] + rng.randbytes(rng.randrange(3)) + value[at + 1 :]
        else:
            value = spoil(json.loads(value))
        cluster = read({key: value})
        assert cluster.revision_of(key) == 5
        damaged += bool(cluster.damaged)
    assert 1000 < damaged < 4000
