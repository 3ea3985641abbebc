"""The benchmark's chart: each scenario's outage, on a logarithmic scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lab.report.groups import Spread
from lab.report.markup import Picture
from lab.report.runs import quantity

WIDTH, LEFT, RIGHT, TOP, ROW, GAP = 900, 350, 820, 74, 20, 5
_SHORTEST_S = 0.01
_COLOURS = {"ha": "blue", "patroni": "orange"}


@dataclass(frozen=True)
class Bar:
    agent: str
    label: str
    outage: Spread | None
    target_s: float | None
    unsafe: bool


def draw_outages(experiments: dict[str, list[Bar]]) -> str:
    bars = [bar for of_experiment in experiments.values() for bar in of_experiment]
    bottom = TOP + len(bars) * ROW + len(experiments) * (GAP + 6)
    title = "Outage that clients saw: median and range, shorter is better"
    picture = Picture(title, WIDTH, bottom + 30)
    picture.label(16, 24, title, bold=True)
    x = picture.legend(16, 45, [("ha", "blue"), ("Patroni", "orange")])
    _draw_target(picture, x + 5, 41)
    picture.label(x + 16, 45, "target median", "muted")
    scale = _Scale(bars)

    y = TOP
    for experiment, of_experiment in experiments.items():
        height = len(of_experiment) * ROW + 6
        picture.box(10, y, WIDTH - 20, height, "band", radius=4)
        for tick in scale.ticks:
            picture.box(scale.x(tick) - 0.5, y, 1, height, "grid")
        picture.label(16, y + 17, experiment[:30], bold=True)
        for index, bar in enumerate(of_experiment):
            _draw_bar(picture, scale, bar, y + 3 + (index + 0.5) * ROW)
        y += height + GAP
    for tick in scale.ticks:
        for y in (TOP - 6, bottom + 14):
            picture.label(scale.x(tick), y, f"{tick:g} s", "muted", "middle")
    picture.label(16, bottom + 14, "logarithmic scale", "muted")
    return picture.svg()


class _Scale:
    def __init__(self, bars: Sequence[Bar]) -> None:
        values = [1.0, *(bar.target_s for bar in bars if bar.target_s)]
        values += [s for bar in bars if bar.outage for s in (bar.outage.least, bar.outage.most)]
        self._least, self._most = max(_SHORTEST_S, min(values) / 1.5), max(values)
        ticks = (m * 10.0**power for power in range(-2, 5) for m in (1, 3))
        self.ticks = [tick for tick in ticks if self._least <= tick <= self._most]

    def x(self, seconds: float) -> float:
        share = math.log(max(seconds, self._least) / self._least, self._most / self._least)
        return LEFT + share * (RIGHT - LEFT)


def _draw_target(picture: Picture, x: float, y: float) -> None:
    picture.box(x - 1, y - 8, 2, 16, "green")


def _draw_bar(picture: Picture, scale: _Scale, bar: Bar, y: float) -> None:
    picture.label(LEFT - 10, y + 4, bar.label, "muted", anchor="end")
    if bar.outage is None:
        picture.label(LEFT, y + 4, "not measured", "muted")
        return
    colour = _COLOURS.get(bar.agent, "purple")
    least, most = scale.x(bar.outage.least), scale.x(bar.outage.most)
    picture.box(LEFT, y - 0.5, least - LEFT, 1, "grid")  # leads the eye from the label
    if bar.target_s:
        _draw_target(picture, scale.x(bar.target_s), y)
    picture.box(least, y - 1.5, most - least, 3, colour)
    picture.box(scale.x(bar.outage.median) - 4.5, y - 4.5, 9, 9, colour, radius=4.5)
    picture.label(WIDTH - 18, y + 4, quantity(bar.outage.median, "s"), anchor="end", bold=True)
    if bar.unsafe:
        picture.label(least - 8, y - 2, "unsafe", "red", anchor="end", bold=True)
