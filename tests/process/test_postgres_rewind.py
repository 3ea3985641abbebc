import asyncio
import json
import os
import shutil
import signal
from dataclasses import replace
from datetime import UTC, datetime

import pytest
import yaml
from click.testing import CliRunner

from ha.cli.salvage import salvage
from ha.config.model import BootstrapConfig, Method
from ha.postgres.bootstrap import initialize
from ha.postgres.clone import clone
from ha.postgres.datadir import Kind, inspect, recall, remember
from ha.postgres.divergence import compare_running, diverged
from ha.postgres.forks import save_fork, saved_forks
from ha.postgres.postmaster import Postmaster
from ha.postgres.programs import PostgresError, program, run
from ha.postgres.rewind import RewindImpossible, rewind
from ha.postgres.wal import LocalWal
from tests.support.postgres import script, until

IDS = "SELECT array_agg(id ORDER BY id) FROM t"


async def end_of_wal(pg):
    return (await LocalWal(pg).past())[-1].end


async def fork(a, b, *lost, mode="immediate"):
    """b is promoted without the statements that a then runs."""
    await b.detach()
    a.sql(*lost)
    await a.stop(mode)
    await b.promote()
    b.sql("INSERT INTO t VALUES (1)")


async def assert_follows(standby, primary):
    await standby.start(primary)
    primary.sql("INSERT INTO t VALUES (2)")
    await standby.catch_up(primary)
    assert standby.sql(IDS) == primary.sql(IDS)


async def run_salvage(server, *options):
    pg = server.pg
    login = {"username": pg.superuser.username, "password": pg.superuser.password}
    document = {
        "scope": "demo",
        "name": server.config.name,
        "etcd3": {"host": "127.0.0.1:1"},
        "restapi": {"listen": "127.0.0.1:2", "connect_address": "127.0.0.1:2"},
        "postgresql": {
            "listen": str(pg.connect_address),
            "connect_address": str(pg.connect_address),
            "data_dir": str(pg.data_dir),
            "bin_dir": str(pg.bin_dir),
            "authentication": {"superuser": login, "replication": {"username": "replicator"}},
        },
    }
    path = pg.pgpass.with_name("node.yml")
    path.write_text(yaml.safe_dump(document))
    return await asyncio.to_thread(CliRunner().invoke, salvage, [str(path), *options])


async def test_crashed_primary_rejoins_and_its_lost_commits_can_be_listed(servers, tmp_path):
    archive = tmp_path / "archive"
    archive.mkdir()
    a, b = await servers.pair(
        parameters={
            "max_prepared_transactions": "2",
            "archive_mode": "on",
            "archive_command": f"cp %p {archive}/%f",
        }
    )
    a.sql("CREATE TABLE emptied (id int)", "SELECT pg_create_physical_replication_slot('b', true)")
    await b.catch_up(a)
    for server in (a, b):
        key = server.pg.data_dir / "server.key"
        key.write_text(server.config.name)
        key.chmod(0o400)
        remember(server.pg, {"name": server.config.name})
    began = datetime.now(UTC)
    await fork(
        a,
        b,
        "INSERT INTO t VALUES (100)",
        "BEGIN; SAVEPOINT s; INSERT INTO t VALUES (101); RELEASE s; UPDATE t SET id = id + 9; END",
        "BEGIN; INSERT INTO t VALUES (102); ROLLBACK",
        "BEGIN; DELETE FROM t; PREPARE TRANSACTION 'p'",
        "COMMIT PREPARED 'p'",
        "TRUNCATE emptied",
    )
    own_configuration = (a.pg.data_dir / "postgresql.conf").read_text()
    end = await end_of_wal(a.pg)
    assert await diverged(a.pg, b.url)

    saved = await rewind(a.pg, b.url)

    assert (saved.timeline, saved.end_lsn) == (1, end)
    assert saved_forks(a.pg) == [saved]
    contents = inspect(a.pg)
    assert (contents.kind, contents.standby_signal) == (Kind.READY, True)
    assert (a.pg.data_dir / "postgresql.conf").read_text() == own_configuration
    assert (a.pg.data_dir / "server.key").read_text() == "a"
    assert recall(a.pg) == {"name": "a"}
    assert not list((a.pg.data_dir / "pg_replslot").iterdir())
    assert not await diverged(a.pg, b.url)
    assert "shown by number" in (await run_salvage(a)).output
    await assert_follows(a, b)
    assert a.sql(IDS) == [1, 2]
    assert not (archive / max(path.name for path in saved.path.glob("00000001*"))).exists()

    [listed] = json.loads((await run_salvage(a, "--json")).output)["forks"]
    assert [commit["tables"].get("postgres.public.t") for commit in listed["commits"]] == [
        {"inserted": 1},
        {"inserted": 1, "updated": 2},
        {"deleted": 2},
        None,
    ]
    assert "locked" in listed["commits"][3]["tables"]["postgres.public.emptied"]
    assert began < datetime.fromisoformat(listed["commits"][0]["time"]) < saved.saved_at
    assert "postgres.public.t: 2 inserted, 2 updated, 2 deleted" in (await run_salvage(a)).output
    for segment in saved.path.glob("00000001*"):
        segment.write_bytes(b"damaged")
    damaged = await run_salvage(a)
    assert (damaged.exit_code, "Cannot be read" in damaged.output) == (1, True)


