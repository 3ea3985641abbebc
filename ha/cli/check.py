"""`ha check`: validates a node's configuration without starting or contacting anything."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

_VALUE_WIDTH = 36


@click.command()
@click.argument("config", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option("--quiet", "-q", is_flag=True, help="Leave out the table of values.")
def check(config: Path | None, as_json: bool, quiet: bool) -> None:
    """Validate a configuration offline, and show where each value came from.

    CONFIG is a YAML file or a directory of them; PATRONI_* variables apply as they do for
    `ha run`. Cluster-wide values are those that a new cluster would get: a running one uses
    /config in etcd. Exits 0 if the configuration is valid and 1 if not.
    """
    result = _result(config)
    if quiet:
        result["values"] = []
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        _print(result)
    raise SystemExit(0 if result["valid"] else 1)


def _result(path: Path | None) -> dict[str, Any]:
    from ha.config import ConfigError, load
    from ha.config.explain import explain, missing_on_host

    result: dict[str, Any] = {"errors": [], "notes": [], "warnings": [], "values": []}
    try:
        local = load(path, os.environ)
    except ConfigError as error:
        return {"valid": False, **result, "errors": error.problems, "notes": error.notes}
    result["notes"] = local.resolve(None).notes
    result["warnings"] = list(missing_on_host(local))
    result["values"] = [asdict(source) for source in explain(local)]
    return {"valid": True, **result}


def _print(result: dict[str, Any]) -> None:
    width = max((len(row["key"]) for row in result["values"]), default=0)
    for row in result["values"]:
        items = row["value"] if isinstance(row["value"], list) else [row["value"]]
        first, *rest = map(_one_line, items or [""])
        origin = click.style(row["origin"], dim=True)
        click.echo(f"{row['key']:{width}}  {first:{_VALUE_WIDTH}}  {origin}")
        for item in rest:
            click.echo(f"{'':{width}}  {item}")
    if result["values"]:
        click.echo()
    for label, colour in (("note", "cyan"), ("warning", "yellow"), ("error", "red")):
        for message in result[f"{label}s"]:
            click.echo(f"{click.style(label, fg=colour)}: {message}")
    click.echo(f"The configuration is {'valid' if result['valid'] else 'not valid'}.")


def _one_line(value: object) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)
