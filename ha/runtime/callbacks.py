"""Runs the user's `on_start`, `on_stop`, `on_restart`, `on_reload` and `on_role_change`."""

import asyncio
import logging

from ha.config.model import Config
from ha.core.local import Role
from ha.core.state import State
from ha.postgres.programs import environment

log = logging.getLogger(__name__)

_EXIT_GRACE_S = 5.0


class Callbacks:
    """They run in the background, and a new one ends the one before."""

    def __init__(self) -> None:
        self._role: str | None = None  # as last announced
        self._pid: int | None = None
        self._restarting = False
        self._running: dict[bool, asyncio.Task[None]] = {}

    def notice(self, state: State, config: Config) -> None:
        local = state.local
        self._restarting |= state.restarting is not None
        if local.pid is None:
            if self._pid is not None and not self._restarting:
                self.call("on_stop", config)
            self._pid = None
        elif (
            local.ready
            and not local.gated
            and (local.role is Role.PRIMARY) == (state.tenure is not None)
        ):
            role = "primary" if local.role is Role.PRIMARY else "replica"
            if (local.pid, role) == (self._pid, self._role):
                return
            changed = self._role not in (None, role)
            started = "on_restart" if self._restarting else "on_start"
            self._pid, self._role, self._restarting = local.pid, role, False
            self.call("on_role_change" if changed else started, config)

    def call(self, name: str, config: Config) -> None:
        command = config.postgres.callbacks.get(name)
        if not command or self._role is None:
            return
        own_line = name == "on_reload"
        if earlier := self._running.get(own_line):
            earlier.cancel()
        self._running[own_line] = asyncio.create_task(
            self._run(name, [*command, name, self._role, config.scope])
        )

    async def _run(self, name: str, command: list[str]) -> None:
        """Only the command itself is ever ended: what it starts, such as a pooler, lives on."""
        try:
            child = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, env=environment()
            )
        except OSError as error:
            log.warning("%s: cannot run %s: %s", name, command[0], error.strerror)
            return
        try:
            if status := await child.wait():
                log.warning("%s failed with status %d", name, status)
        finally:
            if child.returncode is None:
                child.kill()

    async def finish(self) -> None:
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_EXIT_GRACE_S)
