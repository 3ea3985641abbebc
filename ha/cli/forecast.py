"""What would happen if the primary were lost now. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ha.cli.output import names, size
from ha.cli.strictness import strictness_under
from ha.cli.survey import Node, Survey, dig
from ha.core.settings import UNREPLICATED_COMMITS
from ha.core.succession import Unfit, why_unfit
from ha.etcd.client import EndpointHealth
from ha.rest.guarantee import Strictness


@dataclass(frozen=True, slots=True)
class Forecast:
    possible: bool
    obstacles: tuple[str, ...]
    successors: tuple[str, ...] = ()
    detection_s: float | None = None  # of a silent loss, at most; the promotion comes on top
    speed: str | None = None
    lossless: bool | None = None
    loses: str | None = None
    afterwards: str | None = None  # what strict mode makes of it, if that is a surprise


def forecast(survey: Survey, etcd: Sequence[EndpointHealth]) -> Forecast:
    fit = [node for node in survey.standbys if unfit(survey, node) is None]
    if obstacles := tuple(_obstacles(survey, etcd, fit)):
        return Forecast(False, obstacles)
    successors = tuple(node.name for node in fit)
    afterwards = "; ".join(_afterwards(survey, fit)) or None
    return Forecast(True, (), successors, *_speed(survey), *_loss(survey, fit), afterwards)


def unfit(survey: Survey, node: Node) -> str | None:
    """Why this standby could not be promoted automatically."""
    member, settings, cluster = node.latest, survey.settings, survey.cluster
    if cause := _absent(node):
        return cause
    if node.detail(bool, "watchdog_failed"):  # Patroni says it only here
        return Unfit.WATCHDOG
    if node.key is None or node.own(bool, "etcd_reachable") is False:
        return "it is not in touch with etcd"
    if settings.failsafe_mode and cluster.failsafe and node.name not in cluster.failsafe:
        return "it is missing from /failsafe"
    sync, lag = cluster.sync if settings.synchronous else None, survey.lag(member.position) or 0
    timeline = cluster.timeline if member.is_ha or settings.check_timeline else 0
    match reason := why_unfit(member, settings, sync, lag, timeline):
        case Unfit.LAGGING:
            return f"it lags by {size(lag)}, more than maximum_lag_on_failover"
        case Unfit.OLD_TIMELINE:
            return f"it is on timeline {member.timeline}, and the cluster on {timeline}"
    return reason


def _absent(node: Node) -> str | None:
    """Why it could not vouch for a position."""
    if not node.answers:
        return "it does not answer"
    if not node.latest.running or node.latest.position is None:
        return f"its PostgreSQL tells no position (state: {node.latest.state})"
    return None if node.latest.vouched else "it has not caught up since its data was replaced"


def _obstacles(survey: Survey, etcd: Sequence[EndpointHealth], fit: list[Node]) -> Iterator[str]:
    if alarms := {alarm for endpoint in etcd for alarm in endpoint.alarms}:
        yield f"etcd has raised the alarm {names(alarms)}, so no new leader key can be written"
    if survey.etcd_error:
        yield f"etcd cannot be read: {survey.etcd_error}"
        return
    if survey.settings.pause:
        yield "the cluster is paused; `ha resume` ends that"
    if survey.cluster.leader is None:
        yield "there is no leader now; `ha why` says what the members wait for"
    sync = survey.cluster.sync
    present = {node.name for node in survey.standbys if not _absent(node)} & survey.voters
    if sync and survey.voters and len(present) <= sync.quorum:
        missing = names(survey.voters - present)
        yield f"an election needs {sync.quorum + 1} of the voters, and lacks {missing}"
    if not survey.standbys:
        yield "there is no standby"
    elif not fit:
        yield from (f"{n.name} cannot take over: {unfit(survey, n)}" for n in survey.standbys)


def _afterwards(survey: Survey, fit: list[Node]) -> Iterator[str]:
    under = {node.name: strictness_under(survey, node) for node in fit}
    able = {n.name for n in survey.standbys if n.answers and n.latest.running and n.may_vote}
    if alone := [name for name in under if under[name] is Strictness.ON and not able - {name}]:
        yield f"writes on {names(alone)} wait until a standby is back, as strict mode is in force"
    older = [name for name in under if under[name] is Strictness.MISREAD]
    if older and survey.roster.makes_strict:
        yield f"strict mode ends under {names(older)}, whose agent reads `auto` as false"


def _speed(survey: Survey) -> tuple[float, str]:
    sync, settings, leader = survey.cluster.sync, survey.settings, survey.leader
    if sync and sync.peer_lease and survey.voters:
        seconds, source = sync.peer_lease, "the peer lease"
    else:
        seconds, source = settings.ttl, "ttl"
    hands_over = leader is not None and leader.latest.is_ha and bool(survey.voters)
    crash = "a crash of PostgreSQL is handed over at once"
    if not hands_over and settings.primary_start_timeout:
        crash = f"a crashed PostgreSQL first gets {settings.primary_start_timeout:g} s to restart"
    return seconds, f"up to {seconds:g} s ({source}) plus the promotion; {crash}"


def _loss(survey: Survey, fit: list[Node]) -> tuple[bool, str]:
    parameters = dig(survey.cluster.config, dict, "postgresql", "parameters") or {}
    commit = {k.lower(): str(v).lower() for k, v in parameters.items()}.get("synchronous_commit")
    leader = survey.leader and survey.leader.key
    exempt = dig(leader.details, list, "commits_without_standby") if leader else None
    if survey.voters and commit not in UNREPLICATED_COMMITS and not exempt:
        return True, "no acknowledged commit"
    cause = "replication is asynchronous"
    if survey.voters:
        where = f"of {', '.join(map(str, exempt))}" if exempt else "in /config"
        cause = f"synchronous_commit {where} lets commits return without a standby"
    lag = min(survey.lag(node.latest.position) or 0 for node in fit)
    return False, f"the commits not yet sent, now {size(lag)} of WAL: {cause}"
