"""`lab simulate`."""

import itertools
import time

import click


@click.command()
@click.option("--seed", type=click.IntRange(min=0), default=0, help="The first seed.")
@click.option(
    "--count",
    type=click.IntRange(min=1),
    help="How many schedules to run.  [default: 1000, or 1 with --story]",
)
@click.option(
    "--minutes", type=click.FloatRange(min=0, min_open=True), help="Stop after this long."
)
@click.option("--nodes", type=click.IntRange(2, 7), help="Otherwise each seed draws a number.")
@click.option("--story", is_flag=True, help="Print every fault and decision.")
def simulate(
    seed: int, count: int | None, minutes: float | None, nodes: int | None, story: bool
) -> None:
    """Run the agent's decisions through seeded faults, with no Docker."""
    from lab.simulator import schedule

    if count is None and minutes is None:
        count = 1 if story else 1000
    began, totals = time.monotonic(), schedule.Totals()
    for current in itertools.islice(itertools.count(seed), count):
        outcome = schedule.run(current, nodes)
        totals.add(outcome.world)
        if story:
            click.echo("\n".join(outcome.world.story()))
        if outcome.violation:
            click.echo(f"Seed {current} broke {outcome.violation}" if story else outcome)
            size = f" --nodes {nodes}" if nodes else ""
            click.echo(f"Replay it with: lab simulate --seed {current}{size} --story")
            raise SystemExit(1)
        if minutes and time.monotonic() - began >= 60 * minutes:
            break
    click.echo(f"{totals} in {time.monotonic() - began:.0f} s. Every promise held.")
