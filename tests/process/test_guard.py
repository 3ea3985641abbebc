import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import pytest

import ha
from ha.clock import now
from ha.guard import Guard, GuardError, GuardState
from ha.guard.process import identify, send_signal
from tests.support.programs import free_port, postgres_bin_dir

PATIENCE_S = 10
PERMIT_S = 0.5
DISARMED = GuardState(None, False)

# Commits without ever waiting for its client, so it would not notice a dead postmaster.
BUSY_LOOP = "DO $$ BEGIN LOOP COMMIT; END LOOP; END $$"

AGENT = """
import asyncio, pathlib, sys
from ha.guard import Guard

async def main(data_dir, deadline, pid):
    guard = await Guard.attach(pathlib.Path(data_dir), lambda: None)
    await guard.arm(float(deadline), int(pid), 10)
    print(guard.pid, flush=True)
    sys.stdin.read()

asyncio.run(main(*sys.argv[1:]))
"""


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """A real PostgreSQL with a session that commits until it is cut off."""

    def __init__(self, data_dir, program):
        self.port = free_port()
        settings = ["--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--fsync=off"]
        command = [program, "-D", data_dir, f"--port={self.port}"]
        self.process = subprocess.Popen([*command, *settings], stderr=subprocess.DEVNULL)
        self.pid = self.process.pid
        self.family = []
        self.last_commit = 0.0
        self.writer = None

    async def connect(self):
        async with asyncio.timeout(PATIENCE_S):
            while True:
                with suppress(psycopg.OperationalError):
                    session = await psycopg.AsyncConnection.connect(
                        host="127.0.0.1", port=self.port, user="postgres", autocommit=True
                    )
                    self.family += psutil.Process(self.pid).children(recursive=True)
                    return session
                await asyncio.sleep(0.02)

    async def write(self):
        with suppress(psycopg.OperationalError):
            async with await self.connect() as session:
                while True:
                    await session.execute("SELECT pg_current_xact_id()")
                    self.last_commit = now()
                    await asyncio.sleep(0.002)

    async def commits_after(self, moment):
        await until(lambda: self.last_commit > moment)

    async def ends(self):
        """Returns the moment at which the session was cut off."""
        await asyncio.wait_for(self.writer, PATIENCE_S)
        cut_off = now()
        await until(lambda: is_gone(self.pid) and all(is_gone(p.pid) for p in self.family))
        return cut_off

    def stop(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.send_signal(signal.SIGCONT)
        for process in self.family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait(PATIENCE_S)


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "data"
    initdb = [postgres_bin_dir() / "initdb", "--no-sync", "--auth=trust", "-U", "postgres", path]
    subprocess.run(initdb, check=True, capture_output=True)
    return path


@pytest.fixture
async def server(data_dir, request, tmp_path):
    program = postgres_bin_dir() / "postgres"
    if name := getattr(request, "param", ""):
        (tmp_path / name).symlink_to(program)
        program = tmp_path / name
    server = Server(data_dir, program)
    try:
        server.writer = asyncio.create_task(server.write())
        await server.commits_after(0)
        yield server
    finally:
        server.stop()
        await server.writer


@pytest.fixture
def lost():
    return asyncio.Event()


@pytest.fixture
async def guard(data_dir, lost):
    guard = await Guard.attach(data_dir, lost.set)
    yield guard
    guard.abandon()


@pytest.fixture
def start():
    """Starts processes that end with the test."""
    started = []

    def start(*command, **options):
        started.append(subprocess.Popen(command, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def start_agent(start, data_dir):
    def start_agent(deadline, pid):
        command = [sys.executable, "-c", AGENT, data_dir, str(deadline), str(pid)]
        root = Path(ha.__file__).parents[1]
        agent = start(*command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return agent, int(agent.stdout.readline())

    return start_agent


async def arm(guard, pid, seconds=PERMIT_S):
    deadline = now() + seconds
    assert await guard.arm(deadline, pid, PATIENCE_S) == GuardState(deadline, False)
    return deadline


async def test_ends_postgres_at_the_deadline_and_never_extends_a_lapsed_permit(guard, server):
    await arm(guard, server.pid, 60)
    deadline = await arm(guard, server.pid)
    assert await server.ends() >= deadline

    assert await guard.arm(now() + 60, server.pid, PATIENCE_S) == GuardState(deadline, True)
    assert await guard.disarm(PATIENCE_S) == DISARMED
    await arm(guard, 0, 60)


async def test_a_renewed_or_disarmed_guard_leaves_postgres_alone(guard, server, lost):
    first = await arm(guard, server.pid)
    await arm(guard, server.pid, 60)
    await server.commits_after(first + 0.1)

    second = await arm(guard, server.pid)
    await guard.disarm(PATIENCE_S)
    await server.commits_after(second + 0.1)

    await arm(guard, server.pid, 60)
    await guard.close()
    await until(lambda: is_gone(guard.pid))
    await server.commits_after(now() + 0.1)
    assert not lost.is_set()


async def test_a_deadline_in_the_past_fires_at_once(guard, server):
    assert (await guard.arm(0, server.pid, PATIENCE_S)).fired
    await server.ends()


@pytest.mark.parametrize("stopped", ["guard", "postmaster", "guard and postmaster"])
async def test_stopped_processes_do_not_save_the_sessions(guard, server, lost, stopped):
    deadline = await arm(guard, server.pid)
    if "postmaster" in stopped:
        os.kill(server.pid, signal.SIGSTOP)
    if "guard" in stopped:
        os.kill(guard.pid, signal.SIGSTOP)
    assert await server.ends() >= deadline
    assert lost.is_set() == ("guard" in stopped)


async def test_the_death_of_the_guard_ends_postgres(guard, server, lost):
    await arm(guard, server.pid, 60)
    os.kill(guard.pid, signal.SIGKILL)
    await server.ends()
    assert lost.is_set()
    with pytest.raises(GuardError, match="gone"):
        await guard.disarm(PATIENCE_S)


async def test_a_stopped_guard_times_out_and_can_be_replaced(guard, server, data_dir, lost):
    await arm(guard, server.pid, 60)
    os.kill(guard.pid, signal.SIGSTOP)
    with pytest.raises(GuardError, match="did not answer"):
        await guard.arm(now() + 60, server.pid, 0.1)
    guard.abandon()
    successor = await Guard.attach(data_dir, lost.set)
    assert successor.state == DISARMED
    await successor.close()
    await server.ends()
    assert not lost.is_set()


@pytest.mark.parametrize("server", ["postgres", ".postgres-wrapped"], indirect=True)
async def test_finds_a_busy_backend_that_outlived_its_postmaster(guard, server, data_dir, start):
    shell = start("sleep", "60", cwd=data_dir)
    async with await server.connect() as session:
        backend = psutil.Process(session.info.backend_pid)
        busy = asyncio.create_task(session.execute(BUSY_LOOP))
        await until(lambda: "DO" in " ".join(backend.cmdline()).split())
        await arm(guard, server.pid, 60)
        server.process.kill()
        server.process.wait()
        await asyncio.sleep(0.1)
        assert not busy.done()

        await guard.arm(now(), server.pid, PATIENCE_S)
        with pytest.raises(psycopg.OperationalError):
            await asyncio.wait_for(busy, PATIENCE_S)
    await server.ends()
    assert shell.poll() is None


async def test_kills_descendants_that_ignore_sigquit(guard, start):
    script = "trap '' QUIT; setsid sleep 60 & echo $!; wait"
    parent = start("sh", "-c", script, stdout=subprocess.PIPE)
    child = int(parent.stdout.readline())
    await guard.arm(now(), parent.pid, PATIENCE_S)
    assert parent.wait(PATIENCE_S) == -signal.SIGKILL
    await until(lambda: is_gone(child))


async def test_leaves_the_server_of_another_data_directory_alone(server, tmp_path, lost):
    neighbour = await Guard.attach(tmp_path, lost.set)
    assert (await neighbour.arm(now(), 0, PATIENCE_S)).fired
    await neighbour.close()
    await server.commits_after(now() + 0.1)


def test_a_pid_that_has_passed_to_another_process_is_not_signalled(start):
    stranger = start("sleep", "60")
    pid, started = identify(stranger.pid)
    send_signal((pid, started - 1), signal.SIGKILL)
    send_signal((pid, started), signal.SIGTERM)
    assert stranger.wait(PATIENCE_S) == -signal.SIGTERM


async def test_a_restarted_agent_takes_over_the_guard(server, data_dir, start_agent, lost):
    deadline = now() + 60
    agent, guard_pid = start_agent(deadline, server.pid)
    with pytest.raises(GuardError, match=f"another agent .pid {agent.pid}."):
        await Guard.attach(data_dir, lost.set)

    agent.kill()
    agent.wait()
    guard = await Guard.attach(data_dir, lost.set)
    assert (guard.pid, guard.state) == (guard_pid, GuardState(deadline, False))
    await server.commits_after(now())
    await guard.close()


async def test_drops_what_an_earlier_connection_left_unread(guard, server, data_dir, lost):
    deadline = await arm(guard, server.pid, 60)
    os.kill(guard.pid, signal.SIGSTOP)
    with pytest.raises(GuardError):
        await guard.close()
    successor = await Guard.attach(data_dir, lost.set)
    assert (successor.pid, successor.state.deadline) == (guard.pid, deadline)
    await successor.close()


async def test_fires_without_an_agent_and_then_exits(server, start_agent):
    deadline = now() + 2
    agent, guard_pid = start_agent(deadline, server.pid)
    agent.kill()
    assert await server.ends() >= deadline
    await until(lambda: is_gone(guard_pid))


async def test_exits_when_agent_and_postmaster_are_gone(start, start_agent):
    postmaster = start("sleep", "60")
    agent, guard_pid = start_agent(now() + 60, postmaster.pid)
    agent.kill()
    postmaster.kill()
    await until(lambda: is_gone(guard_pid))


async def test_requests_keep_their_order(guard):
    base = now() + 60
    states = await asyncio.gather(*(guard.arm(base + n, 0, PATIENCE_S) for n in range(20)))
    assert states == [GuardState(base + n, False) for n in range(20)]
    assert guard.state == states[-1]


async def test_refuses_a_deadline_that_never_comes(guard):
    for deadline in (float("inf"), float("nan")):
        with pytest.raises(ValueError, match="not a deadline"):
            await guard.arm(deadline, 0, PATIENCE_S)
