"""Filling a data directory: bootstrap and clone."""

import asyncio
import shlex
import shutil
import subprocess
from dataclasses import replace

import psutil
import psycopg
import pytest

from ha.config.model import BootstrapConfig, Login, Method
from ha.postgres.bootstrap import initialize
from ha.postgres.clone import clone
from ha.postgres.conninfo import program_login
from ha.postgres.datadir import Kind, inspect, move_aside, recall, remember
from ha.postgres.postmaster import Postmaster
from ha.postgres.processes import server_processes
from ha.postgres.programs import PostgresError, program
from tests.support.postgres import INITDB, agent, script, until


def with_bootstrap(server, **bootstrap):
    return replace(server.config, bootstrap=BootstrapConfig(**{"method": INITDB} | bootstrap))


def commands_naming(path):
    lines = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    return [line for line in lines if str(path) in line]


async def test_new_cluster_asks_for_passwords_and_has_its_roles(servers):
    a = await servers.stopped()
    contents = inspect(a.pg)
    assert (contents.kind, contents.state, contents.timeline) == (Kind.READY, "shut down", 1)
    assert contents.minimums["max_connections"] == 25
    with pytest.raises(PostgresError, match="not empty"):
        await initialize(a.config)
    await a.start()
    with pytest.raises(psycopg.OperationalError, match="password"):
        a.connect(password="wrong")
    assert a.sql(
        "SELECT array_agg(concat_ws(' ', rolname, rolsuper, rolreplication, left(rolpassword, 5))"
        " ORDER BY rolname) FROM pg_authid WHERE rolcanlogin"
    ) == ["admin t t SCRAM", "replicator f t SCRAM", "rewinder f f SCRAM"]


async def test_post_bootstrap_runs_on_a_private_server(servers, tmp_path):
    odd = Login('re"pl %s; x', "pass%word")
    a = servers.empty(config_dir=tmp_path / "etc", replication=odd)
    psql = program(a.pg, "psql")
    query = "CREATE TABLE seen AS SELECT current_setting('listen_addresses') AS listen"
    hook = script(tmp_path / "hook", f'{psql} "$1" -c "{query}"')
    rule = "host replication all 127.0.0.9/32 scram-sha-256"
    method = replace(INITDB, options=(*INITDB.options, "--auth=scram-sha-256"))
    await initialize(with_bootstrap(a, method=method, post_bootstrap=(hook,), pg_hba=(rule,)))
    await a.start()
    assert a.sql("SELECT listen FROM seen") == ""
    assert (tmp_path / "etc/pg_hba.conf").read_text().endswith(f"{rule}\n")
    # The copy lacks the files in config_dir, and takes them from their backups.
    b = await servers.standby(a, config_dir=tmp_path / "etc-b", replication=odd)
    assert rule in (b.pg.config_dir / "pg_hba.conf").read_text()


async def test_failed_and_killed_bootstraps(servers, tmp_path):
    template = await servers.stopped("source")
    copy = Method("copy", ("cp", "-a", f"{template.pg.data_dir}/.", f"{tmp_path}/a/data"))
    copy = replace(copy, no_params=True)
    a = servers.empty()
    failing = script(tmp_path / "failing", "echo no such schema; exit 3")
    with pytest.raises(PostgresError, match="status 3: no such schema"):
        await initialize(with_bootstrap(a, method=copy, post_bootstrap=(failing,)))
    assert inspect(a.pg).kind is Kind.EMPTY

    hanging = script(tmp_path / "hanging", f"touch {tmp_path}/reached; sleep 60")
    config = with_bootstrap(a, method=copy, post_bootstrap=(hanging,))
    code = "from ha.postgres.bootstrap import initialize; asyncio.run(initialize(config))"
    with agent(config, code) as process:
        await until((tmp_path / "reached").exists)
        assert server_processes(a.pg)
        assert Postmaster.find(a.pg) is None
        process.kill()
    await until(lambda: not server_processes(a.pg) and not commands_naming(hanging))
    assert inspect(a.pg).kind is Kind.INCOMPLETE


async def test_killed_agent_leaves_no_copy_running_and_the_next_one_succeeds(servers, tmp_path):
    a = await servers.primary()
    space = tmp_path / "space-a"
    space.mkdir()
    a.sql(
        f"CREATE TABLESPACE s LOCATION '{space}'", "CREATE TABLE t TABLESPACE s AS SELECT 7 AS id"
    )
    remember(a.pg, {"name": "a"})
    places = (f"--tablespace-mapping={space}={tmp_path}/space-b", f"--waldir={tmp_path}/wal-b")
    b = servers.empty("b", clone_methods=(Method("basebackup", options=(*places, "-r", "1M")),))
    code = f"from ha.postgres.clone import clone; asyncio.run(clone(config, '{a.url}'))"
    with agent(b.config, code) as process:
        await until((b.pg.data_dir / "backup_label").exists)
        running = commands_naming(b.pg.data_dir)
        assert len([line for line in running if not line.startswith("/bin/sh")]) == 2
        assert "secret" not in "".join(running)
        process.kill()
    await until(lambda: not commands_naming(b.pg.data_dir), timeout_s=5)
    assert inspect(b.pg).kind is Kind.INCOMPLETE

    b.change(clone_methods=(Method("basebackup", options=places),))
    await clone(b.config, a.url)
    assert inspect(b.pg).standby_signal
    assert recall(b.pg) == {}
    await b.start(a)
    assert b.sql("SELECT id FROM t") == 7

    await b.stop()
    moved = move_aside(b.pg, "for the test")
    assert inspect(b.pg).kind is Kind.EMPTY
    assert not [*(tmp_path / "space-b").iterdir(), *(tmp_path / "wal-b").iterdir()]
    old = await servers.empty("old", data_dir=moved).start(standby=True)
    assert old.sql("SELECT id FROM t") == 7


