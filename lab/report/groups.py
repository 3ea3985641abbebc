"""Many runs of one scenario, and the statistics over them."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lab.history import HistoryError
from lab.report.markup import table, text
from lab.report.runs import NOTHING, Run, load_for_publishing, quantity, without_paths


class Scenario(NamedTuple):
    experiment: str
    agent: str
    profile: str


@dataclass(frozen=True)
class Spread:
    median: float
    least: float
    most: float
    count: int
    unit: str

    def __str__(self) -> str:
        median = quantity(self.median, self.unit)
        if self.least == self.most:
            return median
        return f"{median} ({quantity(self.least)} to {quantity(self.most)})"


@dataclass
class Group:
    runs: list[Run] = field(default_factory=list)

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.finished]

    @property
    def broken(self) -> list[Run]:
        return [run for run in self.runs if not run.finished]

    def spreads(self) -> dict[str, Spread]:
        """Each numeric figure of the finished runs, by label."""
        values: dict[tuple[str, str], list[float]] = defaultdict(list)
        for run in self.finished:
            for reading in run.readings():
                if isinstance(reading.value, int | float):
                    values[reading.label, reading.unit].append(reading.value)
        return {
            label: Spread(statistics.median(seen), min(seen), max(seen), len(seen), unit)
            for (label, unit), seen in values.items()
        }

    def total(self, figure: str) -> int | None:
        """A count summed over all runs: what a broken run lost is still lost."""
        counts = [n for run in self.runs if (n := getattr(run.figures, figure)) is not None]
        return sum(counts) if counts else None

    def run_count(self) -> str:
        return f"{len(self.finished)}" + f" + **{len(self.broken)} broken**" * bool(self.broken)

    def verdicts(self) -> str:
        seen = [run.verdict.safety for run in self.runs]
        counts = (f"{seen.count(s)} {s}" for s in ("unsafe", "unknown", "safe") if s in seen)
        return ", ".join(counts) or NOTHING


@dataclass(frozen=True)
class Collection:
    groups: dict[Scenario, Group]
    unreadable: dict[str, str]

    @classmethod
    def load(cls, run_dirs: Iterable[Path]) -> "Collection":
        collection = cls({}, {})
        for run_dir in run_dirs:
            try:
                run = Run.of(run_dir.name, load_for_publishing(run_dir))
            except HistoryError as error:
                collection.unreadable[run_dir.name] = without_paths(str(error))
                continue
            scenario = Scenario(*map(run.field, Scenario._fields))
            collection.groups.setdefault(scenario, Group()).runs.append(run)
        return collection

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups.values() for run in group.runs]

    def troubles(self) -> str:
        """A table of the runs that broke, could not be read or failed an expectation."""
        rows = [[name, NOTHING, why] for name, why in self.unreadable.items()]
        for run in self.runs:
            reasons = run.errors or ([] if run.finished else ["it did not finish"])
            failed = [f"failed: {e['text']}" for e in run.expectations if not e["passed"]]
            if reasons or failed:
                scenario = f"{run.field('experiment')} ({run.setup})"
                rows.append([run.name, scenario, "; ".join(reasons + failed)])
        return table(["Run", "Scenario", "What went wrong"], ([*map(text, row)] for row in rows))
