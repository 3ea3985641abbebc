"""Slow changes to the server: starting, stopping and rejoining."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from ha import clock
from ha.config.model import PostgresConfig
from ha.core.actions import Rejoin, StartPrimary, StartStandby, Stop
from ha.core.local import Upstream
from ha.postgres import archive_commands, memory, serverlogs
from ha.postgres.archiver import ready_files
from ha.postgres.backlog import spool_ready_segments
from ha.postgres.conf import restore_command
from ha.postgres.conninfo import write_pgpass
from ha.postgres.control import read_control
from ha.postgres.divergence import Diverged, ask_source, diverged
from ha.postgres.lsn import format_lsn
from ha.postgres.postmaster import Postmaster
from ha.postgres.programs import PostgresError, finish, run
from ha.postgres.rewind import ArchiveNeeded, RewindImpossible, rewind
from ha.postgres.seams import mend_seams
from ha.postgres.server import Server, Wiring
from ha.postgres.slots import free_own_slot
from ha.postgres.statedir import note_clone, unproven_clone
from ha.postgres.steering import checkpoint
from ha.postgres.supply import Supply
from ha.postgres.timelines import complete_histories, drop_unused_placeholders
from ha.postgres.twophase import drop_future_state_files
from ha.postgres.wal import LocalWal

log = logging.getLogger(__name__)

_LINGER_S = 0.25  # after the shutdown checkpoint, for the standbys to receive it
_SESSIONS_END_S = 3.0
_ARCHIVE_COMMAND_ENDS_S = 2.0
_POLL_S = 0.02
_STARTS_OF_A_CLONE = 5


async def start_standby(server: Server, wiring: Wiring, source: str | None = None) -> None:
    pg = server.pg
    await finish(write_pgpass, pg)
    await finish(server.retention.keep_all, pg)
    await server.write(wiring)
    await finish(drop_unused_placeholders, pg)
    await finish(complete_histories, pg)
    await finish(mend_seams, pg)
    await finish(serverlogs.put_back, pg)
    await finish(archive_commands.sweep, pg)
    await drop_future_state_files(pg, source)
    await server.launch(standby=True)


async def start_without_leader(server: Server, action: StartStandby) -> None:
    upstream = None if action.detached else server.wiring.upstream
    clone = await asyncio.to_thread(unproven_clone, server.pg)
    if clone and restore_command(server.pg):
        upstream = Upstream("")  # a restored backup has its WAL in the archive
    await start_standby(
        server, Wiring(upstream, server.standby_names, action.gated, action.undelay)
    )


async def start_primary(
    server: Server, action: StartPrimary, arm: Callable[[int], Awaitable[None]]
) -> None:
    await finish(write_pgpass, server.pg)
    server.retention.kept_bytes = 0
    await server.write(Wiring(None, action.names, action.gated))
    await server.launch(standby=False, before_exec=arm)


async def rejoin(server: Server, action: Rejoin) -> None:
    pg, url = server.pg, action.leader.conn_url
    await server.write(server.wiring)  # crash recovery reads these files
    await finish(drop_unused_placeholders, pg)
    await finish(mend_seams, pg)
    try:
        await _undo_fork(server, action)
    except Diverged as error:
        if error.beyond_repair or not pg.use_pg_rewind:
            await _save_unarchived(pg, url)
        raise
    server.memory = await asyncio.to_thread(memory.load, pg, server.config.name)
    wiring = Wiring(action.upstream, server.standby_names)
    wal = await asyncio.to_thread(LocalWal, pg)
    if wal.control.inconsistent and action.upstream.address:
        source = await ask_source(wal, url)
        needed = await wal.reach(source.past, wal.control.redo_lsn)
        wiring = replace(
            wiring, archive_filter=await Supply().archive_filter(wal, url, source, needed)
        )
        await finish(_count_start, pg)
    if action.upstream.use_slot:
        await free_own_slot(server.config, action.upstream.address)
    await start_standby(server, wiring, url)


async def _undo_fork(server: Server, action: Rejoin) -> None:
    pg, leader = server.pg, action.leader
    if not action.may_rewind:
        if await diverged(pg, leader.conn_url):
            raise Diverged(f"this node holds WAL that {leader.name} does not")
        return
    await server.withdraw_voucher()
    try:
        fork = await rewind(pg, leader.conn_url)
    except ArchiveNeeded as error:
        if server.supply.has_waited_for_rewind():
            raise RewindImpossible(str(error)) from None
        raise
    if fork:
        where = format_lsn(fork.fork_lsn)
        log.info("rewound to %s; `ha salvage` lists the %d bytes given up", where, fork.bytes)


async def _save_unarchived(pg: PostgresConfig, conn_url: str) -> None:
    try:
        if await asyncio.to_thread(ready_files, pg):
            source = await ask_source(await asyncio.to_thread(LocalWal, pg), conn_url)
            await finish(spool_ready_segments, pg, source.past)
    except (PostgresError, OSError) as error:
        log.warning("its unarchived WAL stays in the data directory: %s", error)


def _count_start(pg: PostgresConfig) -> None:
    """A new clone that dies at every start counts as failed, if another method is left."""
    clone = unproven_clone(pg)
    if clone is None or clone.method == pg.clone_methods[-1].name:
        return
    if clone.starts >= _STARTS_OF_A_CLONE:
        raise Diverged(f"the copy by {clone.method} does not start", beyond_repair=True)
    note_clone(pg, replace(clone, starts=clone.starts + 1))


async def stop(server: Server, action: Stop) -> None:
    postmaster = server.postmaster
    if postmaster is None:
        return
    if action.planned:
        await _prepare_to_stop(server, action.grace)
    try:
        if action.planned and not action.last and server.last_look.archiver:
            await _rest_archiver(server, postmaster)
        await _shut_down(server, postmaster, action)
    finally:
        if not server.wiring.archiving:  # whoever starts it from these files must archive
            await server.write(replace(server.wiring, archiving=True))


async def _rest_archiver(server: Server, postmaster: Postmaster) -> None:
    """While clients still work. The shutdown then neither waits for a command nor cuts one short.

    The next primary archives what is left.
    """
    await server.write(replace(server.wiring, archiving=False))
    postmaster.reload()
    deadline = clock.now() + _ARCHIVE_COMMAND_ENDS_S
    while clock.now() < deadline and await asyncio.to_thread(postmaster.runs_command, "archiver"):
        await asyncio.sleep(_POLL_S)


async def _shut_down(server: Server, postmaster: Postmaster, action: Stop) -> None:
    if action.grace:
        fast = asyncio.create_task(postmaster.stop("fast", action.grace))
        try:
            await _until_stopped_or_stuck(server, postmaster, fast, action.last)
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
    server: Server, postmaster: Postmaster, fast: asyncio.Task[None], last: bool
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
        if stuck and last and state.startswith("shut down"):
            stuck = not await asyncio.to_thread(postmaster.archiver_runs)
        if stuck:
            log.warning("the fast shutdown is held up; making it immediate")
            return
        with suppress(PostgresError):
            state = (await asyncio.to_thread(read_control, server.pg)).state
