"""No commit is acknowledged, or shown, while only one disk has it."""

import signal
import subprocess

import psutil
import psycopg
import pytest

from tests.support.agents import PASSWORD, eventually
from tests.support.programs import postgres_bin_dir

WAITING = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


def start_three(agents, **dcs):
    cluster = agents(dcs)
    nodes = cluster.start("a", "b", "c")
    nodes[0].sql("CREATE TABLE t (n int)")
    return cluster, *nodes


def begin_insert(node, number):
    session = node.connect()
    session.pgconn.send_query(f"INSERT INTO t VALUES ({number})".encode())
    session.pgconn.flush()
    return session


def test_a_cluster_of_three_waits_for_a_standby_until_the_dead_are_removed(agents):
    cluster, a, b, c = start_three(agents)
    for node in (b, c):
        node.lose_power()
    waiting = begin_insert(a, 1)
    eventually(lambda: "writes wait for a standby" in a.log)
    assert a.sql(WAITING) and a.sql("TABLE t") == []
    eventually(lambda: a.status()["ha"]["blocker"]["override"] == "ha member remove b c")
    b.start()
    eventually(lambda: a.sql("TABLE t") == [(1,)])
    b.lose_power()
    cluster.ha("member", "remove", "c", "--yes")
    a.sql("INSERT INTO t VALUES (2)")
    assert sorted(cluster.json("roster")["members"]) == ["a", "b"]
    waiting.close()


def test_a_failover_onto_a_lone_survivor_suspends_strict_mode_until_a_voter_returns(agents):
    cluster, a, b, c = start_three(agents, failsafe_mode=False)
    for node in (a, c):
        node.lose_power()
    cluster.etcdctl("del", "/service/demo/leader")  # as its lease would, in time
    cluster.etcdctl("put", "/service/demo/failover", '{"member": "b"}')
    cluster.leader().sql("INSERT INTO t VALUES (1)")
    assert cluster.json("roster")["strict_suspended"] and "lone survivor" in b.log
    c.start()
    eventually(lambda: "strict_suspended" not in cluster.json("roster"))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["crash", "clean stop"])
def test_a_primary_that_resumes_admits_no_client_until_a_voter_has_its_wal(agents, ending):
    cluster, a, b, c = start_three(agents)
    for node in (b, c):
        node.lose_power()
    waiting = begin_insert(a, 1)
    eventually(lambda: a.sql(WAITING))
    before = a.postmaster
    if ending is signal.SIGKILL:
        psutil.Process(before).kill()
    else:
        a.stop()
        a.start()

    def resumed():
        return a.postmaster != before and a.status()["role"] == "primary" and a.status()["timeline"]

    def shows_nothing():
        with pytest.raises(psycopg.OperationalError):
            a.sql("TABLE t")
        return True

    eventually(lambda: shows_nothing() and resumed() and "clients are kept out" in a.log)
    with pytest.raises(psycopg.OperationalError, match="admits no client"):
        a.sql("TABLE t")
    assert not a.passes("/primary")
    b.start()
    assert cluster.leader() is a and a.sql("TABLE t") == [(1,)]
    eventually(lambda: b.sql("TABLE t") == [(1,)])
    waiting.close()


def test_a_session_from_before_the_gate_closed_does_not_outlast_it(agents):
    cluster, a, b, c = start_three(agents)
    for node in (b, c):
        node.lose_power()
    cluster.ha("pause", "--no-wait")
    eventually(lambda: a.status().get("pause"))
    psutil.Process(a.postmaster).kill()
    eventually(lambda: not cluster.key("leader"))
    assert a.http("/restart", "POST", {})[0] == 200  # in a pause, as an ordinary standby
    with a.connect() as session:
        cluster.ha("resume", "--no-wait")
        eventually(lambda: "clients are kept out" in a.log)
        with pytest.raises(psycopg.OperationalError):
            session.execute("TABLE t")


def test_a_returning_standby_ends_the_wal_sender_that_still_holds_its_slot(agents, tmp_path):
    cluster = agents()
    a, b = cluster.start("a", "b")
    b.lose_power()
    holder = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'b'"
    eventually(lambda: a.value(holder) is None)
    # Stands in for the connection of a host that vanished without a word.
    source = f"host=127.0.0.1 port={a.port} user=repl application_name=b"
    (wal := tmp_path / "wal").mkdir()
    command = [postgres_bin_dir() / "pg_receivewal", "--no-loop", "-Sb", "-D", wal, "-d", source]
    with subprocess.Popen(command, env={"PGPASSWORD": PASSWORD}) as ghost:
        try:
            eventually(lambda: a.value(holder))
            b.start()
            receiving = "SELECT 1 FROM pg_stat_wal_receiver WHERE status = 'streaming'"
            eventually(lambda: b.sql(receiving), "b streams")
            assert "is active for PID" not in b.log
        finally:
            ghost.kill()
