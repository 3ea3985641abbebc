"""The commands that only read. They work on a cluster of Patroni members too."""

from dataclasses import replace

import click

from ha.cli.options import Call, cluster_options


@click.command("list")
@cluster_options
def list_members(call: Call) -> None:
    """Show the members, their roles, positions and lags.

    Exits 0 if a leader runs and every standby streams, 4 if a standby does not or clients wait for
    one, 1 if no leader answers as a primary, and 3 if etcd cannot be read.
    """
    from ha.cli.listing import show_members

    call.run(show_members)


@click.command()
@cluster_options
def history(call: Call) -> None:
    """Show where each timeline ended, and who led next."""
    from ha.cli.listing import show_history

    call.run(show_history)


def _api_urls(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    from ha.config.reader import Invalid
    from ha.config.values import parse_address

    urls = []
    for text in given:
        scheme, _separator, rest = text.rpartition("://")
        if "@" in rest or scheme not in ("", "http", "https"):
            raise click.BadParameter("expected HOST:PORT, or an http or https URL with no login")
        try:
            urls.append(f"{scheme or 'http'}://{parse_address(rest.split('/')[0], 8008)}/patroni")
        except Invalid as error:
            raise click.BadParameter(str(error)) from None
    return urls


@click.command()
@click.option(
    "--url", "urls", metavar="URL", multiple=True, callback=_api_urls, help="A member's REST port."
)
@cluster_options
def why(call: Call, urls: list[str]) -> None:
    """Explain the last failover, why there is no leader, or why writes wait.

    It works with etcd down, and with --url it needs no file. Exits 0 if there is a leader, 4 if
    there is one but etcd was not read, 1 if there is none, and 3 if nothing answered.
    """
    from ha.cli import why

    replace(call, needs_etcd=not urls).run(why.why, urls)


@click.command()
@cluster_options
def doctor(call: Call) -> None:
    """Say whether a failover would work now, how fast, and losing what.

    It also checks the archive, slots, disks, etcd, access and the configuration. Exits 0 if all is
    well, 4 on warnings, 1 if a failover is impossible or there is a problem, and 3 if etcd cannot
    be read.
    """
    from ha.cli.doctor import examine

    call.run(examine)
