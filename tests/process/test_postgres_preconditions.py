"""A directory is recovered, rewound or started only where PostgreSQL's own conditions hold."""

import asyncio
import os
import shutil
import time

import pytest

from ha.config.model import Method
from ha.core.local import Memory
from ha.postgres import memory
from ha.postgres.aside import moved_aside
from ha.postgres.clone import clone
from ha.postgres.control import read_control
from ha.postgres.datadir import finish_filling
from ha.postgres.divergence import diverged
from ha.postgres.programs import PostgresError, program
from ha.postgres.rewind import ArchiveNeeded, RewindImpossible, rewind
from ha.postgres.server import Server
from ha.postgres.wal import LocalWal
from tests.process.test_postgres_rewind import assert_follows, end_of_wal, fork
from tests.support.postgres import agent, script, until

FILL = "SELECT pg_logical_emit_message(false, 'x', repeat('x', 500000)) FROM generate_series(1, 8)"


@pytest.mark.parametrize("started", [False, True], ids=["never started", "started"])
async def test_a_rewound_directory_is_not_rewound_again_before_it_is_consistent(servers, started):
    a, b = await servers.pair()
    await fork(a, b, "INSERT INTO t VALUES (100)")
    c = await servers.standby(b, "c")
    await c.detach()
    b.sql(FILL, "INSERT INTO t VALUES (666)", "CHECKPOINT")
    await rewind(a.pg, b.url)
    # pg_rewind copies the WAL first, so a busy source's pages are newer than that WAL.
    last = b.sql("SELECT pg_walfile_name(pg_current_wal_lsn() - 1000000)")
    for segment in (a.pg.data_dir / "pg_wal").glob("00000002????????????????"):
        if segment.name >= last:
            segment.unlink()
    await b.stop("immediate")
    if started:
        a.follow(None)
        a.postmaster = await a.postmaster.launch(a.pg, standby=True)
        await until(lambda: a.postmaster.replay_sleeps())
        await until(lambda: not (a.pg.data_dir / "backup_label").exists())
        await a.stop("immediate")
    await c.promote()
    with pytest.raises(RewindImpossible, match="not consistent yet"):
        await rewind(a.pg, c.url)


async def test_a_crashed_standby_that_lost_wal_is_not_recovered_alone(servers):
    a, b = await servers.pair()
    c = await servers.standby(a, "c")
    await b.detach()
    a.sql(FILL, "CREATE TABLE gone ()", "DROP TABLE gone")  # a drop raises the recovery point
    await c.catch_up(a)
    last = a.sql("SELECT pg_walfile_name(pg_current_wal_lsn())")
    await c.stop("immediate")
    await b.promote()
    (c.pg.data_dir / "pg_wal" / last).unlink()
    with pytest.raises(RewindImpossible, match="newer than the WAL"):
        await rewind(c.pg, b.url)


async def test_a_rewind_keeps_the_wal_from_the_redo_point_and_the_nodes_own_logs(servers):
    collected = {"logging_collector": "on", "log_filename": "server.log", "wal_keep_size": "0"}
    a, b = await servers.pair(parameters=collected | {"checkpoint_timeout": "30s"})
    a.sql("INSERT INTO t SELECT 0 FROM generate_series(1, 5000)", "DELETE FROM t")
    checkpointer = a.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'")
    with a.connect() as session:
        session.pgconn.send_query(b"SELECT pg_backup_start('spread')")
        waiting = f"SELECT wait_event FROM pg_stat_activity WHERE pid = {checkpointer}"
        await until(lambda: a.sql(waiting) == "CheckpointWriteDelay")
        a.sql(FILL)
        a.sql("ALTER SYSTEM SET checkpoint_completion_target = 0", "SELECT pg_reload_conf()")
        await until(lambda: session.pgconn.consume_input() or not session.pgconn.is_busy(), 60)
        session.close()
    assert a.sql("SELECT checkpoint_lsn - redo_lsn > 2e6 FROM pg_control_checkpoint()")
    await b.catch_up(a)
    redo = a.sql("SELECT redo_wal_file FROM pg_control_checkpoint()")
    await fork(a, b, "DO $$ BEGIN RAISE LOG 'the evidence'; END $$", "INSERT INTO t VALUES (100)")
    b.sql("DO $$ BEGIN RAISE LOG 'of another node'; END $$", "CHECKPOINT")
    assert not (b.pg.data_dir / "pg_wal" / redo).exists()
    await rewind(a.pg, b.url)
    log = (a.pg.data_dir / "log/server.log").read_text()
    assert (a.pg.data_dir / "pg_wal" / redo).stat().st_nlink == 1
    assert "the evidence" in log and "of another node" not in log
    await assert_follows(a, b)


