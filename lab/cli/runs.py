"""Commands that measure, and report on what was measured."""

import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lab.cli.options import (
    clean_up_on_signals,
    production_stand_options,
    results_option,
    runs_option,
    stand_options,
    with_config,
)
from lab.stand import AGENTS, Stand

if TYPE_CHECKING:
    from lab.experiment import Experiment

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _run_alone(
    what: "Experiment", stand: Stand, runs: Path, folder: Path | None = None, **options: Any
) -> Path:
    from rich.console import Console

    from lab.cluster import Cluster
    from lab.experiment import carry_out, new_folder

    folder = folder or new_folder(runs, what.name, what.stand_from(stand))
    with Cluster.temporary(what.stand_from(stand), say=click.echo) as cluster:
        carry_out(what, cluster, folder, console=Console(), **options)
    return folder


def _show_verdict(folder: Path) -> bool:
    from rich.console import Console

    from lab.history import History
    from lab.judge import judge
    from lab.view import print_verdict

    history = History.load(folder)
    print_verdict(Console(), history, folder / "report.md")
    return judge(history).passed


@click.command()
@click.argument("name", required=False)
@click.option("--pgbench", "script", type=_FILE, help="A pgbench script to run as the load.")
@click.option("--seed", type=int, help="Of the random phases.")
@runs_option
@stand_options
def experiment(
    name: str | None, script: Path | None, seed: int | None, runs: Path, stand: Stand
) -> None:
    """Run an experiment, or those in a .py file, on a new cluster; with no NAME, list them.

    Exits 1 if an expectation fails.
    """
    from lab import experiment as experiments

    if name is None:
        for known in experiments.bundled().values():
            click.echo(f"{known.name:<24}{known.description}")
        return
    clean_up_on_signals()
    passed = True
    for what in experiments.find(name):
        passed &= _show_verdict(_run_alone(what, stand, runs, seed=seed, script=script))
    sys.exit(not passed)


@click.command()
@click.option("--seed", type=click.IntRange(0), help="The same seed gives the same schedule.")
@click.option("--minutes", type=click.FloatRange(0.1, 180), default=5, show_default=True)
@runs_option
@production_stand_options
def chaos(seed: int | None, minutes: float, runs: Path, stand: Stand) -> None:
    """Inject random overlapping faults, heal them, demand recovery, and judge the history.

    The schedule is saved beside the report as an experiment file. Exits 1 unless the run is safe.
    """
    from lab import experiment as experiments
    from lab.chaos import source

    clean_up_on_signals()
    seed = secrets.randbelow(2**31) if seed is None else seed
    folder = experiments.new_folder(runs, "chaos", stand)
    folder.mkdir(parents=True)
    schedule = folder / "schedule.py"
    schedule.write_text(source(seed, minutes, stand))
    _run_alone(experiments.load(schedule)[0], stand, runs, folder, seed=seed)
    passed = _show_verdict(folder)
    click.echo(f"Replay or edit seed {seed} with the same options: lab experiment {schedule}")
    sys.exit(not passed)


@click.command()
@click.argument("sides", nargs=2, metavar="LEFT RIGHT")
@click.option(
    "--experiment",
    "names",
    multiple=True,
    default=["kill-leader", "partition-leader"],
    show_default=True,
)
@click.option("--repeat", type=click.IntRange(1, 100), default=1, help="Runs of each experiment.")
@runs_option
@stand_options
def compare(
    sides: tuple[str, str], names: tuple[str, ...], repeat: int, runs: Path, stand: Stand
) -> None:
    """Run the same experiments on two set-ups, and print their figures side by side.

    A side is a configuration file, an agent, or AGENT:PROFILE such as patroni:tuned.
    """
    from lab import experiment as experiments
    from lab import report as reports

    def stand_of(side: str) -> Stand:
        agent, _, profile = side.partition(":")
        if agent in AGENTS:
            return replace(stand, agent=agent, profile=profile or stand.profile)
        return replace(with_config(stand, [Path(side)]), label=side)

    clean_up_on_signals()
    stands = [stand_of(side) for side in sides]
    chosen = [what for name in names for what in experiments.find(name)] * repeat
    left, right = ([_run_alone(what, side, runs) for what in chosen] for side in stands)
    page = right[-1] / "comparison.md"
    page.write_text(reports.compare(left, right))
    click.echo(f"\n{page.read_text()}\nSaved as {page}")


@click.command()
@click.argument("run", required=False, type=click.Path(exists=True, path_type=Path))
@runs_option
@results_option
def report(run: Path | None, runs: Path, results: Path) -> None:
    """Generate the pages of results from the saved runs, or judge one RUN again. No Docker."""
    from lab.report import write_results, write_run_report

    if run is None:
        for page in write_results(runs, results):
            click.echo(page)
        return
    folder = run if run.is_dir() else run.parent
    write_run_report(folder)
    sys.exit(not _show_verdict(folder))


@click.command()
@click.option("--quick", is_flag=True, help="Fewer runs and shorter noise: about 15 minutes.")
@click.option("--only", multiple=True, metavar="PATTERN", help="Such as 'power-*/ha/default'.")
@click.option("--calm-minutes", type=click.FloatRange(0.1, 60), help="Of each noise.  [default: 3]")
@click.option("--tls", is_flag=True, help="TLS and passwords on every connection.")
@runs_option
@results_option
def bench(
    quick: bool,
    only: tuple[str, ...],
    calm_minutes: float | None,
    tls: bool,
    runs: Path,
    results: Path,
) -> None:
    """Measure the outage of every scenario beside Patroni's, with calm and cost.

    Runs that are already saved are kept, so an interrupted benchmark resumes; delete the folder
    to start afresh. Exits 1 if a run broke or was unsafe; a missed target is only reported.
    """
    from lab.bench.runner import Plan, run_benchmark

    clean_up_on_signals()
    plan = Plan(quick, only, calm_minutes or (0.25 if quick else 3), tls)
    sys.exit(not run_benchmark(plan, runs, results, click.echo))


@click.command()
@click.option("--agent", "agents", type=click.Choice(AGENTS[:2]), multiple=True, default=AGENTS[:2])
@click.option("--only", multiple=True, metavar="PATTERN", help="Such as 'etcd-*'.")
@runs_option
@results_option
def field(agents: tuple[str, ...], only: tuple[str, ...], runs: Path, results: Path) -> None:
    """Run the failures that break real clusters on both agents, and write one table.

    Like the benchmark, it keeps saved runs and resumes. Exits 1 if ha gives a wrong result.
    """
    from lab.field.runner import run_field

    clean_up_on_signals()
    sys.exit(not run_field(agents, only, runs, results, click.echo))
