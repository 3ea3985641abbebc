"""The local server as it is now: its process, its files, and the look that the core decides on."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil
from psycopg.conninfo import conninfo_to_dict

from ha import clock
from ha.config.model import Address, Config, PostgresConfig
from ha.core.local import WAIT_FOREVER, Archiver, Data, Local, Memory, Role, StandbyNames, Upstream
from ha.core.slots import slot_name
from ha.postgres import archiver, memory, segments, sslkey, standby_names
from ha.postgres.conf import Replication, read_replication, restore_command, write_configuration
from ha.postgres.conninfo import primary_conninfo
from ha.postgres.control import Control, read_control
from ha.postgres.datadir import Kind, inspect
from ha.postgres.files import exists
from ha.postgres.postmaster import Postmaster, kill_leftovers
from ha.postgres.programs import PostgresError, finish
from ha.postgres.retention import Retention
from ha.postgres.room import Room
from ha.postgres.session import Session
from ha.postgres.sight import Sight
from ha.postgres.slots import logical_failover_parameters
from ha.postgres.statedir import note_clone
from ha.postgres.supply import Supply
from ha.postgres.wal import LocalWal

log = logging.getLogger(__name__)

SQL_TIMEOUT_S = 2.0
_STANDBY_STATES = ("in archive recovery", "shut down in recovery")
_REFUSAL = re.compile("too many clients|connection slots|authentication failed|pg_hba.conf")
_ASLEEP_S = 2.0
_SURVEY_EVERY_S = 2.0  # of a stopped server, which only an operator can change


@dataclass(frozen=True, slots=True)
class Wiring:
    """The settings that the core steers."""

    upstream: Upstream | None = None
    names: StandbyNames | None = None
    gated: bool = False
    undelayed: bool = False
    archive_filter: tuple[str, ...] | None = None  # None: the upstream has all that is needed
    archiving: bool = True


class Server:
    def __init__(self, config: Config, on_exit: Callable[[], None]) -> None:
        self.config = config
        self.wiring = Wiring()
        self.postmaster: Postmaster | None = None
        self.session = Session(lambda: self.pg)
        self.slot_session = Session(lambda: self.pg)  # looks must not queue behind it
        self.sight = Sight(self.session)
        self.memory = Memory()
        self.details: dict[str, Any] = {}
        self._busy = False  # a change is under way, so the directory may be in any state
        self.names_proven = False  # every backend knows that commits must wait
        self.checkpointed = False
        self.supply = Supply()
        self.retention = Retention()
        self._archiver: Archiver | None = None
        self._flushed = 0
        self._control: Control | None = None
        self._on_exit = on_exit
        self._written_for: Config | None = None
        self._kept_bytes_written = 0
        self._disk = Local(at=float("-inf"))
        self.last_look = self._disk
        self._watcher: asyncio.Task[None] | None = None
        self._looking = asyncio.Lock()
        self._remembering = asyncio.Lock()
        self._complaint = ""
        self._major = 0
        self._room = Room()
        self.pin_next_start: int | None = None  # a timeline that recovery must not look beyond
        self._asleep_since: float | None = None

    @property
    def pg(self) -> PostgresConfig:
        return self.config.postgres

    @property
    def standby_names(self) -> StandbyNames | None:
        """Never empty in synchronous mode, so that a promotion needs no proof that commits wait."""
        return WAIT_FOREVER if self.config.settings.synchronous else None

    async def control(self) -> Control:
        """As first read under this postmaster: only for what never changes."""
        if self._control is None:
            self._control = await asyncio.to_thread(read_control, self.pg)
        return self._control

    async def segment_bytes(self) -> int:
        return int(self.sight.settings.get("segment_bytes") or (await self.control()).segment_bytes)

    async def remember(self, what: Memory) -> None:
        async with self._remembering:
            await finish(memory.save, self.pg, self.config.name, what)
            self.memory = what

    async def withdraw_voucher(self) -> None:
        async with self._remembering:  # a slow disk may still be writing it
            await finish(memory.withdraw_voucher, self.pg)
            self.memory = replace(self.memory, vouched=False)

    def _forget_disk(self) -> None:
        self._disk = replace(self._disk, at=float("-inf"))

    async def look(self) -> Local:
        async with self._looking:
            at = clock.now()
            if self.postmaster and not self.postmaster.alive:
                await kill_leftovers(self.pg)  # "stopped" must mean that nobody can commit
                await self.session.close()
                await self.slot_session.close()
                self.postmaster, self.sight, self.details = None, Sight(self.session), {}
                self._forget_disk()
                with suppress(PostgresError):  # what was known before still holds
                    await self._advance_archiver()
            unknown = self.postmaster is None or self._disk.data is not Data.READY
            if unknown and not self._busy and at > self._disk.at + _SURVEY_EVERY_S:
                await self._survey(at)
            local = replace(
                self._disk,
                at=at,
                disk_full=self._room.is_full(self.pg, at),
                memory=self.memory,
                upstream=self.wiring.upstream,
                names_written=self.wiring.names,
                gated=self.wiring.gated,
            )
            if self.postmaster:
                local = await self._look_inside(local, self.postmaster)
            self.last_look = replace(local, archiver=self._archiver)
            return self.last_look

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        if self.postmaster is None:
            async with self._looking:  # a survey under way must not see half of the change
                pass
        self._busy = True
        try:
            yield
        finally:
            self._busy = False
            self._forget_disk()

    async def _survey(self, at: float) -> None:
        try:
            await asyncio.to_thread(self._read_disk, at)
        except (PostgresError, OSError) as error:
            self._complain(str(error))
            self._disk = Local(at=at, data=Data.UNREADABLE)
        if self.postmaster:
            return
        # Also in a directory that cannot be read: a server may be running there all the same.
        if found := await asyncio.to_thread(Postmaster.find, self.pg):
            self._watch(found)
            self.names_proven = False
        elif self.last_look.data is not Data.READY:
            await kill_leftovers(self.pg)  # a postmaster may have died before the agent began

    def _read_disk(self, at: float) -> None:
        pg = self.pg
        contents = inspect(pg)
        disk = Local(at=at, data=Data[contents.kind.name], system_id=contents.system_id)
        self.memory = memory.load(pg, self.config.name)
        if contents.kind is not Kind.READY:
            self.wiring, self._disk = Wiring(), disk
            return
        self._major = contents.major
        self.wiring = _wiring_of(pg, read_replication(pg))
        self._disk = replace(
            disk,
            timeline=max(segments.newest_timeline(pg), contents.timeline),
            was_primary=not contents.standby_signal and contents.state not in _STANDBY_STATES,
            position=contents.clean_end,
        )

    async def _look_inside(self, local: Local, postmaster: Postmaster) -> Local:
        pg = self.pg
        local = replace(
            local,
            pid=postmaster.pid,
            was_primary=False,
            position=None,
            stuck=_is_suspended(postmaster.pid),
        )
        try:
            local = await self.sight.look(pg, local, SQL_TIMEOUT_S)
            self._asleep_since = None
        except PostgresError as error:
            return await self._look_from_outside(local, postmaster, error)
        self._complaint = ""
        self.names_proven &= bool(self.sight.facts["names"])
        details = dict(self.details)
        if pending := self.sight.pending_restart(pg):
            details |= {"pending_restart": True, "pending_restart_reason": pending}
        if exempt := self.sight.facts["exempt"]:
            details["commits_without_standby"] = exempt
        if local.role is Role.PRIMARY:
            await self._look_at_archiver(local)
        if self.supply.proves_clone(local, self.config.tags.nostream):
            await finish(note_clone, pg, None)
        stale = self._written_for is not self.config or not self.wiring.archiving
        stale |= self._kept_bytes_written != self.retention.kept_bytes
        stale |= local.streaming and self.wiring.archive_filter is not None
        stale |= self.config.settings.synchronous and self.sight.settings["commits_overridden"]
        if local.role is Role.STANDBY:
            wanted = self.replication(self.wiring)
            stale |= self.sight.facts["conninfo"] != wanted.primary_conninfo
            stale |= wanted.standby_names not in (None, self.sight.facts["names"])
        return replace(local, details=details, stale_files=stale)

    async def _look_at_archiver(self, local: Local) -> None:
        self._flushed = flushed = local.position or 0
        if not local.archives:
            self._archiver = None
        elif self._archiver is None:
            timeline, size = local.timeline, self.sight.settings["segment_bytes"]
            first = await asyncio.to_thread(
                archiver.first_unarchived, self.pg, timeline, size, flushed
            )
            self._archiver = Archiver(timeline, local.history, size, first, history_pending=True)
        known = self._archiver
        if known and (known.history_pending or known.position + known.segment_bytes <= flushed):
            await self._advance_archiver()

    async def _advance_archiver(self) -> None:
        if known := self._archiver:
            self._archiver = await asyncio.to_thread(
                archiver.advanced, self.pg, known, self._flushed
            )

    async def _look_from_outside(
        self, local: Local, postmaster: Postmaster, error: PostgresError
    ) -> Local:
        last, pg = self.last_look, self.pg
        try:
            standby = await asyncio.to_thread(exists, pg.data_dir / "standby.signal")
        except OSError:  # it stays what it was seen to be; one never seen may be a primary
            standby = (last.pid, last.role) == (local.pid, Role.STANDBY)
        role = Role.STANDBY if standby else Role.PRIMARY
        status = await asyncio.to_thread(postmaster.status)
        refusing = (
            status == "ready"
            and not self._busy
            and await asyncio.to_thread(self._refuses, postmaster, error)
        )
        if refusing and last.refusing:
            self._complain(f"PostgreSQL refuses the agent's session: {error}")
        ready = refusing or (last.ready and (last.pid, last.role) == (local.pid, role))
        local = replace(
            local,
            role=role,
            ready=ready,
            closing=status == "stopping",
            refusing=refusing,
            timeline=max(local.timeline, last.timeline if last.pid == local.pid else 0),
            details=last.details if ready else {},
        )
        if ready or not standby or local.upstream or not self.memory.vouched:
            self._asleep_since = None
            return local
        return await self._look_at_closed_standby(local, postmaster)

    def _refuses(self, postmaster: Postmaster, error: PostgresError) -> bool:
        """A server that is full, or rejects the agent's login, is still serving others."""
        if error.__cause__ is None:  # a timeout
            return False
        # The message may be translated.
        limit = int(self.pg.parameters["max_connections"])
        return bool(_REFUSAL.search(str(error))) or postmaster.children() >= limit

    async def _look_at_closed_standby(self, local: Local, postmaster: Postmaster) -> Local:
        """With many subtransactions open, a standby takes no session until more WAL comes."""
        if not await asyncio.to_thread(postmaster.replay_sleeps):
            self._asleep_since = None
        elif self._asleep_since is None:
            self._asleep_since = local.at
        elif self.last_look.position is not None:
            return replace(self.last_look, at=local.at, memory=local.memory)
        elif local.at > self._asleep_since + _ASLEEP_S:
            end = (await (await asyncio.to_thread(LocalWal, self.pg)).past())[-1]
            return replace(
                local, timeline=end.timeline, position=end.end, detached=True, drained=True
            )
        return local

    def _complain(self, text: str) -> None:
        if text != self._complaint:
            log.warning("%s", text)
        self._complaint = text

    def replication(self, wiring: Wiring) -> Replication:
        upstream, name = wiring.upstream, self.config.name
        names = None if wiring.names is None else standby_names.render(wiring.names)
        common = Replication(standby_names=names, gated=wiring.gated, delay=not wiring.undelayed)
        if upstream is None or not upstream.address:
            return replace(common, restore=upstream is not None)
        return replace(
            common,
            primary_conninfo=primary_conninfo(self.pg, name, f"postgres://{upstream.address}"),
            slot=slot_name(name) if upstream.use_slot else "",
            restore=wiring.archive_filter is not None,
            never_restore=wiring.archive_filter or (),
        )

    async def write(self, wiring: Wiring) -> None:
        """Durably. `wiring` is updated even if the caller is cancelled meanwhile."""
        config, replication = self.config, self.replication(wiring)
        voters = wiring.names.names if wiring.names else ()
        extra = logical_failover_parameters(config, self._major, voters)
        kept_bytes = self.retention.kept_bytes
        extra |= self.retention.parameters(config.postgres)
        extra |= {} if wiring.archiving else {"archive_command": ""}
        pg = replace(config.postgres, parameters={**config.postgres.parameters, **extra})

        def write_and_note() -> None:
            if replication.primary_conninfo:
                sslkey.refresh_for_streaming(pg)
            write_configuration(pg, replication)
            self.wiring, self._written_for, self._kept_bytes_written = wiring, config, kept_bytes

        self.names_proven &= bool(replication.standby_names)
        await finish(write_and_note)

    async def launch(
        self, standby: bool, before_exec: Callable[[int], Awaitable[None]] | None = None
    ) -> None:
        pin, self.pin_next_start = self.pin_next_start, None
        timeline = pin if standby and self.wiring.upstream is None else None
        self._watch(
            await Postmaster.launch(
                self.pg, standby=standby, before_exec=before_exec, timeline=timeline
            )
        )
        self.names_proven = bool(self.wiring.names and self.wiring.names.count)

    def _watch(self, postmaster: Postmaster) -> None:
        async def report_exit() -> None:
            await postmaster.exited()
            self._on_exit()

        self.postmaster, self._asleep_since = postmaster, None
        self._archiver, self.supply, self.checkpointed = None, Supply(), False
        self._control = None
        self._watcher = asyncio.create_task(report_exit())


def _wiring_of(pg: PostgresConfig, replication: Replication) -> Wiring:
    text = replication.standby_names
    names = None if text is None else standby_names.parse(text)
    if replication.primary_conninfo:
        parts = conninfo_to_dict(replication.primary_conninfo)
        address = Address(str(parts.get("host", "")), int(str(parts.get("port", 5432))))
        return Wiring(Upstream(str(address), bool(replication.slot)), names, replication.gated)
    upstream = Upstream("") if replication.restore and restore_command(pg) else None
    return Wiring(upstream, names, replication.gated)


def _is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False