async def test_cleanly_stopped_primary_needs_no_rewind(servers):
    a, b = await servers.pair()
    await a.stop()
    assert await end_of_wal(a.pg) == inspect(a.pg).clean_end == b.lsn("pg_last_wal_receive_lsn")
    with pytest.raises(PostgresError, match="not been promoted"):
        await diverged(a.pg, b.url)
    await b.promote()
    assert not await diverged(a.pg, b.url)
    assert await rewind(a.pg, b.url) is None
    await assert_follows(a, b)
    # The timeline that it reports may still be the old one.
    assert not (await compare_running(a.pg, b.url, 1, a.lsn("pg_last_wal_replay_lsn")))[1]
    await a.stop("immediate")
    assert not await diverged(a.pg, b.url)


async def test_crash_recovery_keeps_the_wal_that_the_rewind_reads(servers):
    a, b = await servers.pair(parameters={"wal_keep_size": "0"})
    b.sql("SELECT pg_create_physical_replication_slot('a', true)")
    await fork(a, b, "INSERT INTO t SELECT generate_series(100, 50000)", "SELECT pg_switch_wal()")
    assert (await rewind(a.pg, b.url)).bytes > 2 << 20
    await assert_follows(a, b)


@pytest.mark.parametrize(
    ("replayed", "mode"),
    [
        (False, "fast"),
        (True, "immediate"),
        pytest.param(True, "fast", marks=pytest.mark.slow),
        pytest.param(False, "immediate", marks=pytest.mark.slow),
    ],
)
async def test_standby_that_was_ahead_of_the_new_primary(servers, replayed, mode):
    a, b = await servers.pair()
    c = await (await servers.stopped("c")).start(a)
    await c.catch_up(a)
    if not replayed:
        c.sql("SELECT pg_wal_replay_pause()")
        await until(lambda: c.sql("SELECT pg_get_wal_replay_pause_state() = 'paused'"))
    await b.detach()
    a.sql("INSERT INTO t VALUES (100)")
    end = a.lsn("pg_current_wal_insert_lsn")
    reached = "pg_last_wal_replay_lsn" if replayed else "pg_last_wal_receive_lsn"
    await until(lambda: c.lsn(reached) >= end)
    await fork(a, b, "SELECT")
    assert (await compare_running(c.pg, b.url, 1, c.lsn("pg_last_wal_replay_lsn")))[1] == replayed
    await c.stop(mode)
    assert await diverged(c.pg, b.url)
    assert (await rewind(c.pg, b.url)).end_lsn >= end
    await assert_follows(c, b)


async def test_two_promotions_with_one_number_at_one_position(servers):
    a, b = await servers.pair()
    c = await (await servers.stopped("c")).start(a)
    await c.catch_up(a)
    await a.stop()
    for server in (b, c):
        await server.promote()
    c.sql("INSERT INTO t VALUES (100)")
    b.sql("INSERT INTO t SELECT generate_series(1, 5000)")
    await c.stop("immediate")
    histories = {(s.pg.data_dir / "pg_wal/00000002.history").read_text() for s in (b, c)}
    assert len(histories) == 1
    assert await end_of_wal(c.pg) < b.lsn("pg_current_wal_flush_lsn")
    assert await diverged(c.pg, b.url)
    with pytest.raises(RewindImpossible, match="both chose timeline 2"):
        await rewind(c.pg, b.url)
    [listed] = json.loads((await run_salvage(c, "--json")).output)["forks"]
    assert len(listed["commits"]) == 1
    await clone(c.config, b.url)
    await assert_follows(c, b)
    assert "moved aside" in (await run_salvage(c)).output


