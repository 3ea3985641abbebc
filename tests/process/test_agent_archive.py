"""The WAL archive stays whole, and misleads nobody, when the primary changes."""

import shlex
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from ha.postgres.lsn import parse_history
from tests.support.agents import eventually
from tests.support.archive import ROWS, SMALL_WAL, write_segments
from tests.support.programs import postgres_bin_dir

TIGHT = {"wal_keep_size": "16MB", "max_wal_size": "8MB", "min_wal_size": "2MB"}


def start(agents, archive, names="abc", dcs=None):
    cluster = agents(dcs or archive.dcs(**TIGHT), SMALL_WAL)
    nodes = cluster.start(*names)
    nodes[0].sql("CREATE TABLE t (n int)")
    archive.back_up(nodes[0])
    return cluster, *nodes


def recycle_wal(cluster):
    """Every node drops the WAL that it has no reason to keep."""
    leader = cluster.leader()
    standbys = [node for node in cluster.running if node is not leader]
    leader.sql("CHECKPOINT")
    end = leader.value("SELECT pg_current_wal_flush_lsn()::text")
    for node in standbys:
        caught_up = f"SELECT pg_last_wal_replay_lsn() >= '{end}'"
        eventually(lambda node=node, caught_up=caught_up: node.value(caught_up))
        node.sql("SELECT pg_replication_slot_advance(slot_name, pg_last_wal_replay_lsn()) "
                 "FROM pg_replication_slots WHERE NOT active")  # fmt: skip
        node.sql("CHECKPOINT")


def test_a_switchover_leaves_no_gap_and_archives_nothing_twice(agents, archive):
    cluster, a, b = start(agents, archive, "ab", archive.dcs(restore=False))
    archive.set(store="sleep 0.7")
    write_segments(a, range(3))
    a.switch_to(b)
    b.sql("INSERT INTO t VALUES (3)")
    archive.set()
    archive.wait_complete(cluster)
    assert archive.restored_rows() == [0, 1, 2, 3]
    assert "cannot archive" not in a.log + b.log
    assert "archive_command = ''" not in (a.data / "postgresql.conf").read_text()


def test_the_last_node_to_stop_archives_its_last_segment(agents, archive):
    _, a = start(agents, archive, "a")
    archive.set(store="sleep 1")
    a.sql("INSERT INTO t VALUES (1)")
    a.stop()
    assert archive.restored_rows() == [1]


def test_an_archive_that_was_down_through_two_failovers_becomes_whole(agents, archive):
    cluster, a, _, _ = start(agents, archive)
    archive.set(store="exit 1", fetch="exit 1")
    write_segments(a, range(12))
    eventually(lambda: all(n.value("SHOW wal_keep_size") != "16MB" for n in cluster.nodes[1:]))
    write_segments(a, range(12, 30))
    recycle_wal(cluster)
    a.hold_wal_senders()
    a.sql("SET synchronous_commit = local; INSERT INTO t VALUES (-1)")
    a.lose_power()
    second = cluster.leader()
    write_segments(second, range(30, 33))
    a.start()
    cluster.wait_whole()
    assert "rewound" in a.log
    recycle_wal(cluster)
    second.lose_power()
    cluster.leader().sql("INSERT INTO t VALUES (33)")
    archive.set()
    archive.wait_complete(cluster)
    assert archive.restored_rows() == list(range(34))
    for node in cluster.running:
        spool = node.data.with_name("data dir.ha") / "unarchived"
        eventually(lambda spool=spool: not list(spool.glob("0*")), "an empty spool")


