"""The driver of one `ha.core`: it carries out actions in the simulated world."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ha.core import actions, promises
from ha.core.actions import Action
from ha.core.cluster import Cluster
from ha.core.decide import decide
from ha.core.events import Done, Event, Failed, Signal
from ha.core.observe import begin, observe
from lab.simulator.changes import STEPS, Steps
from lab.simulator.loop import Violation
from lab.simulator.network import ETCD, LOST

if TYPE_CHECKING:
    from lab.simulator.host import Host

ETCD_TIMEOUT = 1.0
SPIN_LIMIT = 150  # actions in one lane in one second
WALL_TIME = 1_800_000_000
TIMED_OUT = Failed("timed out")
REFUSED = Failed("refused")


class Request:
    """A call to etcd or a member. Timing out does not stop it from arriving."""

    __slots__ = ("action", "began", "deadline", "settled", "target")

    def __init__(self, action: Action, began: float, target: str, deadline: float) -> None:
        self.action, self.began, self.target, self.deadline = action, began, target, deadline
        self.settled = False


class Agent:
    def __init__(self, host: Host) -> None:
        self.host, self.world, self.loop = host, host.world, host.world.loop
        self.alive, self.frozen = True, False
        now = host.clock()
        self.state = begin(host.node, host.postgres.look(now), host.guard, now)
        self._parked: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._tasks: dict[str | None, tuple[Steps, Action, float]] = {}
        self._due = self._alarm = LOST
        self._lane_counts: dict[str, int] = {}
        self._counting_until = 0.0
        self._wake_within(0)

    def when_awake(self, call: Callable[..., object], *args: Any) -> None:
        if self.alive and self.frozen:
            self._parked.append((call, args))
        elif self.alive:
            call(*args)

    def thaw(self) -> None:
        parked, self._parked, self.frozen = self._parked, [], False
        for call, args in parked:
            self.when_awake(call, *args)

    def tell(self, event: Event) -> None:
        observe(self.state, event, self.host.clock())
        self._wake_within(self.world.reaction_time)

    def signal(self, signal: Signal) -> None:
        self.when_awake(self.tell, signal)

    def notice_exit(self) -> None:
        self.loop.after(0.001, self.when_awake, self._look)

    def _look(self) -> None:
        self.tell(self.host.postgres.look(self.host.clock()))

    def _wake_within(self, delay: float) -> None:
        moment = self.loop.now + delay
        if moment < self._due:
            self._due = moment
            if moment < self._alarm:
                self._alarm = moment
                self.loop.after(delay, self.when_awake, self._ring, moment)

    def _ring(self, moment: float) -> None:
        if moment != self._alarm:
            return
        due, self._alarm, self._due = self._due, LOST, LOST
        if due <= self.loop.now + 1e-9:
            self._decide()
        else:
            self._wake_within(due - self.loop.now)

    def _decide(self) -> None:
        now = self.host.clock()
        turn = decide(self.state, now, WALL_TIME + self.loop.now)
        if turn.wake_at <= now:
            raise Violation("no spinning", f"{self.host.name} asked to wake in the past")
        self._due = LOST
        self._wake_within((turn.wake_at - now) / self.host.rate + 1e-6)
        for action in turn.actions:
            self._count(action)
            self.world.record(self.host, action)
            self._perform(action, now)

    def _count(self, action: Action) -> None:
        if self.loop.now >= self._counting_until:
            self._counting_until, self._lane_counts = self.loop.now + 1, {}
        lane = action.lane or getattr(action, "name", "notes")
        self._lane_counts[lane] = count = self._lane_counts.get(lane, 0) + 1
        if count > SPIN_LIMIT:
            raise Violation("no spinning", f"{self.host.name} keeps repeating {action}")

    def _perform(self, action: Action, began: float) -> None:
        if start := STEPS.get(type(action)):
            steps = start(self, self.host.postgres, action)
            task = self._tasks[action.lane] = steps, action, began
            self._step(action.lane, task)
        elif isinstance(action, actions.Call):
            self._send(Request(action, began, action.name, self.loop.now + action.timeout))
        elif isinstance(action, actions.Cancel):
            if cancelled := self._tasks.pop(action.target, None):
                result = Failed("cancelled", cancelled=True)
                self.loop.after(0.001, self.when_awake, self._finish, *cancelled[1:], result)
        elif isinstance(action, actions.Exit):
            if action.failed and not self.host.term:
                self.world.say(f"an operator empties {self.host.name}, whose bootstrap came second")
                self.host.wipe()
            elif action.failed:
                raise Violation("recovery", f"{self.host.name} gave up: {action.reason}")
            self.host.kill_agent()
            self.loop.after(1, self.host.start_agent)
        elif not isinstance(action, actions.Note):
            self._send(Request(action, began, ETCD, self.loop.now + ETCD_TIMEOUT))

    def _step(self, lane: str | None, task: tuple[Steps, Action, float]) -> None:
        if self._tasks.get(lane) is not task:
            return
        steps, action, began = task
        if self.host.flaky and self.world.random.random() < 0.2:
            del self._tasks[lane]
            self.loop.after(0.001, self.when_awake, self._finish, action, began, Failed("error"))
            return
        try:
            delay = next(steps) * (0.5 + self.world.random.random())
        except StopIteration as end:
            del self._tasks[lane]
            self._finish(action, began, end.value)
        else:
            self.loop.after(delay, self.when_awake, self._step, lane, task)

    def _finish(self, action: Action, began: float, result: object) -> None:
        if isinstance(result, Cluster):
            changed = result.config and result.config != self.host.node.config
            if result.config and changed and self.state.supersedes(result, began):
                settings = result.config["settings"]
                self.host.node = replace(self.host.node, settings=settings, config=result.config)
                self.tell(self.host.node)
        elif isinstance(action, actions.Change | actions.Remember):
            self._look()
        self.tell(Done(action, began, result))

    def _send(self, request: Request) -> None:
        latency = self.world.network.latency(self.host.name, request.target)
        if self.world.holds_back(self.host, request.action, self._arrive, request):
            latency = LOST
        self._travel(request, latency, self._arrive, request)

    def _travel(
        self, request: Request, delay: float, call: Callable[..., None], *args: Any
    ) -> None:
        if self.loop.now + delay > request.deadline:
            self._time_out(request)
        if delay != LOST:
            self.loop.after(delay, call, *args)

    def _time_out(self, request: Request) -> None:
        delay = max(0.0, request.deadline - self.loop.now)
        self.loop.after(delay, self.when_awake, self._settle, request, TIMED_OUT)

    def _arrive(self, request: Request) -> None:
        if request.target == ETCD:
            if self.world.etcd.up:
                self._reply(request, self._ask_etcd(request.action))
            else:
                self._time_out(request)
            return
        host = self.world.hosts[request.target]
        if not host.powered or host.frozen or (host.agent and host.agent.frozen):
            self._time_out(request)
        if peer := host.agent:
            peer.when_awake(lambda: self._reply(request, peer.answer(request.action)))
        elif host.powered:
            self._reply(request, REFUSED)

    def _reply(self, request: Request, result: object) -> None:
        latency = self.world.network.latency(request.target, self.host.name)
        self._travel(request, latency, self.when_awake, self._settle, request, result)

    def _settle(self, request: Request, result: object) -> None:
        if not request.settled:
            request.settled = True
            self._finish(request.action, request.began, result)

    def _ask_etcd(self, action: Action) -> object:
        etcd = self.world.etcd
        match action:
            case actions.Read():
                return etcd.view
            case actions.Write():
                return etcd.write(action.expect, action.changes)
            case actions.Renew():
                return etcd.renew(action.lease, action.ttl)
            case actions.Revoke():
                etcd.revoke(action.lease)
                return None
        raise NotImplementedError(action)

    def answer(self, action: Action) -> object:
        state, now = self.state, self.host.clock()
        match action:
            case actions.SendHeartbeat():
                if promises.accept_heartbeat(state, action.heartbeat, now):
                    return None  # a promise only puts decisions off
                self._wake_within(self.world.reaction_time)
                return REFUSED
            case actions.Poll():
                if action.seal:
                    promises.accept_seal(state, action.seal, now)
                    self._decide()
                return promises.report(state, now)
            case actions.CallFailsafe():
                answer = promises.accept_failsafe(state, action.call, now)
                self._wake_within(self.world.reaction_time)
                accepted = answer is promises.FailsafeAnswer.ACCEPTED
                return state.local.position if accepted else Failed(answer.value)
        raise NotImplementedError(action)
