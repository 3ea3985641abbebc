"""Draws a schedule of overlapping faults from a seed, and writes it as an experiment file.

Running that file is the chaos run, so what is saved for replay is exactly what ran.
"""

import random
from collections.abc import Iterator

from lab.stand import PROFILES, Stand

Steps = Iterator[tuple[str, float]]  # a line of the schedule, and a guess of its seconds

# Guesses, to fit the rounds to the minutes asked for.
_FAULT_S = 0.5
_POWER_CUT_S = 2.0
_FAILOVER_S = 3.0
_RECOVERY_S = 4.0
_PRODUCTION_RECOVERY_S = 10.0
_CLONE_S = 8.0
_CHECK_S = 1.0
_PRODUCTION_CHECK_S = 5.0

# These can be proved only on a whole cluster, so they open a round.
_OPENERS = (
    "KillProcess({node}, process='postmaster')",
    "FreezeProcess({node}, process='postmaster')",
    "FreezeProcess({node}, process='postgres')",
    "Partition({node}, direction='in')",
    "Partition({node}, peers='nodes', direction='out')",
    "Delay({node}, seconds={delay}, jitter={delay}, port=8008)",
    "Delay({node}, seconds={delay}, port=5432)",
    "RevokeLease({node})",
    "Switchover(leader)",
    "Compact()",
    "FullQuota()",
)
_OF_OUR_AGENT = (
    "KillProcess({node}, process='guard')",
    "KillProcess({node}, process='agent+guard')",
    "FreezeProcess({node}, process='guard')",
    "FreezeProcess({node}, process='agent+guard')",
)
_OF_A_NODE = (
    "Kill({node})",
    "PowerOff({node})",
    "Freeze({node})",
    "Disconnect({node})",
    "KillProcess({node})",
    "FreezeProcess({node})",
    "StopAgent({node})",
    "Partition({node})",
    "Partition({node}, refuse=True)",
    "Partition({node}, peers='nodes')",
    "Partition({node}, peers='etcd')",
    "Partition({node}, peers='nodes', port=8008)",
    "Partition({node}, peers='nodes', port=5432)",
    "Loss({node}, percent={loss})",
    "Busy({node}, processes=4)",
    "FullDisk({node})",
)
_OF_ETCD = ("Kill({etcd})", "Freeze({etcd})", "Partition({etcd}, peers='etcd')", "QuorumLoss()")

# Production stands only.
_SLOWING = (
    "SlowDisk({node}, seconds={flush})",
    "CpuLimit({node}, cores={cores})",
)
_LATENCY = "Latency({node}, seconds={latency}, jitter={latency})"
_DEPOSING = (
    "PowerOff(leader)",
    "PowerOff(leader)",
    "Kill(leader)",
    "Freeze(leader)",
    "Partition(leader)",
    "Disconnect(leader)",
)
_OF_THE_DELAYED = (
    "Kill({node})",
    "PowerOff({node})",
    "Freeze({node})",
    "Partition({node})",
    "KillProcess({node})",
    "StopAgent({node})",
)
# A trap gives these their target.
_INTERRUPTING = ("PowerOff()", "PowerOff()", "Kill()", "Partition()", "Freeze()", "KillProcess()")
_OF_A_SOURCE = ("Switchover()", "Switchover()", "KillProcess(process='postmaster')")
_DEPTHS_S = {"promotion": 0, "rewind": 0.6, "inconsistent": 0.3, "clone": 1.0}


def source(seed: int, minutes: float, stand: Stand) -> str:
    schedule = _Schedule(random.Random(seed), stand)
    body = ["run.bank()", *(["run.production()"] if stand.production else [])]
    left = 60 * minutes
    while left > 0:
        body += ["", "leader, standbys = run.leader, run.standbys"]
        for step, seconds in schedule.round():
            body.append(step)
            left -= seconds
    body += ["", "run.finish(check_replicas=True)", "run.expect_safe()"]
    fields = {
        "nodes": stand.nodes,
        "small_disk": schedule.small_disk,
        "production": stand.production,
        "power_cuts": stand.power_cuts,
    }
    lines = [
        *(["from lab import aiming"] if stand.production else []),
        "from lab.api import Run, experiment, faults",
        "",
        "",
        f"@experiment(stand={fields})",
        "def chaos(run: Run) -> None:",
        f'    """Random overlapping faults from seed {seed}, for about {minutes:g} minutes."""',
        *(f"    {line}".rstrip() for line in body),
    ]
    return "\n".join(lines) + "\n"


