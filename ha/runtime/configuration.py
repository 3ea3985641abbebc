"""Keeps the configuration in force: the node's files, joined with the latest `/config`."""

import asyncio
import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ha.config import Config, ConfigError, bootstrap_document, load
from ha.core.events import Node
from ha.errors import HaError
from ha.postgres.conf import has_replay_delay, restore_command
from ha.postgres.datadir import read_dynamic, write_dynamic
from ha.postgres.vetting import vetted

log = logging.getLogger(__name__)


class Configuration:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.files = load(path, os.environ)
        self.dynamic: Mapping[str, Any] | None = None
        self.config = self.files.resolve(None)
        self.announced: Mapping[str, Any] = {}
        self._vetted: tuple[Mapping[str, str], Mapping[str, str]] | None = None
        self._said: set[str] = set()
        self._instance = secrets.token_hex(8)

    def recall(self) -> None:
        """Until etcd answers, the last `/config` that this node saw holds."""
        self.adopt(read_dynamic(self.config.postgres))
        self.refuse_unsupported()

    def refuse_unsupported(self) -> None:
        if self.config.unsupported:
            raise HaError(f"/config uses {', '.join(self.config.unsupported)}: not supported")

    def adopt(self, dynamic: Mapping[str, Any] | None) -> None:
        self.dynamic = dynamic
        self.config = self.files.resolve(dynamic)
        for note in self.config.notes:
            if note not in self._said:
                log.warning("%s", note)
        self._said = set(self.config.notes)

    async def reread(self) -> bool:
        try:
            files = await asyncio.to_thread(load, self._path, os.environ)
        except ConfigError as error:
            log.error("keeping the configuration in force, as the new one is bad: %s", error)
            return False
        old, new = self.config, files.resolve(self.dynamic)
        if _identity(new) != _identity(old):
            log.error(
                "keeping the configuration in force: a change of name, scope, etcd3, "
                "restapi.listen or data_dir needs a restart of the agent"
            )
            return False
        devices = [(c.watchdog.mode, c.watchdog.device) for c in (old, new)]
        logs = [replace(c.log, level="", loggers={}) for c in (old, new)]
        if devices[0] != devices[1] or logs[0] != logs[1]:
            log.warning("the watchdog, and the log's format and files, change at the next restart")
        self.files = files
        self.adopt(self.dynamic)
        log.info("read the configuration again")
        return True

    async def for_server(self) -> Config:
        """With the parameters checked against the installed server."""
        config = self.config
        wanted = config.postgres.parameters
        if self._vetted is None or self._vetted[0] != wanted:
            self._vetted = wanted, (await vetted(config.postgres)).parameters
        return replace(config, postgres=replace(config.postgres, parameters=self._vetted[1]))

    async def cache(self) -> None:
        if self.dynamic is not None:
            await asyncio.to_thread(write_dynamic, self.config.postgres, self.dynamic)

    def log_defaults(self) -> None:
        if self.dynamic is None:
            for sentence in bootstrap_document(self.files)[1]:
                log.info("%s", sentence)

    def node(self, watchdog_failed: bool) -> Node:
        config = self.config
        pg = config.postgres
        details = {
            "tags": dict(config.published_tags),
            "pause": config.settings.pause,
            "proxy_url": pg.proxy_address and f"postgres://{pg.proxy_address}/{pg.database}",
            **self.announced,
        }
        return Node(
            name=config.name,
            api_url=config.rest.api_url,
            conn_url=f"postgres://{pg.connect_address}/{pg.database}",
            instance=self._instance,
            settings=config.settings,
            tags=config.tags,
            config=bootstrap_document(self.files)[0] if self.dynamic is None else self.dynamic,
            details={name: value for name, value in details.items() if value},
            may_bootstrap=config.bootstrap is not None,
            clones_without_leader=any(method.no_leader for method in pg.clone_methods),
            clones_over_data=any(method.keep_data for method in pg.clone_methods[:1]),
            may_rewind=pg.use_pg_rewind,
            may_replace_diverged=pg.remove_data_directory_on_diverged_timelines,
            has_pre_promote=bool(pg.pre_promote),
            has_archive=bool(restore_command(pg)),
            delayed=has_replay_delay(pg),
            watchdog_failed=watchdog_failed,
            use_slots=pg.use_slots,
            permanent_slots=frozenset(slot.name for slot in config.slots if not slot.database),
            logical_slots=frozenset(slot.name for slot in config.slots if slot.database),
        )


def _identity(config: Config) -> tuple[object, ...]:
    return config.name, config.prefix, config.etcd, config.rest.listen, config.postgres.data_dir
