"""Who can reach whom, and how long a message takes."""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lab.simulator.host import Host

ETCD = "etcd"
LOST = float("inf")


class Network:
    def __init__(self, random: Random) -> None:
        self._random = random
        self.cuts: set[tuple[str, str]] = set()  # from, to
        self.delays: dict[str, float] = {}  # of everything that this node sends
        self.jitter: dict[str, float] = {}  # the longest extra delay, to or from this node
        self.loss: dict[str, float] = {}
        self.wal_stalled: set[str] = set()
        self.deaf_watches: set[str] = set()

    def cut(self, one: str, *others: str) -> None:
        for other in others:
            self.cuts |= {(one, other), (other, one)}

    def heal(self) -> None:
        for faults in (self.cuts, self.delays, self.jitter, self.loss, self.wal_stalled):
            faults.clear()
        self.deaf_watches.clear()

    def latency(self, sender: str, receiver: str) -> float:
        if (sender, receiver) in self.cuts:
            return LOST
        draw = self._random.random
        latency = 0.0002 + 0.0003 * draw() + self.delays.get(sender, 0)
        if self.loss and draw() < self.loss.get(sender, 0) + self.loss.get(receiver, 0):
            return LOST
        if self.jitter:
            latency += draw() ** 3 * (self.jitter.get(sender, 0) + self.jitter.get(receiver, 0))
        return latency

    def connects(self, one: Host, other: Host) -> bool:
        if not (one.powered and other.powered) or one.frozen or other.frozen:
            return False
        return (one.name, other.name) not in self.cuts and (other.name, one.name) not in self.cuts

    def carries_wal(self, source: Host, standby: Host) -> bool:
        return standby.name not in self.wal_stalled and self.connects(source, standby)
