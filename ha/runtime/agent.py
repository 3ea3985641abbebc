"""The event loop around the core: every event is observed, then the rules run once."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from ha import clock
from ha.config import Config
from ha.core import actions as do
from ha.core.cluster import Cluster
from ha.core.decide import decide
from ha.core.events import Damage, Done, Event, Failed, Guarded, Signal
from ha.core.observe import begin, observe
from ha.core.state import State
from ha.errors import HaError
from ha.etcd.store import Store
from ha.postgres.divergence import Diverged
from ha.postgres.server import Server
from ha.rest.peers import Peers
from ha.runtime.configuration import Configuration
from ha.runtime.fence import Fence
from ha.runtime.journal import Journal
from ha.runtime.logs import set_levels
from ha.runtime.perform import Performer

log = logging.getLogger(__name__)

_STALL_S = 0.5
_TIMER_STEP_S = 0.001  # a timer may be early by this much, which would waste a turn


class Agent:
    state: State

    def __init__(self, configuration: Configuration, store: Store, peers: Peers) -> None:
        self.store = store
        self.decided_at = clock.now()
        self.on_reload: list[Callable[[Config], None]] = []
        self._configuration = configuration
        self._server = Server(configuration.config, lambda: self._spawn(self._look()))
        self._fence = Fence(configuration.config, self._guard_lost)
        self._performer = Performer(
            store, peers, self._fence, self._server, self.tell, self._hand_config_to_server
        )
        self._journal = Journal()
        self._loop = asyncio.get_running_loop()
        self._exit: asyncio.Future[None] = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lanes: dict[str, asyncio.Task[object]] = {}
        self._waiters: list[tuple[Callable[[], bool], asyncio.Event]] = []
        self._timer: asyncio.Handle | None = None
        self._due = float("inf")
        self._poked = False
        self._configuring = asyncio.Lock()
        self._server_has: Config | None = None

    @property
    def config(self) -> Config:
        return self._configuration.config

    @property
    def server_facts(self) -> Mapping[str, Any]:
        return self._server.sight.for_rest()

    async def prepare(self) -> None:
        """Finds out what runs here already. It changes nothing."""
        guarded = await self._fence.attach()
        await self._hand_config_to_server()
        local = await self._server.look()
        node = self._configuration.node(not self._fence.watchdog.usable)
        guarded = Guarded(guarded.deadline, local.pid, guarded.fired)
        self.state = begin(node, local, guarded, clock.now())

    async def run(self) -> None:
        """Until the core says to exit. After an error the guard stays armed, and fences."""
        self._spawn(self.store.client.watch(self.config.prefix, lambda: self.tell(Signal.CHANGED)))
        self.poke()
        try:
            await self._exit
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._performer.callbacks.finish()

    def tell(self, event: Event) -> None:
        observe(self.state, event, clock.now())
        self.poke()

    def signal(self, signal: Signal) -> None:
        self.tell(signal)

    def poke(self) -> None:
        if not self._poked:
            self._poked = True
            self._loop.call_soon(self._turn)

    def announce(self, details: Mapping[str, Any]) -> None:
        self._configuration.announced = details
        self._tell_node()

    def reload(self) -> None:
        self._spawn(self._reload())

    async def until(self, condition: Callable[[], bool], timeout: float) -> bool:
        if condition():
            return True
        waiter = condition, asyncio.Event()
        self._waiters.append(waiter)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(waiter[1].wait(), timeout)
        finally:
            self._waiters.remove(waiter)
        return waiter[1].is_set()

    def _turn(self) -> None:
        self._poked = False
        if self._timer:
            self._timer.cancel()
        if self._exit.done():
            return
        try:
            now = self.decided_at = clock.now()
            self._fence.enforce(now, self._server.postmaster)
            if now > self._due + _STALL_S:
                log.warning("the agent did not run for %.1f s: frozen, or starved", now - self._due)
            turn = decide(self.state, now, time.time())
            self._due = turn.wake_at
            self._timer = self._loop.call_later(turn.wake_at - now + _TIMER_STEP_S, self._turn)
            for action in turn.actions:
                self._start(action, now)
            self._performer.callbacks.notice(self.state, self.config)
            for condition, met in self._waiters:
                if condition():
                    met.set()
        except Exception as error:
            self._fail(error)

    def _start(self, action: do.Action, now: float) -> None:
        match action:
            case do.Exit(failed=True):
                raise HaError(action.reason)
            case do.Note() | do.Exit():
                log.info("%s", action.reason)
                if isinstance(action, do.Exit) and not self._exit.done():
                    self._exit.set_result(None)
            case do.Cancel():
                if running := self._lanes.get(action.target):
                    running.cancel()
            case _:
                self._journal.decided(action)
                if isinstance(action, do.Initialize):
                    self._configuration.log_defaults()
                work = self._loop.create_task(self._performer.perform(action))
                if action.lane:
                    self._lanes[action.lane] = work
                self._spawn(self._finish(action, now, work))

    async def _finish(self, action: do.Action, began: float, work: asyncio.Task[object]) -> None:
        result: object
        try:
            result = await work
        except asyncio.CancelledError:
            if self._exit.done():
                raise
            result = Failed("cancelled", cancelled=True)
        except Diverged as error:
            damage = Damage.BEYOND_REPAIR if error.beyond_repair else Damage.DIVERGED
            result = Failed(str(error), damage)
        except (HaError, OSError) as error:
            result = Failed(str(error))
        if isinstance(action, do.Change | do.Remember):
            await self._look()
        if isinstance(result, Cluster) and self.state.supersedes(result, began):
            self._saw(result)
        self._journal.finished(action, result)
        self.tell(Done(action, began, result))
        # Only now is the directory known to be this cluster's.
        if isinstance(action, do.Reload | do.StartStandby | do.StartPrimary | do.Rejoin):
            await self._configuration.cache()

    async def _look(self) -> None:
        """Tries until it works: the core must not go on with what it saw before a change."""
        while True:
            try:
                self.tell(await self._server.look())
                return
            except (HaError, OSError) as error:
                self._journal.finished(do.Look(), Failed(str(error)))
                await asyncio.sleep(0.5)

    def _saw(self, view: Cluster) -> None:
        for sentence in set(view.damaged) - set(self.state.view.damaged):
            log.warning("%s", sentence)
        if view.config is not None and view.config != self._configuration.dynamic:
            self._configuration.adopt(view.config)
            if not self.state.has_view:
                self._configuration.refuse_unsupported()
            self._tell_node()
            self._spawn(self._configure_server())

    def _guard_lost(self, guarded: Guarded) -> None:
        async def replace() -> None:  # now, so that no promotion has to wait for it
            with suppress(HaError):
                await self._fence.attach()

        self.tell(guarded)
        self._spawn(replace())

    def _tell_node(self) -> None:
        self._fence.config = self.config
        self.tell(self._configuration.node(not self._fence.watchdog.usable))

    async def _hand_config_to_server(self) -> None:
        async with self._configuring:
            while (config := self.config) is not self._server_has:
                self._server.config = await self._configuration.for_server()
                self._server_has = config

    async def _configure_server(self, asked: bool = False) -> None:
        before = self._server.pg
        try:
            await self._hand_config_to_server()
        except HaError as error:
            log.error("PostgreSQL keeps its old configuration: %s", error)
        await self._look()
        if asked or self._server.pg != before:
            self._performer.callbacks.call("on_reload", self.config)

    async def _reload(self) -> None:
        if not await self._configuration.reread():
            return
        set_levels(self.config.log)
        self._tell_node()
        for listener in self.on_reload:
            try:
                listener(self.config)
            except HaError as error:
                log.error("%s", error)
        await self._configure_server(asked=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self._exit.done():
            self._exit.set_exception(error)
