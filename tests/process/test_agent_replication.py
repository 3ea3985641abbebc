"""Synchronous modes, tags and slots, on real servers."""

import shutil
import signal

import psycopg
import pytest

from tests.support.agents import eventually

NAMES = "SHOW synchronous_standby_names"
SLOTS = "SELECT slot_name FROM pg_replication_slots ORDER BY 1"


def test_the_modes_and_the_node_count_change_under_a_running_cluster(agents):
    cluster = agents()
    a, _, _ = cluster.start("a", "b", "c")

    def settles(names, voters, quorum):
        sync = cluster.json("sync")
        return (a.value(NAMES), len(cluster.voters), sync.get("quorum")) == (names, voters, quorum)

    eventually(lambda: settles("ANY 1 (b,c)", 2, 1))
    cluster.configure(synchronous_node_count=2)
    eventually(lambda: settles("ANY 2 (b,c)", 2, 0))
    cluster.configure(synchronous_mode=True)
    eventually(lambda: settles("2 (b,c)", 2, 0))
    cluster.configure(synchronous_node_count=1)
    eventually(lambda: settles("c", 1, 0))
    cluster.configure(synchronous_mode=False)
    eventually(lambda: settles("", 0, None))
    assert cluster.key("sync") == ""


def test_strict_mode_blocks_writes_until_a_voter_returns(agents):
    cluster = agents({"synchronous_mode_strict": True})
    a, b = cluster.start("a", "b")
    a.sql("CREATE TABLE t (n int)")
    b.stop()
    with a.connect() as session:
        session.pgconn.send_query(b"INSERT INTO t VALUES (1)")
        waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        eventually(lambda: a.value(waiting))
        shutil.rmtree(b.data)
        b.start()
        eventually(lambda: "cloning a" in b.log)
        assert cluster.voters == ["b"]
        assert session.pgconn.get_result().status == psycopg.pq.ExecStatus.COMMAND_OK
        assert session.pgconn.get_result() is None
    eventually(lambda: b.sql("TABLE t") == [(1,)])


def test_tags_choose_voters_leaders_sources_and_readers(agents):
    cluster = agents()
    (a,) = cluster.start("a")
    b = cluster.add("b", tags={"nofailover": True, "clonefrom": True}).start()
    c = cluster.add("c", tags={"noloadbalance": True}).start()
    cluster.wait_whole()
    d = cluster.add("d", tags={"replicatefrom": "b", "nosync": True}).start()
    cluster.wait_whole(voters=2)

    assert cluster.voters == ["b", "c"]
    assert "cloning b" in d.log
    eventually(lambda: b.sql("SELECT application_name FROM pg_stat_replication") == [("d",)])
    assert b.passes("/replica") and not c.passes("/replica")
    assert c.passes("/health?tag_noloadbalance=true") and not b.passes("/health?tag_rack=1")

    a.sql("CREATE TABLE t AS SELECT 1 AS n")
    a.stop()
    assert cluster.leader() is c
    c.sql("INSERT INTO t VALUES (2)")
    eventually(lambda: d.value("SELECT count(*) FROM t") == 2)


def test_priorities_choose_the_voter_and_break_a_tie(agents):
    cluster = agents({"synchronous_mode": True})
    (a,) = cluster.start("a")
    cluster.add("b", tags={"sync_priority": 5}).start()
    c = cluster.add("c", tags={"failover_priority": 5}).start()
    cluster.wait_whole()
    eventually(lambda: cluster.voters == ["b"])
    cluster.configure(synchronous_mode="quorum")
    cluster.wait_whole()
    a.stop()
    assert cluster.leader() is c


