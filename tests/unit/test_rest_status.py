import json
from dataclasses import replace

import patroni.postgresql  # noqa: F401 (patroni.ha cannot be imported before it)
import pytest
from patroni import dcs
from patroni.ha import _MemberStatus
from patroni.utils import cluster_as_json
from prometheus_client.parser import text_string_to_metric_families

from ha.clock import now
from ha.core.cluster import Fork, Request, Sync
from ha.core.events import Damage
from ha.core.local import Role, Takeover
from ha.core.settings import Settings, SyncMode, Tags
from ha.core.state import Blocker, Ending
from ha.etcd.keys import encode
from ha.rest import health
from ha.rest.cluster import cluster_body
from ha.rest.guarantee import Service, Strictness, guarantee
from tests.support.rest import POSITION, SETTINGS, STARTED, StandIn, member

PRIMARY = {"/", "/primary", "/master", "/read-write"}
READ_ONLY = {"/read-only", "/read-only-sync", "/read-only-synchronous", "/read-only-quorum"}
ALIVE = {"/health", "/liveness", "/readiness"}
OTHERS = {"/leader", "/replica", "/sync", "/synchronous", "/quorum", "/async", "/asynchronous"}
CHECKS = PRIMARY | READ_ONLY | ALIVE | OTHERS | {"/standby-leader", "/standby_leader", "/what"}


@pytest.fixture
async def leader(tmp_path):
    async with StandIn("a", tmp_path).serving() as node:
        yield node


@pytest.fixture
async def standby(tmp_path):
    async with StandIn("b", tmp_path).serving() as node:
        yield node


async def passing(node, method="GET"):
    return {path for path in CHECKS if await node.code(path, method) == 200}


async def page(node, path):
    return json.loads((await node.ask("GET", path)).text)


@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
async def test_checks_on_the_leader(leader, method):
    assert await passing(leader, method) == PRIMARY | READ_ONLY | ALIVE | {"/leader"}


async def test_checks_on_a_standby_follow_its_place_in_sync(standby):
    always = ALIVE | {"/replica", "/read-only"}
    assert await passing(standby) == always | {"/quorum", "/read-only-quorum"}
    standby.settings(sync_mode=SyncMode.PRIORITY)
    synchronous = {"/sync", "/synchronous", "/read-only-sync", "/read-only-synchronous"}
    assert await passing(standby) == always | synchronous
    standby.view(sync=Sync("a"))
    assert await passing(standby) == always | {"/async", "/asynchronous"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda node: setattr(node.state.tenure, "lapsed", True),
        lambda node: setattr(node.state.tenure, "key_until", now()),
        lambda node: setattr(node.state.tenure, "ending", Ending("switchover")),
        lambda node: setattr(node.state, "tenure", None),
        lambda node: node.local(role=Role.STANDBY),
        lambda node: node.local(ready=False),
    ],
)
async def test_primary_needs_a_live_permit_and_a_ready_server(leader, spoil):
    spoil(leader)
    assert await leader.code("/primary") == 503


async def test_in_a_pause_the_key_is_enough(leader):
    leader.state.tenure = None
    leader.settings(pause=True)
    assert await leader.code("/primary") == 200
    leader.view(leader="b")
    assert await leader.code("/primary") == 503


async def test_a_standby_that_cannot_stream_leaves_the_pool(standby, monkeypatch):
    standby.local(streaming=False)
    assert (await standby.code("/replica"), await standby.code("/readiness")) == (200, 503)
    monkeypatch.setattr(health, "ADRIFT_LIMIT_S", 0)
    assert await standby.code("/replica") == 503
    standby.view(leader=None)
    assert await standby.code("/replica") == 200
    standby.state.damage = Damage.DIVERGED
    assert await standby.code("/replica") == 503


async def test_lag_and_tag_filters(standby):
    standby.local(replayed=POSITION - 2048)
    standby.node(details={"tags": {"zone": "x", "fast": True}})
    expected = {
        "/replica?lag=2kB": 200,
        "/replica?lag=2047": 503,
        "/replica?lag=nonsense": 200,
        "/readiness?lag=1kB": 503,
        "/readiness?lag=1kB&mode=write": 200,
        "/replica?tag_zone=x&tag_fast=true": 200,
        "/health?tag_zone=y": 503,
        "/replica?tag_absent=x": 503,
    }
    assert {path: await standby.code(path) for path in expected} == expected
    standby.node(tags=Tags(noloadbalance=True))
    assert await standby.code("/replica") == 503


async def test_liveness_fails_when_the_rules_have_not_run(leader):
    leader.decided_at -= 31
    assert await leader.code("/liveness") == 503


async def test_patroni_understands_the_status(leader, standby):
    ours, theirs = await page(leader, "/patroni"), await page(standby, "/patroni")
    assert not _MemberStatus.from_api_response(None, ours).in_recovery
    seen = _MemberStatus.from_api_response(None, theirs)
    assert (seen.in_recovery, seen.wal_position, seen.timeline) == (True, POSITION, 1)
    assert seen.failover_limitation() is None
    assert theirs["quorum_standby"] is True
    assert ours["postmaster_start_time"] == "2026-01-02 03:04:05+00:00"
    standby.local(role=Role.STOPPED, pid=None)
    assert "xlog" not in await page(standby, "/patroni")


