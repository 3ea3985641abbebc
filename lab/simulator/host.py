"""One machine: its clock, its guard, and the agent and the server that run on it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ha.core.events import Guarded, Node
from ha.core.permit import CLOCK_DRIFT
from ha.core.settings import Tags
from lab.simulator.agent import Agent
from lab.simulator.postgres import Postgres

if TYPE_CHECKING:
    from lab.simulator.world import World

FENCE_DELAY = 0.1  # the longest that the guard's signals may take


class Host:
    def __init__(self, world: World, node: Node) -> None:
        self.world, self.node, self.name = world, node, node.name
        self.rate = 1 + world.random.choice((-0.49, 0, 0.49)) * CLOCK_DRIFT
        self._boot_time = world.random.uniform(100, 1000)
        self.powered, self.frozen = True, False
        self.flaky = self.scrapped = False
        self.agent: Agent | None = None
        self.postgres = Postgres(self)
        self.guard = Guarded()
        self.term = 0  # counts the cluster's acquisitions, up to this node's last

        # The cases in which one writer is not promised.
        self.paused_fence = False
        self.key_dropped_until = 0.0

    def clock(self) -> float:
        return self._boot_time + self.rate * self.world.loop.now

    def arm(self, deadline: float, pid: int) -> Guarded:
        if not self.guard.fired:
            self.guard, self.paused_fence = Guarded(deadline, pid), False
            delay = max(0.0, (deadline - self.clock()) / self.rate) + FENCE_DELAY
            self.world.loop.after(delay, self._fire, self.guard)
        return self.guard

    def disarm(self, paused: bool) -> Guarded:
        self.guard, self.paused_fence = Guarded(), paused
        return self.guard

    def _fire(self, armed: Guarded) -> None:
        if self.guard is not armed or self.frozen:
            return
        self.guard = Guarded(armed.deadline, armed.pid, fired=True)
        if self.agent:
            self.agent.when_awake(self.agent.tell, self.guard)
        server = self.postgres
        if server.pid == armed.pid and not server.unstoppable:
            self.world.say(f"{self.name}'s guard fences PostgreSQL")
            server.kill()

    def kill_guard(self) -> None:
        """The kernel fences for it, and the agent starts another."""
        if not self.frozen and self.guard.deadline is not None:
            self._fire(self.guard)

    def retag(self, tags: Tags) -> None:
        self.node = replace(self.node, tags=tags)
        if agent := self.agent:
            agent.when_awake(lambda: agent.tell(self.node))

    def start_agent(self) -> None:
        if self.agent is None and self.powered and not self.frozen:
            if self.guard.fired:  # that guard left with its agent
                self.guard = Guarded()
            self.agent = Agent(self)

    def kill_agent(self) -> None:
        if self.agent:
            self.agent.alive, self.agent = False, None

    def freeze_agent(self) -> None:
        if self.agent:
            self.agent.frozen = True

    def freeze(self) -> None:
        self.frozen = self.powered
        self.freeze_agent()

    def thaw(self) -> None:
        if self.frozen:
            self.frozen = False
            deadline = self.guard.deadline
            if deadline is not None and not self.guard.fired and deadline <= self.clock():
                self.world.commit()  # sessions may run for an instant before the guard does
                self._fire(self.guard)
        if self.agent:
            self.agent.thaw()

    def power_off(self) -> None:
        self.kill_agent()
        self.postgres.kill()
        self.powered, self.frozen, self.guard = False, False, Guarded()

    def wipe(self) -> None:
        self.kill_agent()
        self.postgres.kill()
        self.postgres.erase()

    def revive(self) -> None:
        self.powered = not self.scrapped
        self.thaw()
        self.start_agent()
