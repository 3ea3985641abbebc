"""A standby that is kept behind on purpose stays behind, unless it is promoted."""

import signal

import pytest

from tests.support.agents import eventually

DELAY = {"postgresql": {"recovery_conf": {"recovery_min_apply_delay": "1h"}}}


def behind_a_mistake(agents, names):
    cluster = agents({"failsafe_mode": False})
    first, *_, late = nodes = cluster.start(*names)
    first.sql("CREATE TABLE t AS SELECT 1 AS n")
    first.sql("CHECKPOINT")
    end = first.value("SELECT pg_current_wal_lsn()::text")
    eventually(lambda: late.value(f"SELECT pg_last_wal_replay_lsn() >= '{end}'"))
    late.sql("CHECKPOINT")  # a restart goes back to here
    late.edit(DELAY)
    late.process.send_signal(signal.SIGHUP)
    eventually(lambda: late.value("SHOW recovery_min_apply_delay") == "1h")
    first.sql("DELETE FROM t")
    eventually(lambda: late.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event ~ 'ApplyDelay'"))
    return cluster, *nodes


def follows(node, leader):
    return f"port={leader.port}" in node.value("SHOW primary_conninfo")


@pytest.mark.parametrize("paused", [False, True], ids=["waiting", "paused"])
def test_a_delayed_voter_keeps_its_delay_through_an_election_and_a_restart(agents, paused):
    """By its name it would win the tie."""
    cluster, z, y, late = behind_a_mistake(agents, ["z", "y", "late"])
    if paused:
        late.sql("SELECT pg_wal_replay_pause()")
    z.lose_power()
    assert cluster.leader() is y
    eventually(lambda: follows(late, y))
    assert late.value("SELECT pg_is_wal_replay_paused()") is paused
    assert late.sql("TABLE t") == [(1,)]
    y.sql("INSERT INTO t VALUES (2)")  # it cannot stream now, so it must not be waited for
    late.lose_power()
    late.start()
    assert eventually(lambda: follows(late, y) and late.sql("TABLE t")) == [(1,)]


def test_a_delayed_standby_that_is_promoted_replays_everything(agents):
    cluster, a, late = behind_a_mistake(agents, ["a", "late"])
    a.switch_to(late)
    assert cluster.leader().sql("TABLE t") == []


def test_a_crashed_delayed_standby_drops_a_fork_without_replaying_up_to_it(agents):
    cluster, a, b, late = behind_a_mistake(agents, "abc")
    b.stop()
    eventually(lambda: cluster.voters == ["c"])
    a.sql("INSERT INTO t VALUES (3)")
    for node in (a, late):
        node.lose_power()
    b.start()
    cluster.etcdctl("del", "/service/demo/leader")
    cluster.etcdctl("put", "/service/demo/failover", '{"member": "b"}')
    assert cluster.leader() is b
    late.start()
    eventually(lambda: "rewound to" in late.log)
    assert eventually(lambda: follows(late, b) and late.sql("TABLE t")) == [(1,)]
