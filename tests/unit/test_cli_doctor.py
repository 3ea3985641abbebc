"""The doctor's judgement, on written-out facts."""

from dataclasses import replace

import pytest

from ha.cli.doctor import judge
from ha.cli.findings import Facts
from ha.cli.survey import Node, Survey
from ha.core.cluster import Cluster, Fork, Member, Roster, Sync
from ha.core.settings import Tags
from ha.etcd.client import EndpointHealth
from tests.support.members import status_of

ETCD = tuple(
    EndpointHealth(f"http://127.0.1.{n}:2379", True, is_leader=n == 2, has_leader=True)
    for n in (1, 2, 3)
)
SYNC = Sync("a", frozenset("bc"), 1, 2)
NO_LEASE = replace(SYNC, peer_lease=0)
QUORUM = {"synchronous_mode": "quorum", "synchronous_mode_strict": "auto"}
FAST = QUORUM | {"peer_lease": 2}
NEVER = Tags(failover_priority=0)


def node(name, lag=0, patroni=False, error=None, tags=None, **own):
    host = f"127.0.1.{'abc'.index(name) + 1}"
    key = Member(name, f"http://{host}:8008", f"postgres://{host}:5432", tags=tags or Tags())
    own = {"slots": dict.fromkeys("abc", 0), "strict": True} | own
    status = status_of(name, name == "a", lag, ha=own)
    if patroni:
        del status["ha"]
    return Node(name, key.api_url, replace(key, is_ha=not patroni), status, error)


def facts(*changed, etcd=ETCD, **keys):
    cluster = Cluster(**{"leader": "a", "sync": SYNC, "config": FAST} | keys)
    nodes = {member.name: member for member in (*map(node, "abc"), *changed)}
    return Facts(Survey("demo", cluster, nodes), etcd)


def test_a_sound_cluster():
    outcome = judge(facts())
    failover = outcome.data["failover"]
    assert (outcome.code, outcome.data["findings"]) == (0, [])
    assert (failover["successors"], failover["detection_s"]) == (("b", "c"), 2)
    assert failover["lossless"]


@pytest.mark.parametrize(
    ("given", "obstacle"),
    [
        (facts(node("c", error="refused")), "needs 2 of the voters, and lacks c"),
        (facts(node("b", tags=NEVER), node("c", etcd_reachable=False)), "tags forbid"),
        (facts(sync=Sync("a")), "not a voter"),
        (facts(sync=Sync(""), damaged=("/sync is damaged",)), "not a voter"),
        (facts(config=FAST | {"pause": True}), "paused"),
        (facts(config=FAST | {"failsafe_mode": True}, failsafe={"a": ""}), "/failsafe"),
        (facts(leader=None), "no leader"),
        (facts(node("b", 2**21), node("c", 2**22), config={}), "maximum_lag_on_failover"),
        (facts(config={}, history=(Fork(2, 16, ""),)), "timeline 2, and the cluster on 3"),
        (facts(etcd=(replace(ETCD[0], alarms=("NOSPACE",)), *ETCD[1:])), "NOSPACE"),
    ],
)
def test_what_prevents_a_failover(given, obstacle):
    outcome = judge(given)
    assert outcome.code == 1 and obstacle in " ".join(outcome.data["failover"]["obstacles"])


def test_without_etcd_nothing_is_promised():
    outcome = judge(Facts(Survey("demo", Cluster(), {}, "no answer"), ()))
    assert (outcome.code, outcome.data["failover"]["possible"]) == (3, False)


def test_what_an_asynchronous_cluster_loses():
    failover = judge(facts(node("b", 4096), node("c", 2**21), config={})).data["failover"]
    assert (failover["successors"], failover["detection_s"]) == (("b",), 30)
    assert not failover["lossless"] and "4.0 kB" in failover["loses"]
    local = FAST | {"postgresql": {"parameters": {"synchronous_commit": False}}}
    assert judge(facts(config=local)).data["failover"]["lossless"] is False


