"""Keeps a mistyped parameter out of the files, where it would stop PostgreSQL from starting."""

import logging
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.postgres.confsyntax import render
from ha.postgres.programs import ENGLISH, finish, program, run

log = logging.getLogger(__name__)

_TIMEOUT_S = 10.0
_COMPLAINT = re.compile(r'(?:LOG|FATAL): +(.*?parameter "([^"]+)".*?)(?: in file .*)?$', re.M)


async def vetted(pg: PostgresConfig) -> PostgresConfig:
    """Without the parameters that the installed server rejects; each of them is logged."""
    parameters = dict(pg.parameters)
    with tempfile.TemporaryDirectory(prefix="ha-") as directory:
        command = [program(pg, "postgres"), "-C", "port", "-D", directory, "--lc_messages=C"]
        while True:  # it looks at values only once it knows every name
            await finish(Path(directory, "postgresql.conf").write_text, render(parameters))
            output = await run(command, timeout_s=_TIMEOUT_S, env=ENGLISH, check=False)
            named = {name.lower(): complaint for complaint, name in _COMPLAINT.findall(output)}
            rejected = [name for name in parameters if name.lower() in named]
            if not rejected:
                return replace(pg, parameters=parameters)
            for name in rejected:
                log.warning("leaving out a parameter: %s", named[name.lower()])
                del parameters[name]
