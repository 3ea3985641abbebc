"""Commands that break and heal a lasting cluster. Its client container remembers the faults."""

import inspect
import json
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import click

from lab.cli.options import name_option
from lab.errors import LabError

if TYPE_CHECKING:
    from lab.cluster import Cluster
    from lab.faults import Fault


def _active(cluster: "Cluster") -> list["Fault"]:
    from lab.faults import FAULTS

    saved = json.loads(cluster["client"].shell("cat /etc/lab/faults.json 2>/dev/null || echo []"))
    return [FAULTS[kind](**options) for kind, options in saved]


def _save(cluster: "Cluster", active: list["Fault"]) -> None:
    cluster["client"].put({"faults.json": json.dumps([(f.NAME, asdict(f)) for f in active])})


def _parse(kind: type["Fault"], words: tuple[str, ...]) -> "Fault":
    types: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    options = {}
    for word in words:
        name, _, text = word.partition("=") if "=" in word else ("target", "", word)
        if name not in types or name in options:
            raise LabError(f"{kind.NAME} takes each of {', '.join(types)} once, not {word!r}.")
        options[name] = click.types.convert_type(types[name])(text)
    return kind(**options)


@click.command()
@name_option
@click.argument("kind", required=False)
@click.argument("words", nargs=-1, metavar="[TARGET] [OPTION=VALUE]...")
def fault(name: str, kind: str | None, words: tuple[str, ...]) -> None:
    """Inject a fault and prove that it holds; with no KIND, list them.

    TARGET is a host or a role (leader, standby, etcd-leader), or several with commas.
    """
    from lab.cluster import Cluster
    from lab.faults import FAULTS

    if kind is None:
        for known in FAULTS.values():
            defaults = " ".join(f"{f.name}={f.default}" for f in fields(known))
            about = " ".join((inspect.getdoc(known) or "").split())
            click.echo(f"{known.NAME}  [{defaults}]")
            click.echo(click.wrap_text(about, initial_indent="    ", subsequent_indent="    "))
        return
    if kind not in FAULTS:
        raise LabError(f"No fault {kind!r}: `lab fault` lists them.")
    chosen = _parse(FAULTS[kind], words)
    cluster = Cluster.attach(name)
    chosen.aim(cluster)
    before = _active(cluster)
    _save(cluster, [*before, chosen])
    chosen.apply(cluster)
    click.echo(f"{chosen.title} holds on {chosen.target}. `lab heal` ends it.")


@click.command()
@name_option
def heal(name: str) -> None:
    """Heal every fault, newest first, and wait for a healthy cluster."""
    from lab.cluster import Cluster

    cluster = Cluster.attach(name)
    active = _active(cluster)
    while active:
        newest = active.pop()
        _save(cluster, active)
        newest.undo(cluster)
        click.echo(f"Healed {newest.title} on {newest.target}.")
    cluster.wait_healthy()
    click.echo(f"The cluster is healthy, and {cluster.leader} leads.")
