"""Commands for a lasting cluster."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict

import click

from lab.cli.options import clean_up_on_signals, name_option, stand_options
from lab.errors import LabError
from lab.stand import Stand


@click.command()
@stand_options
def build(stand: Stand) -> None:
    """Build the image. Other commands do so when they need it."""
    from lab.engine import connect
    from lab.images import ensure_image

    image = ensure_image(
        connect(), postgres=stand.postgres, patroni=stand.patroni, ha_from=stand.ha_from, say=print
    )
    click.echo(image)


@click.command()
@name_option
@click.option(
    "--port",
    type=click.IntRange(0, 65534),
    default=15432,
    show_default=True,
    help="On 127.0.0.1, for the primary; the next leads to the standbys. 0 picks a free one.",
)
@stand_options
def up(name: str, port: int, stand: Stand) -> None:
    """Start a cluster behind HAProxy, and leave it running."""
    from lab.cluster import Cluster

    clean_up_on_signals()
    cluster = Cluster.create(name, stand, port, click.echo)
    which = "" if name == "lab" else f" --name {name}"
    click.echo(f"The cluster is healthy, and {cluster.leader} leads. Connect with either of:")
    click.echo(f"  lab psql{which}")
    click.echo(f"  psql '{cluster.conninfo}'")


@click.command()
@name_option
def down(name: str) -> None:
    """Remove a cluster with its data."""
    from lab import provision
    from lab.engine import connect

    removed = provision.remove(connect(), name)
    click.echo(f"Removed the lab {name!r}." if removed else f"No lab named {name!r} is up.")


@click.command()
@name_option
@click.option("--json", "as_json", is_flag=True, help="Print everything that the observer sees.")
def status(name: str, as_json: bool) -> None:
    """Show each node's role and the time left on the lease. Exits 1 unless all is well."""
    from lab.cluster import Cluster

    cluster = Cluster.attach(name)
    present = cluster.present
    trouble = present.trouble(cluster.nodes, cluster.stand.delayed_node)
    if as_json:
        click.echo(json.dumps({**asdict(present), "trouble": trouble}, indent=2))
        sys.exit(bool(trouble))
    newest = max(seen["lsn"] or 0 for seen in present.roles.values())
    click.echo(f"{'Node':<6}{'Role':<11}{'Timeline':<10}{'Lag':<10}In etcd")
    for node in cluster.nodes:
        seen, role = present.roles[node], present.role(node)
        lag = f"{newest - seen['lsn']} B" if seen["lsn"] and role != "down" else "-"
        duty = "leader" if node == present.leader else "voter" if node in present.voters else ""
        click.echo(f"{node:<6}{role:<11}{seen['timeline'] or '-':<10}{lag:<10}{duty}".rstrip())
    if present.leader and present.lease_left is not None:
        click.echo(f"The leader's lease has {max(0, present.lease_left):.1f} s left.")
    click.echo(f"Not healthy: {trouble}." if trouble else "Healthy.")
    sys.exit(bool(trouble))


@click.command(context_settings={"ignore_unknown_options": True})
@name_option
@click.option("--node", default="leader", show_default=True, help="A name or a role.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def psql(name: str, node: str, arguments: tuple[str, ...]) -> None:
    """Run psql on a node. Other arguments go to psql."""
    from lab.cluster import Cluster

    cluster = Cluster.attach(name)
    container = f"{name}-{cluster.find(node)}"
    if not (docker := shutil.which("docker")):
        raise LabError("`lab psql` needs the `docker` command, to pass your terminal through.")
    mode = "-it" if sys.stdin.isatty() and sys.stdout.isatty() else "-i"
    command = [docker, "exec", mode, "-u", "postgres", container, "psql", "-h", "/run/postgresql"]
    sys.exit(subprocess.call([*command, *arguments]))


@click.command()
@name_option
@click.option("--follow", "-f", is_flag=True)
@click.option("--tail", type=click.IntRange(0), help="Only this many of the last lines of each.")
@click.argument("hosts", nargs=-1)
def logs(name: str, follow: bool, tail: int | None, hosts: tuple[str, ...]) -> None:
    """Show the logs of some hosts, or of all database nodes, in order of time."""
    import threading

    from lab.cluster import Cluster
    from lab.host import lines_of

    cluster = Cluster.attach(name)
    chosen = [cluster[cluster.find(host)] for host in hosts or cluster.nodes]
    past = [
        (*line.partition(" ")[::2], host.name)
        for host in chosen
        for line in lines_of([host.container.logs(timestamps=True, tail=tail or "all")])
    ]
    for _, text, source in sorted(past, key=lambda entry: entry[0]):
        click.echo(f"{source} | {text}")

    def echo_new(source: str) -> None:
        for text in lines_of(cluster[source].container.logs(stream=True, tail=0)):
            click.echo(f"{source} | {text}")

    readers = [threading.Thread(target=echo_new, args=[h.name], daemon=True) for h in chosen]
    for step in (threading.Thread.start, threading.Thread.join) if follow else ():
        for reader in readers:
            step(reader)