def test_a_gap_is_reported_until_a_member_that_has_the_wal_returns(agents, archive):
    """The successor was cloned after the archive went down, and the old primary is cloned next."""
    dcs = archive.dcs(**TIGHT)
    dcs["postgresql"] |= {"use_pg_rewind": False}
    dcs["postgresql"] |= {"remove_data_directory_on_diverged_timelines": True}
    cluster, a = start(agents, archive, "a", dcs)
    archive.set(store="exit 1")
    write_segments(a, range(4))
    b = cluster.add("b").start()
    cluster.wait_whole()
    a.hold_wal_senders()
    a.sql("SET synchronous_commit = local; INSERT INTO t VALUES (-1)")
    a.lose_power()
    cluster.leader().sql("INSERT INTO t VALUES (4)")
    archive.set()
    eventually(lambda: "no running member holds: timeline 1" in b.log)
    assert "archive" in cluster.ha("doctor", status=1, node=b)
    a.start()
    archive.wait_complete(cluster)
    assert "moved to" in a.log
    assert archive.restored_rows() == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_what_a_patroni_successor_does_not_archive_the_old_primary_does(agents, archive):
    cluster, a = start(agents, archive, "a", archive.dcs() | {"synchronous_mode": False})
    b = cluster.add("b", "patroni").start()
    cluster.wait_whole()
    archive.set(store="exit 1")
    write_segments(a, range(3))
    a.switch_to(b)
    cluster.wait_whole()
    archive.set()
    b.sql("INSERT INTO t VALUES (3)")
    eventually(lambda: "archived 00000001" in a.log)
    archive.wait_complete(cluster)
    assert archive.restored_rows() == [0, 1, 2, 3]


@pytest.mark.slow
def test_an_archive_library_gets_the_inherited_segments(agents, archive):
    library = {"archive_library": "basic_archive", "archive_command": ""}
    library["basic_archive.archive_directory"] = str(archive.path)
    cluster, a, b = start(agents, archive, "ab", archive.dcs(**library))
    archiver = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'archiver'"
    subprocess.run(["kill", "-STOP", str(a.value(archiver))], check=True)
    write_segments(a, range(3))
    a.process.kill()
    for process in a.processes():
        with suppress(psutil.NoSuchProcess):  # children end with their postmaster
            process.kill()
    cluster.leader(other_than=a).sql("INSERT INTO t VALUES (3)")
    archive.wait_complete(cluster)
    assert archive.restored_rows() == [0, 1, 2, 3] and "archived 00000001" in b.log


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pgbackrest"), reason="pgBackRest is not installed")
@pytest.mark.skipif(postgres_bin_dir().parent.name != "15", reason="pgBackRest may be too old")
def test_pgbackrest_takes_inherited_segments_and_clones_after_a_failover(agents, tmp_path):
    down = tmp_path / "down"

    def tool(node):
        options = {
            "repo1-path": tmp_path / "repo",
            "lock-path": node.home / "lock",
            "pg1-path": node.data,
        }
        fixed = ["--no-config", "--stanza=demo", "--log-level-file=off"]
        return ["pgbackrest", *fixed, *(f"--{name}={value}" for name, value in options.items())]

    def add(name):
        node = cluster.add(name)
        command = shlex.join(tool(node))
        spooling = f"--archive-async --spool-path={node.home}/spool"
        store = f"test ! -e {down} && {command} {spooling} archive-push %p"
        parameters = {"archive_mode": "on", "archive_command": store}
        restore = {"command": f"{command} --spool-path={node.home}/spool --delta restore"}
        changes = {
            "parameters": parameters | {"unix_socket_directories": "/tmp"},
            "pg_hba": ["local all all trust", *node.config["postgresql"]["pg_hba"]],
            "recovery_conf": {"restore_command": f"{command} archive-get %f %p"},
            "create_replica_methods": ["pgbackrest", "basebackup"],
            "pgbackrest": restore | {"keep_data": True, "no_params": True},
        }
        node.edit({"postgresql": changes})
        return node.start()

    def run(node, *words):
        login = [f"--pg1-port={node.port}", "--pg1-user=postgres", "--pg1-socket-path=/tmp"]
        subprocess.run([*tool(node), *login, *words], check=True)

    cluster = agents()
    a = add("a")
    cluster.leader()
    run(a, "stanza-create")
    b = add("b")
    cluster.wait_whole()
    down.touch()
    a.sql("CREATE TABLE t (n int)")
    write_segments(a, range(2))
    a.switch_to(b)
    down.unlink()
    eventually(lambda: "archived 00000001" in b.log and not cluster.key("unarchived"))
    run(b, "--start-fast", "--type=full", "backup")
    c = add("c")
    cluster.wait_whole()
    assert c.value(ROWS) == [0, 1] and c.log.count("INFO: cloning") == 1
    assert "cloning with pgbackrest failed" not in c.log


