"""The agent's own share in fencing, for when it runs before the guard and the postmaster do."""

import os
import subprocess
from contextlib import closing

from ha import clock
from ha.postgres.postmaster import Postmaster, server_command
from ha.postgres.processes import Process
from ha.runtime.fence import Fence
from tests.support.postgres import until


async def test_sessions_end_at_the_last_deadline_though_the_postmaster_cannot_act(
    servers, tmp_path
):
    a = await servers.stopped()
    os.mkfifo(log := tmp_path / "log")
    with os.fdopen(os.open(log, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as pipe:
        with log.open("wb") as stderr:
            process = subprocess.Popen(server_command(a.pg, {}), stderr=stderr)
        a.postmaster = await until(lambda: Postmaster.find(a.pg))
        await until(lambda: a.postmaster.status() == "ready")
        fence = Fence(a.config, lambda _: None)
        first = clock.now() + 600  # so that the guard itself never acts
        with closing(a.connect()) as session:
            backend = Process.read(session.info.backend_pid)
            await fence.arm(first, process.pid)
            await fence.disarm(server_runs=True)
            fence.enforce(first, a.postmaster)
            await fence.arm(first, process.pid)
            await fence.arm(first + 1, process.pid)
            fence.enforce(first, a.postmaster)
            session.execute("SET log_min_messages = fatal")

            while pipe.write(b"x"):  # the postmaster logs before it signals anybody
                pass
            fence.enforce(first + 1, a.postmaster)
            await until(lambda: not backend.alive, timeout_s=10)
            assert a.postmaster.alive
    process.wait(30)
    await fence.disarm(server_runs=False)
