"""Loads a node's own configuration, and joins it with `/config`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ha.config import bootstrap, network, postgres, sections
from ha.config.dynamic import ORIGIN, read_tree
from ha.config.environment import gather
from ha.config.model import (
    BootstrapConfig,
    ClientConfig,
    Config,
    CtlConfig,
    EtcdConfig,
    LogConfig,
    RestConfig,
    WatchdogConfig,
)
from ha.config.reader import Field, Report, Source
from ha.config.tree import Node, nested, tree_of
from ha.core.settings import SyncMode, Tags

DEFAULT_NAMESPACE = "/service"


@dataclass(frozen=True, slots=True)
class LocalConfig:
    """A node's files and environment, checked. It has what is needed before etcd is read."""

    scope: str
    name: str
    prefix: str
    etcd: EtcdConfig
    rest: RestConfig
    ctl: CtlConfig
    bootstrap: BootstrapConfig | None
    tags: Tags
    published_tags: Mapping[str, Any]
    watchdog: WatchdogConfig
    log: LogConfig
    notes: tuple[str, ...]
    postgresql: Mapping[str, Any] = field(repr=False)  # incomplete until `resolve`
    dcs: Node = field(repr=False)
    sources: Mapping[str, Source] = field(repr=False)

    def resolve(self, dynamic: Mapping[str, Any] | None) -> Config:
        """What is in force with one revision of `/config`; None if there is no such key yet.

        Raises `ConfigError` only if `dynamic` is not a mapping. A bad value is skipped and noted.
        """
        if dynamic is not None:
            shared, report = read_tree(tree_of(dynamic, ORIGIN))
        else:
            shared, report = read_tree(self.first_revision(), bootstrap.DCS_KEY, as_meant=True)
        synchronous = shared.settings.sync_mode is not SyncMode.OFF
        joined, notes = postgres.join(self.postgresql, shared.postgresql, self.scope, synchronous)
        return Config(
            scope=self.scope,
            name=self.name,
            prefix=self.prefix,
            etcd=self.etcd,
            rest=self.rest,
            postgres=joined,
            ctl=self.ctl,
            bootstrap=self.bootstrap,
            settings=shared.settings,
            slots=shared.slots,
            ignore_slots=shared.ignore_slots,
            tags=self.tags,
            published_tags=self.published_tags,
            watchdog=self.watchdog,
            log=self.log,
            notes=(*self.notes, *report.notes(), *notes),
            unsupported=shared.unsupported,
        )

    def first_revision(self) -> Node:
        """What stands in for `/config`. A node that never creates a cluster adds no defaults."""
        return bootstrap.with_defaults(self.dcs)[0] if self.bootstrap else self.dcs


def _prefix(found: Mapping[str, Any]) -> str:
    return re.sub("/+", "/", f"/{found.get('namespace', DEFAULT_NAMESPACE)}/{found['scope']}/")


def load(path: Path | None, environ: Mapping[str, str]) -> LocalConfig:
    """Reads a file or a directory and the PATRONI_* variables. Raises `ConfigError`."""
    report = Report(sections.HOMES, as_meant=True)
    root = Field(gather(path, environ, report), report)
    found = root.section(sections.NODE, ("scope", "name", "etcd3", "restapi", "postgresql"))
    report.raise_if_invalid()
    dcs = root["bootstrap"]["dcs"]
    tags, published_tags = found.get("tags", (Tags(), {}))
    home = Path(environ.get("HOME") or Path.home())
    return LocalConfig(
        scope=found["scope"],
        name=found["name"],
        prefix=_prefix(found),
        etcd=found["etcd3"],
        rest=network.rest_config(found["restapi"]),
        ctl=network.ctl_config(found.get("ctl", {}), found["restapi"]),
        bootstrap=found.get("bootstrap"),
        tags=tags,
        published_tags=published_tags,
        watchdog=found.get("watchdog", WatchdogConfig()),
        log=found.get("log", LogConfig()),
        notes=report.notes(),
        postgresql={"pgpass": home / "pgpass", **found["postgresql"]},
        dcs=Node({}, dcs.node.origin) if dcs.is_empty else dcs.node,
        sources=report.sources,
    )


def load_client(
    path: Path | None, environ: Mapping[str, str], *, scope: str | None = None
) -> ClientConfig:
    """Reads only what a command needs, from a node's file or one made for patronictl.

    `scope` names the cluster in place of the file's. Raises `ConfigError`.
    """
    report = Report(as_meant=True)
    tree = gather(path, environ, report)
    if scope is not None:
        tree = tree.overlaid(nested("scope", tree_of(scope, "command line")))
    found = Field(tree, report).section(sections.CLIENT, ("scope", "etcd3"))
    report.raise_if_invalid()
    rest = found.get("restapi", {})
    return ClientConfig(
        scope=found["scope"],
        prefix=_prefix(found),
        etcd=found["etcd3"],
        ctl=network.ctl_config(found.get("ctl", {}), rest),
        name=found.get("name"),
        rest=network.rest_config(rest) if "listen" in rest else None,
    )


def bootstrap_document(local: LocalConfig) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The `/config` of a new cluster, and a sentence for each default that was added."""
    dcs, sentences = bootstrap.with_defaults(local.dcs)
    return bootstrap.normalised(dcs), sentences
