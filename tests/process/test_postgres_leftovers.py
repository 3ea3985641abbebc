"""What earlier restores, crashes and other tools leave in and around a data directory."""

import subprocess
from dataclasses import replace

import psycopg
import pytest

from ha.config.model import BootstrapConfig, Method, PermanentSlot
from ha.core.actions import KeepSlots
from ha.postgres.bootstrap import initialize
from ha.postgres.conf import BASE, Replication, write_configuration
from ha.postgres.datadir import inspect, move_aside
from ha.postgres.postmaster import Postmaster
from ha.postgres.processes import server_processes
from ha.postgres.programs import PostgresError
from ha.postgres.server import Server
from ha.postgres.session import Session
from ha.postgres.slots import keep_slots, logical_failover_parameters
from tests.support.postgres import INITDB, node_config, script, until


def append(path, text):
    with path.open("a") as file:
        file.write(f"{text}\n")


@pytest.mark.parametrize("left", ["target", "trigger"])
async def test_the_base_file_of_an_old_restore_promotes_no_standby(servers, tmp_path, left):
    a = await servers.primary()
    if left == "trigger" and inspect(a.pg).major > 15:
        pytest.skip("only PostgreSQL 15 has a trigger file")
    (tmp_path / "trigger").touch()
    lines = {
        "target": "recovery_target_time = '2020-01-01 00:00+00'\nrecovery_target_action = promote",
        "trigger": f"promote_trigger_file = '{tmp_path}/trigger'",
    }
    b = await servers.stopped("b")
    append(b.pg.data_dir / BASE, lines[left])
    await b.start(a)
    a.sql("CREATE TABLE t (id int)")
    await until(lambda: b.sql("SELECT to_regclass('t') IS NOT NULL OR NOT pg_is_in_recovery()"))
    assert b.sql("SELECT pg_is_in_recovery()")


async def test_the_base_file_of_another_node_cannot_name_the_data_directory(servers):
    a, other = await servers.stopped(), await servers.stopped("other")
    append(a.pg.data_dir / BASE, f"data_directory = '{other.pg.data_dir}'")
    await a.start(standby=True)
    assert a.sql("SHOW data_directory") == str(a.pg.data_dir)
    assert a.sql("SELECT pg_is_in_recovery()")


def test_a_base_file_that_cannot_be_read_is_overruled_and_stops_no_write(tmp_path):
    pg = node_config(tmp_path).postgres
    pg.data_dir.mkdir(parents=True)
    (pg.data_dir / "postgresql.conf").write_text("include '.'\n")
    write_configuration(pg, Replication())
    written = (pg.data_dir / "postgresql.conf").read_text()
    assert "recovery_target_time = ''" in written
    assert f"data_directory = '{pg.data_dir}'" in written


async def test_a_backup_of_a_patroni_standby_is_restored_to_a_point(servers, tmp_path):
    a = await servers.primary()
    a.sql("CREATE TABLE t AS SELECT 1 AS id", "SELECT pg_create_restore_point('good')")
    a.sql("DELETE FROM t")
    await a.stop()
    backup = (await servers.stopped("backup")).pg.data_dir
    for kind in ("", "_lsn", "_name", "_time", "_xid"):
        append(backup / "postgresql.conf", f"recovery_target{kind} = ''")
    append(backup / "postgresql.auto.conf", f"restore_command = 'cp {a.pg.data_dir}/pg_wal/%f %p'")
    append(backup / "postgresql.auto.conf", "recovery_target_name = 'good'")
    b = servers.empty("b")
    restore = ("cp", "-a", f"{backup}/.", str(b.pg.data_dir))
    method = Method("restore", restore, no_params=True, keep_existing_recovery_conf=True)
    await initialize(replace(b.config, bootstrap=BootstrapConfig(method=method)))
    await b.start()
    assert b.sql("SELECT count(*) FROM t") == 1


async def test_naming_the_usual_hba_file_does_not_keep_initdbs_trust(servers, tmp_path):
    a = servers.empty(parameters={"hba_file": str(tmp_path / "a/data/pg_hba.conf")})
    await initialize(replace(a.config, bootstrap=BootstrapConfig(method=INITDB)))
    await a.start()
    with pytest.raises(psycopg.OperationalError, match="password"):
        a.connect(password="a guess").close()


