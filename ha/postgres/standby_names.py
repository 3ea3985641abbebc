"""The syntax of `synchronous_standby_names`."""

import re
from functools import lru_cache

from ha.core.local import NO_WAIT, StandbyNames

_NOBODY = "__no_voter__"
_PLACEHOLDERS = {_NOBODY, "__patroni_strict_sync_replica_placeholder__"}
_COUNTED = re.compile(r"\s*(any\s+|first\s+)?0*([0-9]{1,9})\s*\((.*)\)\s*", re.I | re.DOTALL)
_NAME = re.compile(r'"((?:[^"]|"")*)"|([^\s,"]+)')
_PLAIN = re.compile(r"(?!(any|first)$)[a-z_][a-z0-9_]*")


def render(names: StandbyNames) -> str:
    if not names.count:
        return "*" if "*" in names.names else ""  # as `parse` found it: those commits do wait
    listed = ",".join(
        name if _PLAIN.fullmatch(name) else '"{}"'.format(name.replace('"', '""'))
        for name in sorted(names.names or {_NOBODY})
    )
    if names.any_of:
        return f"ANY {names.count} ({listed})"
    return listed if names.count == 1 else f"{names.count} ({listed})"


@lru_cache(maxsize=16)
def parse(text: str) -> StandbyNames:
    if not text.strip():
        return NO_WAIT
    counted = _COUNTED.fullmatch(text)
    method, count, listed = counted.groups() if counted else ("", "1", text)
    names = frozenset(plain or quoted.replace('""', '"') for quoted, plain in _NAME.findall(listed))
    if "*" in names:
        return StandbyNames(names)  # anybody may confirm, which proves nothing about the voters
    return StandbyNames(names - _PLACEHOLDERS, int(count), (method or "").lower().startswith("any"))
