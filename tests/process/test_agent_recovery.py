"""A primary that is sick or merely busy, and standbys that are hard to promote or to mend."""

import shutil
import signal
from contextlib import ExitStack

import psutil
import psycopg
import pytest

from ha.postgres.lsn import format_lsn, parse_history, parse_lsn, segment_name
from tests.support.agents import eventually
from tests.support.archive import SMALL_WAL


def kill_postmaster(node):
    psutil.Process(node.postmaster).kill()


def test_a_primary_whose_disk_cannot_be_read_is_replaced(agents):
    cluster = agents()
    a, _, _ = cluster.start("a", "b", "c")
    (a.data / "global/pg_control").write_bytes(b"\xff" * 8192)
    kill_postmaster(a)
    cluster.leader(other_than=a)
    eventually(lambda: "cannot be read" in a.log)
    assert a.process.poll() is None and not a.passes("/primary")


def test_a_stopped_postmaster_is_replaced_though_old_sessions_work(agents):
    cluster = agents()
    a, _, _ = cluster.start("a", "b", "c")
    psutil.Process(a.postmaster).send_signal(signal.SIGSTOP)
    new = cluster.leader(other_than=a)
    assert cluster.wait_whole() is new


def test_a_full_server_is_not_a_failure(agents):
    cluster = agents({"postgresql": {"parameters": {"max_connections": 25}}})
    a, _, _ = cluster.start("a", "b", "c")
    evict = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'ha'"
    with ExitStack() as sessions:
        first = sessions.enter_context(a.connect())

        def fill():
            first.execute(evict)
            try:
                while True:
                    sessions.enter_context(a.connect())
            except psycopg.OperationalError:
                return "refuses the agent's session" in a.log

        eventually(fill)
        first.execute("SELECT pg_sleep(5)")  # longer than retry_timeout
        assert a.passes("/primary")
    assert cluster.wait_whole() is a


def test_paused_replay_and_a_blocking_query_do_not_hold_up_a_promotion(agents):
    cluster = agents({"postgresql": {"parameters": {"max_standby_streaming_delay": -1}}})
    a, b, c = cluster.start("a", "b", "c")
    a.sql("CREATE TABLE t (n int)")
    eventually(lambda: c.value("SELECT to_regclass('t')"))
    b.sql("SELECT pg_wal_replay_pause()")
    with c.connect() as reader:
        reader.execute("BEGIN; TABLE t")
        a.sql("ALTER TABLE t ADD m int; INSERT INTO t VALUES (1, 2)")
        kill_postmaster(a)
        assert cluster.leader(other_than=a).sql("TABLE t") == [(1, 2)]
        reader.close()
    cluster.wait_whole()


