"""The same cluster under Patroni and under `ha`, compared field by field."""

import json
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.agents import Agents, eventually

DCS = {
    "synchronous_mode": "quorum",
    "failsafe_mode": True,
    "postgresql": {"use_pg_rewind": True},
    "peer_lease": 0,
}
OUR_OWN = {"ha", "agent"}
# These differ between any two clusters, so only their types are compared.
INCIDENTAL = {
    *("conn_url", "api_url", "port", "dcs_last_seen", "database_system_identifier"),
    *("postmaster_start_time", "replayed_timestamp", "optime", "location"),
    *("xlog_location", "received_location", "replayed_location"),
    *("lsn", "receive_lsn", "replay_lsn", "lag", "receive_lag", "replay_lag"),
}
CHECKS = [
    *("/", "/primary", "/master", "/read-write", "/leader", "/standby-leader", "/standby_leader"),
    *("/replica", "/replica?lag=16MB", "/replica?tag_rack=r1", "/replica?tag_rack=r2"),
    *("/sync", "/synchronous", "/quorum", "/async", "/asynchronous"),
    *("/read-only", "/read-only-sync", "/read-only-synchronous", "/read-only-quorum"),
    *("/health", "/liveness", "/readiness", "/patroni", "/cluster", "/history", "/config"),
    *("/failsafe", "/metrics", "/no-such-page"),
]
REFUSALS = [
    ("POST", "/switchover", {"leader": "a"}),
    ("POST", "/switchover", {"leader": "b", "candidate": "b"}),
    ("POST", "/switchover", {"leader": "b", "candidate": "nobody"}),
    ("POST", "/switchover", {"leader": "b", "scheduled_at": "2999-01-01T00:00"}),
    ("POST", "/switchover", {"leader": "b", "scheduled_at": "2001-01-01T00:00+00:00"}),
    ("POST", "/failover", {"leader": "b"}),
    ("POST", "/restart", {"role": "replica"}),
    ("POST", "/restart", {"role": "king"}),
    ("POST", "/restart", {"restart_pending": True}),
    ("POST", "/reinitialize", {}),
    ("DELETE", "/restart", None),
    ("DELETE", "/switchover", None),
]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with ExitStack() as stack:
        clusters = []
        for agent in ("patroni", "ha"):
            directory = tmp_path_factory.mktemp(agent)
            cluster = stack.enter_context(Agents(directory, DCS, {"tags": {"rack": "r1"}}))
            a, b = cluster.start("a", "b", agent=agent)
            a.sql("CREATE TABLE t ()")
            assert a.http("/switchover", "POST", {"leader": "a", "candidate": "b"})[0] == 200
            assert cluster.wait_whole() is b
            b.sql("INSERT INTO t DEFAULT VALUES")
            eventually(lambda c=cluster: "checkpoint_after_promote" not in c.json("members/b"))
            eventually(lambda c=cluster: len(c.json("status")["slots"]) == 2)
            eventually(lambda a=a: a.passes("/quorum") and a.status()["xlog"]["replayed_timestamp"])
            clusters.append(cluster)
        yield clusters


def shape(value, name=""):
    if isinstance(value, dict):
        inner = "lsn" if name == "slots" else None
        return {k: shape(v, inner or k) for k, v in value.items() if k not in OUR_OWN}
    if isinstance(value, list):
        return [shape(item) for item in value]
    return type(value).__name__ if name in INCIDENTAL else value


def test_etcd_holds_the_same_keys(both):
    theirs, ours = (c.etcdctl("get", "--prefix", "--keys-only", "/").split() for c in both)
    assert ours == sorted([*theirs, "/service/demo/roster"])
    assert both[1].key("leader") == both[0].key("leader")
    assert both[1].json("failsafe").keys() == both[0].json("failsafe").keys()


@pytest.mark.parametrize("key", ["members/a", "members/b", "sync", "status", "failover"])
def test_a_key_has_the_same_fields(both, key):
    theirs, ours = (shape(cluster.json(key)) for cluster in both)
    assert ours == theirs


def test_history_has_the_same_columns(both):
    [[theirs], [ours]] = (eventually(lambda c=c: c.json("history")) for c in both)
    assert list(map(type, ours)) == list(map(type, theirs))
    assert (ours[0], ours[2], ours[4]) == (theirs[0], theirs[2], theirs[4])


@pytest.mark.parametrize("node", [0, 1], ids=["standby", "primary"])
@pytest.mark.parametrize("path", ["/patroni", "/cluster", "/health"])
def test_a_page_has_the_same_fields(both, node, path):
    theirs, ours = (shape(json.loads(cluster.nodes[node].http(path)[1])) for cluster in both)
    assert ours == theirs


@pytest.mark.parametrize("node", [0, 1], ids=["standby", "primary"])
@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
def test_every_check_gives_the_same_code(both, node, method):
    theirs, ours = ({p: c.nodes[node].http(p, method)[0] for p in CHECKS} for c in both)
    if method != "GET":  # Patroni knows these two only by GET; we answer alike by any method
        theirs |= {"/liveness": 200, "/readiness": 200}
    assert ours == theirs


@pytest.mark.parametrize(("method", "path", "body"), REFUSALS, ids=str)
def test_a_bad_command_gets_the_same_code(both, method, path, body):
    theirs, ours = (cluster.nodes[1].http(path, method, body)[0] for cluster in both)
    assert ours == theirs >= 400


@pytest.mark.parametrize("node", [0, 1], ids=["standby", "primary"])
def test_metrics_have_the_same_names_labels_and_states(both, node):
    def samples(cluster):
        families = text_string_to_metric_families(cluster.nodes[node].http("/metrics")[1])
        moving = ("location_total", "time", "timestamp", "last_seen")
        return {
            s.name: (family.type, s.labels, None if s.name.endswith(moving) else s.value)
            for family in families
            for s in family.samples
            if s.name.startswith("patroni_")
        }

    theirs, ours = map(samples, both)
    assert ours == theirs


def test_our_commands_read_an_untouched_patroni_cluster(both):
    cluster = both[0]
    watched = ("config", "sync", "leader", "failsafe", "initialize")
    before = [cluster.etcdctl("get", "-w", "fields", f"/service/demo/{key}") for key in watched]
    assert "streaming" in cluster.ha("list")
    assert "Failover: possible, to a" in cluster.ha("doctor", status=4)  # etcd shares the host
    assert "valid" in cluster.ha("check", cluster.nodes[0].file)
    after = [cluster.etcdctl("get", "-w", "fields", f"/service/demo/{key}") for key in watched]
    assert [text.partition('"Key"')[2] for text in after] == [
        text.partition('"Key"')[2] for text in before
    ]