async def test_primary_restored_from_an_older_copy_of_the_same_timeline(servers):
    a, restored = await servers.primary(), await servers.primary("restored")
    a.sql("CREATE TABLE t AS SELECT generate_series(1, 100) id")
    await a.stop()
    assert await diverged(a.pg, restored.url)
    restored.sql("CREATE TABLE u AS SELECT generate_series(1, 20000) id")
    assert await end_of_wal(a.pg) < restored.lsn("pg_current_wal_flush_lsn")
    with pytest.raises(RewindImpossible, match="same timeline"):
        await rewind(a.pg, restored.url)


async def test_recycled_wal_makes_a_rewind_impossible_and_leaves_the_data(servers):
    a, b = await servers.pair(parameters={"wal_keep_size": "0"})
    churn = ["INSERT INTO t VALUES (100)", "SELECT pg_switch_wal()", "CHECKPOINT"] * 3
    await fork(a, b, *churn, "INSERT INTO t VALUES (101)")
    with pytest.raises(RewindImpossible, match="could not find previous WAL record"):
        await rewind(a.pg, b.url)
    assert inspect(a.pg).kind is Kind.READY
    [listed] = json.loads((await run_salvage(a, "--json")).output)["forks"]
    assert (listed["complete"], len(listed["commits"])) == (False, 1)
    shutil.rmtree(a.pg.data_dir / "pg_wal")
    assert await diverged(a.pg, b.url)


@pytest.mark.slow
async def test_recycled_wal_is_fetched_from_the_archive(servers, tmp_path):
    parameters = {"wal_keep_size": "0", "archive_mode": "on"}
    a, b = await servers.pair(parameters=parameters | {"archive_command": f"cp %p {tmp_path}/%f"})
    b.sql("SELECT pg_create_physical_replication_slot('a', true)")
    await b.detach()
    first = a.sql("SELECT pg_walfile_name(pg_current_wal_lsn())")
    while (a.pg.data_dir / "pg_wal" / first).exists():
        a.sql("INSERT INTO t VALUES (100)", "SELECT pg_switch_wal()", "CHECKPOINT")
    await fork(a, b, "SELECT")
    a.change(recovery_conf={"restore_command": f"cp {tmp_path}/%f %p"})
    await rewind(a.pg, b.url)
    await assert_follows(a, b)


@pytest.mark.slow
async def test_no_hint_logging_makes_a_rewind_impossible(servers):
    a, b = await servers.pair(parameters={"wal_log_hints": "off"})
    if a.sql("SHOW data_checksums") == "on":
        pytest.skip("this version's initdb turns checksums on")
    await fork(a, b, "INSERT INTO t VALUES (100)")
    with pytest.raises(RewindImpossible, match="wal_log_hints"):
        await rewind(a.pg, b.url)


async def test_linked_data_and_a_primary_without_full_page_writes_call_for_a_clone(
    servers, tmp_path
):
    a, b = await servers.pair(parameters={"full_page_writes": "off"})
    await fork(a, b, "INSERT INTO t VALUES (100)", mode="fast")
    commits = a.pg.data_dir / "pg_xact"
    commits.symlink_to(commits.rename(tmp_path / "pg_xact"))
    with pytest.raises(RewindImpossible, match="pg_xact is a symbolic link"):
        await rewind(a.pg, b.url)
    commits.unlink()
    (tmp_path / "pg_xact").rename(commits)
    with pytest.raises(RewindImpossible, match="full_page_writes"):
        await rewind(a.pg, b.url)
    await clone(a.config, b.url)
    await assert_follows(a, b)


async def test_a_node_without_checksums_is_not_rewound_from_a_primary_with_them(servers):
    a, b = await servers.pair()
    await fork(a, b, "INSERT INTO t VALUES (100)", mode="fast")
    if b.sql("SHOW data_checksums") == "on":
        odd, switch = a, "--disable"
    else:
        odd, switch = b, "--enable"
    await b.stop()
    command = [program(odd.pg, "pg_checksums"), switch, "--no-sync", str(odd.pg.data_dir)]
    await run(command, timeout_s=30)
    await b.start()
    with pytest.raises(RewindImpossible, match="primary has data checksums"):
        await rewind(a.pg, b.url)