@pytest.mark.parametrize("content", ["", "\0" * 80], ids=["empty", "zeroed"])
@pytest.mark.parametrize("lock", ["postmaster", "socket"])
async def test_a_lock_file_that_was_never_written_stops_no_start(servers, lock, content):
    a = await servers.stopped(parameters={"unix_socket_directories": "."})
    name = "postmaster.pid" if lock == "postmaster" else f".s.PGSQL.{a.pg.port}.lock"
    (a.pg.data_dir / name).write_text(content)
    await a.start()


@pytest.mark.parametrize("reused", ["postmaster", "socket"])
async def test_the_locks_of_a_killed_single_user_server_stop_no_start(servers, reused):
    a = await servers.stopped(parameters={"unix_socket_directories": "."})
    with subprocess.Popen(["true"]) as ended:
        pass
    with subprocess.Popen(["sleep", "60"]) as stranger:
        try:
            single, crashed = (stranger, ended) if reused == "postmaster" else (ended, stranger)
            data_dir = a.pg.data_dir
            (data_dir / "postmaster.pid").write_text(f"-{single.pid}\n{data_dir}\n")
            (data_dir / f".s.PGSQL.{a.pg.port}.lock").write_text(f"{crashed.pid}\n{data_dir}\n")
            await a.start()
        finally:
            stranger.kill()


async def test_a_server_behind_a_wrapper_is_not_taken_for_stopped(servers, tmp_path):
    a = await servers.stopped()
    (tmp_path / ".postgres-wrapped").symlink_to(a.pg.bin_dir / "postgres")
    wrapper = script(tmp_path / "postgres", f'exec {tmp_path}/.postgres-wrapped "$@"')
    a.change(bin_names={"postgres": wrapper})
    await a.start()
    found = Postmaster.find(a.pg)
    assert found and found.pid == a.postmaster.pid
    with pytest.raises(PostgresError, match="still runs"):
        move_aside(a.pg, "a mistake")
    assert len(server_processes(a.pg)) > 1


async def test_a_logical_slot_with_a_members_name_is_never_advanced(servers):
    a = await servers.primary(parameters={"wal_level": "logical"})
    a.sql("SELECT pg_create_logical_replication_slot('reports', 'pgoutput')")
    confirmed = "SELECT confirmed_flush_lsn::text FROM pg_replication_slots"
    before = a.sql(confirmed)
    a.sql("CREATE TABLE t AS SELECT 1 AS id")
    action = KeepSlots({"reports": a.lsn("pg_current_wal_flush_lsn")}, True, False, frozenset())
    session = Session(lambda: a.pg)
    await keep_slots(session, a.config, action)
    await session.close()
    assert a.sql(confirmed) == before


async def test_rewriting_the_files_of_a_strict_patroni_keeps_commits_waiting(servers):
    a = await servers.stopped()
    write_configuration(a.pg, Replication(standby_names="*"))
    server = Server(a.config, lambda: None)
    await server.look()
    await server.write(server.wiring)
    a.postmaster = await Postmaster.launch(a.pg, standby=False)
    await until(a._answers)
    assert a.sql("SHOW synchronous_standby_names") == "*"


async def test_a_logical_slot_without_logical_wal_kills_no_standby(servers):
    a = await servers.primary()
    b = await servers.stopped("b")
    config = replace(b.config, slots=(PermanentSlot("feed", "postgres", "pgoutput"),))
    extra = logical_failover_parameters(config, inspect(b.pg).major, [])
    b.change(parameters={**b.pg.parameters, **extra})
    await b.start(a)
    a.sql("CREATE TABLE t (id int)")
    await b.catch_up(a)
    assert "sync_replication_slots" not in logical_failover_parameters(config, 17, [])
    b.change(parameters={"wal_level": "logical"})
    config = replace(config, postgres=b.pg)
    assert logical_failover_parameters(config, 17, [])["sync_replication_slots"] == "on"