class _Schedule:
    """Every round begins on a whole cluster, destroys one disk at most, and ends in recovery."""

    def __init__(self, dice: random.Random, stand: Stand) -> None:
        self.dice = dice
        self.stand = stand
        # A production stand's WAL outgrows a small disk whenever the archive is down.
        self.small_disk = not stand.power_cuts and (stand.small_disk or not stand.production)
        ours = stand.agent == "ha"
        settings = PROFILES[stand.profile] | dict(stand.dcs)
        mode = settings.get("synchronous_mode", stand.agent != "patroni")
        self.synchronous = str(mode).lower() in ("true", "on", "quorum")
        leased = ours and self.synchronous and settings.get("peer_lease", True)
        self.failover_s = _FAILOVER_S if leased else float(settings.get("ttl", 30))
        # On a production stand switchovers have rounds of their own, and may be refused.
        openers = (kind for kind in _OPENERS if not (stand.production and "Switchover" in kind))
        self.openers = (*openers, *(_OF_OUR_AGENT if ours else ()))
        fillable = self.small_disk or stand.power_cuts
        self.of_a_node = tuple(kind for kind in _OF_A_NODE if fillable or "FullDisk" not in kind)

    def round(self) -> Steps:
        production = self.stand.production
        yield from self._production_faults() if production else self._overlap()
        yield "run.settle()", _PRODUCTION_RECOVERY_S if production else _RECOVERY_S
        yield "run.check_round()", _PRODUCTION_CHECK_S if production else _CHECK_S

    def _production_faults(self) -> Steps:
        dice = self.dice
        weights = {
            self._overlap: 5,
            self._switchovers: 3,
            self._into_a_promotion: 3,
            self._into_a_rewind: 6,
            self._into_a_clone: 2,
            self._blackout: 1,
        }
        [chosen] = dice.choices(list(weights), list(weights.values()))
        archive = dice.random() < 0.4
        if archive:
            target = dice.choice(("'nodes'", "'nodes'", "leader", "','.join(standbys)"))
            mode = dice.choice(("'hang'", "'fail'", f"'slow', seconds={dice.choice((1, 3, 8))}"))
            yield from self._inject("archive", f"Archive({target}, mode={mode})")
            yield from _pause(dice.uniform(0.5, 5))  # for a backlog to grow
        # The other rounds need a whole cluster: to cut its power, or to lose a disk of it.
        if chosen in (self._switchovers, self._into_a_promotion, self._into_a_rewind):
            yield from self._trouble_the_delayed()
        yield from chosen()
        if archive and dice.random() < 0.5:  # else it outlasts every other fault
            yield "run.heal(archive)", _FAULT_S
            yield from _pause(dice.uniform(0, 3))

    def _trouble_the_delayed(self) -> Steps:
        if self.dice.random() < 0.25:
            node = repr(self.stand.delayed_node)
            yield from self._inject("", self.dice.choice(_OF_THE_DELAYED).format(node=node))

    def _overlap(self) -> Steps:
        """Up to three faults, each on a host of its own."""
        dice, stand = self.dice, self.stand
        hosts = [f"standbys[{index}]" for index in range(stand.nodes - 1)]
        dice.shuffle(hosts)
        hosts.insert(0 if dice.random() < 0.6 else 1, "leader")
        etcd_is_free = stand.etcd_apart
        injected: list[str] = []
        for name, node in zip("abc"[: dice.choice((1, 2, 2, 3))], hosts, strict=False):
            kinds = self.of_a_node
            if not injected and dice.random() < 0.4:
                kinds = self.openers
            elif etcd_is_free and dice.random() < 0.25:
                kinds, etcd_is_free = _OF_ETCD, False
            elif stand.production and dice.random() < 0.3:
                kinds = _SLOWING if injected else (*_SLOWING, _LATENCY, self._lost_disk(node))
            fault = self._fill(dice.choice(kinds), node)
            etcd_is_free &= "FullQuota" not in fault  # its heal needs every member
            injected.append(name)
            yield from self._inject(name, fault)
            yield from _pause(dice.choice((0, 0.1, 0.5, 1.9, 2.1, 3)) * dice.uniform(0.9, 1.1))
        yield from _pause(dice.uniform(20, 35) if dice.random() < 0.1 else dice.uniform(0, 5))
        dice.shuffle(injected)
        for name in injected[:-1]:
            yield f"run.heal({name})", _FAULT_S
            yield from _pause(dice.uniform(0, 3))

    def _switchovers(self) -> Steps:
        yield from self._slowing()
        yield "aiming.attempt(run, faults.Switchover(leader))", 1.5
        yield from _pause(self.dice.uniform(0, 4))
        if self.dice.random() < 0.4:
            yield "leader = run.cluster.present.leader or leader", 0
            yield "aiming.attempt(run, faults.Switchover(leader))", 1.5
            yield from _pause(self.dice.uniform(0, 2))

    def _blackout(self) -> Steps:
        with_etcd = self.dice.random() < 0.5
        yield from self._inject("", "PowerOff('nodes,etcd')" if with_etcd else "PowerOff('nodes')")
        seconds = self.dice.uniform(0, 4)
        yield f"run.sleep({seconds:.2f})", seconds + self.failover_s

    def _into_a_promotion(self) -> Steps:
        yield from self._slowing()
        yield self._trap("promotion", "standbys")
        yield from self._inject("a", self.dice.choice(_DEPOSING))
        at = "peer" if self.stand.nodes > 2 and self.dice.random() < 0.3 else "node"
        yield from self._spring(at, self.failover_s)
        for heal in self.dice.sample(("run.heal(a)", "trap.heal()"), self.dice.choice((0, 1, 1))):
            yield heal, _FAULT_S
            yield from _pause(self.dice.uniform(1, 6))

    def _into_a_rewind(self) -> Steps:
        yield from self._slowing()
        yield from self._inject("a", self.dice.choice(_DEPOSING))
        yield "aiming.await_failover(run, leader)", self.failover_s
        yield from _pause(self.dice.uniform(0, 6))
        yield from self._into_a_rejoin(self.dice.choice(("rewind", "inconsistent")), "leader")

    def _into_a_clone(self) -> Steps:
        node = f"standbys[{self.dice.randrange(self.stand.nodes - 1)}]"
        if self.synchronous and self.dice.random() < 0.5:
            node = "leader"
        yield from self._inject("a", f"LostDisk({node})")
        if node == "leader":
            yield "aiming.await_failover(run, leader)", self.failover_s
        yield from _pause(self.dice.uniform(1, 4))
        yield from self._into_a_rejoin("clone", node)

    def _into_a_rejoin(self, phase: str, node: str) -> Steps:
        yield self._trap(phase, f"[{node}]")
        yield "run.heal(a)", _FAULT_S
        yield from self._spring(self.dice.choice(("node", "source")), _RECOVERY_S)
        if self.dice.random() < 0.3:
            yield "trap.heal()", _FAULT_S
            yield from _pause(self.dice.uniform(0, 4))

    def _trap(self, phase: str, nodes: str) -> tuple[str, float]:
        after = _DEPTHS_S[phase] * self.dice.random() ** 2  # early more often: a phase may be short
        return f"trap = aiming.Trap(run, {phase!r}, {nodes}, after={after:.2f})", _FAULT_S

    def _spring(self, at: str, wait_s: float) -> Steps:
        fault = self.dice.choice(_INTERRUPTING + (_OF_A_SOURCE if at == "source" else ()))
        yield f"trap.spring(faults.{fault}, at={at!r})", wait_s + self._seconds(fault)
        yield from _pause(self.dice.uniform(0, 8))  # often long enough for another failover

    def _slowing(self) -> Steps:
        """Now and then the whole round runs slowly, which widens every window in it."""
        if self.dice.random() < 0.3:
            standby = f"standbys[{self.dice.randrange(self.stand.nodes - 1)}]"
            kind = self.dice.choice((*_SLOWING, _LATENCY))
            everybody = "','.join([leader, *standbys])"
            node = everybody if kind == _LATENCY else self.dice.choice(("leader", standby))
            yield from self._inject("", self._fill(kind, node))
            yield from _pause(self.dice.uniform(1, 3))

    def _lost_disk(self, node: str) -> str:
        """Without synchronous replication, the leader's disk has the only copy of some commits."""
        return "LostDisk({node})" if self.synchronous or node != "leader" else "PowerOff({node})"

    def _fill(self, kind: str, node: str) -> str:
        dice = self.dice
        values = {
            "etcd": repr(dice.choice(("etcd-leader", *self.stand.etcd_names))),
            "delay": dice.choice((0.05, 0.3, 1)),
            "loss": dice.choice((5, 20, 50)),
        }
        if self.stand.production:
            values["flush"] = dice.choice((0.005, 0.02, 0.1))
            values["cores"] = dice.choice((0.15, 0.3, 0.5))
            values["latency"] = dice.choice((0.005, 0.03, 0.1))
        return kind.format(node=node, **values)

    def _inject(self, name: str, fault: str) -> Steps:
        if fault.startswith("LostDisk"):
            yield "run.cluster.wait_replayed()", _FAULT_S
        yield f"{name} = " * bool(name) + f"run.inject(faults.{fault})", self._seconds(fault)

    def _seconds(self, fault: str) -> float:
        if fault.startswith("LostDisk"):
            return _CLONE_S
        cuts = self.stand.power_cuts and fault.startswith("PowerOff")
        return _POWER_CUT_S if cuts or fault.startswith("Latency") else _FAULT_S


def _pause(seconds: float) -> Steps:
    if seconds:
        yield f"run.sleep({seconds:.2f})", seconds
