"""Takes a server that forked from the primary back to where the two agree."""

import asyncio
import logging
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres import ownfiles, serverlogs
from ha.postgres.conf import MAIN, restore_command
from ha.postgres.confsyntax import render
from ha.postgres.conninfo import connect, program_login, session_options
from ha.postgres.control import Control, read_control
from ha.postgres.datadir import Kind, finish_filling, inspect, set_signal
from ha.postgres.divergence import Diverged, Divergence, compare, local_wal
from ha.postgres.files import delete, entries, write_file
from ha.postgres.forks import Fork, save_fork
from ha.postgres.lsn import Span
from ha.postgres.postmaster import kill_leftovers, server_command, stale_lock_environment
from ha.postgres.processes import require_stopped
from ha.postgres.programs import (
    BULK_TIMEOUT_S,
    ENGLISH,
    PostgresError,
    finish,
    program,
    reporting,
    run,
)
from ha.postgres.rewind_wal import SharedWal
from ha.postgres.statedir import mark, unmark
from ha.postgres.twophase import drop_future_state_files
from ha.postgres.wal import LocalWal, WalMissing

log = logging.getLogger(__name__)

_CHECKPOINT_TIMEOUT_S = 600.0
_CHECKPOINT_POLL_S = 0.1
_FLUSH_TIMEOUT_S = 2.0
_ASK_TIMEOUT_S = 30.0

_HOPELESS = re.compile(
    r"could not find previous WAL record|could not read WAL record|could not restore file|"
    r"could not find common ancestor|needs to use either data checksums|"
    r"could not locate (a valid|required) checkpoint|WAL ends before|"
    r"could not find redo location|references to invalid pages|invalid page in block|"
    r"record type is not recognized|full_page_writes\S? must be enabled"
)
# pg_rewind reads every directory, and this one is root's where pg_wal is a disk of its own.
_LOST_AND_FOUND = re.compile(r"could not open directory \S*lost\+found")
_NOT_RESTORED = re.compile("could not restore file")
# These say nothing about the WAL that could not be read.
_OF_THE_SYSTEM = re.compile(
    "Permission denied|Too many open files|Cannot allocate memory|out of memory|No space left"
)
# pg_rewind follows no link but pg_wal and the tablespaces, so the fork would live on behind one.
_DATA = ("base", "global", "pg_commit_ts", "pg_multixact", "pg_tblspc", "pg_twophase", "pg_xact")


class RewindImpossible(Diverged):
    def __init__(self, cause: str) -> None:
        super().__init__(f"pg_rewind cannot help: {cause}", beyond_repair=True)


class ArchiveNeeded(PostgresError):
    """pg_rewind could not restore a segment. The archive may lack it, or be away for a while."""


async def rewind(pg: PostgresConfig, conn_url: str) -> Fork | None:
    """Leaves a stopped server READY to follow the primary, and returns the WAL that it gave up.

    After a plain PostgresError the directory is still whole, and another try may succeed.
    """
    contents = await asyncio.to_thread(inspect, pg)
    if contents.kind is not Kind.READY:
        raise RewindImpossible(contents.detail or f"{pg.data_dir} is empty")
    await kill_leftovers(pg)
    await asyncio.to_thread(require_stopped, pg)
    wal = await local_wal(pg, conn_url)
    try:
        divergence = await compare(wal, await wal.past(), conn_url)
    except WalMissing as error:
        raise RewindImpossible(str(error)) from None
    fork = None
    if divergence:
        with reporting(f"rewind {pg.data_dir}"):
            fork = await _undo(wal, divergence, conn_url, contents.major)
    await finish(set_signal, pg, "standby.signal")
    return fork


