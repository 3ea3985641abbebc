"""What can go wrong. Each fault starts itself on a host, and says what it did, if anything."""

from collections.abc import Callable
from typing import Any

from ha.core.actions import Action, Write
from ha.core.events import Signal
from ha.core.local import Role
from ha.core.settings import SyncMode, Tags
from lab.simulator.host import Host
from lab.simulator.network import ETCD
from lab.simulator.world import World

Fault = Callable[[World, Host, float], str | None]


def power_off(world: World, host: Host, lasts: float) -> str:
    host.power_off()
    world.loop.after(lasts, host.revive)
    return f"{host.name} loses power for {lasts:g} s"


def freeze_host(world: World, host: Host, lasts: float) -> str:
    host.freeze()
    world.loop.after(lasts, host.thaw)
    return f"{host.name} freezes for {lasts:g} s"


def kill_agent(world: World, host: Host, lasts: float) -> str:
    host.kill_agent()
    world.loop.after(lasts, host.start_agent)
    return f"{host.name}'s agent is dead for {lasts:g} s"


def restart_agent(world: World, host: Host, lasts: float) -> str:
    return kill_agent(world, host, 0.05)


def freeze_agent(world: World, host: Host, lasts: float) -> str:
    host.freeze_agent()
    world.loop.after(lasts, host.thaw)
    return f"{host.name}'s agent freezes for {lasts:g} s"


def kill_postgres(world: World, host: Host, lasts: float) -> str:
    host.postgres.kill()
    return f"{host.name}'s PostgreSQL crashes"


def hang_postgres(world: World, host: Host, lasts: float) -> str:
    host.postgres.hung = host.postgres.pid is not None
    world.loop.after(lasts, setattr, host.postgres, "hung", False)
    return f"{host.name}'s PostgreSQL hangs for {lasts:g} s"


def slow_postgres(world: World, host: Host, lasts: float) -> str:
    host.postgres.replay_delay = host.postgres.checkpointer_delay = lasts / 4
    return f"{host.name}'s replay and checkpointer run {lasts / 4:g} s late"


def fill_disk(world: World, host: Host, lasts: float) -> str:
    host.postgres.disk_full = True
    world.loop.after(lasts, setattr, host.postgres, "disk_full", False)
    return f"{host.name}'s disk is full for {lasts:g} s"


def crash_every_primary(world: World, host: Host, lasts: float) -> str:
    def crash() -> None:
        for other in world.hosts.values():
            if other.postgres.writable and not world.healed:
                other.postgres.kill()

    for second in range(int(lasts)):
        world.loop.after(second, crash)
    return f"a query crashes whichever node is the primary, each second for {lasts:g} s"


def kill_guard(world: World, host: Host, lasts: float) -> str:
    host.kill_guard()
    return f"{host.name}'s guard is killed"


def fail_actions(world: World, host: Host, lasts: float) -> str:
    host.flaky = True
    world.loop.after(lasts, setattr, host, "flaky", False)
    return f"{host.name}'s actions on PostgreSQL fail at random for {lasts:g} s"


def retag(world: World, host: Host, lasts: float) -> str:
    upstream = world.random.choice(list(world.hosts))
    tags = world.random.choice(
        (Tags(failover_priority=0), Tags(sync_priority=0), Tags(replicatefrom=upstream), Tags(2, 2))
    )
    host.retag(tags)
    return (
        f"{host.name} is tagged failover_priority {tags.failover_priority}, "
        f"sync_priority {tags.sync_priority}, replicatefrom {tags.replicatefrom}"
    )


def _cut(world: World, links: set[tuple[str, str]], lasts: float) -> None:
    world.network.cuts |= links
    world.loop.after(lasts, world.network.cuts.difference_update, links)


def partition(world: World, host: Host, lasts: float) -> str:
    others = [name for name in (*world.hosts, ETCD) if name != host.name]
    if world.random.random() < 0.6:
        others = sorted(world.random.sample(others, world.random.randint(1, len(others))))
    way = world.random.choice(("to", "from", "to and from", "to and from"))
    links = {(host.name, other) for other in others if "to" in way}
    _cut(world, links | {(other, host.name) for other in others if "from" in way}, lasts)
    return f"{host.name} loses all packets {way} {', '.join(others)} for {lasts:g} s"


def bad_link(world: World, host: Host, lasts: float) -> str:
    network = world.network
    network.loss[host.name], network.jitter[host.name] = 0.15, 3
    for table in (network.loss, network.jitter):
        world.loop.after(lasts, table.pop, host.name, None)
    return f"{host.name}'s packets are late or lost for {lasts:g} s"


