"""WAL as a history: which promotions it went through, and where it ends."""

from typing import NamedTuple

from ha.core.cluster import Fork

RECORD = 10


class Branch(NamedTuple):
    """Two promotions may pick the same timeline number, so `identity` tells them apart."""

    identity: int
    start: int


class Wal(NamedTuple):
    branches: tuple[Branch, ...] = ()
    end: int = 0

    @property
    def timeline(self) -> int:
        return len(self.branches)

    @property
    def forks(self) -> tuple[Fork, ...]:
        return tuple(Fork(n, b.start, "promoted") for n, b in enumerate(self.branches[1:], 1))

    def appended(self) -> "Wal":
        return Wal(self.branches, self.end + RECORD)

    def forked(self, identity: int) -> "Wal":
        return Wal((*self.branches, Branch(identity, self.end)), self.end + RECORD)

    def holds(self, other: "Wal") -> bool:
        shared = len(other.branches)
        if self.branches[:shared] != other.branches:
            return False
        return other.end <= (self.branches[shared].start if self.timeline > shared else self.end)