async def _undo(wal: LocalWal, divergence: Divergence, conn_url: str, major: int) -> Fork | None:
    pg, control, lsn = wal.pg, wal.control, divergence.lsn
    saved: list[Fork | None] = []
    if lsn is not None:
        await finish(lambda: saved.append(save_fork(wal, divergence.past, lsn)))
    if lsn is None or divergence.obstacle:
        raise RewindImpossible(divergence.obstacle)
    if control.inconsistent:
        # Its pages may have changes that are in none of its WAL, so no rewind would find them.
        raise RewindImpossible("the directory was copied or rewound, and is not consistent yet")
    if _never_replayed(wal, divergence, lsn):
        # pg_rewind would find nothing to do, and the next start would replay the fork.
        await finish(_clear_slots, pg)
        await finish(_cut_fork, wal, divergence.past, lsn)
        return saved[0]
    if await wal.reach(divergence.past, control.redo_lsn) < control.recovery_lsn:
        raise RewindImpossible("its pages are newer than the WAL that it holds")
    # Before 16, pg_rewind takes this node's timeline from its last checkpoint alone.
    recover = not control.clean or (major < 16 and control.checkpoint_timeline < control.timeline)
    if recover and not await _recoverable(wal, divergence.past):
        raise RewindImpossible("the WAL that crash recovery needs is damaged")
    if not control.logs_hints:
        raise RewindImpossible("the server ran with neither wal_log_hints nor data checksums")
    if linked := await asyncio.to_thread(_linked_data, pg):
        raise RewindImpossible(f"{linked[0]} is a symbolic link")
    if not control.checksums and await _has_checksums(pg, conn_url):
        raise RewindImpossible("the primary has data checksums, and this node has none")
    # From 16 on, pg_rewind learns the primary's timeline without a checkpoint.
    needed = divergence.primary_timeline if major < 16 else 0
    checkpoint = asyncio.create_task(_await_checkpoint(pg, conn_url, needed))
    try:
        if recover:
            await _recover(pg, control)
        await checkpoint
    finally:
        checkpoint.cancel()
        await asyncio.gather(checkpoint, return_exceptions=True)
    await _pg_rewind(pg, conn_url, SharedWal(pg, control, divergence.past, lsn))
    return saved[0]


def _never_replayed(wal: LocalWal, divergence: Divergence, fork_lsn: int) -> bool:
    """A standby that received WAL past the fork, but has none of it in its data files."""
    control = wal.control
    return (
        control.state in ("shut down in recovery", "in archive recovery")
        and any(s.timeline == control.timeline and s.begin < fork_lsn for s in divergence.past)
        and control.checkpoint_lsn < fork_lsn
        and control.recovery_lsn <= fork_lsn
    )


def _cut_fork(wal: LocalWal, past: list[Span], fork_lsn: int) -> None:
    for span in reversed(past):
        if span.begin < fork_lsn:
            wal.cut(span.timeline, fork_lsn)
            return
        wal.drop_timeline(span.timeline)


async def _recoverable(wal: LocalWal, past: list[Span]) -> bool:
    """Asked beforehand: a recovery that ends early erases the signs of it from pg_control."""
    control = wal.control
    followed = [span for span in past if span.timeline <= control.timeline]
    goal = max(control.recovery_lsn, control.checkpoint_lsn + 1)
    return await wal.replays(followed, control.redo_lsn, goal)


def _linked_data(pg: PostgresConfig) -> list[Path]:
    return [pg.data_dir / name for name in _DATA if (pg.data_dir / name).is_symlink()]


async def _has_checksums(pg: PostgresConfig, conn_url: str) -> bool:
    """pg_rewind would copy the setting, and every page that it leaves would then be invalid."""
    query = "SELECT current_setting('data_checksums') <> 'off'"
    async with connect(pg, pg.rewind, conn_url, timeout_s=_ASK_TIMEOUT_S) as connection:
        return await (await connection.execute(query)).fetchone() == (True,)


async def _recover(pg: PostgresConfig, control: Control) -> None:
    """Finishes crash recovery with no listener, no archiver and no recycling.

    pg_rewind would do this itself, but its checkpoint can recycle the very WAL it reads next.
    """
    command = server_command(pg, control.minimums, "--single")
    command += ["--archive_mode=off", "--wal_keep_size=1000TB", "--lc_messages=C"]
    command += ["--log_destination=stderr", "--max_slot_wal_keep_size=-1"]
    command += ["--local_preload_libraries=", pg.database]  # which may be keeping clients out
    env = await asyncio.to_thread(stale_lock_environment, pg)
    try:
        await finish(_clear_slots, pg)
        await drop_future_state_files(pg)
        await finish(set_signal, pg, None)  # a single-user server refuses to be a standby
        await run(command, timeout_s=BULK_TIMEOUT_S, env=env)
    except PostgresError as error:
        raise _judged(error) from None
    finally:
        await finish(set_signal, pg, "standby.signal")
    # Crash recovery ends at the first bad record, whatever the pages on disk have seen.
    if (await asyncio.to_thread(read_control, pg)).checkpoint_lsn < control.recovery_lsn:
        await finish(mark, pg, "rewind")
        raise RewindImpossible("crash recovery ended before the directory was consistent")


