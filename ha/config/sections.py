"""The top level of a node's file, and its small sections."""

import logging
from collections.abc import Mapping

from ha.config import dynamic, network, postgres, spelling, values
from ha.config.bootstrap import BOOTSTRAP, DCS_KEY, bootstrap_section
from ha.config.model import LogConfig, WatchdogConfig
from ha.config.reader import Field, Invalid, Table, ignored, refused
from ha.config.tags import TAGS, tags_section

OTHER_SYSTEMS: Mapping[str, str] = {
    "etcd": "etcd's v2 API is not supported; use etcd3 (v2 keys are not visible through it)",
    "citus": "Citus is not supported",
    **{
        store: f"{store} is not supported as a store; only etcd3 is"
        for store in ("consul", "zookeeper", "exhibitor", "kubernetes", "raft")
    },
}


def _key_part(field: Field) -> str:
    typed = values.identifier(field)
    if not typed.isprintable() or typed != typed.strip():
        raise Invalid("must not have control or invisible characters, or spaces at either end")
    return typed


def _scope(field: Field) -> str:
    scope = _key_part(field)
    if not scope.strip("/"):
        raise Invalid("must be more than slashes")
    return scope


def _name(field: Field) -> str:
    name = _key_part(field)
    if "/" in name or "," in name or name == "*":
        raise Invalid("must not be * or contain / or a comma")
    if not name.isascii() or len(name) > 63:
        field.say("PostgreSQL keeps 63 ASCII characters of it, so it cannot be synchronous")
    return name


def _log_format(field: Field) -> str | None:
    if isinstance(field.value, list):
        field.say("ignored: a list of fields is for JSON logs")
        return None
    try:
        logging.Formatter(values.text(field)).format(logging.makeLogRecord({"levelno": 0}))
    except (ValueError, TypeError):
        raise Invalid("expected a format such as '%(asctime)s %(message)s'") from None
    return values.text(field)


def _log_type(field: Field) -> None:
    if values.choice("plain", "json")(field) == "json":
        field.say("ignored: logs are plain text")


_LEVEL = values.choice(*logging.getLevelNamesMapping())
LOG: Table = {
    "level": _LEVEL,
    "format": _log_format,
    "dateformat": values.line,
    "dir": values.path,
    "file_size": values.integer(0, 2**63, counts=values.BYTES),
    "file_num": values.integer(0),
    "max_queue_size": values.integer(1),
    "loggers": values.mapping_of(_LEVEL),
    "type": _log_type,
    **dict.fromkeys(
        ("traceback_level", "static_fields", "mode", "deduplicate_heartbeat_logs"),
        ignored("it tunes Patroni's own logger"),
    ),
}


def _watchdog_mode(field: Field) -> str:
    switch = spelling.switch(field.node.text)
    if switch:
        field.say_unlike_patroni("automatic", "takes it for off")
    if switch is not None:
        return "automatic" if switch else "off"
    short = {"auto": "automatic", "require": "required"}
    return short.get(field.node.text) or values.choice("off", "automatic", "required")(field)


def _watchdog_driver(field: Field) -> None:
    if field.value != "default":
        raise Invalid("only Linux watchdog devices are supported")


_WATCHDOG: Table = {
    "mode": _watchdog_mode,
    "device": values.path,
    "safety_margin": values.integer(-1, counts=values.SECONDS),
    "driver": _watchdog_driver,
}

CLIENT: Table = {
    "scope": _scope,
    "name": _name,
    "namespace": _key_part,
    "etcd3": network.etcd,
    "restapi": network.client_rest_section,
    "ctl": network.ctl_section,
    **{system: refused(reason) for system, reason in OTHER_SYSTEMS.items()},
}
NODE: Table = {
    **CLIENT,
    "restapi": network.rest_section,
    "postgresql": postgres.local_section,
    "bootstrap": bootstrap_section,
    "tags": tags_section,
    "log": lambda field: LogConfig(**field.section(LOG)),
    "watchdog": lambda field: WatchdogConfig(**{"mode": "automatic", **field.section(_WATCHDOG)}),
    "standby_cluster": refused(dynamic.NO_STANDBY_CLUSTER),
    **dict.fromkeys(("thread_pool_size", "thread_stack_size"), ignored("there is no thread pool")),
}

# Where a key belongs, for one that was indented wrongly or put in the wrong section.
HOMES = {
    **dict.fromkeys(dynamic.SHARED, f"{DCS_KEY}, or in /config once the cluster exists"),
    **dict.fromkeys(BOOTSTRAP, "bootstrap"),
    **dict.fromkeys(TAGS, "tags"),
    **dict.fromkeys(postgres.LOCAL.keys() - network.REST.keys(), "postgresql"),
    **dict.fromkeys(postgres.USERS, "postgresql.authentication"),
    **dict.fromkeys(NODE, "the top level"),
}