async def test_our_section_of_the_status(leader):
    leader.local(slots={"b": POSITION - 100})
    leader.state.takeover = Takeover(0, "c", "c handed over", {"seal": 0.1})
    leader.state.blocker = Blocker("why", "how", "what")
    ours = (await page(leader, "/patroni"))["ha"]
    assert ours["blocker"] == {"reason": "why", "override": "how", "loses": "what"}
    assert ours["last_takeover"]["time"] == "1970-01-01T00:00:00+00:00"
    assert (ours["guarantee_level"], ours["access"]) == ("peer-lease", "members")
    assert ours["slots"] == {"b": 100}
    assert ours["report"]["has_permit"] and ours["etcd_reachable"] and ours["permit_left"] > 0


async def test_pages_of_keys(standby):
    standby.view(history=(Fork(1, 9, "why"),))
    assert await page(standby, "/history") == [[1, 9, "why"]]
    assert await page(standby, "/config") == {"synchronous_mode": "quorum"}
    assert await standby.code("/failsafe") == 502
    assert (await page(standby, "/cluster"))["scope"] == "demo"
    standby.state.renewing_since = now() - 60
    assert (await standby.code("/cluster"), await standby.code("/replica")) == (503, 200)


def test_the_cluster_body_equals_patronis(tmp_path):
    view = StandIn("a", tmp_path).state.view
    odd = member("d", position=None, received=10, details={"tags": {"x": 1}}, timeline=0)
    config = {"synchronous_mode": "quorum", "pause": True}
    view = replace(view, members={**view.members, "d": odd}, config=config)
    view = replace(view, request=Request("a", "b", 1900000000))

    def text(value):
        return encode("", value).decode()

    members = [dcs.Member.from_node(1, name, 1, text(m)) for name, m in view.members.items()]
    theirs = dcs.Cluster(
        initialize="42",
        history=None,
        failsafe=None,
        config=dcs.ClusterConfig.from_node(1, text(config)),
        leader=dcs.Leader(1, 1, members[0]),
        status=dcs.Status.from_node(text(view.status)),
        members=members,
        failover=dcs.Failover.from_node(1, text(view.request)),
        sync=dcs.SyncState.from_node(1, text(view.sync)),
    )
    assert cluster_body(view, "demo") == cluster_as_json(theirs) | {"scope": "demo"}


async def test_prometheus_reads_the_metrics(leader):
    scope = 'a"b\\c'
    leader.config = replace(leader.config, scope=scope)
    leader.state.takeover = Takeover(0, "c", "c handed over", {"seal": 0.1})
    families = text_string_to_metric_families((await leader.ask("GET", "/metrics")).text)
    values = {}
    for family in families:
        for sample in family.samples:
            assert (sample.labels.pop("scope"), sample.labels.pop("name")) == (scope, "a")
            values[":".join([family.name, *sample.labels.values()])] = sample.value
    assert values.pop("ha_permit_left_seconds") > 0
    assert values.pop("patroni_dcs_last_seen") > 0
    assert {name: value for name, value in values.items() if value} == {
        "patroni_version": 40106,
        "patroni_postgres_running": 1,
        "patroni_postmaster_start_time": STARTED.timestamp(),
        "patroni_primary": 1,
        "patroni_xlog_location": POSITION,
        "patroni_postgres_server_version": 170004,
        "patroni_postgres_timeline": 1,
        "patroni_postgres_state": 5,
        "ha_guarantee:peer-lease": 1,
        "ha_failover_phase_seconds:seal": 0.1,
    }


LEASED = Sync("a", frozenset("bc"), 1, 2)


@pytest.mark.parametrize(
    ("sync", "settings", "name", "fenced", "level", "words"),
    [
        (LEASED, SETTINGS, "a", True, "peer-lease", "on a and on 1 of b, c"),
        (Sync("a", frozenset("b")), SETTINGS, "a", True, "synchronous", "30 s"),
        (Sync("a"), SETTINGS, "a", True, "no-failover", "Only a"),
        (Sync(""), SETTINGS, "a", True, "no-failover", "damaged"),
        (None, SETTINGS, "a", True, "asynchronous", "can lose"),
        (LEASED, Settings(), "a", True, "asynchronous", "can lose"),
        (LEASED, SETTINGS, "a", False, "unfenced", "no guard"),
        (LEASED, SETTINGS, None, False, "no-leader", "no leader"),
        (LEASED, replace(SETTINGS, pause=True), "a", False, "paused", "second primary"),
    ],
)
def test_the_guarantee_names_its_weakest_point(sync, settings, name, fenced, level, words):
    promised = guarantee(sync, settings, name, fenced, Service(Strictness.OFF))
    assert promised.level == level and words in promised.sentence
