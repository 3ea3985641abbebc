"""The picture of a run: one lane per node, with its faults, role, leader key and writes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from lab.history import Event, History, ended_at
from lab.judge.faults import FaultSpan, fault_spans
from lab.judge.figures import Window
from lab.judge.writers import Writers
from lab.report.markup import CHARACTER_WIDTH, Picture
from lab.report.runs import Run, quantity

WIDTH, LEFT, RIGHT, TOP = 900, 118, 880, 64
NODE_HEIGHT, OTHER_HEIGHT, CLIENTS_HEIGHT, GAP = 74, 26, 42, 5

# Role: (colour of the bar, colour of its label, label).
_ROLES = {
    "primary": ("blue", "paper", "primary"),
    "streaming": ("pale-blue", "ink", "streaming"),
    "standby": ("yellow", "ink", "not streaming"),
    "down": ("grid", "muted", "no answer"),
}
# Later ones are drawn on top. Outcome: (colour, height).
_WRITES = {
    "failed": ("grey", 6),
    "unknown": ("ink", 6),
    "warning": ("orange", 10),
    "acknowledged": ("green", 10),
    "lost": ("red", 14),
}


def draw_lanes(run: Run, history: History) -> str:
    return _Lanes(run, history).draw()


class _Lanes:
    def __init__(self, run: Run, history: History) -> None:
        self.run, self.history = run, history
        self.window = Window.of(history)
        self.start = min(history.header["t"], self.window.start)
        last = [e for kind in ("write", "role", "heal") for e in history.of(kind)[-1:]]
        self.end = max(self.start + 1, self.window.stop, *map(ended_at, last))

        self.faults: dict[str, list[FaultSpan]] = defaultdict(list)
        for span in fault_spans(history):
            self.faults[span.target].append(span)
        self.writes: dict[tuple[str | None, str], set[int]] = defaultdict(set)
        lost = set(run.figures.lost_ids)
        for write in history.of("write"):
            outcome = "lost" if write["id"] in lost else write["outcome"]
            self.writes[write.get("node"), outcome].add(round(self.x(write["end"])))

        seen = sorted({e["node"] for kind in ("role", "probe") for e in history.of(kind)})
        self.nodes = list(dict.fromkeys([*(history.header.get("nodes") or []), *seen]))
        self.others = sorted(self.faults.keys() - set(self.nodes))
        self.bottom = (
            TOP
            + len(self.nodes) * (NODE_HEIGHT + GAP)
            + len(self.others) * (OTHER_HEIGHT + GAP)
            + CLIENTS_HEIGHT
            + GAP
        )
        self.title = f"{run.field('experiment')} ({run.setup})"
        self.picture = Picture(self.title, WIDTH, self.bottom + 72)

    def x(self, t: float) -> float:
        share = (t - self.start) / (self.end - self.start)
        return LEFT + min(1.0, max(0.0, share)) * (RIGHT - LEFT)

    def draw(self) -> str:
        self._heading()
        y = TOP
        tops = {}
        for node in self.nodes:
            tops[node] = y
            self._node(node, y)
            y += NODE_HEIGHT + GAP
        for other in self.others:
            self._band(other, y, OTHER_HEIGHT)
            self._faults(other, y + 2)
            y += OTHER_HEIGHT + GAP
        self._clients(y)
        self._overlaps(tops)
        self._axis()
        self._legend()
        return self.picture.svg()

    def _heading(self) -> None:
        figures, safety = self.run.figures, self.run.verdict.safety
        facts = [
            f"{name} {quantity(value, unit)}"
            for name, value, unit in [
                ("outage", figures.outage, "s"),
                ("acknowledged writes", figures.acknowledged, ""),
                ("lost", figures.lost, ""),
                ("two writers", figures.overlap, "s"),
            ]
            if value is not None
        ]
        colour = {"safe": "green", "unsafe": "red", "unknown": "orange"}[safety]
        self.picture.label(16, 24, self.title, bold=True)
        self.picture.label(RIGHT, 24, safety.upper(), colour, anchor="end", bold=True)
        self.picture.label(16, 43, " · ".join(facts), "muted")

    def _band(self, name: str, y: float, height: float) -> None:
        self.picture.box(10, y, WIDTH - 20, height, "band", radius=4)
        self.picture.label(16, y + 17, name[:15], bold=True)

    def _bar(self, start: float, end: float, y: float, height: float, colour: str) -> float:
        """Draw a period, unless it is out of the picture; returns its width."""
        if end < self.start or start > self.end:
            return 0
        width = max(1.5, self.x(end) - self.x(start))
        self.picture.box(self.x(start), y, width, height, colour)
        return width

    def _node(self, node: str, y: float) -> None:
        self._band(node, y, NODE_HEIGHT)
        for name, offset in (("role", 35), ("leader key", 52), ("writes", 67)):
            self.picture.label(LEFT - 8, y + offset, name, "muted", anchor="end")
        self._faults(node, y)

        roles = [role for role in self.history.of("role") if role["node"] == node]
        # A new timeline alone is no new role.
        changes = [next(same) for _, same in groupby(roles, key=lambda role: role["role"])]
        for role, until in self._periods(changes):
            colour, ink, words = _ROLES.get(role["role"], _ROLES["down"])
            if self._bar(role["t"], until, y + 22, 18, colour) > len(words) * CHARACTER_WIDTH + 6:
                self.picture.label(self.x(role["t"]) + 5, y + 35, words, ink)

        for change, until in self._periods(self.history.keys("leader")):
            if change["value"] == node:
                self._bar(change["t"], until, y + 47, 3, "purple")
        renewals = [r["t"] for r in self.history.of("renewal") if r["node"] == node]
        for x in sorted({round(self.x(t)) for t in renewals if self.start <= t <= self.end}):
            self.picture.box(x - 1, y + 44, 2, 9, "purple")
        self._writes(node, y + 63)

    def _clients(self, y: float) -> None:
        self._band("clients", y, CLIENTS_HEIGHT)
        if any(node is None for node, _ in self.writes):
            self.picture.label(LEFT - 8, y + 35, "unserved", "muted", anchor="end")
        self._writes(None, y + 31)
        began, outage = self.run.figures.outage_began, self.run.figures.outage
        if began is not None and outage is not None:
            middle = self.x(began) + self._bar(began, began + outage, y + 19, 2, "ink") / 2
            for end in (began, began + outage):
                self._bar(end, end, y + 16, 8, "ink")
            words = f"outage {quantity(outage, 's')}"
            self.picture.label(min(middle, RIGHT - 40), y + 13, words, anchor="middle", bold=True)

    def _periods(self, changes: list[Event]) -> Iterator[tuple[Event, float]]:
        return zip(changes, [*(change["t"] for change in changes[1:]), self.end], strict=False)

    def _faults(self, target: str, y: float) -> None:
        labelled_until = 0.0
        for span in self.faults.get(target, []):
            name, x = span.fault["name"], self.x(span.fault["t"])
            width = len(name) * CHARACTER_WIDTH
            self._bar(span.fault["t"], span.healed_at, y + 16, 4, "orange")
            if (x := min(x + 3, RIGHT - width)) >= labelled_until:
                self.picture.label(x, y + 12, name, "orange")
                labelled_until = x + width + 4

    def _writes(self, node: str | None, middle: float) -> None:
        for outcome, (colour, height) in _WRITES.items():
            for first, last in _stretches(self.writes.get((node, outcome), ())):
                self.picture.box(first - 1, middle - height / 2, last - first + 2, height, colour)

    def _overlaps(self, tops: dict[str, int]) -> None:
        labelled_until = 0.0
        for overlap in Writers(self.history).overlaps:
            if overlap.within_thaw_grace:
                continue
            x, width = self.x(overlap.start), max(2, self.x(overlap.end) - self.x(overlap.start))
            for node in overlap.nodes:
                self.picture.box(x, tops[node], width, NODE_HEIGHT, "red", opacity=0.2)
            # Above the lanes, where it fits however short the overlap is.
            if (middle := min(x + width / 2, RIGHT - 30)) - 40 >= labelled_until:
                self.picture.label(middle, TOP - 4, "two writers", "red", "middle", bold=True)
                labelled_until = middle + 40

    def _axis(self) -> None:
        origin, step = self.window.start, _tick_step(self.end - self.start)
        first, last = math.ceil((self.start - origin) / step), int((self.end - origin) // step)
        for tick in range(first, last + 1):
            x = self.x(origin + tick * step)
            self.picture.box(x - 0.5, TOP, 1, self.bottom - TOP, "grey", opacity=0.25)
            self.picture.label(x, self.bottom + 14, f"{tick * step:g}", "muted", "middle")
        since = "s from start" if self.window.fault_at is None else "s from fault"
        self.picture.label(16, self.bottom + 14, since, "muted")
        if self.window.fault_at is not None:
            self.picture.box(self.x(origin) - 0.5, TOP, 1, self.bottom - TOP, "orange")

    def _legend(self) -> None:
        roles = [(words, colour) for colour, _, words in _ROLES.values()]
        rows = {
            "node": [*roles, ("leader key, with renewals", "purple"), ("fault", "orange")],
            "writes": [(outcome, colour) for outcome, (colour, _) in reversed(_WRITES.items())],
        }
        for y, (name, entries) in zip((40, 59), rows.items(), strict=True):
            self.picture.label(LEFT - 8, self.bottom + y, name, "muted", anchor="end")
            self.picture.legend(LEFT, self.bottom + y, entries)


def _stretches(pixels: Iterable[int]) -> list[list[int]]:
    """Join marks that touch, so that the picture's size does not grow with the history's."""
    stretches: list[list[int]] = []
    for pixel in sorted(pixels):
        if stretches and pixel - stretches[-1][1] <= 2:
            stretches[-1][1] = pixel
        else:
            stretches.append([pixel, pixel])
    return stretches


def _tick_step(span_s: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(span_s / 12))
    return next(m * magnitude for m in (1, 2, 5, 10) if span_s / (m * magnitude) <= 12.001)
