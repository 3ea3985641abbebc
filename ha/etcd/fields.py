"""Checked access to JSON that another member wrote. Whatever does not fit raises `ValueError`."""

from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

T = TypeVar("T")


def present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def typed(value: object, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise ValueError(f"{what} has the wrong type")
    return value


def optional(document: Mapping[str, Any], field: str, kind: type[T]) -> T | None:
    return None if document.get(field) is None else typed(document[field], kind, field)


def whole(value: object, what: str) -> int:
    if not 0 <= (number := typed(value, int, what)) < 2**64:
        raise ValueError(f"{what} is out of range")
    return number


def optional_whole(document: Mapping[str, Any], field: str) -> int | None:
    return None if document.get(field) is None else whole(document[field], field)


def seconds(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**32:
        raise ValueError(f"{what} is no duration")
    return value


def url(value: object, what: str) -> str:
    text = typed(value, str, what)
    try:
        parts = urlsplit(text)
        host = parts.hostname  # it is unquoted later, and no program's argument can hold a NUL
        usable = host and "%00" not in host and parts.port != 0 and text.isprintable()
    except ValueError:  # its message may quote a password
        usable = False
    if not usable:
        raise ValueError(f"{what} is no URL")
    return text


def positions(document: Mapping[str, Any], field: str) -> dict[str, int]:
    found = optional(document, field, dict) or {}
    return {slot: whole(position, field) for slot, position in found.items()}
