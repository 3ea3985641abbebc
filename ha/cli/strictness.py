"""Whether commits can rest on one disk, going by what the members say of themselves. Pure."""

from ha.cli.survey import Node, Survey
from ha.core.starvation import END_STRICT_MODE
from ha.rest.guarantee import Guarantee, Level, Service, Strictness, guarantee, strictness


def guarantee_of(survey: Survey) -> Guarantee:
    """Only the leader knows whether its guard is armed."""
    leader, cluster = survey.leader, survey.cluster
    fenced = leader is not None and leader.latest.is_ha
    if leader and leader.own(str, "guarantee_level") == Level.UNFENCED:
        fenced = False
    return guarantee(cluster.sync, survey.settings, cluster.leader, fenced, service_of(survey))


def service_of(survey: Survey) -> Service:
    leader = survey.leader
    if leader is None:
        return Service(strictness_under(survey, None))
    return Service(strictness_under(survey, leader), leader.writes_wait, leader.gated)


def strictness_under(survey: Survey, leader: Node | None) -> Strictness:
    """Agents that read `auto` as false are those whose status has no `strict`."""
    said = leader.own(bool, "strict") if leader else None
    misreads = leader is not None and said is None and (leader.answers or leader.agent == "patroni")
    return strictness(survey.settings, survey.roster, said, misreads)


def override_of(leader: Node) -> str:
    """The command that lets a strict primary go on without a standby."""
    return leader.own(str, "blocker", "override") or END_STRICT_MODE