async def _await_checkpoint(pg: PostgresConfig, conn_url: str, timeline: int) -> None:
    """Until the primary's pg_control names its new timeline, pg_rewind sees no fork."""
    if not timeline:
        return
    logins = [pg.rewind] if pg.rewind == pg.superuser else [pg.rewind, pg.superuser]
    query = "SELECT timeline_id >= %s FROM pg_control_checkpoint()"
    async with connect(pg, pg.rewind, conn_url, timeout_s=_CHECKPOINT_TIMEOUT_S) as watcher:
        while await (await watcher.execute(query, [timeline])).fetchone() != (True,):
            if not logins:
                await asyncio.sleep(_CHECKPOINT_POLL_S)
                continue
            try:
                async with connect(
                    pg, logins.pop(0), conn_url, timeout_s=_CHECKPOINT_TIMEOUT_S
                ) as asker:
                    await asker.execute("CHECKPOINT")
            except PostgresError as error:
                if not logins:
                    log.info("waiting for the primary's own checkpoint, since %s", error)


async def _pg_rewind(pg: PostgresConfig, conn_url: str, shared: SharedWal) -> None:
    touched = False

    def watch(line: str) -> None:
        nonlocal touched
        touched |= "need to copy" in line  # its last words before it changes anything

    await finish(ownfiles.forget, pg)
    try:
        await finish(mark, pg, "rewind")
        await finish(shared.protect)
        await finish(serverlogs.take_out, pg)
        await finish(ownfiles.keep, pg)
        await _run_pg_rewind(pg, conn_url, watch)
    except (PostgresError, OSError, asyncio.CancelledError) as error:
        await finish(ownfiles.put_back, pg)
        await finish(serverlogs.put_back, pg)
        if not touched:
            await finish(shared.drop_half_restored)
            await finish(shared.release)
            await finish(unmark, pg)
        if isinstance(error, PostgresError):
            raise (RewindImpossible(str(error)) if touched else _judged(error)) from None
        raise
    flush = asyncio.create_task(_flush_primary(pg, conn_url))
    try:
        await finish(_complete, pg, shared, touched)
        await flush
    finally:
        flush.cancel()
    if not touched:
        raise RewindImpossible("pg_rewind sees no fork, though the WAL differs from the primary's")


async def _run_pg_rewind(pg: PostgresConfig, conn_url: str, watch: Callable[[str], None]) -> None:
    source, env = await asyncio.to_thread(program_login, pg, pg.rewind, conn_url)
    env |= ENGLISH | {"PGOPTIONS": await asyncio.to_thread(session_options, pg)}
    command = [program(pg, "pg_rewind"), f"--target-pgdata={pg.data_dir}", "--progress"]
    command += [f"--source-server={source}", "--no-ensure-shutdown", "--no-sync"]
    with tempfile.TemporaryDirectory(prefix="ha-") as name:
        if restore := restore_command(pg):
            # The server's own file has no restore_command while the node is sealed.
            settings = Path(name, MAIN)
            await finish(write_file, settings, render({"restore_command": restore}))
            command += ["--restore-target-wal", f"--config-file={settings}"]
        await run(command, timeout_s=BULK_TIMEOUT_S, env=env, on_line=watch)


async def _flush_primary(pg: PostgresConfig, conn_url: str) -> None:
    """The rewound server opens only once it has all that the primary had written just now.

    An idle primary would leave the last of that unflushed, and so unsent, for 15 seconds.
    An empty commit sends it on its way.
    """
    with suppress(PostgresError):
        async with connect(pg, pg.rewind, conn_url, timeout_s=_FLUSH_TIMEOUT_S) as connection:
            await connection.execute("SELECT pg_current_xact_id()")


def _judged(error: PostgresError) -> PostgresError:
    if _LOST_AND_FOUND.search(str(error)):
        return RewindImpossible(str(error))
    hopeless = _HOPELESS.search(str(error)) and not _OF_THE_SYSTEM.search(str(error))
    if hopeless and _NOT_RESTORED.search(str(error)):
        return ArchiveNeeded(str(error))
    return RewindImpossible(str(error)) if hopeless else error


def _complete(pg: PostgresConfig, shared: SharedWal, touched: bool) -> None:
    ownfiles.put_back(pg)
    if touched:
        serverlogs.drop_copied(pg)
        shared.put_back()
        shared.cut_fork()
    shared.release()
    serverlogs.put_back(pg)
    _clear_slots(pg)
    set_signal(pg, "standby.signal")
    finish_filling(pg)


def _clear_slots(pg: PostgresConfig) -> None:
    for slot in entries(pg.data_dir / "pg_replslot"):
        delete(slot.rename(slot.with_suffix(".tmp")))  # PostgreSQL sweeps up such names
