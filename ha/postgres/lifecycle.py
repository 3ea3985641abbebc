"""Slow changes to the server: starting, stopping and rejoining."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ha import clock
from ha.core.actions import Rejoin, Stop
from ha.core.local import StandbyNames
from ha.postgres import memory
from ha.postgres.conninfo import write_pgpass
from ha.postgres.control import read_control
from ha.postgres.divergence import Diverged, diverged
from ha.postgres.lsn import format_lsn
from ha.postgres.postmaster import Postmaster
from ha.postgres.programs import PostgresError, finish, run
from ha.postgres.rewind import rewind
from ha.postgres.seams import mend_seams
from ha.postgres.server import Server, Wiring
from ha.postgres.steering import checkpoint

log = logging.getLogger(__name__)

_LINGER_S = 0.25  # after the shutdown checkpoint, for the standbys to receive it
_SESSIONS_END_S = 3.0


async def start_standby(server: Server, wiring: Wiring) -> None:
    await finish(write_pgpass, server.pg)
    await server.write(wiring)
    await finish(mend_seams, server.pg)
    await server.launch(standby=True)


async def start_primary(
    server: Server, names: StandbyNames | None, arm: Callable[[int], Awaitable[None]]
) -> None:
    await finish(write_pgpass, server.pg)
    await server.write(Wiring(None, names))
    await server.launch(standby=False, before_exec=arm)


async def rejoin(server: Server, action: Rejoin) -> None:
    pg, leader = server.pg, action.leader
    await server.write(server.wiring)  # crash recovery reads these files
    await finish(mend_seams, pg)
    if action.may_rewind:
        await finish(memory.withdraw_voucher, pg)
        fork = await rewind(pg, leader.conn_url)
        if fork:
            where = format_lsn(fork.fork_lsn)
            log.info("rewound to %s; `ha salvage` lists the %d bytes given up", where, fork.bytes)
    elif await diverged(pg, leader.conn_url):
        raise Diverged(f"this node holds WAL that {leader.name} does not")
    server.memory = await asyncio.to_thread(memory.load, pg, server.config.name)
    await start_standby(server, Wiring(action.upstream, server.standby_names))


async def stop(server: Server, action: Stop) -> None:
    postmaster = server.postmaster
    if postmaster is None:
        return
    if action.planned:
        await _prepare_to_stop(server, action.grace)
    if action.grace:
        fast = asyncio.create_task(postmaster.stop("fast", action.grace))
        try:
            await _until_stopped_or_stuck(server, postmaster, fast)
        finally:
            fast.cancel()
            await asyncio.gather(fast, return_exceptions=True)
    if postmaster.alive:
        await postmaster.stop("immediate", _LINGER_S)


async def _prepare_to_stop(server: Server, timeout: float) -> None:
    """Clients still work during this checkpoint, and the one in the shutdown becomes short."""
    try:
        if server.pg.before_stop:
            await run(server.pg.before_stop, timeout_s=timeout)
    except PostgresError as error:
        log.warning("before_stop: %s", error)
    if server.sight.facts.get("recovery") is False:
        with suppress(PostgresError):
            await checkpoint(server, timeout)


async def _until_stopped_or_stuck(
    server: Server, postmaster: Postmaster, fast: asyncio.Task[None]
) -> None:
    """A silent standby, a logical consumer or the archiver can hold up a shutdown for ever."""
    began, state = clock.now(), ""
    # Where commits waited for nobody, the last of them may still be on their way.
    unsent = not (server.wiring.names and server.wiring.names.count)
    while not (await asyncio.wait([fast], timeout=_LINGER_S))[0]:
        waited = clock.now() - began
        stuck = state.startswith("shut down") or (
            state == "in production" and waited > _SESSIONS_END_S
        )
        if stuck and unsent and waited < server.config.settings.retry_timeout:
            stuck = not await asyncio.to_thread(postmaster.sends_wal)
        if stuck:
            log.warning("the fast shutdown is held up; making it immediate")
            return
        with suppress(PostgresError):
            state = (await asyncio.to_thread(read_control, server.pg)).state
