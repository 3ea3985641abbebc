"""Attaches a running standby to a source, and finds out why one that is attached is stuck."""

import asyncio
from dataclasses import replace

from ha.core.actions import Follow
from ha.core.local import Local, Role
from ha.postgres.divergence import Diverged, Source, ask_source, compare_running, dead_ends
from ha.postgres.programs import PostgresError
from ha.postgres.server import Server, Wiring
from ha.postgres.sight import waits_out_delay
from ha.postgres.steering import POLL_S, SETTLE_TIMEOUT_S, detach, rewire, within
from ha.postgres.wal import LocalWal


async def follow(server: Server, action: Follow) -> int | None:
    if server.postmaster and server.postmaster.pinned():
        await server.postmaster.stop("fast", SETTLE_TIMEOUT_S)
        raise PostgresError("restarting PostgreSQL, which was started to follow no later timeline")
    attached = server.wiring.upstream == action.upstream
    if attached and not server.last_look.ready:
        await _check_closed_standby(server, action)
        return None
    position = None if action.proven else await _verify(server, action, attached)
    if not attached:
        gated = server.wiring.gated
        await rewire(server, Wiring(action.upstream, server.standby_names, gated, action.undelay))
    return position


async def _verify(server: Server, action: Follow, attached: bool) -> int:
    pg, url = server.pg, action.source.conn_url
    if server.wiring.upstream and not attached:
        await detach(server)
    async with within(SETTLE_TIMEOUT_S, "this node could not be compared with its source"):
        while True:
            local = await server.look()
            if local.role is not Role.STANDBY or local.position is None:
                raise PostgresError("PostgreSQL is not a running standby")
            source, diverged = await compare_running(pg, url, local.timeline, local.position)
            if not diverged:
                break
            # A standby may be about to be promoted, and unreplayed WAL may be half a record.
            if source.is_primary and (attached or _ends_in_a_record(server, local)):
                raise Diverged(f"this node holds WAL that {action.source.name} does not")
            await asyncio.sleep(5 * POLL_S)
    if attached and local.drained and not local.streaming:
        wal = await asyncio.to_thread(LocalWal, pg)
        dead = await asyncio.to_thread(dead_ends, wal, local.timeline, source.past)
        if dead and source.is_primary and server.postmaster:
            await server.postmaster.stop("fast", SETTLE_TIMEOUT_S)  # a rejoin drops the history
            raise PostgresError(f"restarting PostgreSQL, which aims at the lost timeline {dead[0]}")
        await _check_supply(server, wal, url, source, local.position)
    return source.past[-1].end


def _ends_in_a_record(server: Server, local: Local) -> bool:
    return local.drained or (local.answering and waits_out_delay(server.sight.facts))


async def _check_closed_standby(server: Server, action: Follow) -> None:
    """It takes no session before it is consistent, so its files must tell."""
    url, name = action.source.conn_url, action.source.name
    wal = await asyncio.to_thread(LocalWal, server.pg)
    source = await ask_source(wal, url)
    if source.is_primary and not wal.fits(source.past):
        raise Diverged(f"this node has pages from WAL that {name} does not hold")
    await _check_supply(
        server, wal, url, source, await wal.reach(source.past, wal.control.redo_lsn)
    )


async def _check_supply(
    server: Server, wal: LocalWal, url: str, source: Source, position: int
) -> None:
    postmaster = server.postmaster
    if postmaster is None:
        raise PostgresError("PostgreSQL has stopped")
    fetching = await asyncio.to_thread(postmaster.runs_command, "startup")
    replaying = await asyncio.to_thread(postmaster.replayed_segment)
    if (
        source.is_primary
        and replaying
        and server.supply.is_never_consistent(wal, source, replaying)
    ):
        raise Diverged("the source's WAL does not hold the end of this backup", beyond_repair=True)
    progress = wal.control.recovery_lsn, replaying
    wanted = await server.supply.archive_filter(wal, url, source, position, progress, fetching)
    if wanted != server.wiring.archive_filter:
        await server.write(replace(server.wiring, archive_filter=wanted))
        postmaster.reload()
