import asyncio
import os
import signal
import subprocess

import psutil
import pytest

from ha.postgres.conf import Replication, write_configuration
from ha.postgres.conninfo import local_conninfo
from ha.postgres.datadir import inspect, move_aside
from ha.postgres.postmaster import Postmaster, kill_leftovers
from ha.postgres.processes import Process, server_processes
from ha.postgres.programs import PostgresError
from tests.support.postgres import agent, until

LAUNCH = """
from ha.postgres.postmaster import Postmaster
async def arm(pid):
    print(pid, flush=True)
    await asyncio.sleep({hold_s})
asyncio.run(Postmaster.launch(config.postgres, standby=False, before_exec=arm))
"""


async def test_postgres_never_runs_unless_before_exec_returns(servers):
    a = await servers.stopped()
    (a.pg.data_dir / "standby.signal").touch()
    held = []

    async def refuse(pid):
        held.append(pid)
        raise RuntimeError("no guard")

    with pytest.raises(RuntimeError, match="no guard"):
        await Postmaster.launch(a.pg, standby=False, before_exec=refuse)
    with agent(a.config, LAUNCH.format(hold_s=60)) as process:
        held.append(int(process.stdout.readline()))
        assert Process.read(held[1]).command == "sh"
        process.kill()
    await until(lambda: not any(map(Process.read, held)))
    contents = inspect(a.pg)
    assert (contents.state, contents.standby_signal) == ("shut down", True)
    assert not (a.pg.data_dir / "postmaster.pid").exists()


async def test_server_outlives_its_agent_and_is_adopted(servers, monkeypatch):
    monkeypatch.setenv("PATRONI_SUPERUSER_PASSWORD", "secret")
    a = await servers.stopped()
    write_configuration(a.pg, Replication())
    with agent(a.config, LAUNCH.format(hold_s=0)) as process:
        pid = int(process.stdout.readline())
        process.wait()
        a.postmaster = await until(lambda: Postmaster.find(a.pg))
        assert a.postmaster.pid == pid == os.getsid(pid)
        assert "PATRONI_SUPERUSER_PASSWORD" not in psutil.Process(pid).environ()
        await kill_leftovers(a.pg)
        assert a.postmaster.alive
        with pytest.raises(PostgresError, match="already runs"):
            await Postmaster.launch(a.pg, standby=True)
        with pytest.raises(PostgresError, match="still runs"):
            move_aside(a.pg, "a mistake")
        waiters = [asyncio.create_task(a.postmaster.exited()) for _ in range(2)]
        await a.stop()
        await asyncio.gather(*waiters)
    assert Postmaster.find(a.pg) is None


async def test_reload_just_after_launch_does_not_kill_the_server(servers):
    a = await servers.stopped()
    write_configuration(a.pg, Replication())
    a.postmaster = await Postmaster.launch(a.pg, standby=False)
    while not Postmaster.find(a.pg):
        assert a.postmaster.alive
        a.postmaster.reload()
        await asyncio.sleep(0.0005)


async def test_backends_of_a_killed_postmaster_and_its_reused_pid(servers):
    a = await servers.primary()
    with a.connect() as session, subprocess.Popen(["sleep", "60"], cwd=a.pg.data_dir) as shell:
        backend = session.info.backend_pid
        os.kill(backend, signal.SIGSTOP)
        os.kill(a.postmaster.pid, signal.SIGKILL)
        await a.postmaster.exited()
        assert Process.read(backend)
        await kill_leftovers(a.pg)
        assert not Process.read(backend)
        assert shell.poll() is None

        lock = a.pg.data_dir / "postmaster.pid"
        lock.write_text(f"{shell.pid}\n" + lock.read_text().partition("\n")[2])
        assert Postmaster.find(a.pg) is None
        await a.start()
        shell.kill()


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_stop_wakes_a_frozen_server(servers, mode):
    a = await servers.primary(parameters={"logging_collector": "on"})
    with a.connect():
        family = server_processes(a.pg)
        for process in family:
            process.send(signal.SIGSTOP)
        await a.stop(mode)
    assert not any(process.alive for process in family)
    assert inspect(a.pg).state == ("shut down" if mode == "fast" else "in production")


async def test_stop_escalates_past_a_command_that_ignores_signals(servers):
    hang = "trap '' INT TERM QUIT; sleep 600"
    a = await servers.primary(parameters={"archive_mode": "on", "archive_command": hang})
    a.sql("CREATE TABLE t ()", "SELECT pg_switch_wal()")
    await until(lambda: "sleep" in {process.command for process in server_processes(a.pg)})
    family = server_processes(a.pg)
    await a.postmaster.stop("fast", 0.1)
    assert not any(process.alive for process in family)


async def test_process_titles_and_a_standby_with_lower_limits(servers):
    a, b = await servers.pair(parameters={"max_connections": "40"})
    await until(lambda: a.postmaster.status() == "ready" and a.postmaster.sends_wal())
    assert not b.postmaster.sends_wal() and not b.postmaster.replay_sleeps()
    await b.stop()
    b.change(parameters={**b.pg.parameters, "max_connections": "30"})
    await b.start(a)
    assert b.sql("SHOW max_connections") == "40"


async def test_any_text_reaches_the_server_and_our_sessions_are_shielded(servers):
    text = "it's \\n # é\"\nfsync = off\r\\"
    a = await servers.primary(parameters={"my.text": text, "unix_socket_directories": "/tmp"})
    assert a.sql("SHOW my.text") == text
    hostile = {
        "role": "replicator",
        "statement_timeout": "1",
        "default_transaction_read_only": "on",
        "default_transaction_isolation": "serializable",
        "synchronous_commit": "remote_apply",
    }
    if inspect(a.pg).major >= 17:
        hostile["transaction_timeout"] = "1"
    a.sql(*(f"ALTER ROLE admin SET {name} = '{value}'" for name, value in hostile.items()))
    a.change(use_unix_socket=True)
    assert "host=/tmp" in local_conninfo(a.pg)
    for name, value in hostile.items():
        assert a.sql("SELECT pg_sleep(0.005)", f"SHOW {name}") not in (value, f"{value}ms")
    await a.stop()


async def test_a_socket_lock_left_by_a_crash_does_not_stop_the_next_start(servers):
    a = await servers.primary(parameters={"unix_socket_directories": "."})
    await a.stop()
    with subprocess.Popen(["sleep", "60"]) as stranger:  # it has the old postmaster's pid
        lock = a.pg.data_dir / f".s.PGSQL.{a.pg.port}.lock"
        lock.write_text(f"{stranger.pid}\n{a.pg.data_dir}\n")
        try:
            await a.start()
        finally:
            stranger.kill()
    assert a.sql("SELECT 1") == 1