async def test_large_segments_linked_wal_a_tablespace_and_no_encoding(servers, tmp_path):
    a = servers.empty("a")
    options = ("--wal-segsize=32", "--allow-group-access", f"--waldir={tmp_path}/wal-a")
    method = Method("initdb", options=(*options, "--locale=C", "--encoding=SQL_ASCII"))
    await initialize(replace(a.config, bootstrap=BootstrapConfig(method=method)))
    await a.start()
    space = tmp_path / "space-a"
    space.mkdir()
    a.sql(f"CREATE TABLESPACE s LOCATION '{space}'", "CREATE TABLE t (id int) TABLESPACE s")
    mapping = Method("basebackup", options=(f"--tablespace-mapping={space}/={tmp_path}/space-b",))
    b = await servers.standby(a, clone_methods=(mapping,))
    assert b.sql("SHOW data_directory_mode") == "0750"
    past_one_chunk = "SELECT pg_logical_emit_message(true, '', repeat('x', 17 << 20))"
    await fork(a, b, past_one_chunk, "INSERT INTO t VALUES (100)")
    await rewind(a.pg, b.url)
    assert (a.pg.data_dir / "pg_wal").readlink() == tmp_path / "wal-a"
    await assert_follows(a, b)
    [listed] = json.loads((await run_salvage(a, "--json")).output)["forks"]
    assert listed["commits"][-1]["tables"] == {"postgres.public.t": {"inserted": 1}}


async def test_refused_rewind_can_be_retried_and_an_interrupted_one_never_starts(servers, tmp_path):
    a, b = await servers.pair()
    # As in a cluster that Patroni made: only the superuser may ask for the checkpoint.
    a.sql("REVOKE pg_checkpoint FROM rewinder")
    await b.catch_up(a)
    await fork(a, b, "INSERT INTO t VALUES (100)")
    b.sql("REVOKE EXECUTE ON FUNCTION pg_read_binary_file(text) FROM rewinder")
    with pytest.raises(PostgresError, match="permission denied") as refusal:
        await rewind(a.pg, b.url)
    assert not isinstance(refusal.value, RewindImpossible)
    assert inspect(a.pg).kind is Kind.READY

    b.sql("GRANT EXECUTE ON FUNCTION pg_read_binary_file(text) TO rewinder")
    real, ran = program(a.pg, "pg_rewind"), tmp_path / "ran"
    slow = script(tmp_path / "slow", f'{real} "$@" && touch {ran} && sleep 60')
    a.change(bin_names={"pg_rewind": slow})
    task = asyncio.create_task(rewind(a.pg, b.url))
    await until(lambda: ran.exists() or task.done())
    assert inspect(a.pg).kind is Kind.INCOMPLETE
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(saved_forks(a.pg)) == 1
    with pytest.raises(PostgresError, match="did not finish"):
        await Postmaster.launch(a.pg, standby=True)


async def test_end_of_wal_at_a_segment_boundary_and_before_a_torn_record(servers):
    a = await servers.primary()
    a.sql("CREATE TABLE t (id int)")
    end = a.lsn("pg_current_wal_insert_lsn")
    a.sql("SELECT pg_switch_wal()")
    os.kill(a.postmaster.pid, signal.SIGKILL)
    await a.stop("immediate")
    boundary = await end_of_wal(a.pg)
    assert boundary == (end // (1 << 20) + 1) << 20
    with (a.pg.data_dir / f"pg_wal/00000001{end >> 20:016X}").open("r+b") as segment:
        segment.seek(end % (1 << 20) + 20)
        segment.write(b"torn")
    assert await end_of_wal(a.pg) == end


async def test_rewound_server_counts_as_following_before_its_source_has_flushed(servers):
    a, b = await servers.pair()
    await fork(a, b, "INSERT INTO t VALUES (100)")
    b.sql("CHECKPOINT", "ALTER SYSTEM SET wal_writer_delay = '10s'", "SELECT pg_reload_conf()")
    with b.connect() as session:
        session.execute("BEGIN; INSERT INTO public.t VALUES (3)")
        await rewind(a.pg, b.url)
        assert not await diverged(a.pg, b.url)


async def test_only_the_newest_five_forks_are_kept(servers):
    a = await servers.stopped()
    wal = LocalWal(a.pg)
    past = await wal.past()
    saved = [save_fork(wal, past, past[-1].end - 8 * length) for length in range(1, 8)]
    assert save_fork(wal, past, saved[-1].fork_lsn) == saved[-1]
    assert saved_forks(a.pg) == saved[2:]
    (saved[2].path / "manifest.json").write_text('{"version": 2}')
    assert saved_forks(a.pg) == saved[3:]