async def test_prepared_segments_do_not_hide_the_end_of_the_wal(servers):
    a = await servers.stopped()
    end = await end_of_wal(a.pg)
    directory = a.pg.data_dir / "pg_wal"
    for number in range(0x100, 0x400):  # in any order of listing, one of these comes first
        with (directory / f"0000000100000000{number:08X}").open("wb") as segment:
            segment.truncate(1 << 20)
    assert await end_of_wal(a.pg) == end


async def test_a_failure_of_pg_waldump_is_not_read_as_the_end_of_the_wal(servers, tmp_path):
    a = await servers.stopped()
    failing = script(tmp_path / "waldump", "echo 'error: WAL segment size must be 2^n'; exit 1")
    a.change(bin_names={"pg_waldump": failing})
    with pytest.raises(PostgresError, match="pg_waldump failed"):
        await LocalWal(a.pg).past()


async def test_a_copy_without_history_files_takes_them_from_its_source(servers):
    a, b = await servers.pair()
    await fork(a, b, "SELECT")
    b.sql("CHECKPOINT")
    c = servers.empty("c")
    await clone(c.config, b.url)
    shutil.rmtree(c.pg.data_dir / "pg_wal")
    (c.pg.data_dir / "pg_wal").mkdir()
    assert not await diverged(c.pg, b.url)
    await assert_follows(c, b)


async def test_a_method_whose_copy_is_of_no_use_gives_way_to_the_next(servers, tmp_path):
    a, b = await servers.primary(), servers.empty("b")
    initdb = f"echo >>{tmp_path}/runs; {program(a.pg, 'initdb')} -N {b.pg.data_dir}"
    stranger = Method("stranger", (script(tmp_path / "stranger", initdb),))
    b.change(clone_methods=(stranger, *b.pg.clone_methods))
    system = read_control(a.pg).system_id
    await clone(b.config, a.url, system)
    assert read_control(b.pg).system_id == system

    # What only shows later, as a backup whose WAL is gone does.
    b.change(clone_methods=b.pg.clone_methods[::-1])
    await clone(b.config, a.url)
    assert (tmp_path / "runs").read_text() == "\n\n"
    aside = [path.name for path in (tmp_path / "b/data.ha/aside").iterdir()]
    assert len(aside) == 1 and aside[0].endswith(".partial")


async def test_a_lost_and_found_that_only_root_may_read_calls_for_a_clone_that_works(servers):
    a, b = await servers.pair()
    await fork(a, b, "INSERT INTO t VALUES (100)")
    closed = a.pg.data_dir / "pg_wal/lost+found"
    closed.mkdir(mode=0)
    try:
        with pytest.raises(RewindImpossible, match="lost"):
            await rewind(a.pg, b.url)
        finish_filling(a.pg)
    finally:
        closed.rmdir()


async def test_a_source_that_is_slow_to_list_its_tablespaces_is_not_taken_to_have_none(
    servers, monkeypatch
):
    monkeypatch.setattr("ha.postgres.clone._SOURCE_TIMEOUT_S", 0.5)
    a, b = await servers.primary(), servers.empty("b")
    b.change(bin_names={"pg_basebackup": "/bin/false"})
    with a.connect() as session:
        session.execute("BEGIN; LOCK pg_tablespace")
        with pytest.raises(PostgresError, match="did not answer"):
            await clone(b.config, a.url)


