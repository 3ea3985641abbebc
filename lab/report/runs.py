"""A judged run, small enough that a benchmark can hold hundreds, and its figures in words."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lab.history import FORMAT, Event, History
from lab.judge import Figures, Verdict, judge, measure

NOTHING = "-"
AGENT_NAMES = {"patroni": "Patroni"}

# Field of Figures: (label, unit). The order is that of the tables.
FIGURES = {
    "outage": ("Outage", "s"),
    "lost": ("Acknowledged writes lost", ""),
    "overlap": ("Time with two writers", "s"),
    "old_leader": ("Old leader", ""),
    "new_leader": ("New leader", ""),
    "fault_phase": ("Last renewal to fault", "s"),
    "failover_latency": ("Fault to new leader key", "s"),
    "first_write_latency": ("Fault to new leader's first write", "s"),
    "failover_from_renewal": ("Last renewal to new leader key", "s"),
    "demote": ("Fault to demotion", "s"),
    "demote_from_renewal": ("Last renewal to demotion", "s"),
    "no_primary": ("Time with no primary", "s"),
    "thaw_to_stop": ("Thaw to last write", "s"),
    "rejoin": ("Time to stream again", "s"),
    "leader_changes": ("Leader changes", ""),
    "demotions": ("Demotions", ""),
    "final_timeline": ("Final timeline", ""),
    "acknowledged": ("Writes acknowledged", ""),
    "warned": ("Writes acknowledged with a warning", ""),
    "failed": ("Writes failed", ""),
    "unknown": ("Writes of unknown outcome", ""),
    "lost_inside": ("Lost writes of the inside client", ""),
    "lost_with_warning": ("Lost writes that had a warning", ""),
    "divergence_bytes_before_recovery": ("WAL past the fork, before recovery", "bytes"),
    "divergence_bytes_after_recovery": ("WAL past the fork, after recovery", "bytes"),
    "divergence_commits": ("Commits past the fork", ""),
}

# Two or more segments, so that /sync stays; /service/ is etcd's namespace.
_ABSOLUTE_PATH = re.compile(r"(?<![\w/.])/(?!service/)(?:[^\s/'\"]+/)+(?=[^\s/])")


@dataclass(frozen=True)
class Reading:
    """One figure of one run, under the name by which a published figure refers to it."""

    name: str
    label: str
    value: Any
    unit: str

    def __str__(self) -> str:
        return quantity(self.value, self.unit)


@dataclass(frozen=True)
class Run:
    name: str
    header: Event
    figures: Figures
    verdict: Verdict
    expectations: list[Event]
    errors: list[str]
    finished: bool
    phases: dict[str, float]
    own_figures: list[Reading]
    caveats: list[str]

    @classmethod
    def of(cls, name: str, history: History) -> "Run":
        figures = measure(history)
        errors = [error["text"] for error in history.of("error")]
        return cls(
            name=name,
            header=history.header,
            figures=figures,
            verdict=judge(history),
            expectations=history.of("expectation"),
            errors=errors,
            finished=not errors and bool(history.of("final") or history.marks("stop")),
            phases=_phases(history, figures),
            own_figures=[
                Reading(own["name"], own["name"], own["value"], own.get("unit") or "")
                for own in history.of("figure")
            ],
            caveats=_caveats(history),
        )

    def field(self, name: str) -> str:
        """A text field of the header."""
        return str(self.header.get(name) or "")

    @property
    def agent_name(self) -> str:
        return AGENT_NAMES.get(self.field("agent"), self.field("agent"))

    @property
    def setup(self) -> str:
        return ", ".join(filter(None, [self.agent_name, self.field("profile")]))

    @property
    def outcome(self) -> str:
        return "broken" if self.errors else "passed" if self.verdict.passed else "failed"

    def readings(self) -> list[Reading]:
        """Every figure that applies to this run."""
        measured = [
            Reading(name, label, value, unit)
            for name, (label, unit) in FIGURES.items()
            if (value := getattr(self.figures, name)) is not None
        ]
        phases = [Reading(name, f"Phase: {name}", s, "s") for name, s in self.phases.items()]
        return measured + phases + self.own_figures

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "run": {key: value for key, value in self.header.items() if key != "kind"},
            "outcome": self.outcome,
            "verdict": asdict(self.verdict),
            "figures": asdict(self.figures),
            "phases": self.phases,
            "own_figures": {r.name: {"value": r.value, "unit": r.unit} for r in self.own_figures},
            "expectations": [
                {key: expectation.get(key) for key in ("text", "passed", "detail")}
                for expectation in self.expectations
            ],
            "errors": self.errors,
            "caveats": self.caveats,
        }


def _caveats(history: History) -> list[str]:
    """What the run cannot show, although its faults suggest it."""
    nodes = set(history.header.get("nodes") or [])
    cuts = [
        fault
        for fault in history.of("fault")
        if fault["name"].partition(" ")[0] == "power-off" and nodes & set(fault["targets"])
    ]
    kept = sum(not cut.get("drops_unsynced") for cut in cuts)
    if not kept:
        return []
    return [
        f"{kept} of {len(cuts)} power cuts kept the page cache, and so say nothing about"
        " unsynced data. With --power-cuts they drop it."
    ]


def _phases(history: History, figures: Figures) -> dict[str, float]:
    for report in history.of("phases"):
        if report["node"] == figures.new_leader and report["t"] >= (figures.fault_at or 0):
            phases = {
                f"{name} (self-reported)": seconds
                for name, seconds in report["seconds"].items()
                if seconds is not None
            }
            if figures.first_commit is not None:
                phases["first commit"] = figures.first_commit
            return phases
    return {}


def quantity(value: Any, unit: str = "") -> str:
    if value is None:
        return NOTHING
    if isinstance(value, float):
        number = f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2}f}"
    else:
        number = f"{value:,}" if isinstance(value, int) else str(value)
    return f"{number} {unit}".strip()


def in_table_order(labels: Iterable[str]) -> list[str]:
    """Each label once: the lab's own figures in their order, then the rest as they came."""
    present = dict.fromkeys(labels)
    standard = [label for label, _ in FIGURES.values() if label in present]
    return list(dict.fromkeys([*standard, *present]))


def without_paths(value: Any) -> Any:
    """The value with each absolute path in its text cut down to the last name."""
    if isinstance(value, str):
        return _ABSOLUTE_PATH.sub("", value)
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    return [without_paths(item) for item in value] if isinstance(value, list) else value


def load_for_publishing(run_dir: Path) -> History:
    """A history that says nothing of the folders on the machine that ran it."""
    history = History.load(run_dir)
    details = ("round", "backup", "restore")
    for kind in ("run", "fault", "heal", "mark", "amcheck", "expectation", "error", *details):
        for event in history.of(kind):
            event.update(without_paths(event))
    return history