def test_a_voter_does_not_replay_the_old_primarys_fork_from_the_archive(agents, archive):
    cluster, a, b, c = start(agents, archive)
    a.hold_wal_senders()
    a.sql("SET synchronous_commit = local; INSERT INTO t VALUES (-1)")
    fork = a.value("SELECT pg_walfile_name(pg_switch_wal() - 1)")
    eventually((archive.path / fork).exists)
    for node in (b, c):
        node.process.send_signal(signal.SIGSTOP)
    a.process.kill()
    for process in a.processes():
        process.kill()
    eventually(
        lambda: all(
            "could not connect to the primary" in n.log or "restored log file" in n.log
            for n in (b, c)
        )
    )
    for node in (b, c):
        node.process.send_signal(signal.SIGCONT)
    cluster.wait_whole().sql("INSERT INTO t VALUES (1)")
    assert "restored log file" not in b.log + c.log
    archive.wait_complete(cluster)
    assert archive.restored_rows() == [1]


def test_a_standby_far_behind_catches_up_from_the_archive_past_a_fork_and_a_drill(agents, archive):
    dcs = archive.dcs(**TIGHT)
    dcs["postgresql"]["use_slots"] = False
    cluster, a, b, c = start(agents, archive, dcs=dcs)
    c.stop()
    cluster.wait_whole()
    write_segments(a, range(2))
    a.switch_to(b)
    cluster.wait_whole()
    write_segments(b, range(2, 30))
    archive.wait_complete(cluster)
    switch = (archive.path / "00000002.history").read_text().split()[1]
    (archive.path / "00000003.history").write_text(f"1\t{switch}\ta restore drill\n")
    eventually(lambda: b.value("SHOW wal_keep_size") == "16MB", timeout=60)
    recycle_wal(cluster)
    c.start()
    cluster.wait_whole()
    eventually(lambda: c.value(ROWS) == list(range(30)))
    assert "restored log file" in c.log and c.log.count("INFO: cloning") == 1
    eventually(lambda: c.value("SHOW restore_command") == "")


@pytest.mark.parametrize("silence", ["sleep 5", "exit 1"], ids=["slow", "down"])
def test_a_promotion_skips_numbers_when_the_archive_is_silent(agents, archive, silence):
    cluster, a, b = start(agents, archive, "ab")
    write_segments(a, [1])
    archive.wait_complete(cluster)
    eventually(
        lambda: (
            (at := cluster.json("status").get("archived")) is None or at["position"] > at["since"]
        )
    )
    archive.set(fetch=silence)
    drill = "1\t0/100000\ta restore drill\n"
    (archive.path / "00000002.history").write_text(drill)
    a.switch_to(b)
    assert cluster.wait_whole().status()["timeline"] > 2 and "skipping to" in b.log
    archive.set()
    b.sql("INSERT INTO t VALUES (2)")
    archive.wait_complete(cluster)
    assert archive.restored_rows() == [1, 2]
    assert (archive.path / "00000002.history").read_text() == drill
    histories = sorted(archive.path.glob("*.history"), reverse=True)[:-1]
    assert histories == sorted(histories, key=lambda path: path.stat().st_mtime_ns)
    assert cluster.json("status")["skipped_to"] == b.status()["timeline"]
    newest = max(b.data.glob("pg_wal/*.history"))
    assert parse_history(newest.read_text())[0].timeline == 1