def test_a_hung_restore_command_does_not_hold_up_a_promotion(agents, tmp_path):
    restore = {"recovery_conf": {"restore_command": "sleep 600"}}
    cluster = agents({"postgresql": restore, "synchronous_mode": False, "failsafe_mode": False})
    a, b = cluster.start("a", "b")
    a.sql("CREATE TABLE t AS SELECT 1 AS n")
    eventually(lambda: b.value("SELECT to_regclass('t')"))
    b.edit({"tags": {"nostream": True}})  # one that streams does not run the command at all
    b.process.send_signal(signal.SIGHUP)
    eventually(lambda: b.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'RestoreCommand'"))
    a.lose_power()
    cluster.etcdctl("del", "/service/demo/leader")  # as its lease would, in time
    assert cluster.leader(other_than=a).sql("TABLE t") == [(1,)]


def test_a_server_that_never_opens_as_a_standby_is_promoted_all_the_same(agents):
    cluster = agents()
    (a,) = cluster.start("a")
    a.sql("CREATE TABLE t (n int); INSERT INTO t VALUES (0)")
    with a.connect() as session:
        session.execute("BEGIN" + "; SAVEPOINT s; INSERT INTO t VALUES (1)" * 100)
        a.sql("CHECKPOINT")
        kill_postmaster(a)
        session.close()
    eventually(lambda: a.status()["timeline"] == 2)
    assert cluster.leader().sql("TABLE t") == [(0,)]


def test_a_standby_whose_wal_was_recycled_is_cloned_again(agents):
    parameters = {"wal_keep_size": "16MB", "max_slot_wal_keep_size": "16MB", "wal_recycle": "off"}
    cluster = agents({"postgresql": {"parameters": parameters}})
    a, b = cluster.start("a", "b")
    b.stop()
    for _ in range(5):
        a.sql("SELECT pg_logical_emit_message(false, 'x', 'y'), pg_switch_wal()")
    a.sql("CHECKPOINT")
    b.start()
    eventually(lambda: "no longer has the WAL" in b.log)
    cluster.wait_whole()
    assert b.log.count("INFO: cloning") == 2


def test_an_empty_node_creates_no_second_cluster_when_etcd_loses_its_keys(agents):
    cluster = agents()
    a, b = cluster.start("a", "b")
    system = cluster.key("initialize")
    for node in (b, a):
        node.stop()
    cluster.etcdctl("del", "--prefix", "/")
    b.start()
    eventually(lambda: "a may hold newer data" in b.log)
    c = cluster.add("c").start()
    eventually(lambda: "waiting for a leader to clone from" in c.log)
    a.start()
    cluster.wait_whole()
    assert cluster.key("initialize") == system


def test_a_promotion_skips_the_timelines_that_the_archive_knows(agents, tmp_path):
    restore = f"test -e {tmp_path}/open && cp {tmp_path}/%f %p"
    archive = f"case %f in *.history) cp %p {tmp_path}/%f;; esac"
    parameters = {"archive_mode": "on", "archive_command": archive}
    dcs = {"postgresql": {"recovery_conf": {"restore_command": restore}, "parameters": parameters}}
    cluster = agents({**dcs, "max_timelines_history": 1})
    a, b = cluster.start("a", "b")
    (tmp_path / "00000002.history").write_text("1\t0/1000000\tan abandoned promotion\n")
    (tmp_path / "open").touch()
    assert a.http("/switchover", "POST", {"leader": "a"})[0] == 200
    assert cluster.wait_whole() is b and b.status()["timeline"] == 3
    assert b.http("/switchover", "POST", {"leader": "b"})[0] == 200
    eventually(lambda: [entry[0] for entry in cluster.json("history")] == [3])


def lose_primary_unseen(primary, standby):
    """Leaves the standby's agent stopped, and returns where its WAL ends."""
    primary.process.kill()
    standby.process.send_signal(signal.SIGSTOP)
    kill_postmaster(primary)
    streaming = "SELECT 1 FROM pg_stat_wal_receiver WHERE status = 'streaming'"
    eventually(lambda: not standby.sql(streaming))
    eventually(lambda: standby.value("SELECT pg_last_wal_replay_lsn() = pg_last_wal_receive_lsn()"))
    return standby.value("SELECT pg_last_wal_replay_lsn()::text")


def test_a_history_file_that_came_before_its_wal_is_not_taken_for_the_parent(agents):
    cluster = agents()
    a, b = cluster.start("a", "b")
    end = lose_primary_unseen(a, b)
    beyond = format_lsn(parse_lsn(end) + 4096)
    (b.data / "pg_wal/00000002.history").write_text(f"1\t{beyond}\tno recovery target specified\n")
    eventually(lambda: "new target timeline is 2" in b.log)
    b.process.send_signal(signal.SIGCONT)
    cluster.leader(other_than=a)
    history = parse_history((b.data / "pg_wal/00000003.history").read_text())
    assert [(switch.timeline, switch.lsn) for switch in history] == [(1, parse_lsn(end))]
    a.start()
    cluster.wait_whole()


@pytest.mark.parametrize("restarts", [False, True], ids=["promoted", "restarted"])
def test_a_half_streamed_first_segment_of_a_timeline_hides_no_commit(agents, restarts):
    """What a standby holds if a new primary dies while it streams that segment again."""
    cluster = agents()
    a, b = cluster.start("a", "b")
    a.sql("CREATE TABLE t AS SELECT generate_series(1, 50000) AS n")
    a.sql("INSERT INTO t VALUES (0)")
    switch = lose_primary_unseen(a, b)
    wal, name = b.data / "pg_wal", segment_name(1, parse_lsn(switch), 1 << 24)
    begun = (wal / name).read_bytes()[: 128 << 10]
    (wal / f"00000002{name[8:]}").write_bytes(begun.ljust(1 << 24, b"\0"))
    (wal / "00000002.history").write_text(f"1\t{switch}\tno recovery target specified\n")
    eventually(lambda: "new target timeline is 2" in b.log)
    if restarts:
        kill_postmaster(b)
    b.process.send_signal(signal.SIGCONT)
    assert cluster.leader(other_than=a).value("SELECT count(*) FROM t") == 50001
    assert "completed the WAL segment" in b.log and "PANIC" not in b.log


def test_a_running_standby_that_aims_at_a_lost_timeline_streams_again(agents):
    cluster = agents()
    a, b, c = cluster.start("a", "b", "c")
    c.process.send_signal(signal.SIGSTOP)
    a.sql("CREATE TABLE t ()")
    a.process.kill()
    b.process.send_signal(signal.SIGSTOP)
    end = lose_primary_unseen(a, c)
    beyond = format_lsn(parse_lsn(end) + 4096)
    (c.data / "pg_wal/00000002.history").write_text(f"1\t{beyond}\tno recovery target specified\n")
    eventually(lambda: "new target timeline is 2" in c.log)
    cluster.etcdctl("put", "/service/demo/failover", '{"leader": "a", "member": "b"}')
    for node in (b, c):
        node.process.send_signal(signal.SIGCONT)
    assert cluster.leader(other_than=a) is b
    b.sql("INSERT INTO t DEFAULT VALUES")
    eventually(lambda: c.sql("TABLE t"))
    assert c.log.count("INFO: cloning") == 1


def test_a_backup_that_never_becomes_consistent_gives_way_to_the_next_method(agents, tmp_path):
    """The copy is made inside a backup that is never ended, as if its end were in a fork."""
    cluster = agents(shared=SMALL_WAL)
    (a,) = cluster.start("a")
    copy = tmp_path / "copy"
    with a.connect() as session:
        begin = session.execute("SELECT pg_backup_start('x', true)::text").fetchone()[0]
        shutil.copytree(a.data, copy, ignore=shutil.ignore_patterns("pgsql_tmp*", "postmaster.*"))
    checkpoint, segment = a.sql(
        "SELECT checkpoint_lsn::text, redo_wal_file FROM pg_control_checkpoint()"
    )[0]
    (copy / "backup_label").write_text(
        f"START WAL LOCATION: {begin} (file {segment})\nCHECKPOINT LOCATION: {checkpoint}\n"
        "BACKUP METHOD: streamed\nBACKUP FROM: primary\n"
    )
    b = cluster.add("b")
    method = {"command": f"cp -aT {copy} '{b.data}'", "no_params": True}
    b.edit({"postgresql": {"create_replica_methods": ["copy", "basebackup"], "copy": method}})
    b.start()
    switch = "SELECT pg_logical_emit_message(false, 'x', 'y'), pg_switch_wal(), pg_sleep(0.3)"
    eventually(lambda: a.sql(switch) and "does not hold the end of this backup" in b.log)
    cluster.wait_whole()


@pytest.mark.parametrize("copied", [False, True], ids=["rewound", "restored"])
def test_a_prepared_transaction_survives_a_copy_of_its_state_file(agents, tmp_path, copied):
    """PostgreSQL 17 and later lose it by themselves."""
    cluster = agents({"postgresql": {"parameters": {"max_prepared_transactions": 2}}})
    a, b = cluster.start("a", "b")
    a.sql("CREATE TABLE t (n int)")
    a.hold_wal_senders()
    a.sql("SET synchronous_commit = local; INSERT INTO t VALUES (0)")
    a.lose_power()
    with cluster.leader().connect() as session:
        session.execute("SELECT pg_backup_start('x', true)")
        b.sql("SELECT pg_current_xact_id()")  # the very next one is dealt with rightly
        b.sql("BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'p'")
        b.sql("CHECKPOINT")
        if copied:
            shutil.rmtree(a.data)
            shutil.copytree(
                b.data,
                a.data,
                ignore=shutil.ignore_patterns("pgsql_tmp*", "postmaster.*", "?" * 24),
            )
        label = session.execute("SELECT labelfile FROM pg_backup_stop()").fetchone()[0]
    if copied:
        (a.data / "backup_label").write_text(label)
    a.start()
    cluster.wait_whole()
    b.switch_to(a)
    a.sql("COMMIT PREPARED 'p'")
    assert a.sql("TABLE t") == [(1,)] and "cloning" not in a.log