async def test_methods_are_tried_in_order_with_patronis_arguments(servers, tmp_path):
    a = await servers.primary()
    noted, data = tmp_path / "arguments", tmp_path / "b/data"
    broken = script(tmp_path / "broken", f'printf "%s\\n" "$@" >{noted}; touch {data}/x; exit 1')
    methods = (Method("broken", (broken, "first"), ("--level=2",)), Method("basebackup"))
    b = servers.empty("b", clone_methods=methods)
    with pytest.raises(PostgresError, match="no member to copy"):
        await clone(b.config, None)
    await clone(b.config, a.url)
    assert noted.read_text().splitlines() == [
        "first",
        "--level=2",
        "--scope=demo",
        "--role=replica",
        f"--datadir={data}",
        f"--connstring={program_login(b.pg, b.pg.replication, a.url)[0]}",
    ]
    assert inspect(b.pg).system_id == inspect(a.pg).system_id
    assert not (data / "x").exists()

    c = servers.empty("c", replication=Login("replicator", "wrong"))
    with pytest.raises(PostgresError, match="password authentication failed"):
        await clone(c.config, a.url)
    assert inspect(c.pg).kind is Kind.EMPTY
    (c.pg.data_dir / "thesis.txt").touch()
    with pytest.raises(PostgresError, match=r"thesis\.txt"):
        await clone(c.config, a.url)
    assert inspect(c.pg).kind is Kind.FOREIGN


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pgbackrest"), reason="pgBackRest is not installed")
async def test_pgbackrest_clones_and_bootstraps(servers, tmp_path):
    settings = tmp_path / "pgbackrest.conf"
    settings.write_text(
        f"[global]\nrepo1-path={tmp_path}/repo\nlock-path={tmp_path}/lock\nlog-level-file=off\n"
        f"spool-path={tmp_path}/spool\nstart-fast=y\ncompress-type=none\n"
    )

    def backrest(name, *arguments):
        common = (f"--config={settings}", "--stanza=demo", f"--pg1-path={tmp_path}/{name}/data")
        return ("pgbackrest", *common, *arguments)

    a = await servers.primary(
        parameters={
            "archive_mode": "on",
            "archive_command": shlex.join(backrest("a", "archive-push", "%p")),
            "unix_socket_directories": "/tmp",
        },
        pg_hba=("local all all trust", "host all,replication all samehost scram-sha-256"),
    )
    version = subprocess.check_output(["pgbackrest", "version"], text=True).split()[1]
    needed = {15: 0, 16: 47, 17: 54}.get(inspect(a.pg).major, 57)
    if int(version.split(".")[1]) < needed:
        pytest.skip(f"pgBackRest {version} is older than this PostgreSQL")
    login = (f"--pg1-port={a.pg.port}", "--pg1-user=admin", "--pg1-socket-path=/tmp")
    a.sql("CREATE TABLE t AS SELECT 1 AS id")
    for step in ("stanza-create", "backup"):
        await asyncio.to_thread(subprocess.run, backrest("a", *login, step), check=True)
    a.sql("INSERT INTO t VALUES (2)", "SELECT pg_create_restore_point('good')", "DELETE FROM t")
    subprocess.run(backrest("a", *login, "check"), check=True)

    restore = backrest("b", "--delta", "restore")
    b = servers.empty(
        "b",
        clone_methods=(
            Method("pgbackrest", restore, keep_data=True, no_params=True, no_leader=True),
        ),
        recovery_conf={"restore_command": shlex.join(backrest("b", "archive-get", "%f", "%p"))},
    )
    for _ in ("from nothing", "over the existing files"):
        await clone(b.config, None)
        await b.start(a)
        await b.catch_up(a)
        assert b.sql("SELECT count(*) FROM t") == 0
        await b.stop()
    assert not (tmp_path / "b/data.ha/aside").exists()

    c = servers.empty("c")
    restore = backrest("c", "--type=name", "--target=good", "restore")
    method = Method("pgbackrest", restore, no_params=True, keep_existing_recovery_conf=True)
    await initialize(with_bootstrap(c, method=method))
    assert (inspect(c.pg).state, inspect(c.pg).timeline) == ("shut down", 2)
    await c.start()
    assert c.sql("SELECT count(*) FROM t") == 2
    await a.stop()
