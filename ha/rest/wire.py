"""The JSON that members exchange. Whatever does not fit raises `ValueError`."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from functools import cache
from typing import Any, TypeVar, get_type_hints

from ha.config import tags_from
from ha.core.messages import FailsafeCall, Heartbeat, Report, Seal
from ha.etcd.fields import optional, optional_whole, positions, seconds, typed, url, whole

M = TypeVar("M", Heartbeat, Seal, Report)

HEARTBEAT_PATH = "/ha/heartbeat"
SEAL_PATH = "/ha/seal"
MAX_BODY = 64 * 1024

_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def fields_of(message: Heartbeat | Seal | Report | FailsafeCall) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in fields(message)}


def message_from(kind: type[M], document: object) -> M:
    found, hints = typed(document, dict, "the message"), _hints(kind)
    values: dict[str, Any] = {}
    for field in fields(kind):
        name, hint = field.name, hints[field.name]
        if name not in found and field.default is MISSING:
            raise ValueError(f"{name} is missing")
        value = found.get(name, field.default)
        if hint is float:
            value = seconds(value, name)
        elif not isinstance(value, hint) or (isinstance(value, bool) and hint is not bool):
            raise ValueError(f"{name} has the wrong type")
        elif isinstance(value, int) and name != "priority":
            whole(int(value), name)
        elif name == "conn_url":
            url(value, name)
        values[name] = value
    return kind(**values)


def failsafe_call_from(document: Mapping[str, Any]) -> FailsafeCall:
    return FailsafeCall(
        name=typed(document.get("name"), str, "name"),
        conn_url=url(document.get("conn_url"), "conn_url"),
        api_url=url(document.get("api_url"), "api_url"),
        slots=positions(document, "slots"),
        ttl=seconds(document.get("ttl", 0), "ttl"),
    )


def report_from_status(document: object, scope: str, name: str) -> Report:
    """From the body of `GET /patroni`, if that is the member who was meant."""
    status = typed(document, dict, "the status")
    who = optional(status, "patroni", dict) or {}
    if (who.get("scope"), who.get("name", name)) != (scope, name):
        raise ValueError(f"it is not from {name} of {scope}")
    if ours := optional(status, "ha", dict):
        return message_from(Report, ours.get("report"))

    wal = optional(status, "xlog", dict) or optional(status, "wal", dict) or {}
    is_primary = status.get("role") in ("primary", "master") or bool(wal.get("location"))
    keys = ("location",) if is_primary else ("received_location", "replayed_location")
    if not wal or any(wal.get(key, 0) is None for key in keys):
        raise ValueError("it has no WAL position")
    priority = tags_from(status.get("tags") or {}).failover_priority
    return Report(
        is_ha=False,
        has_permit=is_primary,
        may_lead=priority > 0 and not status.get("watchdog_failed"),
        priority=priority,
        timeline=optional_whole(status, "timeline") or 0,
        position=max(whole(wal.get(key, 0), key) for key in keys),
    )
