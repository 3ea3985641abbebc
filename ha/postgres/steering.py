"""Quick changes to a running server. These lie on the failover path."""

import asyncio
import os
import re
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from ha import clock
from ha.config.model import PostgresConfig
from ha.core.actions import Follow
from ha.core.local import Local, Role, StandbyNames
from ha.postgres import standby_names
from ha.postgres.conf import restore_command
from ha.postgres.divergence import Diverged, compare_running, lacks_wal
from ha.postgres.lsn import history_name
from ha.postgres.postmaster import Postmaster
from ha.postgres.programs import BULK_TIMEOUT_S, PostgresError, finish, run
from ha.postgres.seams import history_is_ahead, mend_seams
from ha.postgres.server import SQL_TIMEOUT_S, Server, Wiring
from ha.postgres.session import Session
from ha.postgres.sight import Facts, blocked_by_query, receiver_gone, restores

_POLL_S = 0.005
_SETTLE_TIMEOUT_S = 5.0
_RESTORE_TIMEOUT_S = 1.0
_ARCHIVE_PATIENCE_S = 300.0
_MOST_HISTORIES = 16
_IS_PRIMARY = "SELECT NOT pg_is_in_recovery()"
_END_QUERIES = """
SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE backend_type = 'client backend' AND state <> 'idle' AND pid <> pg_backend_pid()
"""