@pytest.mark.parametrize(
    ("given", "code", "text"),
    [
        (facts(node("b", slots={"a": 0})), 4, "b has no slot for c"),
        (facts(node("b", slots={}, tags=NEVER)), 0, "possible, to c"),
        (facts(node("a", slots={"b": 0, "c": 2**31})), 4, "c on a retains 2.0 GB"),
        (facts(node("c", disk_free=5, disk_total=100)), 4, "c has 5 B free"),
        (facts(node("c", disk_free=0, disk_total=100)), 1, "c has 0 B free"),
        (facts(node("c", 2**27)), 4, "c must replay 128.0 MB"),
        (facts(node("c", access="open")), 4, "anybody can order"),
        (replace(facts(node("c", patroni=True)), file_protects_rest=False), 4, "from anybody"),
        (facts(node("b", notes=["x"]), node("c", notes=["x"])), 0, "b, c: x"),
        (facts(config=FAST | {"ttl": 5}), 0, "raised from 5"),
        (facts(damaged=("/history is damaged",)), 1, "/history is damaged"),
        (facts(sync=NO_LEASE), 4, "configured but not in force"),
        (facts(etcd=(*ETCD[:2], EndpointHealth(ETCD[2].url, False, error="x"))), 4, "no majority"),
        (facts(etcd=(replace(ETCD[0], is_leader=True), *ETCD[1:])), 4, "Raft leader is on a's"),
    ],
)
def test_findings(given, code, text):
    outcome = judge(given)
    assert outcome.code == code and text in "\n".join(outcome.lines)


UNSET = {"synchronous_mode": "quorum", "peer_lease": 2}


@pytest.mark.parametrize(
    ("config", "members", "voters", "warned"),
    [
        (UNSET, "abc", "bc", True),
        (UNSET | {"synchronous_mode_strict": None}, "abc", "bc", True),
        (UNSET, "ab", "bc", True),
        (UNSET, "ab", "b", False),
        (UNSET | {"synchronous_mode_strict": False}, "abc", "bc", False),
        (UNSET | {"synchronous_mode_strict": True}, "abc", "bc", False),
        ({}, "abc", "", False),
    ],
)
def test_the_command_that_rules_out_commits_with_one_copy(config, members, voters, warned):
    cluster = Cluster(leader="a", sync=replace(SYNC, voters=frozenset(voters)), config=config)
    survey = Survey("demo", cluster, {name: node(name) for name in members})
    found = [(f["level"], f["command"]) for f in judge(Facts(survey, ETCD)).data["findings"]]
    assert (("warning", "ha config edit --set synchronous_mode_strict=auto") in found) == warned


@pytest.mark.parametrize(
    ("roster", "third", "warned"),
    [
        ({"c": True}, None, True),
        ({"c": False}, None, False),
        ({}, node("c", tags=Tags(sync_priority=0)), False),
    ],
)
def test_members_count_if_they_could_vote_dead_or_alive(roster, third, warned):
    cluster = Cluster(leader="a", sync=Sync("a", frozenset("b")), config=UNSET)
    nodes = {member.name: member for member in (node("a"), node("b"), third) if member}
    survey = Survey("demo", replace(cluster, roster=Roster(roster)), nodes)
    assert ("synchronous_mode_strict=auto" in str(judge(Facts(survey, ETCD)).lines)) == warned


@pytest.mark.parametrize(
    ("host", "addresses", "local"),
    [
        ("127.0.1.1", (), True),
        ("::1", (), True),
        ("::ffff:127.0.0.1", (), True),
        ("localhost", (), True),
        ("db1.invalid", ("127.0.1.1", "::1"), True),
        ("db1.invalid", ("127.0.1.1", "192.0.2.1"), False),
        ("db1.invalid", (), False),
        ("192.0.2.1", (), False),
    ],
)
def test_an_open_etcd_is_tolerated_only_on_loopback(host, addresses, local):
    url = f"http://[{host}]:2379" if ":" in host else f"http://{host}:2379"
    given = replace(facts(), addresses={host: frozenset(addresses)}, open_etcd=(url,))
    warnings = [f["text"] for f in judge(given).data["findings"] if f["level"] == "warning"]
    assert [url in text and "no certificate" in text for text in warnings] == [True] * (not local)


def test_placement_sees_through_host_names():
    named = facts(etcd=(replace(ETCD[1], url="http://one.invalid:2379"), ETCD[2], ETCD[2]))
    assert judge(named).code == 0
    assert judge(replace(named, addresses={"one.invalid": frozenset({"127.0.1.1"})})).code == 4


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (facts(sync=NO_LEASE, config=QUORUM), "--set peer_lease=2"),
        (facts(sync=None, config={}), "--set peer_lease=2 --set synchronous_mode=quorum"),
        (facts(sync=None, config={"peer_lease": 1}), "--set synchronous_mode=quorum"),
        (facts(node("c", patroni=True), sync=NO_LEASE, config=QUORUM), None),
        (facts(node("a", patroni=True), sync=NO_LEASE, config=QUORUM), None),
    ],
)
def test_the_command_that_turns_on_the_peer_lease(given, options):
    commands = [f["command"] for f in judge(given).data["findings"] if f["command"]]
    assert commands == ([f"ha config edit {options}"] if options else [])
