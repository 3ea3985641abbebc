"""Hides the passwords in `/config` from the reader, and puts them back after an edit."""

import re
from typing import Any

from ha.cli.output import Exit, Refusal

MASK = "********"
_WORD = r"(?:password|passwd|passphrase|secret|[-_]key|cipher[-_]pass|token)"
_SECRET_KEY = re.compile(rf"{_WORD}$", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(
    rf"""({_WORD}\s*=\s*|--[\w-]*{_WORD}\s+)(?:'(?:\\.|[^'\\])*'|"[^"]*"|\S+)"""
    r"|(://[^/:@\s]*:)[^/\s]+(?=@)",
    re.IGNORECASE,
)


def masked(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: masked(child, name) for name, child in value.items()}
    if isinstance(value, list):
        return [masked(item, key) for item in value]
    if _SECRET_KEY.search(key) and not isinstance(value, bool | None):
        return MASK
    if isinstance(value, str):
        return _SECRET_IN_TEXT.sub(lambda found: (found[1] or found[2]) + MASK, value)
    return value


def unmasked(value: Any, before: Any, key: str = "") -> Any:
    """What still reads as it was shown keeps its hidden value."""
    if isinstance(value, str) and MASK in value:
        if value not in (before, masked(before, key)):
            raise Refusal(f"{key}: type the password in place of {MASK}", Exit.USAGE)
        return before
    if isinstance(value, dict):
        old = before if isinstance(before, dict) else {}
        return {name: unmasked(child, old.get(name), name) for name, child in value.items()}
    if isinstance(value, list):
        unused = list(before) if isinstance(before, list) else []
        return [unmasked(item, _take_original(item, unused, key), key) for item in value]
    return value


def _take_original(item: Any, unused: list[Any], key: str) -> Any:
    for index, original in enumerate(unused):
        if item in (original, masked(original, key)):
            return unused.pop(index)
    return None
