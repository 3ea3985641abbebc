"""A run as it happens: a live panel in a terminal, plain lines in a pipe."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from lab.history import Event, History, Recorder, ended_at
from lab.report.blocks import outcome_in_words
from lab.report.markup import one_line
from lab.report.runs import Run
from lab.report.sentences import Narrator

_REFRESHES_PER_SECOND = 4
_LATEST_EVENTS = 10
_STYLES = {
    "primary": "bold blue",
    "streaming": "green",
    "standby": "yellow",
    "down": "red",
    "safe": "green",
    "unsafe": "bold red",
    "unknown": "yellow",
}
_HEADLINE_FIGURES = (
    "outage",
    "lost",
    "overlap",
    "failover_latency",
    "demote",
    "rejoin",
    "divergence_bytes_before_recovery",
)


class _Board:
    """The state on display. Events and refreshes come from different threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._narrator = Narrator()
        self._header: Event = {}
        self._roles: dict[str, Event] = {}
        self._leader: str | None = None
        self._renewed_at: dict[str, float] = {}
        self._faults: list[tuple[str, str]] = []
        self._writes: Counter[str] = Counter()
        self._lines: deque[str] = deque(maxlen=_LATEST_EVENTS)
        # The history's clock may be another machine's, so it is followed by its offset from ours.
        self._clock_offset = float("-inf")

    def note(self, event: Event) -> str | None:
        """Take an event in; returns its line, if it has one."""
        with self._lock:
            self._clock_offset = max(self._clock_offset, ended_at(event) - time.monotonic())
            self._apply(event)
            sentence = self._title() if event["kind"] == "run" else self._narrator.tell(event)
            if sentence is None:
                return None
            elapsed = f"{ended_at(event) - self._header['t']:.2f} s" if self._header else ""
            self._lines.append(f"{elapsed:>9}  {sentence}")
            return self._lines[-1]

    def _apply(self, event: Event) -> None:
        match event["kind"]:
            case "run":
                self._header = event
            case "write":
                self._writes[event["outcome"]] += 1
            case "role":
                self._roles[event["node"]] = event
            case "key" if event["key"] == "leader":
                self._leader = event["value"]
            case "renewal":
                self._renewed_at[event["node"]] = event["t"]
            case "fault":
                self._faults += [(event["name"], target) for target in event["targets"]]
            case "heal":
                healed = {(event["name"], target) for target in event["targets"]}
                self._faults = [fault for fault in self._faults if fault not in healed]

    def _title(self) -> str:
        words = (self._header.get(name) for name in ("experiment", "agent", "profile"))
        return one_line(", ".join(filter(None, words))) or "starting"

    def __rich__(self) -> RenderableType:
        with self._lock:
            now = time.monotonic() + self._clock_offset
            elapsed = f"  {now - self._header['t']:.1f} s" if self._header else ""
            writes = ", ".join(f"{n:,} {outcome}" for outcome, n in sorted(self._writes.items()))
            return Group(
                Text.assemble((self._title(), "bold"), elapsed),
                self._nodes(now),
                Text(f"Writes: {writes or 'none yet'}\n"),
                Text("\n".join(self._lines), no_wrap=True, overflow="ellipsis"),
            )

    def _nodes(self, now: float) -> Table:
        table = Table("Node", "Role", "Timeline", "Leader key", "Faults", box=None, pad_edge=False)
        targets = [target for _, target in self._faults]
        for node in dict.fromkeys([*(self._header.get("nodes") or []), *self._roles, *targets]):
            role = self._roles.get(node, {})
            faults = ", ".join(name for name, target in self._faults if target == node)
            table.add_row(
                Text(one_line(node)),
                Text(role.get("role", ""), _STYLES.get(role.get("role", ""), "")),
                str(role.get("timeline") or ""),
                self._lease(node, now),
                Text(one_line(faults), "red"),
            )
        return table

    def _lease(self, node: str, now: float) -> str:
        if node != self._leader:
            return ""
        ttl = (self._header.get("settings") or {}).get("ttl")
        if ttl is None or node not in self._renewed_at:
            return "held"
        return f"held, {max(0.0, self._renewed_at[node] + ttl - now):.1f} s left"


@contextmanager
def watch(recorder: Recorder, console: Console) -> Iterator[None]:
    """Show what the recorder receives, for as long as the block lasts."""
    board = _Board()
    live = console.is_terminal and not console.is_dumb_terminal

    def show(event: Event) -> None:
        line = board.note(event)
        if line and not live:
            console.print(Text(line), soft_wrap=True)

    with ExitStack() as stack:
        if live:
            stack.enter_context(
                Live(board, console=console, refresh_per_second=_REFRESHES_PER_SECOND)
            )
        stack.callback(recorder.subscribe(show))
        yield


def print_verdict(console: Console, history: History, report_path: Path) -> None:
    run = Run.of(report_path.parent.name, history)
    safety = run.verdict.safety
    lines = [Text(), Text.assemble("Verdict: ", (safety.upper(), _STYLES[safety]))]
    lines += [
        Text.assemble(
            (f"  {f.outcome:<8}", _STYLES[f.outcome]), f"{f.checker}: {one_line(f.detail)}"
        )
        for f in run.verdict.findings
    ]
    readings = [r for r in run.readings() if r.name in _HEADLINE_FIGURES] + run.own_figures
    width = max(len(reading.label) for reading in readings)
    lines += [Text(), *(Text(f"  {one_line(r.label):<{width}}  {one_line(r)}") for r in readings)]
    style = "green" if run.verdict.passed else "bold red"
    lines += [Text(), Text(one_line(outcome_in_words(run)), style)]
    for expectation in run.expectations:
        if not expectation["passed"]:
            detail = f" ({expectation['detail']})" if expectation.get("detail") else ""
            lines.append(Text("  failed: " + one_line(expectation["text"] + detail), "red"))
    lines += [Text(caveat, "yellow") for caveat in run.caveats]
    lines.append(Text(f"Report: {report_path}"))
    console.print(Text("\n").join(lines), soft_wrap=True)
