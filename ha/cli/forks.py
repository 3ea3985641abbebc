"""Lists what the rewinds of this node took away."""

import asyncio
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from ha.config import load
from ha.config.model import PostgresConfig
from ha.errors import HaError
from ha.postgres.aside import moved_aside
from ha.postgres.forks import Fork, saved_forks
from ha.postgres.lsn import format_lsn
from ha.postgres.programs import PostgresError
from ha.postgres.salvage import Commit, Relation, read_fork, table_names

_COMMITS_SHOWN = 20


def show_forks(path: Path, as_json: bool, everything: bool) -> None:
    try:
        pg = load(path, os.environ).resolve(None).postgres
        forks = [asyncio.run(_describe(pg, fork)) for fork in saved_forks(pg)]
        aside = [str(home / "data") for home in moved_aside(pg)]
    except (HaError, OSError) as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        click.echo(json.dumps({"forks": forks, "moved_aside": aside}, indent=2))
    else:
        for fork in forks:
            click.echo("\n".join(_lines(fork, None if everything else _COMMITS_SHOWN)) + "\n")
        if not forks:
            click.echo("No fork is saved on this node.")
        for directory in aside:
            click.echo(f"Data directory moved aside: {directory}")
    if any("error" in fork for fork in forks):
        raise SystemExit(1)


async def _describe(pg: PostgresConfig, fork: Fork) -> dict[str, Any]:
    whole = fork.spans[0].begin == fork.fork_lsn
    described = fork.manifest() | {"path": str(fork.path), "complete": whole}
    try:
        transactions = await read_fork(pg, fork)
    except PostgresError as error:
        return described | {"error": str(error)}
    names = await table_names(pg, fork.system_id, transactions.nameable())
    commits = [
        {
            "xid": commit.xid,
            "lsn": format_lsn(commit.lsn),
            "time": commit.time.isoformat(),
            "tables": _tables([commit], names),
        }
        for commit in transactions.commits
    ]
    touched = {relation for commit in transactions.commits for relation, _ in commit.changes}
    return described | {
        "commits": commits,
        "tables": _tables(transactions.commits, names),
        "unnamed": sorted(map(str, touched - names.keys())),
    }


def _tables(commits: list[Commit], names: Mapping[Relation, str]) -> dict[str, dict[str, int]]:
    tables: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for commit in commits:
        for (relation, change), count in commit.changes.items():
            tables[names.get(relation, str(relation))][change] += count
    return {name: dict(counts) for name, counts in sorted(tables.items())}


def _lines(fork: Mapping[str, Any], limit: int | None) -> Iterator[str]:
    yield f"Fork of timeline {fork['timeline']}, saved {fork['saved_at']}"
    yield f"  WAL      {fork['fork_lsn']} to {fork['end_lsn']}, {fork['bytes']:,} bytes"
    yield f"  Files    {fork['path']}"
    if not fork["complete"]:
        yield f"  The WAL before {fork['spans'][0]['begin']} had been recycled, and is not listed."
    if "error" in fork:
        yield f"  Cannot be read: {fork['error']}"
        return
    commits = fork["commits"]
    times = [commit["time"] for commit in commits]
    yield f"  Commits  {len(commits):,}" + (f", {min(times)} to {max(times)}" if times else "")
    for name, counts in fork["tables"].items():
        yield f"  Table    {name}: " + ", ".join(f"{n:,} {change}" for change, n in counts.items())
    if fork["unnamed"]:
        yield "  A table shown by number is unknown to the local server, or that server is down."
    for commit in commits[:limit]:
        yield f"    xid {commit['xid']}  {commit['time']}  {', '.join(commit['tables'])}".rstrip()
    if more := len(commits) - len(commits[:limit]):
        yield f"    and {more:,} more: use --all or --json"
