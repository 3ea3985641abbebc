"""The syntax of postgresql.conf."""

import re
from collections.abc import Mapping
from pathlib import Path

from ha.postgres.files import entries, read_file
from ha.postgres.programs import PostgresError

_NAME = r"[A-Za-z_\x80-\U0010ffff][\w$.\x80-\U0010ffff]*"
_SETTING = re.compile(rf"\s*((?>{_NAME}))\s*+=?+\s*+(?:'((?:[^'\\]|\\.|'')*)'|([^\s#']+))")
_ESCAPE = re.compile(r"''|\\([0-7]{1,3}|.)")
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_QUOTING = str.maketrans({"'": "''", "\\": "\\\\", "\n": "\\n", "\r": "\\r"})
_INCLUDES = ("include", "include_if_exists", "include_dir")
_INCLUDE_DEPTH = 10  # PostgreSQL's own limit


def quote(value: str) -> str:
    if "\0" in value:
        raise PostgresError("a PostgreSQL setting cannot hold a NUL character")
    return f"'{value.translate(_QUOTING)}'"


def render(settings: Mapping[str, str]) -> str:
    for name in settings:
        if not re.fullmatch(_NAME, name):
            raise PostgresError(f"{name!r} is not the name of a PostgreSQL setting")
    return "".join(f"{name} = {quote(value)}\n" for name, value in settings.items())


def parse_line(line: str) -> tuple[str, str] | None:
    if not (match := _SETTING.match(line)):
        return None
    value = match[3] or _ESCAPE.sub(_unescape, match[2])
    return match[1].lower(), value.partition("\0")[0]  # where a string ends for PostgreSQL


def _unescape(match: re.Match[str]) -> str:
    escaped = match[1] or "'"
    return chr(int(escaped, 8)) if escaped[0] in "01234567" else _CONTROLS.get(escaped, escaped)


def read_settings(path: Path, depth: int = 0) -> dict[str, str]:
    """The settings of a file and of those it includes. The last mention wins."""
    if depth > _INCLUDE_DEPTH:
        raise PostgresError(f"{path} includes itself")
    settings: dict[str, str] = {}
    for name, value in filter(None, map(parse_line, (read_file(path) or "").split("\n"))):
        if name not in _INCLUDES:
            settings[name] = value
            continue
        target = path.parent / value
        listed = entries(target) if name == "include_dir" else []
        files = [file for file in listed if file.match("[!.]*.conf") and not file.is_dir()]
        for included in files if name == "include_dir" else [target]:
            settings |= read_settings(included, depth + 1)
    return settings
