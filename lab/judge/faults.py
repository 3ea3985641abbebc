"""When each fault was in force on each of its targets."""

import math
from dataclasses import dataclass

from lab.history import Event, History


@dataclass(frozen=True)
class FaultSpan:
    fault: Event
    target: str
    healed_at: float  # Infinite if it never was.


def fault_spans(history: History) -> list[FaultSpan]:
    """Pair each fault with the next heal of the same name and target, in order of injection."""
    spans = []
    next_heal: dict[tuple[str, str], float] = {}
    events = sorted(history.of("fault") + history.of("heal"), key=lambda event: event["t"])
    for event in reversed(events):
        for target in reversed(event["targets"]):
            if event["kind"] == "heal":
                next_heal[event["name"], target] = event["t"]
            else:
                healed_at = next_heal.get((event["name"], target), math.inf)
                spans.append(FaultSpan(event, target, healed_at))
    return spans[::-1]
