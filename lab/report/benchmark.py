"""The benchmark's page: many runs of each scenario, against Patroni and against the targets."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from lab.report.blocks import pairs
from lab.report.chart import Bar, draw_outages
from lab.report.groups import Collection, Group, Scenario, Spread
from lab.report.markup import paragraphs, save, section, table, text
from lab.report.runs import AGENT_NAMES, FIGURES, NOTHING, Run, quantity

BENCHMARK_PAGE = "benchmark.md"
_CHART = "benchmark.svg"
_OUTAGE, _REJOIN = FIGURES["outage"][0], FIGURES["rejoin"][0]
_SCENARIO_HEADS = ["Experiment", "Agent, profile"]


class Target(NamedTuple):
    """The outage that `ha` must stay within, in seconds."""

    median: float
    worst: float


def write_benchmark(
    run_dirs: Iterable[Path], targets: Mapping[tuple[str, str], Target], results_dir: Path
) -> Path:
    """Write benchmark.md and its chart. `targets` is keyed by (experiment, profile)."""
    collection = Collection.load(run_dirs)
    goals = {Scenario(name, "ha", profile): goal for (name, profile), goal in targets.items()}
    scenarios = [*goals, *collection.groups]
    order = list(dict.fromkeys(scenario.experiment for scenario in scenarios))
    groups = {
        scenario: collection.groups.get(scenario, Group())
        for scenario in sorted(scenarios, key=lambda s: (order.index(s.experiment), s))
    }
    measured = {scenario: group for scenario, group in groups.items() if group.runs}
    save(results_dir / _CHART, _chart(measured, goals))
    page = paragraphs(
        "# Benchmark",
        _summary(collection, groups, goals),
        f"![Outage by scenario]({_CHART})",
        section("## Outage", _outages(groups, goals)),
        "An outage is the median of the finished runs, with the least and the most. The ratio is"
        " tuned Patroni's median over ha's. A target is met when the median and the worst run"
        " are within it and every run finished and was safe.",
        "A primary whose agent is frozen goes on serving until it is fenced or replaced, so that"
        " outage is short under any agent; see the verdicts below.",
        section("## Safety and recovery", _safety(measured)),
        section("## Median phases of a takeover", _phases(measured)),
        section("## Other figures", _own_figures(measured)),
        section("## Broken and failed runs", collection.troubles()),
        section("## How it was run", _provenance(collection.runs)),
    )
    return save(results_dir / BENCHMARK_PAGE, page)


def _setup(scenario: Scenario) -> str:
    return f"{AGENT_NAMES.get(scenario.agent, scenario.agent)}, {scenario.profile}"


def _cells(scenario: Scenario) -> list[str]:
    return [text(scenario.experiment), text(_setup(scenario))]


def _misses(group: Group, target: Target) -> list[str]:
    outage = group.spreads().get(_OUTAGE)
    reasons = {
        "median": outage and outage.median > target.median,
        "worst": outage and outage.most > target.worst,
        "safety": any(run.verdict.safety != "safe" for run in group.finished),
        "broken runs": group.broken,
        "no outage measured": not outage or outage.count < len(group.finished),
    }
    return [reason for reason, applies in reasons.items() if applies]


def _standing(group: Group, target: Target | None) -> list[str]:
    if target is None:
        return [NOTHING, NOTHING]
    misses = _misses(group, target)
    result = f"**missed**: {', '.join(misses)}" if misses else "met"
    return [f"{target.median:g} s, {target.worst:g} s", result if group.runs else "not run"]


def _summary(
    collection: Collection, groups: dict[Scenario, Group], goals: dict[Scenario, Target]
) -> str:
    tried = [scenario for scenario in goals if groups[scenario].runs]
    met = sum(not _misses(groups[scenario], goals[scenario]) for scenario in tried)
    broken = sum(len(group.broken) for group in groups.values()) + len(collection.unreadable)
    return (
        f"**Targets: {met} met, {len(tried) - met} missed, {len(goals) - len(tried)} not run.**"
        f" Runs: {len(collection.runs) + len(collection.unreadable)}, of which {broken} broke."
    )


def _ratio(outage: Spread | None, scenario: Scenario, groups: dict[Scenario, Group]) -> str:
    baseline = Scenario(scenario.experiment, "patroni", "tuned")
    tuned = groups.get(baseline, Group()).spreads().get(_OUTAGE)
    if scenario.agent != "ha" or not (tuned and outage and outage.median):
        return NOTHING
    return f"{tuned.median / outage.median:.1f}\N{MULTIPLICATION SIGN}"


def _outages(groups: dict[Scenario, Group], goals: dict[Scenario, Target]) -> str:
    rows = []
    for scenario, group in groups.items():
        outage = group.spreads().get(_OUTAGE)
        rows.append(
            [
                *_cells(scenario),
                str(outage or NOTHING),
                group.run_count(),
                _ratio(outage, scenario, groups),
                *_standing(group, goals.get(scenario)),
            ]
        )
    heads = ["Outage", "Runs", "Ratio", "Target median, worst", "Result"]
    return table([*_SCENARIO_HEADS, *heads], rows)


def _safety(groups: dict[Scenario, Group]) -> str:
    heads = ["Verdicts", "Lost", "Worst overlap", "Leader changes", "Demotions", "Streams again"]
    rows = (
        [
            *_cells(scenario),
            group.verdicts(),
            quantity(group.total("lost")),
            quantity(max(run.figures.overlap for run in group.runs), "s"),
            quantity(group.total("leader_changes")),
            quantity(group.total("demotions")),
            str(group.spreads().get(_REJOIN, NOTHING)),
        ]
        for scenario, group in groups.items()
    )
    body = table([*_SCENARIO_HEADS, *heads], rows)
    return body and paragraphs(body, "Counts are totals over all runs, broken ones included.")


def _phases(groups: dict[Scenario, Group]) -> str:
    runs = [run for group in groups.values() for run in group.finished]
    names = list(dict.fromkeys(name for run in runs for name in run.phases))
    rows = []
    for scenario, group in groups.items():
        spreads = group.spreads()
        phases = [spreads.get(f"Phase: {name}") for name in names]
        if any(phases):
            rows.append(
                [*_cells(scenario), *(quantity(p and float(p.median), "s") for p in phases)]
            )
    return table([*_SCENARIO_HEADS, *map(text, names)], rows)


def _own_figures(groups: dict[Scenario, Group]) -> str:
    rows = []
    for scenario, group in groups.items():
        own = {reading.label for run in group.finished for reading in run.own_figures}
        rows += [
            [*_cells(scenario), text(label), text(spread), str(spread.count)]
            for label, spread in group.spreads().items()
            if label in own
        ]
    return table([*_SCENARIO_HEADS, "Figure", "Median (range)", "Readings"], rows)


def _provenance(runs: list[Run]) -> str:
    facts: dict[tuple[str, str], None] = {}
    for run in runs:
        facts["Hardware", run.field("hardware")] = None
        facts[f"Versions: {run.agent_name}", pairs(run.header.get("versions"))] = None
        facts[f"Settings: {run.setup}", pairs(run.header.get("settings"))] = None
        facts["Command", run.field("command")] = None
        facts["Date", run.field("started_at")[:10]] = None
    return table(["Set-up", ""], ([text(name), text(fact)] for name, fact in sorted(facts) if fact))


def _chart(groups: dict[Scenario, Group], goals: dict[Scenario, Target]) -> str:
    """Shows the experiments that have a target, if any does. The tables have them all."""
    experiments: dict[str, list[Bar]] = {}
    for scenario, group in groups.items():
        experiments.setdefault(scenario.experiment, []).append(
            Bar(
                agent=scenario.agent,
                label=_setup(scenario),
                outage=group.spreads().get(_OUTAGE),
                target_s=goals[scenario].median if scenario in goals else None,
                unsafe=any(run.verdict.safety == "unsafe" for run in group.runs),
            )
        )
    targeted = {scenario.experiment for scenario in goals}
    chosen = {name: bars for name, bars in experiments.items() if name in targeted}
    return draw_outages(chosen or experiments)
