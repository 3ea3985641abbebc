"""The guard, kept running, with the watchdog device behind it where one is configured."""

import asyncio
import logging
import math
from collections.abc import Callable

from ha.config.model import Config
from ha.core.events import Guarded
from ha.guard import Guard, GuardError
from ha.guard.watchdog import Watchdog
from ha.postgres.postmaster import Postmaster

log = logging.getLogger(__name__)

_TIMEOUT_S = 2.0


class Fence:
    def __init__(self, config: Config, on_lost: Callable[[Guarded], None]) -> None:
        self.config = config
        self.watchdog = Watchdog(config.watchdog)
        self._on_lost = on_lost
        self._guard: Guard | None = None
        self._attaching = asyncio.Lock()
        self._deadline = math.inf  # the last that the guard was sent

    async def attach(self) -> Guarded:
        state = (await self._connected()).state
        return Guarded(state.deadline, None, state.fired)

    async def _connected(self) -> Guard:
        async with self._attaching:
            if self._guard is None:
                self._guard = await Guard.attach(self.config.postgres.data_dir, self._lost)
            return self._guard

    def _lost(self) -> None:
        armed = self._guard is not None and self._guard.state.deadline is not None
        log.error("the guard has died%s", ", so the kernel has stopped PostgreSQL" if armed else "")
        self._guard = None
        self._on_lost(Guarded(fired=armed))

    def enforce(self, now: float, postmaster: Postmaster | None) -> None:
        """Does what the guard is bound to do. After a thaw, the agent may get a core first."""
        if now >= self._deadline:
            self._deadline = math.inf
            if postmaster:
                postmaster.fence()

    async def arm(self, deadline: float, pid: int) -> Guarded:
        self._deadline = deadline
        if not self.watchdog.active:
            ttl, margin = self.config.settings.ttl, self.config.watchdog.safety_margin
            known = self.watchdog.problem
            self.watchdog.open(math.floor(ttl / 2 if margin < 0 else ttl - margin))
            if self.watchdog.problem not in (None, known):
                log.warning("%s", self.watchdog.problem)
        state = await (await self._connected()).arm(deadline, pid, _TIMEOUT_S)
        self.watchdog.pet()
        return Guarded(state.deadline, pid, state.fired)

    async def disarm(self, server_runs: bool) -> Guarded:
        self._deadline = math.inf
        guard = await self._connected()
        try:
            await guard.disarm(_TIMEOUT_S)
        except GuardError:
            if not server_runs:  # killing an armed guard would take the server with it
                guard.abandon()
                self._guard = None
            raise
        self.watchdog.close()
        return Guarded()
