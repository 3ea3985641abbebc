"""The commands that change a cluster."""

from datetime import UTC, datetime
from typing import BinaryIO

import click

from ha.cli.options import Call, cluster_options, config_option, yes_option

_EXITS = "Exits 0 when done, 1 if refused or failed, 2 on bad input, 3 if the outcome is unknown."


def _future_time(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise click.BadParameter("expected a time like 2031-05-04T02:30+02:00") from None
    if moment.tzinfo is None:
        raise click.BadParameter("it has no time zone; add Z or an offset like +02:00")
    if moment <= datetime.now(UTC):
        raise click.BadParameter("it is in the past")
    if moment.year == datetime.max.year:
        raise click.BadParameter("it is too far ahead")
    return moment


def _role(_: click.Context, __: click.Parameter, role: str | None) -> str | None:
    return role and {"leader": "primary", "standby": "replica"}.get(role, role)


at_option = click.option(
    "--at", metavar="TIME", callback=_future_time, help="Schedule it: ISO 8601, with a time zone."
)
role_option = click.option(
    "--role",
    "-r",
    type=click.Choice(["leader", "primary", "standby", "replica"]),
    callback=_role,
    help="Only the members in this role.",
)
members_argument = click.argument("members", metavar="[MEMBER]...", nargs=-1)
wait_option = click.option("--wait/--no-wait", default=True, help="Wait for the result (default).")
_SECONDS = click.IntRange(1, 10**7)


@click.command(epilog=_EXITS)
@click.option("--candidate", metavar="NAME", help="The next leader. Default: the best standby.")
@at_option
@yes_option
@cluster_options
def switchover(call: Call, candidate: str | None, at: datetime | None, yes: bool) -> None:
    """Move the lead from a running leader to a standby."""
    from ha.cli.handover import switch_over

    call.run(switch_over, candidate, at, yes)


@click.command(epilog=_EXITS)
@click.option("--candidate", metavar="NAME", required=True, help="The next leader.")
@yes_option
@cluster_options
def failover(call: Call, candidate: str, yes: bool) -> None:
    """Make a member the leader, even if that loses commits.

    It first says what could be lost.
    """
    from ha.cli.handover import fail_over

    call.run(fail_over, candidate, yes)


@click.command(epilog=_EXITS)
@members_argument
@role_option
@click.option("--pending", is_flag=True, help="Only the members with a pending restart.")
@at_option
@click.option("--timeout", type=_SECONDS, default=600, help="Seconds for each step (600).")
@yes_option
@cluster_options
def restart(
    call: Call,
    members: tuple[str, ...],
    role: str | None,
    pending: bool,
    at: datetime | None,
    timeout: int,
    yes: bool,
) -> None:
    """Restart PostgreSQL, one member at a time.

    Standbys go first, and each must stream again before the next one stops. With --at, the
    members are scheduled a minute apart.
    """
    from ha.cli import maintenance

    call.run(maintenance.restart, maintenance.Selection(members, role, pending), at, timeout, yes)


@click.command(epilog=_EXITS)
@members_argument
@role_option
@cluster_options
def reload(call: Call, members: tuple[str, ...], role: str | None) -> None:
    """Make members read their configuration files again."""
    from ha.cli import maintenance

    call.run(maintenance.reload, maintenance.Selection(members, role))


@click.command(epilog=_EXITS)
@click.argument("member")
@click.option("--force", is_flag=True, help="Even if the member is busy rejoining.")
@wait_option
@click.option("--timeout", type=_SECONDS, default=86400, help="Seconds to wait (a day).")
@yes_option
@cluster_options
def reinit(call: Call, member: str, force: bool, wait: bool, timeout: int, yes: bool) -> None:
    """Replace a standby's data with a fresh clone."""
    from ha.cli import maintenance

    call.run(maintenance.reinit, member, force, timeout if wait else None, yes)


@click.command(epilog=_EXITS)
@wait_option
@cluster_options
def pause(call: Call, wait: bool) -> None:
    """Turn off automatic failover and fencing.

    Returns once every member has seen it and the leader has withdrawn its peer lease.
    """
    from ha.cli.pausing import set_pause

    call.run(set_pause, True, wait)


@click.command(epilog=_EXITS)
@wait_option
@cluster_options
def resume(call: Call, wait: bool) -> None:
    """End a pause."""
    from ha.cli.pausing import set_pause

    call.run(set_pause, False, wait)


@click.group()
@config_option
def cancel() -> None:
    """Cancel a scheduled switchover or restart."""


@cancel.command("switchover", epilog=_EXITS)
@cluster_options
def cancel_switchover(call: Call) -> None:
    """Cancel the scheduled switchover."""
    from ha.cli import handover

    call.run(handover.cancel_switchover)


@cancel.command("restart", epilog=_EXITS)
@members_argument
@cluster_options
def cancel_restart(call: Call, members: tuple[str, ...]) -> None:
    """Cancel the scheduled restarts of some members, or of all."""
    from ha.cli import maintenance

    call.run(maintenance.cancel_restart, maintenance.Selection(members))


@click.group()
@config_option
def member() -> None:
    """Show the roster, or take members out of it."""


@member.command("list")
@cluster_options
def list_roster(call: Call) -> None:
    """Show the roster: the cluster's members, dead ones included."""
    from ha.cli.roster import show_roster

    call.run(show_roster)


@member.command(epilog=_EXITS)
@click.argument("members", metavar="NAME...", nargs=-1, required=True)
@yes_option
@cluster_options
def remove(call: Call, members: tuple[str, ...], yes: bool) -> None:
    """Take members that are gone out of the roster.

    That can end strict mode, so it first says what it means for durability.
    """
    from ha.cli.roster import remove_members

    call.run(remove_members, members, yes)


@click.group(invoke_without_command=True)
@cluster_options
def archive(call: Call) -> None:
    """Show the state of the WAL archive, or forget a gap in it.

    Exits 0 if no WAL is listed as unarchived, 4 if some is, 1 if no running member holds it, and
    3 if etcd cannot be read.
    """
    command = click.get_current_context().invoked_subcommand
    if command is None:
        from ha.cli.archiving import show_archive

        call.run(show_archive)
    if call.as_json:
        raise click.UsageError(f"put --json after `{command}`")


@archive.command(epilog=_EXITS)
@yes_option
@cluster_options
def forget(call: Call, yes: bool) -> None:
    """Give up the WAL that is listed as unarchived.

    Take a new base backup first: an earlier one cannot be restored past the gap.
    """
    from ha.cli import archiving

    call.run(archiving.forget, yes)


@click.group()
@config_option
def config() -> None:
    """Show or edit the cluster-wide configuration."""


@config.command()
@cluster_options
def show(call: Call) -> None:
    """Print /config, with passwords hidden."""
    from ha.cli.editing import show_config

    call.run(show_config)


@config.command(epilog=_EXITS)
@click.option("--set", "-s", "settings", metavar="KEY=VALUE", multiple=True, help="A dotted key.")
@click.option("--pg", "-p", metavar="NAME=VALUE", multiple=True, help="A PostgreSQL parameter.")
@click.option("--apply", type=click.File("rb"), help="YAML to merge in; - is standard input.")
@click.option("--replace", type=click.File("rb"), help="YAML that replaces the whole.")
@yes_option
@cluster_options
def edit(
    call: Call,
    settings: tuple[str, ...],
    pg: tuple[str, ...],
    apply: BinaryIO | None,
    replace: BinaryIO | None,
    yes: bool,
) -> None:
    """Change /config, after showing the difference.

    With no option it opens $EDITOR. The value null removes a key.
    """
    from ha.cli.editing import edit_config
    from ha.cli.edits import Edits

    call.run(edit_config, Edits(replace, apply, settings, pg), yes)
