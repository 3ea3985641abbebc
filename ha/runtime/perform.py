"""Carries out one action of the core, through the adapter that it belongs to."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ha.core import actions as do
from ha.core.events import Event, Granted
from ha.etcd.client import LeaseGone
from ha.etcd.store import Store
from ha.postgres import following, lifecycle, steering
from ha.postgres.archiving import Archiving
from ha.postgres.aside import move_aside
from ha.postgres.backlog import Backlog
from ha.postgres.bootstrap import initialize
from ha.postgres.clone import clone
from ha.postgres.conninfo import write_pgpass
from ha.postgres.forks import make_room
from ha.postgres.knock import answers
from ha.postgres.programs import BULK_TIMEOUT_S, PostgresError, finish, run
from ha.postgres.server import Server, Wiring
from ha.postgres.slots import keep_slots
from ha.postgres.timelines import archive_has
from ha.rest.peers import Peers
from ha.runtime.callbacks import Callbacks
from ha.runtime.fence import Fence

log = logging.getLogger(__name__)

_CHECKPOINT_DELAY_S = 0.3  # the first commits after a promotion get the disk to themselves


@dataclass
class Performer:
    store: Store
    peers: Peers
    fence: Fence
    server: Server
    tell: Callable[[Event], None]
    configure: Callable[[], Awaitable[None]]  # hands the latest configuration to the server
    callbacks: Callbacks = field(default_factory=Callbacks)

    def __post_init__(self) -> None:
        self._checkpoint: asyncio.Task[None] | None = None
        self._backlog, self._archiving = Backlog(self.server), Archiving(self.server)

    async def perform(self, action: do.Action) -> object:
        server, timeout = self.server, self.server.config.settings.retry_timeout
        match action:
            case do.SendHeartbeat():
                await self.peers.heartbeat(action)
            case do.Arm():
                return await self.fence.arm(action.deadline, action.pid)
            case do.Look():
                return await server.look()
            case do.Read():
                return await self.store.read(timeout)
            case do.Write():
                return await self.store.write(action.expect, action.changes, timeout)
            case do.Renew():
                return await self._renew(action, timeout)
            case do.Revoke():
                await self.store.client.revoke(action.lease, timeout)
            case do.Poll():
                return await self.peers.poll(action)
            case do.Identify():
                return await self.peers.identify(action)
            case do.Reach():
                return await answers(action.conn_url, action.timeout)
            case do.KeepWal():
                return await self._backlog.keep(action)
            case do.ArchiveWal():
                return await self._archiving.archive(action)
            case do.AskArchive():
                return await archive_has(server.pg, action, await server.segment_bytes())
            case do.CallFailsafe():
                return await self.peers.failsafe(action)
            case do.Disarm():
                return await self.fence.disarm(server_runs=server.postmaster is not None)
            case do.Prove():
                return await steering.prove(server, action.names)
            case do.MakeRoom():
                await asyncio.to_thread(make_room, server.pg)
            case do.KeepSlots():
                await keep_slots(server.slot_session, server.config, action)
            case do.Remember():
                await server.remember(action.memory)
            case do.Change():
                if server.postmaster is None:  # a start reads some parameters once and for all
                    await self.configure()
                async with server.changing():
                    return await self._change(action)
        return None

    async def _renew(self, action: do.Renew, timeout: float) -> Granted:
        client = self.store.client
        if action.lease is not None:
            with suppress(LeaseGone):
                ttl = await client.keep_alive(action.lease, timeout)
                return Granted(action.lease, min(ttl, action.ttl))
        return Granted(await client.grant(int(action.ttl), timeout), action.ttl)

    async def _change(self, action: do.Change) -> object:
        server = self.server
        match action:
            case do.Detach():
                await steering.detach(server, action.undelay)
            case do.Follow():
                return await following.follow(server, action)
            case do.Promote():
                server.details["checkpoint_after_promote"] = False
                if self._checkpoint:
                    self._checkpoint.cancel()
                self._checkpoint = asyncio.create_task(self._checkpoint_for_rewind())
                await steering.promote(server, action)
            case do.Admit():
                await steering.admit(server)
            case do.SetNames():
                await steering.set_names(server, action.names)
            case do.Reload():
                await self._reload()
            case do.PrePromote():
                await run(server.pg.pre_promote, timeout_s=BULK_TIMEOUT_S)
            case do.Stop():
                await lifecycle.stop(server, action)
            case do.StartStandby():
                await lifecycle.start_without_leader(server, action)
            case do.StartPrimary():
                await self._start_primary(action)
            case do.Rejoin():
                await lifecycle.rejoin(server, action)
            case do.Initialize():
                await initialize(server.config)
            case do.Clone():
                await server.withdraw_voucher()
                source = action.source.conn_url if action.source else None
                await clone(server.config, source, action.system_id)
                await server.withdraw_voucher()  # a plain copy may bring one
            case do.MoveAside():
                await finish(lambda: log.info("moved to %s", move_aside(server.pg, "replaced")))
        return None

    async def _start_primary(self, action: do.StartPrimary) -> None:
        async def arm(pid: int) -> None:
            if action.deadline is not None:
                guarded = await self.fence.arm(action.deadline, pid)
                self.tell(guarded)
                if guarded.fired:
                    raise PostgresError("the permit ran out before PostgreSQL could start")

        await lifecycle.start_primary(self.server, action, arm)

    async def _reload(self) -> None:
        server = self.server
        wiring = replace(server.wiring, archiving=True)
        if not server.sight.facts.get("recovery"):
            wiring = Wiring(None, wiring.names, wiring.gated)
        elif server.last_look.streaming:
            wiring = replace(wiring, names=server.standby_names, archive_filter=None)
        else:
            wiring = replace(wiring, names=server.standby_names)
        await finish(write_pgpass, server.pg)
        await steering.rewire(server, wiring)

    async def _checkpoint_for_rewind(self) -> None:
        """Patroni, and pg_rewind before 16, rewind only from a checkpoint on the new timeline."""
        server, details = self.server, self.server.details
        promoted = False
        while server.details is details and details:  # until it is done, or the server has stopped
            await asyncio.sleep(_CHECKPOINT_DELAY_S)
            with suppress(PostgresError):
                if promoted:
                    await steering.checkpoint(server, BULK_TIMEOUT_S)
                    details.clear()
                promoted = server.sight.facts.get("recovery") is False