@asynccontextmanager
async def _within(seconds: float, what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise PostgresError(f"{what} within {seconds:g} s") from None


async def rewire(server: Server, wiring: Wiring) -> Facts:
    """Writes the files, reloads, and returns once a session sees the new values."""
    await server.write(wiring)
    if server.postmaster is None:
        raise PostgresError("PostgreSQL has stopped")
    server.postmaster.reload()
    wanted = server.replication(wiring)
    async with _within(_SETTLE_TIMEOUT_S, "PostgreSQL did not take up its new configuration"):
        while True:
            facts = await server.sight.ask(SQL_TIMEOUT_S)
            named = wanted.standby_names in (None, facts["names"])
            if named and facts["conninfo"] == wanted.primary_conninfo:
                return facts
            await asyncio.sleep(_POLL_S)


async def detach(server: Server) -> None:
    """A reload alone leaves the WAL receiver running for as long as replay waits on a query."""
    facts = await rewire(server, Wiring(None, server.standby_names))
    restore_deadline = clock.now() + _RESTORE_TIMEOUT_S
    async with _within(_SETTLE_TIMEOUT_S, "the WAL receiver did not stop"):
        while True:
            if facts["receiver"]:
                with suppress(ProcessLookupError):
                    os.kill(facts["receiver"], signal.SIGTERM)
            if facts["paused"]:
                await server.session.query("SELECT pg_wal_replay_resume()", timeout=SQL_TIMEOUT_S)
            if blocked_by_query(facts):
                await server.session.query(_END_QUERIES, timeout=SQL_TIMEOUT_S)
            if restores(facts):
                if server.postmaster and clock.now() > restore_deadline:
                    await asyncio.to_thread(server.postmaster.kill_restore_command)
                    raise PostgresError("restore_command hangs; PostgreSQL will start without it")
            elif receiver_gone(facts):
                return
            await asyncio.sleep(_POLL_S)
            facts = await server.sight.ask(SQL_TIMEOUT_S)


async def follow(server: Server, action: Follow) -> int | None:
    if server.postmaster and server.postmaster.pinned():
        await server.postmaster.stop("fast", _SETTLE_TIMEOUT_S)
        raise PostgresError("restarting PostgreSQL, which was started to follow no later timeline")
    attached = server.wiring.upstream == action.upstream
    position = None if action.proven else await _verify(server, action, attached)
    if not attached:
        await rewire(server, Wiring(action.upstream, server.standby_names))
    return position


async def _verify(server: Server, action: Follow, attached: bool) -> int:
    pg, url = server.pg, action.source.conn_url
    if server.wiring.upstream and not attached:
        await detach(server)
    async with _within(_SETTLE_TIMEOUT_S, "this node could not be compared with its source"):
        while True:
            local = await server.look()
            if local.role is not Role.STANDBY or local.position is None:
                raise PostgresError("PostgreSQL is not a running standby")
            source, diverged = await compare_running(pg, url, local.timeline, local.position)
            if not diverged:
                break
            # A standby may be about to be promoted, and unreplayed WAL may be half a record.
            if source.is_primary and (local.drained or attached):
                raise Diverged(f"this node holds WAL that {action.source.name} does not")
            await asyncio.sleep(5 * _POLL_S)
    if attached and _stranded(server, local) and await lacks_wal(pg, url, source, local.position):
        cause = f"{action.source.name} no longer has the WAL that this node needs"
        raise Diverged(cause, beyond_repair=True) if source.is_primary else PostgresError(cause)
    return source.past[-1].end


def _stranded(server: Server, local: Local) -> bool:
    """Nothing arrives. An archive gets a while, as it may be slow or briefly away."""
    if local.streaming or not local.drained or local.position != server.waiting_at[0]:
        server.waiting_at = local.position, local.at
        return False
    return not local.restoring or local.at > server.waiting_at[1] + _ARCHIVE_PATIENCE_S


async def promote(server: Server, names: StandbyNames | None) -> None:
    local, postmaster = server.last_look, server.postmaster
    if postmaster is None:
        raise PostgresError("PostgreSQL has stopped")
    await _cross_the_seam(server, postmaster, local)
    await _fetch_later_histories(server.pg, local.timeline)
    # While no commit could be acknowledged, the real names may arrive during the promotion.
    harmless = local.detached and (local.names_in_force.blocks_writes or names is None)
    if harmless:
        await finish(postmaster.promote)
    if local.ready:
        await rewire(server, Wiring(None, names))
    else:
        await server.write(Wiring(None, names))
        postmaster.reload()
    if not harmless and local.role is Role.STANDBY:
        await finish(postmaster.promote)
    async with _within(server.config.settings.retry_timeout, "PostgreSQL was not promoted"):
        while postmaster.alive:
            with suppress(PostgresError):  # it may take no session until it is promoted
                if await server.session.value(_IS_PRIMARY, timeout=SQL_TIMEOUT_S):
                    return
            await asyncio.sleep(_POLL_S)


async def _cross_the_seam(server: Server, postmaster: Postmaster, local: Local) -> None:
    pg, position = server.pg, local.position or 0
    await finish(mend_seams, pg, position)
    ahead = await asyncio.to_thread(history_is_ahead, pg, local.timeline, position)
    if ahead and not postmaster.pinned():
        server.pin_next_start = local.timeline
        await postmaster.stop("immediate", _POLL_S)
        raise PostgresError("restarting PostgreSQL, which aims at a timeline that it never reached")


async def _fetch_later_histories(pg: PostgresConfig, timeline: int) -> None:
    """A promotion must not take a timeline number that the archive knows already."""
    if not (command := restore_command(pg)):
        return
    fetched = []
    with suppress(PostgresError):  # the first one that is missing, or slow, ends the search
        for later in range(timeline + 1, timeline + 1 + _MOST_HISTORIES):
            name = history_name(later)
            words = {"%f": name, "%p": f"pg_wal/{name}.new", "%r": "0" * 24, "%%": "%"}
            fetch = "".join(words.get(part, part) for part in re.split("(%.)", command))
            script = f'cd "$1" && ({fetch}\n) && test -s pg_wal/{name}.new'
            await run(["sh", "-c", script, "sh", str(pg.data_dir)], timeout_s=_RESTORE_TIMEOUT_S)
            fetched.append(pg.data_dir / "pg_wal" / name)
    for path in fetched:  # only now, so that recovery has no time to aim at one of them
        await finish(path.with_name(f"{path.name}.new").rename, path)


async def set_names(server: Server, names: StandbyNames | None) -> None:
    await rewire(server, replace(server.wiring, names=names))


async def checkpoint(server: Server, timeout: float) -> None:
    session = Session(lambda: server.pg)  # looks must not queue behind it
    try:
        await session.query("CHECKPOINT", timeout=timeout)
    finally:
        await session.close()


async def prove(server: Server, names: StandbyNames) -> int:
    """Backends learn that commits must wait from the checkpointer, and SQL cannot show when."""
    wiring = server.wiring
    if not server.names_proven:
        await checkpoint(server, BULK_TIMEOUT_S)
    facts = await server.sight.ask(SQL_TIMEOUT_S)
    # Each WAL sender releases commits by its own copy of the setting, which shows in its priority.
    listed = {name.lower() for name in names.names}
    outdated = any(
        sender["sync_priority"] and sender["application_name"].lower() not in listed
        for sender in facts["senders"] or ()
    )
    if outdated or server.wiring is not wiring or standby_names.parse(facts["names"]) != names:
        raise PostgresError("synchronous_standby_names is not in force everywhere yet")
    server.names_proven = True
    position = "SELECT pg_current_wal_flush_lsn() - '0/0'"
    return int(await server.session.value(position, timeout=SQL_TIMEOUT_S))
