"""`ha doctor`: gathers the facts, and prints the judgement."""

import asyncio
from collections.abc import Iterator
from dataclasses import asdict
from urllib.parse import urlsplit

from ha.cli.connection import MEMBER_TIMEOUT_S, Connection
from ha.cli.exposure import open_endpoints
from ha.cli.findings import Facts, Finding, Level, findings
from ha.cli.forecast import Forecast, forecast
from ha.cli.output import Exit, Outcome, names
from ha.cli.strictness import guarantee_of
from ha.cli.survey import Survey
from ha.core.cluster import Cluster
from ha.etcd.errors import EtcdError
from ha.rest import access
from ha.rest.guarantee import Guarantee
from ha.rest.names import Names

_LOOKUP_S = 0.5


async def examine(connection: Connection) -> Outcome:
    config = connection.config
    survey, health, open_etcd = await asyncio.gather(
        _survey(connection),
        connection.store.client.health(MEMBER_TIMEOUT_S),
        open_endpoints(config.etcd, config.prefix, MEMBER_TIMEOUT_S),
    )
    hosts = [urlsplit(endpoint.url).hostname or "" for endpoint in health]
    hosts += [survey.leader.host] if survey.leader else []
    addresses = dict(zip(hosts, await asyncio.gather(*map(_addresses, hosts)), strict=True))
    protected = config.rest is None or access.level(config.rest) == "protected"
    return judge(Facts(survey, tuple(health), addresses, protected, open_etcd))


async def _survey(connection: Connection) -> Survey:
    try:
        return await connection.survey()
    except EtcdError as error:
        return Survey(connection.config.scope, Cluster(), {}, str(error))


async def _addresses(host: str) -> frozenset[str]:
    try:
        async with asyncio.timeout(_LOOKUP_S):
            return frozenset(await Names().resolve(host))
    except OSError:
        return frozenset()


def judge(facts: Facts) -> Outcome:
    failover, found = forecast(facts.survey, facts.etcd), findings(facts)
    levels = {finding.level for finding in found}
    code = Exit.DEGRADED if Level.WARNING in levels else Exit.OK
    if facts.survey.etcd_error:
        code = Exit.UNKNOWN
    elif not failover.possible or Level.PROBLEM in levels:
        code = Exit.FAILED
    promised = None if facts.survey.etcd_error else guarantee_of(facts.survey)
    data = {
        "scope": facts.survey.scope,
        "leader": facts.survey.cluster.leader,
        "guarantee": promised and promised.sentence,
        "guarantee_level": promised and promised.level,
        "strictness": promised and promised.service.strictness,
        "failover": asdict(failover),
        "findings": [asdict(finding) for finding in found],
        "etcd": [asdict(e) | {"open": e.url in facts.open_etcd} for e in facts.etcd],
    }
    return Outcome(data, list(_lines(failover, promised, found)), code)


def _lines(failover: Forecast, promised: Guarantee | None, found: list[Finding]) -> Iterator[str]:
    if failover.possible:
        yield f"Failover: possible, to {names(failover.successors)}"
        yield f"Takes:    {failover.speed}"
        yield f"Loses:    {failover.loses}"
        if failover.afterwards:
            yield f"Then:     {failover.afterwards}"
    else:
        yield "Failover: NOT possible"
        yield from (f"  - {obstacle}" for obstacle in failover.obstacles)
    if promised:
        yield f"Guarantee: {promised.sentence}"
    if found:
        yield ""
    for finding in found:
        yield f"{finding.level:8}  {finding.topic}: {finding.text}"
        if finding.command:
            yield f"            {finding.command}"
