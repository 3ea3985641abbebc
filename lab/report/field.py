"""One table of the field failures: the right result, and what each agent did."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab.report.markup import paragraphs, save, section, table, text
from lab.report.runs import AGENT_NAMES, NOTHING, Run, load_for_publishing, quantity

FIELD_PAGE = "field-failures.md"
_AGENTS = ("ha", "patroni")
_NOISE_S = 0.5
_METHOD = (
    "Written by `lab field`, from one run of each experiment on a new cluster. Both agents get the"
    " profile `field`: Patroni's best safe tuning, to which `ha` adds its peer lease. Both must"
    " meet the same expectations, except that only `ha` is asked for `ha why` and `ha doctor`."
    " Patroni has no watchdog device here, which would fence a dead agent, and its options that"
    " delete a data directory are off. A wait gives up after three times `ttl` and the fault is"
    " healed, so the outage of a wrong result can be a lower bound. Some experiments force an"
    " outage or lose writes by design. Single runs show what happens, and only roughly how fast:"
    " for that, see the [benchmark](benchmark.md)."
)


@dataclass(frozen=True)
class Kind:
    title: str
    right_result: str
    experiments: tuple[str, ...]


def write_field_table(kinds: Sequence[Kind], root: Path, results: Path) -> Path:
    runs = {
        (name, agent): Run.of(folder.name, load_for_publishing(folder))
        for kind in kinds
        for name in kind.experiments
        for agent in _AGENTS
        if ((folder := root / f"{name}-{agent}") / "report.md").exists()
    }
    heads = ["Kind", "Right result", "Experiment", "ha", "Patroni"]
    heads += ["Outage: ha / Patroni", "Writes lost: ha / Patroni"]
    misses = [
        [text(name), text(run.agent_name), text("; ".join(_misses(run)))]
        for (name, _), run in runs.items()
        if not run.verdict.passed
    ]
    header = next(iter(runs.values())).header
    versions = {n: v for run in runs.values() for n, v in run.header["versions"].items()}
    page = paragraphs(
        "# Field failures",
        " ".join(_score(kinds, runs, agent) for agent in _AGENTS),
        _quicker(runs),
        table(heads, (row for kind in kinds for row in _rows(kind, runs))),
        section("## What went wrong", table(["Experiment", "Agent", "Not met"], misses)),
        section("## Method", _METHOD),
        text(", ".join(f"{n} {v}" for n, v in versions.items()) + f"; {header['hardware']}."),
    )
    return save(results / FIELD_PAGE, page)


def _score(kinds: Sequence[Kind], runs: dict[tuple[str, str], Run], agent: str) -> str:
    done = [
        [runs[name, agent].verdict.passed for name in kind.experiments]
        for kind in kinds
        if all((name, agent) in runs for name in kind.experiments)
    ]
    right = sum(map(all, done))
    not_run = f" ({len(kinds) - len(done)} not run)" * (len(done) < len(kinds))
    return f"**{AGENT_NAMES.get(agent, agent)} is right in {right} of {len(done)} kinds{not_run}.**"


def _quicker(runs: dict[tuple[str, str], Run]) -> str:
    def outage(name: str, agent: str) -> float:
        run = runs.get((name, agent))
        return (run.figures.outage or 0) if run and run.verdict.passed else math.inf

    names = [n for n, a in runs if a == "ha" and outage(n, "patroni") + _NOISE_S < outage(n, "ha")]
    listed = text(", ".join(names)) or "none"
    return f"Where Patroni did better, by {_NOISE_S:g} s of outage or more: {listed}."


def _rows(kind: Kind, runs: dict[tuple[str, str], Run]) -> Iterator[list[str]]:
    about = [text(kind.title), kind.right_result]
    for name in kind.experiments:
        pair = [runs.get((name, agent)) for agent in _AGENTS]
        yield [
            *about,
            text(name),
            *("right" if r and r.verdict.passed else "**wrong**" if r else NOTHING for r in pair),
            " / ".join(quantity(run and run.figures.outage, "s") for run in pair),
            " / ".join(quantity(run and run.figures.lost) for run in pair),
        ]
        about = ["", ""]


def _misses(run: Run) -> Iterator[str]:
    for expectation in run.expectations:
        if not expectation["passed"]:
            detail = expectation.get("detail")
            yield expectation["text"] + (f" ({detail})" if detail else "")
    yield from run.errors
