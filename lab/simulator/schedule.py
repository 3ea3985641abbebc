"""One seed: a cluster, a few seconds of faults, and the recovery from them."""

from dataclasses import dataclass, field, replace
from random import Random

from ha.core.actions import Action, Note
from ha.core.settings import Settings, SyncMode
from lab.simulator.faults import AILMENTS, WEIGHTS
from lab.simulator.host import Host
from lab.simulator.loop import Violation
from lab.simulator.world import World

STORY_LINES = 60


@dataclass(frozen=True)
class Outcome:
    seed: int
    world: World
    violation: Violation | None

    def __str__(self) -> str:
        story = self.world.story()[-STORY_LINES:]
        return "\n".join((f"Seed {self.seed} broke {self.violation}", *story))


@dataclass
class Totals:
    schedules: int = 0
    takeovers: int = 0
    states: set[object] = field(default_factory=set)
    transitions: set[object] = field(default_factory=set)

    def add(self, world: World) -> None:
        states, transitions = world.coverage()
        self.schedules += 1
        self.takeovers += world.judge.takeovers
        self.states |= states
        self.transitions |= transitions

    def __str__(self) -> str:
        return (
            f"{self.schedules} schedules, {self.takeovers} takeovers, "
            f"{len(self.states)} states, {len(self.transitions)} transitions"
        )


def run(seed: int, nodes: int | None = None) -> Outcome:
    world = _draw_world(seed, nodes)
    try:
        if world.random.random() < 0.95:
            world.settle()
        _draw_ailment(world, seed)
        _inject_faults(world)
        world.heal()
        world.settle()
        if world.random.random() < 0.2:
            _lose_the_leader(world)
    except Violation as violation:
        return Outcome(seed, world, violation)
    return Outcome(seed, world, None)


def _draw_world(seed: int, nodes: int | None) -> World:
    random = Random(f"world {seed}")
    drawn = random.choices((2, 3, 4, 5, 6, 7), (12, 66, 10, 8, 2, 2))[0]
    nodes = nodes or drawn
    settings = Settings(
        ttl=6,
        loop_wait=2,
        retry_timeout=2,
        primary_start_timeout=5,
        peer_lease=random.choice((0, 1, 2, 2)),
        sync_mode=random.choices(list(SyncMode), (1, 2, 7))[0],
        sync_strict=random.random() < 0.2,
        sync_node_count=random.choice((1, 1, random.randrange(1, nodes))),
        failsafe_mode=random.random() < 0.6,
        sync_strict_auto=seed % 3 != 0,
    )
    world = World(nodes, settings, seed)
    rewinds, pre_promote = random.random() < 0.85, random.random() < 0.15
    for host in world.hosts.values():
        host.node = replace(
            host.node,
            may_rewind=rewinds,
            may_replace_diverged=not rewinds,
            has_pre_promote=pre_promote,
        )
    world.reaction_time = random.choice((0, 0.002, 0.002, 0.01))
    world.fence_works = not (settings.synchronous and random.random() < 0.2)
    world.say(
        f"{nodes} nodes, synchronous_mode {settings.sync_mode.value} "
        f"({settings.sync_node_count}{', strict' * settings.sync_strict}"
        f"{', strict auto' * settings.sync_strict_auto}), "
        f"peer_lease {settings.peer_lease}{', failsafe' * settings.failsafe_mode}"
        f"{', and a primary never stops' * (not world.fence_works)}"
    )
    return world


def _draw_ailment(world: World, seed: int) -> None:
    random = Random(f"ailment {seed}")
    if seed % 8 == 0:
        host = world.hosts[random.choice((world.etcd.view.leader or "a", *world.hosts))]
        world.say(str(random.choice(AILMENTS)(world, host, random.choice((3, 8)))))


def _inject_faults(world: World) -> None:
    """Some faults come at random, and some just after a decision, when they hurt most."""
    random, ambushes = world.random, world.random.choice((0, 2, 4, 10))
    active = True
    # A few kinds at a time meet in ways that an even mix of them all rarely does.
    kinds = random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=random.choice((3, 5, 30)))

    def strike(host: Host) -> None:
        fault = random.choice(kinds)
        if active and (text := fault(world, host, random.choice((0.3, 1, 2.5, 4, 8)))):
            world.say(text)

    def ambush(host: Host, action: Action) -> None:
        nonlocal ambushes
        if ambushes and not isinstance(action, Note) and random.random() < 0.25:
            ambushes -= 1
            world.loop.after(random.choice((0, 0.001, 0.02, 0.08)), strike, host)

    world.on_decision = ambush
    for _ in range(random.choice((2, 3, 4, 6, 12))):
        leader = world.hosts.get(world.etcd.view.leader or "")
        anyone = random.choice(list(world.hosts.values()))
        strike(leader if leader and random.random() < 0.5 else anyone)
        world.loop.run(random.choice((0.02, 0.3, 1, 2.5)) * random.uniform(0.5, 1.5))
    world.loop.run(random.choice((0.5, 2.5, 2.5, 7)))
    active = False


def _lose_the_leader(world: World) -> None:
    """A cluster that has recovered can fail over again, and in good time."""
    view, settings = world.etcd.view, world.settings
    leader = world.hosts[view.leader or ""]
    leader.scrapped = True
    leader.power_off()
    world.say(f"{view.leader} loses power for good")
    takeovers, lost_at, limit = world.judge.takeovers, world.loop.now, 0.0
    while world.judge.takeovers == takeovers:
        # A withdrawal of the lease that the leader had already sent may still commit.
        sync = world.etcd.view.sync
        if not limit or (sync and sync.leader == view.leader):
            lease = sync.peer_lease if sync else 0
            limit = (lease or 2 * settings.ttl) + settings.retry_timeout + settings.patience + 1
        if world.loop.now > lost_at + limit:
            raise Violation("speed", f"nobody took over within {limit:g} s")
        world.loop.run(0.25)
