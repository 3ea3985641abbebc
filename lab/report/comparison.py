"""Two sets of runs side by side."""

from collections.abc import Iterable
from pathlib import Path

from lab.report.blocks import setting
from lab.report.groups import Collection, Group
from lab.report.markup import paragraphs, section, table, text
from lab.report.runs import NOTHING, in_table_order


def compare(left_dirs: Iterable[Path], right_dirs: Iterable[Path]) -> str:
    """Markdown: the settings that differ, then each experiment's medians and ranges."""
    sides = [Collection.load(left_dirs), Collection.load(right_dirs)]
    heads = [
        f"{name}: {text(' / '.join(dict.fromkeys(run.setup for run in side.runs)))}"
        for name, side in zip(("Left", "Right"), sides, strict=True)
    ]
    parts = [
        "# Comparison",
        "Each figure is the median of the finished runs, with the least and the most.",
        section("## Settings that differ", table(["Setting", *heads], _differences(sides))),
    ]
    for experiment in dict.fromkeys(s.experiment for side in sides for s in side.groups):
        groups = [
            Group([run for run in side.runs if run.field("experiment") == experiment])
            for side in sides
        ]
        parts.append(section(f"## {text(experiment)}", table(["Figure", *heads], _rows(groups))))
    parts += [
        section(f"## Broken and failed runs, {name}", side.troubles())
        for name, side in zip(("left", "right"), sides, strict=True)
    ]
    return paragraphs(*parts) + "\n"


def _differences(sides: list[Collection]) -> list[list[str]]:
    settings = [
        [
            {**(r.header.get("settings") or {}), **(r.header.get("versions") or {})}
            for r in side.runs
        ]
        for side in sides
    ]
    rows = []
    for name in dict.fromkeys(name for side in settings for of_run in side for name in of_run):
        left, right = (
            " / ".join(sorted({text(setting(of_run.get(name, NOTHING))) for of_run in side}))
            for side in settings
        )
        if left != right:
            rows.append([text(name), left, right])
    return rows


def _rows(groups: list[Group]) -> list[list[str]]:
    spreads = [group.spreads() for group in groups]
    return [
        ["Verdicts", *(group.verdicts() for group in groups)],
        ["Runs", *(group.run_count() for group in groups)],
        *(
            [text(label), *(text(side.get(label, NOTHING)) for side in spreads)]
            for label in in_table_order(label for side in spreads for label in side)
        ),
    ]