def test_a_nostream_standby_lives_on_the_archive(agents, tmp_path):
    archive = tmp_path / "archive"
    archive.mkdir()
    postgresql = {
        "parameters": {
            "archive_mode": "on",
            "archive_command": f"cp %p {archive}/.%f && mv {archive}/.%f {archive}/%f",
            "wal_retrieve_retry_interval": "200ms",
        },
        "recovery_conf": {"restore_command": f"cp {archive}/%f %p"},
    }
    cluster = agents({"postgresql": postgresql})
    (a,) = cluster.start("a")
    b = cluster.add("b", tags={"nostream": True}).start()
    eventually(lambda: cluster.json("members/b")["replication_state"] == "in archive recovery")
    a.sql("CREATE TABLE t AS SELECT 1 AS n")
    a.sql("SELECT pg_switch_wal()")
    eventually(lambda: b.value("SELECT to_regclass('t')"))
    assert a.sql("TABLE pg_stat_replication") == [] and a.sql(SLOTS) == []


def test_permanent_slots_reach_every_node_and_strays_are_dropped(agents):
    cluster = agents({"slots": {"backup": None}, "ignore_slots": [{"name": "mine"}]})
    a, b = cluster.start("a", "b")
    for name in ("mine", "stray"):
        a.sql(f"SELECT pg_create_physical_replication_slot('{name}')")
    eventually(lambda: a.sql(SLOTS) == [("b",), ("backup",), ("mine",)])
    eventually(lambda: b.sql(SLOTS) == [("a",), ("backup",)])

    a.sql("CREATE TABLE t ()")
    advance = "SELECT end_lsn FROM pg_replication_slot_advance('backup', pg_current_wal_lsn())"
    reached = a.value(advance)
    kept = f"SELECT restart_lsn >= '{reached}' FROM pg_replication_slots WHERE slot_name = 'backup'"
    eventually(lambda: b.value(kept))


@pytest.mark.parametrize("setting", ["''", "'*'"])
def test_alter_system_cannot_void_the_guarantee_in_silence(agents, setting):
    cluster = agents()
    a, _, _ = cluster.start("a", "b", "c")
    a.sql(f"ALTER SYSTEM SET synchronous_standby_names = {setting}")
    a.sql("SELECT pg_reload_conf()")
    eventually(lambda: "changed from outside" in a.log and "voters none" in a.log)
    cluster.wait_whole()
    assert a.value(NAMES) == "ANY 1 (b,c)"


def test_commits_that_skip_the_standbys_are_stopped_or_named(agents):
    cluster = agents()
    a, _ = cluster.start("a", "b")
    a.sql("ALTER SYSTEM SET synchronous_commit = off")
    a.sql("SELECT pg_reload_conf()")
    eventually(lambda: "removing synchronous_commit" in a.log)
    eventually(lambda: a.value("SHOW synchronous_commit") == "on")
    a.sql("ALTER DATABASE template1 SET synchronous_commit = local")
    eventually(lambda: "commits_without_standby" in cluster.json("members/a"))
    assert "every role in database template1" in cluster.ha("doctor", status=4)


def test_a_logical_slot_is_made_only_where_it_can_survive_a_failover(agents):
    slot = {"type": "logical", "database": "postgres", "plugin": "pgoutput"}
    parameters = {"wal_level": "logical"}
    (a,) = agents({"slots": {"feed": slot}, "postgresql": {"parameters": parameters}}).start("a")
    made = "SELECT 1 FROM pg_replication_slots WHERE slot_name = 'feed'"
    if int(a.value("SHOW server_version_num")) >= 170000:
        eventually(lambda: a.sql(made))
    else:
        eventually(lambda: "not creating the logical slot feed" in a.log)
        assert not a.sql(made)


def test_an_asynchronous_primary_that_crashes_is_restarted_in_place(agents):
    cluster = agents({"synchronous_mode": False})
    a, b = cluster.start("a", "b")
    for process in a.processes():
        if process.pid == a.postmaster:
            process.send_signal(signal.SIGKILL)
    eventually(lambda: a.status()["timeline"] == 2)
    assert cluster.wait_whole() is a

    cluster.configure(primary_start_timeout=0)
    next(p for p in a.processes() if p.pid == a.postmaster).kill()
    assert cluster.leader(other_than=a) is b
    cluster.wait_whole()