def stall_wal(world: World, host: Host, lasts: float) -> str:
    world.network.wal_stalled.add(host.name)
    world.loop.after(lasts, world.network.wal_stalled.discard, host.name)
    return f"{host.name} receives no WAL for {lasts:g} s"


def deafen_watch(world: World, host: Host, lasts: float) -> str:
    world.network.deaf_watches.add(host.name)
    return f"{host.name}'s watch goes silent"


def delay_writes(world: World, host: Host, lasts: float) -> str:
    def matches(name: str, action: Action) -> bool:
        return name == host.name and isinstance(action, Write)

    hold = world.hold(matches)
    world.loop.after(lasts / 2, setattr, hold, "active", False)
    world.loop.after(lasts, hold.release)
    return f"{host.name}'s next writes reach etcd in {lasts:g} s"


def stop_etcd(world: World, host: Host, lasts: float) -> str:
    world.etcd.up = False
    world.loop.after(2 * lasts, world.etcd.resume)
    return f"etcd is down for {2 * lasts:g} s"


def expire_early(world: World, host: Host, lasts: float) -> str:
    world.drop_leader_key()
    return "etcd revokes the leader's lease early"


def _is_spare(world: World, host: Host) -> bool:
    """Nothing could recover from losing the only copy of a commit."""
    leader = world.hosts.get(world.etcd.view.leader or "")
    campaigning = host.agent and (host.agent.state.election or host.agent.state.claim)
    led = leader is not None and leader is not host and leader.postgres.writable
    return led and not campaigning and host.postgres.role is Role.STANDBY and host.agent is not None


def wipe(world: World, host: Host, lasts: float) -> str | None:
    if not _is_spare(world, host):
        return None
    host.wipe()
    world.loop.after(0.1, host.start_agent)
    return f"{host.name}'s data directory is wiped"


def lose_etcd_data(world: World, host: Host, lasts: float) -> str | None:
    # A node with an empty directory could not tell this from a new cluster.
    if not all(other.postgres.memory.vouched for other in world.hosts.values()):
        return None
    world.lose_etcd_data()
    return "etcd loses its data"


def switch_over(world: World, host: Host, lasts: float) -> str:
    candidate = world.random.choice((None, *world.hosts))
    world.switch_over(candidate)
    return f"an operator asks for a switchover to {candidate or 'any standby'}"


def signal_agent(world: World, host: Host, lasts: float) -> str | None:
    signal = world.random.choice((Signal.SHUT_DOWN, Signal.RESTART, Signal.REINITIALIZE))
    if host.agent is None or (signal is Signal.REINITIALIZE and not _is_spare(world, host)):
        return None
    host.agent.signal(signal)
    return f"an operator sends {host.name} {signal.name}"


def reconfigure(world: World, host: Host, lasts: float) -> str | None:
    modes = [mode for mode in SyncMode if world.fence_works or mode is not SyncMode.OFF]
    choices: dict[str, list[Any]] = {
        "sync_mode": modes,
        "sync_node_count": list(range(1, len(world.hosts))),
        "sync_strict": [False, True],
        "sync_strict_auto": [False, True],
        "peer_lease": [0, 0.75, 2, 4],
        "failsafe_mode": [False, True],
        "ttl": [6, 9, 15],
        "pause": [False, True],
    }
    name = world.random.choice(list(choices))
    values = [value for value in choices[name] if value != getattr(world.settings, name)]
    if not values or not world.etcd.view.config:
        return None
    value = world.random.choice(values)
    world.configure(**{name: value})
    return f"an operator sets {name} to {value}"


# These last through a schedule, and the others strike meanwhile.
AILMENTS: tuple[Fault, ...] = (fill_disk, crash_every_primary)

WEIGHTS: dict[Fault, float] = {
    power_off: 3,
    freeze_host: 2,
    kill_agent: 2,
    restart_agent: 3,
    freeze_agent: 2,
    kill_postgres: 2,
    hang_postgres: 1,
    slow_postgres: 1,
    kill_guard: 0.5,
    fail_actions: 1,
    retag: 1.5,
    partition: 5,
    bad_link: 2,
    stall_wal: 2,
    deafen_watch: 1,
    delay_writes: 2,
    stop_etcd: 1.5,
    expire_early: 1.5,
    wipe: 1,
    lose_etcd_data: 0.5,
    switch_over: 2,
    signal_agent: 2,
    reconfigure: 5,
}
