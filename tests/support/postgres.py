"""Real PostgreSQL servers on loopback, made and run by the agent's own adapter."""

import asyncio
import pickle
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psycopg
import pytest

from ha.config.model import (
    Address,
    BootstrapConfig,
    Config,
    EtcdConfig,
    Login,
    Method,
    PostgresConfig,
    RestConfig,
)
from ha.postgres.bootstrap import initialize
from ha.postgres.clone import clone
from ha.postgres.conf import Replication, write_configuration
from ha.postgres.conninfo import local_conninfo, primary_conninfo, write_pgpass
from ha.postgres.datadir import set_signal
from ha.postgres.lsn import parse_lsn
from ha.postgres.postmaster import Postmaster, kill_leftovers
from tests.support.programs import free_port, postgres_bin_dir

# Small segments keep the copies, and so the tests, short.
INITDB = Method("initdb", options=("--encoding=UTF8", "--locale=C", "--wal-segsize=1"))


def node_config(directory, name="a", parameters=None, **postgres):
    port = free_port()
    address = Address("127.0.0.1", port)
    data_dir = postgres.pop("data_dir", directory / name / "data")
    settings = {
        "listen_hosts": ("127.0.0.1",),
        "port": port,
        "connect_address": address,
        "data_dir": data_dir,
        "config_dir": data_dir,
        "pgpass": directory / name / "pgpass",
        "superuser": Login("admin", "su 'secret\\"),
        "replication": Login("replicator", "re:pl\\ secret"),
        "rewind": Login("rewinder", "rewind-sécret"),
        "bin_dir": postgres_bin_dir(),
        "parameters": {
            "listen_addresses": "127.0.0.1",
            "port": str(port),
            "cluster_name": "demo",
            "unix_socket_directories": "",
            "max_connections": "25",
            "shared_buffers": "8MB",
            "wal_log_hints": "on",
            "wal_keep_size": "32MB",
            **(parameters or {}),
        },
    }
    return Config(
        scope="demo",
        name=name,
        prefix="/service/demo/",
        etcd=EtcdConfig(("http://127.0.0.1:1",)),
        rest=RestConfig(address, address),
        postgres=PostgresConfig(**settings | postgres),
        bootstrap=BootstrapConfig(method=INITDB),
    )


async def until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
    return value


class Server:
    def __init__(self, config):
        self.config = config
        self.postmaster = None

    @property
    def pg(self):
        return self.config.postgres

    @property
    def url(self):
        return f"postgres://{self.pg.connect_address}/postgres"

    def change(self, **postgres):
        self.config = replace(self.config, postgres=replace(self.pg, **postgres))

    def connect(self, **parameters):
        return psycopg.connect(local_conninfo(self.pg), autocommit=True, **parameters)

    def sql(self, *statements):
        """The first value of the last statement, if it has one."""
        with self.connect() as connection:
            connection.execute("SET search_path = public")
            for statement in statements:
                cursor = connection.execute(statement)
            row = cursor.fetchone() if cursor.description else None
        return row[0] if row else None

    def lsn(self, function):
        return parse_lsn(self.sql(f"SELECT {function}()::text"))

    def follow(self, primary):
        conninfo = primary_conninfo(self.pg, self.config.name, primary.url) if primary else ""
        write_pgpass(self.pg)
        write_configuration(self.pg, Replication(conninfo))
        if self.postmaster:
            self.postmaster.reload()

    async def start(self, primary=None, standby=False):
        self.follow(primary)
        self.postmaster = await Postmaster.launch(self.pg, standby=standby or bool(primary))
        await until(self._answers)
        return self

    def _answers(self):
        assert self.postmaster.alive, "PostgreSQL exited"
        try:
            return self.sql("SELECT true")
        except psycopg.OperationalError:
            return False

    async def stop(self, mode="fast"):
        await self.postmaster.stop(mode, 30)

    async def catch_up(self, primary):
        goal = primary.lsn("pg_current_wal_flush_lsn")
        await until(lambda: self.sql("SELECT status = 'streaming' FROM pg_stat_wal_receiver"))
        await until(lambda: self.lsn("pg_last_wal_replay_lsn") >= goal)

    async def detach(self):
        self.follow(None)
        await until(lambda: not self.postmaster._titled("walreceiver"))

    async def promote(self):
        self.sql("SELECT pg_promote(false)")
        await until(lambda: self.sql("SELECT NOT pg_is_in_recovery()"))


class Servers:
    """Makes servers for one test. All descend from one initdb, which is run once."""

    template = None

    def __init__(self, directory, template_directory):
        self.directory = directory
        self._template_directory = template_directory
        self._made = []

    def empty(self, name="a", **settings):
        self._made.append(Server(node_config(self.directory, name, **settings)))
        return self._made[-1]

    async def stopped(self, name="a", **settings):
        if not Servers.template:
            config = node_config(self._template_directory, "template")
            await initialize(config)
            Servers.template = config.postgres.data_dir
        server = self.empty(name, **settings)
        shutil.copytree(Servers.template, server.pg.data_dir, dirs_exist_ok=True)
        return server

    async def primary(self, name="a", **settings):
        return await (await self.stopped(name, **settings)).start()

    async def standby(self, primary, name="b", **settings):
        server = self.empty(name, **settings)
        await clone(server.config, primary.url)
        await server.start(primary)
        await server.catch_up(primary)
        return server

    async def pair(self, **settings):
        """A primary with a table `t`, and its standby: quicker than a real clone."""
        a, b = await self.primary("a", **settings), await self.stopped("b", **settings)
        set_signal(b.pg, "standby.signal")
        await b.start(a)
        a.sql("CREATE TABLE t (id int)")
        await b.catch_up(a)
        return a, b

    async def close(self):
        for server in self._made:
            if postmaster := server.postmaster or Postmaster.find(server.pg):
                await postmaster.stop("immediate", 5)
            await kill_leftovers(server.pg)


@pytest.fixture
async def servers(tmp_path, tmp_path_factory):
    made = Servers(tmp_path, tmp_path_factory.getbasetemp())
    yield made
    await made.close()
    shutil.rmtree(tmp_path)


def agent(config, code):
    """Another process that runs `code` with `config`, for a test to kill."""
    prelude = "import asyncio, pickle, sys; config = pickle.load(sys.stdin.buffer)\n"
    process = subprocess.Popen(
        [sys.executable, "-c", prelude + code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
    )
    with process.stdin:
        pickle.dump(config, process.stdin)
    return process


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)
