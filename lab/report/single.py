"""The report that is written into a run's own folder."""

import xml.etree.ElementTree as xml
from pathlib import Path

import orjson

from lab.history import History
from lab.judge.figures import Window
from lab.report import blocks
from lab.report.lanes import draw_lanes
from lab.report.markup import one_line, paragraphs, save, section, text
from lab.report.runs import Run


def write_run_report(run_dir: Path) -> Path:
    """Judge the saved history; write report.md, timeline.svg, report.json and junit.xml."""
    history = History.load(run_dir)
    run = Run.of(run_dir.name, history)
    save(run_dir / "timeline.svg", draw_lanes(run, history))
    save(run_dir / "report.json", orjson.dumps(run.as_json(), option=orjson.OPT_INDENT_2).decode())
    save(run_dir / "junit.xml", _junit(run, Window.of(history).stop - history.header["t"]))
    page = paragraphs(
        f"# {text(run.field('experiment'))} ({text(run.setup)})",
        blocks.verdict(run),
        *map(text, run.caveats),
        "![Roles, faults, leases and writes of each node over time](timeline.svg)",
        text(run.field("description")),
        section("## Figures", blocks.figures([run])),
        section("## Checkers", blocks.checkers(run)),
        section("## Expectations", blocks.expectations(run)),
        section("## Timeline", blocks.timeline(run, history)),
        section("## How it was run", blocks.setup(run)),
    )
    return save(run_dir / "report.md", page)


def _junit(run: Run, duration_s: float) -> str:
    """One case per expectation. Safety is a property: an experiment may expect it to be lost."""
    name = one_line(f"{run.field('experiment')} ({run.setup})")
    cases = [
        (e["text"], None if e["passed"] else "failure", e.get("detail") or e["text"])
        for e in run.expectations
    ] + [("the run completes", "error", error) for error in run.errors]
    cases = cases or [("an expectation is checked", "failure", blocks.outcome_in_words(run))]
    problems = [problem for _, problem, _ in cases]
    root = xml.Element("testsuites")
    suite = xml.SubElement(
        root,
        "testsuite",
        name=name,
        tests=str(len(cases)),
        failures=str(problems.count("failure")),
        errors=str(problems.count("error")),
        time=f"{duration_s:.3f}",
    )
    properties = xml.SubElement(suite, "properties")
    xml.SubElement(properties, "property", name="safety", value=run.verdict.safety)
    for title, problem, detail in cases:
        case = xml.SubElement(suite, "testcase", classname=name, name=one_line(title))
        if problem:
            xml.SubElement(case, problem, message=one_line(detail))
    xml.indent(root)
    return xml.tostring(root, encoding="unicode")
