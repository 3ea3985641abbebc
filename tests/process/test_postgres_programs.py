import asyncio

import pytest

from ha.postgres.processes import Process
from ha.postgres.programs import PostgresError, run
from tests.support.postgres import until


async def test_failures_quote_the_last_lines():
    with pytest.raises(PostgresError, match=r"sh failed with status 3: 996 \| .* \| boom$"):
        await run(["sh", "-c", "seq 1000; printf boom >&2; exit 3"], timeout_s=30)
    with pytest.raises(PostgresError, match=r"status 127.*not found"):
        await run(["/no/such/program"], timeout_s=30)
    with pytest.raises(PostgresError, match=r"sleep took over 0\.05 s"):
        await run(["sleep", "60"], timeout_s=0.05)


async def test_arguments_stay_text_and_the_agents_secrets_are_withheld(monkeypatch):
    monkeypatch.setenv("PATRONI_SUPERUSER_PASSWORD", "secret")
    assert await run(["printf", "%s", "$(true); 'a' *"], timeout_s=30) == "$(true); 'a' *"
    assert await run(["printenv", "PATRONI_SUPERUSER_PASSWORD"], timeout_s=30, check=False) == ""


async def test_a_cancel_returns_only_after_the_grandchildren_are_dead():
    pids = []
    command = ["sh", "-c", "trap '' TERM; sleep 60 & echo $!; echo $$; wait"]
    task = asyncio.create_task(run(command, timeout_s=30, on_line=pids.append))
    await until(lambda: len(pids) == 2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    # A process closes its files an instant before it counts as dead, and has no command by then.
    assert not any(process.title for pid in pids if (process := Process.read(int(pid))))
