"""Draws a schedule of overlapping faults from a seed, and writes it as an experiment file.

Running that file is the chaos run, so what is saved for replay is exactly what ran.
"""

import random
from collections.abc import Iterator

from lab.stand import Stand

_RECOVERY_S = 4.0  # a guess, to fit the rounds to the minutes asked for
_FAULT_S = 0.5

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


def source(seed: int, minutes: float, stand: Stand) -> str:
    dice = random.Random(seed)
    lines = [
        "from lab.api import Run, experiment, faults",
        "",
        "",
        f"@experiment(stand={{'nodes': {stand.nodes}, 'small_disk': True}})",
        "def chaos(run: Run) -> None:",
        f'    """Random overlapping faults from seed {seed}, for about {minutes:g} minutes."""',
        "    run.bank()",
    ]
    left = 60 * minutes
    while left > 0:
        lines += ["", "    leader, standbys = run.leader, run.standbys"]
        for step, seconds in _round(dice, stand):
            lines.append(f"    {step}")
            left -= seconds
    return "\n".join([*lines, "", "    run.finish(check_replicas=True)", "    run.expect_safe()\n"])


def _round(dice: random.Random, stand: Stand) -> Iterator[tuple[str, float]]:
    """Up to three faults, each on a host of its own, then a demand for recovery."""
    hosts = [f"standbys[{index}]" for index in range(stand.nodes - 1)]
    dice.shuffle(hosts)
    hosts.insert(0 if dice.random() < 0.6 else 1, "leader")
    openers = _OPENERS + (_OF_OUR_AGENT if stand.agent == "ha" else ())
    etcd_is_free = stand.etcd_apart
    injected: list[str] = []
    for name, node in zip("abc"[: dice.choice((1, 2, 2, 3))], hosts, strict=False):
        kinds: tuple[str, ...] = _OF_A_NODE
        if not injected and dice.random() < 0.4:
            kinds = openers
        elif etcd_is_free and dice.random() < 0.25:
            kinds, etcd_is_free = _OF_ETCD, False
        fault = dice.choice(kinds).format(
            node=node,
            etcd=repr(dice.choice(("etcd-leader", *stand.etcd_names))),
            delay=dice.choice((0.05, 0.3, 1)),
            loss=dice.choice((5, 20, 50)),
        )
        etcd_is_free &= "FullQuota" not in fault  # its heal needs every member
        injected.append(name)
        yield f"{name} = run.inject(faults.{fault})", _FAULT_S
        yield from _pause(dice.choice((0, 0.1, 0.5, 1.9, 2.1, 3)) * dice.uniform(0.9, 1.1))
    yield from _pause(dice.uniform(20, 35) if dice.random() < 0.1 else dice.uniform(0, 5))
    dice.shuffle(injected)
    for name in injected[:-1]:
        yield f"run.heal({name})", _FAULT_S
        yield from _pause(dice.uniform(0, 3))
    yield "run.settle()", _RECOVERY_S


def _pause(seconds: float) -> Iterator[tuple[str, float]]:
    if seconds:
        yield f"run.sleep({seconds:.2f})", seconds
