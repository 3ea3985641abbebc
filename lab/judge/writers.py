"""Which nodes took writes when, as the probes on their loopbacks saw it.

A probe committed at some instant between its `t` and its `end`. So a node was certainly writable
by its first probe's `end` and certainly still at its last probe's `t`, and only those two
instants are ever held against it.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from lab.history import Event, History
from lab.judge.faults import FaultSpan, fault_spans

THAW_GRACE_S = 0.1
# Probes come every 10 ms. A node that answers none for this long has stopped taking writes.
SILENCE_S = 1.0


@dataclass
class Stint:
    """A node's run of accepted probes, up to the first that it refused."""

    node: str
    first_ended: float
    last_sent: float
    refused: bool = False


@dataclass(frozen=True)
class Freeze:
    node: str
    frozen_at: float
    thawed_at: float  # Infinite if it never thawed.


@dataclass(frozen=True)
class Overlap:
    nodes: tuple[str, str]
    start: float
    end: float
    within_thaw_grace: bool


class Writers:
    def __init__(self, history: History) -> None:
        self.accepted: dict[str, list[Event]] = defaultdict(list)
        self.stints: list[Stint] = []
        self._read_probes(history)
        self.freezes = [
            self._freeze(span) for span in fault_spans(history) if span.fault.get("freezes")
        ]
        self.overlaps = self._find_overlaps()

    def _read_probes(self, history: History) -> None:
        current: dict[str, Stint] = {}
        for probe in history.of("probe"):
            node, outcome = probe["node"], probe["outcome"]
            if outcome in ("acknowledged", "warning"):
                self.accepted[node].append(probe)
                if node not in current:
                    current[node] = Stint(node, probe["end"], probe["t"])
                    self.stints.append(current[node])
                current[node].last_sent = probe["t"]
            elif outcome == "failed" and node in current:
                current.pop(node).refused = True
        self.stints.sort(key=lambda stint: stint.first_ended)

    def _freeze(self, span: FaultSpan) -> Freeze:
        """A node that takes a new probe has thawed, whatever the time of the heal says."""
        probes = self.accepted.get(span.target, [])
        frozen_by = span.fault.get("confirmed") or span.fault["t"]
        index = bisect_right(probes, frozen_by, key=lambda probe: probe["t"])
        awake_by = probes[index]["end"] if index < len(probes) else math.inf
        return Freeze(span.target, span.fault["t"], min(span.healed_at, awake_by))

    def _find_overlaps(self) -> list[Overlap]:
        overlaps = []
        running: list[Stint] = []
        for later in self.stints:
            running = [stint for stint in running if stint.last_sent > later.first_ended]
            overlaps += [
                self._overlap(earlier, later)
                for earlier in running
                if earlier.first_ended < later.last_sent
            ]
            running.append(later)
        return overlaps

    def _overlap(self, earlier: Stint, later: Stint) -> Overlap:
        nodes = (earlier.node, later.node)
        both_until = min(earlier.last_sent, later.last_sent)
        # A stint of one probe ends before it begins, and then counts for that probe's duration.
        start, end = sorted((later.first_ended, both_until))
        within_grace = False
        for freeze in self.freezes:
            if freeze.node in nodes and freeze.frozen_at <= start:
                within_grace |= both_until <= freeze.thawed_at + THAW_GRACE_S
                start = min(max(start, freeze.thawed_at), end)
        return Overlap(nodes, start, end, within_grace)

    def overlap_s(self) -> float:
        """The time with two or more writers."""
        total, covered_until = 0.0, -math.inf
        for overlap in sorted(self.overlaps, key=lambda overlap: overlap.start):
            total += max(0.0, overlap.end - max(overlap.start, covered_until))
            covered_until = max(covered_until, overlap.end)
        return total

    def stint_at(self, node: str | None, moment: float) -> Stint | None:
        """The stint that `node` was in at `moment`, if it was taking writes then."""
        for stint in reversed(self.stints):
            if stint.node == node and stint.first_ended <= moment <= stint.last_sent + SILENCE_S:
                return stint
        return None

    def has_ended(self, stint: Stint, by: float) -> bool:
        """Whether the node had refused a probe, fallen silent or been succeeded by then."""
        return stint.last_sent < by and (
            stint.refused
            or stint.last_sent < by - SILENCE_S
            or any(stint.last_sent < other.first_ended <= by for other in self._others(stint))
        )

    def thaw_to_stop_s(self) -> float | None:
        """The longest that a primary, replaced while frozen, took probes after its thaw."""
        durations = [
            max(0.0, stint.last_sent - freeze.thawed_at)
            for freeze in self.freezes
            if freeze.thawed_at < math.inf
            and (stint := self.stint_at(freeze.node, freeze.frozen_at))
            and any(
                freeze.frozen_at < other.first_ended < freeze.thawed_at
                for other in self._others(stint)
            )
        ]
        return max(durations, default=None)

    def _others(self, stint: Stint) -> list[Stint]:
        return [other for other in self.stints if other.node != stint.node]