async def test_what_a_failed_method_left_does_not_block_the_next_ones_wal_directory(
    servers, tmp_path
):
    a, b = await servers.primary(), servers.empty("b")
    wal = tmp_path / "wal"
    restore = f"mkdir -p {wal}/archive_status; ln -s {wal} {b.pg.data_dir}/pg_wal; exit 1"
    failing = Method("restore", (script(tmp_path / "restore", restore),))
    b.change(clone_methods=(failing, Method("basebackup", options=(f"--waldir={wal}",))))
    await clone(b.config, a.url)
    assert (b.pg.data_dir / "pg_wal").resolve() == wal


async def test_what_a_failed_restore_command_left_does_not_pass_for_wal(servers, tmp_path):
    a, b = await servers.pair()
    first = a.sql("SELECT pg_walfile_name(pg_current_wal_lsn())")
    await fork(a, b, FILL, mode="fast")
    (a.pg.data_dir / "pg_wal" / first).rename(tmp_path / "away")
    a.change(recovery_conf={"restore_command": f"cat {tmp_path}/%f >%p"})
    with pytest.raises(ArchiveNeeded):
        await rewind(a.pg, b.url)
    (tmp_path / "away").rename(tmp_path / first)
    await rewind(a.pg, b.url)
    await assert_follows(a, b)


async def test_the_nodes_own_files_outlive_an_agent_that_is_killed_in_a_rewind(servers, tmp_path):
    a, b = await servers.pair()
    own = {"server.key": 0o400, "server.crt": 0o600, "conf.d/node.conf": 0o600}
    for server in (a, b):
        (server.pg.data_dir / "conf.d").mkdir()
        for name, mode in own.items():
            (server.pg.data_dir / name).write_text(server.config.name)
            (server.pg.data_dir / name).chmod(mode)
    (a.pg.data_dir / "root.crt").symlink_to(tmp_path / "ca.crt")
    await fork(a, b, "INSERT INTO t VALUES (100)")
    real, ran = program(a.pg, "pg_rewind"), tmp_path / "ran"
    slow = script(tmp_path / "slow", f'{real} "$@" && touch {ran} && sleep 60')
    a.change(bin_names={"pg_rewind": slow})
    code = f"from ha.postgres.rewind import rewind; asyncio.run(rewind(config.postgres, {b.url!r}))"
    with agent(a.config, code) as process:
        await until(ran.exists)
        process.kill()

    await clone(a.config, b.url)
    [aside] = moved_aside(a.pg)
    for name, mode in own.items():
        path = aside / "data" / name
        assert (path.read_text(), path.stat().st_mode & 0o777) == ("a", mode)
    assert (aside / "data/root.crt").readlink() == tmp_path / "ca.crt"


async def test_a_key_that_the_agent_may_not_write_is_the_same_file_after_a_rewind(servers):
    # A copy of root's key would have another owner, and PostgreSQL would then refuse its mode.
    a, b = await servers.pair()
    key = a.pg.data_dir / "server.key"
    key.touch(0o440)
    await fork(a, b, "INSERT INTO t VALUES (100)")
    with key.open() as before:
        await rewind(a.pg, b.url)
        assert os.path.samestat(os.fstat(before.fileno()), key.stat())


async def test_a_voucher_that_a_slow_disk_is_still_writing_is_withdrawn_too(servers, monkeypatch):
    a = await servers.stopped()
    server, save = Server(a.config, lambda: None), memory.save
    monkeypatch.setattr(memory, "save", lambda *arguments: time.sleep(0.3) or save(*arguments))
    await asyncio.gather(server.remember(Memory(vouched=True)), server.withdraw_voucher())
    assert not memory.load(a.pg, "a").vouched
    assert not server.memory.vouched
