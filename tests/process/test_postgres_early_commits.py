"""In older minor releases, commits wait for a standby only once the checkpointer is at work."""

import asyncio
import signal

import psycopg
import pytest

from ha.core.local import StandbyNames
from ha.postgres import steering
from ha.postgres.processes import Process
from ha.postgres.server import Server, Wiring
from tests.support.postgres import until

NAMES = StandbyNames(frozenset({"b"}), 1, any_of=True)
CHECKPOINTER = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'"
ASKED = "SELECT count(*) FROM pg_stat_activity WHERE query = 'CHECKPOINT' AND state = 'active'"


def admits_clients(a):
    try:
        a.connect(options="").close()
    except psycopg.OperationalError:
        return False
    return True


@pytest.mark.parametrize("step", ["admit", "prove"])
@pytest.mark.parametrize(
    ("version", "waits"),
    [
        (150012, True),
        (150013, False),
        (160008, True),
        (160009, False),
        (170004, True),
        (170005, False),
        (180000, False),
    ],
)
async def test_the_gate_and_the_first_proof_wait_for_the_checkpointer(
    servers, step, version, waits
):
    a = await servers.stopped()
    server = Server(a.config, lambda: None)
    await server.write(Wiring(None, NAMES, gated=True))
    await server.launch(standby=False)
    a.postmaster = server.postmaster
    await until(a._answers)
    await server.look()
    server.sight.settings["server_version"] = version
    checkpointer = Process.read(await until(lambda: a.sql(CHECKPOINTER)))
    checkpointer.send(signal.SIGSTOP)

    work = steering.admit(server) if step == "admit" else steering.prove(server, NAMES)
    task = asyncio.create_task(work)
    await until(lambda: task.done() or a.sql(ASKED))
    assert task.done() != waits
    if waits:
        assert not admits_clients(a)
        checkpointer.send(signal.SIGCONT)
    await task
    if step == "admit":
        await until(lambda: admits_clients(a))
    await server.session.close()
