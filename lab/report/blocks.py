"""The Markdown that a run's own report and the results pages have in common."""

from collections.abc import Sequence

from lab.history import History
from lab.judge.figures import Window
from lab.report.markup import code, paragraphs, table, text
from lab.report.runs import FIGURES, NOTHING, Run, in_table_order
from lab.report.sentences import story

MAX_TIMELINE_ROWS = 300


def outcome_in_words(run: Run) -> str:
    if run.errors:
        return f"The run broke: {'; '.join(run.errors)}"
    if not run.expectations:
        return "The experiment did not pass: it checked no expectation."
    held = sum(bool(expectation["passed"]) for expectation in run.expectations)
    return f"The experiment {run.outcome}: {held} of {len(run.expectations)} expectations held."


def verdict(run: Run) -> str:
    concerns = [
        f"- {finding.checker.capitalize()}: {text(finding.detail)}."
        for finding in run.verdict.findings
        if finding.outcome != "safe"
    ]
    headline = f"**Verdict: {run.verdict.safety}.** {text(outcome_in_words(run))}"
    return paragraphs(headline, "\n".join(concerns))


def figures(runs: Sequence[Run]) -> str:
    """One column per run, after the published figures if there are any."""
    columns = [{reading.label: str(reading) for reading in run.readings()} for run in runs]
    heads = [run.agent_name or "Measured" for run in runs]
    published = {
        FIGURES[name][0] if name in FIGURES else name: value
        for run in runs
        for name, value in (run.header.get("published") or {}).items()
    }
    if published:
        columns, heads = [published, *columns], ["Published", *heads]
    labels = in_table_order(label for column in columns for label in column)
    return table(
        ["Figure", *map(text, heads)],
        ([text(label), *(text(c.get(label, NOTHING)) for c in columns)] for label in labels),
    )


def checkers(run: Run) -> str:
    return table(
        ["Checker", "Outcome", "Detail"],
        (
            [f.checker, f.outcome if f.outcome == "safe" else f"**{f.outcome}**", text(f.detail)]
            for f in run.verdict.findings
        ),
    )


def expectations(run: Run) -> str:
    return table(
        ["Expectation", "Outcome", "Detail"],
        (
            [text(e["text"]), "held" if e["passed"] else "**failed**", text(e.get("detail") or "")]
            for e in run.expectations
        ),
    )


def timeline(run: Run, history: History) -> str:
    events = story(history)
    if run.figures.last_renewal is not None:
        renewal = f"{run.figures.old_leader} renews its lease; figures count from this renewal"
        events = sorted([*events, (run.figures.last_renewal, renewal)], key=lambda row: row[0])
    origin = Window.of(history).start
    rows = [[f"{t - origin:+.2f}", text(sentence)] for t, sentence in events[:MAX_TIMELINE_ROWS]]
    if left_out := len(events) - len(rows):
        rows.append(["", f"{left_out:,} later events are in the history"])
    return table(["Seconds", "Event"], rows)


def setting(value: object) -> str:
    """20 and 20.0 are one setting, and must read alike."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def pairs(values: dict[str, object] | None) -> str:
    return ", ".join(f"{name} {setting(value)}" for name, value in (values or {}).items())


def setup(run: Run) -> str:
    header = run.header
    facts = {
        "Agent": run.agent_name,
        "Profile": run.field("profile"),
        "Nodes": ", ".join(header.get("nodes") or []),
        "Settings": pairs(header.get("settings")),
        "Versions": pairs(header.get("versions")),
        "Hardware": run.field("hardware"),
        "Started": run.field("started_at"),
        "Seed": "" if header.get("seed") is None else str(header["seed"]),
    }
    rows = ([name, text(value)] for name, value in facts.items() if value)
    return paragraphs(table(["Set-up", ""], rows), code(run.field("command")))
