"""An agent acts only as the member that it is, and only on what it really knows."""

import asyncio
import os

import pytest

from ha.guard import process as guard
from ha.postgres import processes
from ha.postgres.postmaster import Postmaster
from ha.postgres.server import Server
from tests.support.agents import eventually


def test_an_agent_started_from_a_copy_of_the_leaders_file_touches_nothing(agents):
    cluster = agents({"synchronous_mode": False})
    (a,) = cluster.start("a")
    keys = cluster.etcdctl("get", "-wfields", "/service/demo/leader").splitlines()[4:]
    copy = cluster.add("a", restapi={"connect_address": f"127.0.0.1:{a.rest_port}"}).start()
    eventually(lambda: "is this a copy of its file?" in copy.log)
    assert cluster.etcdctl("get", "-wfields", "/service/demo/leader").splitlines()[4:] == keys
    a.stop()  # nor does it take the name while the member is away
    a.start()
    assert cluster.leader() is a
    assert copy.stop() == 0 and not copy.data.exists()


def test_a_stopped_primary_starts_with_what_changed_in_config_meanwhile(agents):
    cluster = agents()
    (a,) = cluster.start("a")
    a.stop()
    cluster.ha("config", "edit", "--yes", "--pg", "archive_mode=on", "--pg", "archive_command=true")
    a.start()
    assert cluster.leader().value("SHOW archive_mode") == "on"


def refuse(monkeypatch, function, error, part):
    """What /proc answers for a process of this user that runs under another group."""
    real = getattr(os, function)

    def refusing(path, *arguments, **options):
        if str(path).startswith("/proc/") and str(path).endswith(part):
            raise error
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, function, refusing)


async def test_a_server_whose_working_directory_cannot_be_read_counts_as_running(
    servers, monkeypatch
):
    a, other = await servers.primary("a"), await servers.primary("other")
    for function in ("stat", "readlink"):
        refuse(monkeypatch, function, PermissionError, "/cwd")
    assert Postmaster.find(a.pg).pid == a.postmaster.pid
    seen_by_guard = {pid for pid, _ in guard._find_family(set(), str(a.pg.data_dir))}
    for found in ({p.pid for p in processes.server_processes(a.pg)}, seen_by_guard):
        assert a.postmaster.pid in found and len(found) > 3 and other.postmaster.pid not in found


async def test_a_server_that_proc_hides_counts_as_running(servers, monkeypatch):
    a = await servers.primary()
    with monkeypatch.context() as patch:
        for part in ("stat", "status", "cmdline"):
            refuse(patch, "open", FileNotFoundError, f"/{a.postmaster.pid}/{part}")
        assert Postmaster.find(a.pg).pid == a.postmaster.pid


@pytest.mark.parametrize("damaged", ["global/pg_control", "postmaster.pid"])
async def test_a_server_in_a_directory_that_cannot_be_read_counts_as_running(servers, damaged):
    a = await servers.primary()
    path = a.pg.data_dir / damaged
    path.rename(path.with_name("saved"))
    path.mkdir()
    server = Server(a.config, lambda: None)
    assert (await server.look()).pid == a.postmaster.pid
    await a.stop("immediate")
    await asyncio.sleep(0)
    await server.session.close()
