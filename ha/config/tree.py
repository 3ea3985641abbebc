"""A document in which every value remembers where it came from and how it was typed."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 32
MAX_VALUES = 20_000

KeyPath = tuple[str, ...]  # keys, and positions in lists

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Node:
    value: Any = field(repr=False)  # a JSON scalar, list[Node] or dict[str, Node]
    origin: str  # "node.yml:12", "PATRONI_NAME" or "/config"
    text: str = field(default="", repr=False)  # a scalar as typed: "0123" where the value is 83

    def plain(self) -> Any:
        """The value as JSON data."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def replacing(self, values: Mapping[KeyPath, Any], at: KeyPath = ()) -> Any:
        """Like `plain`, with other values at some paths."""
        if isinstance(self.value, dict):
            return {key: child.replacing(values, (*at, key)) for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.replacing(values, (*at, str(i))) for i, child in enumerate(self.value)]
        return values.get(at, self.value)

    def overlaid(self, other: "Node") -> "Node":
        """Mappings merge, a null removes what was there, and anything else replaces it."""
        if not (isinstance(self.value, dict) and isinstance(other.value, dict)):
            return other
        merged = dict(self.value)
        for key, child in other.value.items():
            if key not in merged:
                merged[key] = child
            elif child.value is None:
                del merged[key]
            else:
                merged[key] = merged[key].overlaid(child)
        return Node(merged, self.origin)


def tree_of(data: Any, origin: str, depth: int = 0) -> Node:
    """Wraps JSON data. No setting lies as deep as `MAX_DEPTH`, so what does is left out."""
    if data is None or depth > MAX_DEPTH:
        return Node(None, origin)
    if isinstance(data, Mapping):
        return Node({str(k): tree_of(v, origin, depth + 1) for k, v in data.items()}, origin)
    if isinstance(data, list | tuple):
        return Node([tree_of(item, origin, depth + 1) for item in data], origin)
    return Node(data, origin, str(data))


def check_json(document: object, limit: int = MAX_VALUES + 1000) -> None:
    """Raises `ValueError` unless every member could read it, quickly, and pass it on as JSON.

    The limits exceed a file's, since the agent adds to what a file says before it publishes it.
    """
    level = [document]
    for _ in range(2 * MAX_DEPTH):
        if (limit := limit - len(level)) < 0:
            raise ValueError("it has too many keys and values")
        below: list[object] = []
        for value in level:
            if isinstance(value, dict):
                below += [*value, *value.values()]
            elif isinstance(value, list):
                below += value
            elif isinstance(value, float) and not math.isfinite(value):
                raise ValueError("it has a number that is not finite")
            elif isinstance(value, str) and _SURROGATE.search(value):
                raise ValueError("it has text that is not Unicode")
        if not (level := below):
            return
    raise ValueError("it is nested too deeply")


def nested(key: str, node: Node) -> Node:
    """A tree that holds `node` at a dotted key."""
    for name in reversed(key.split(".")):
        node = Node({name: node}, node.origin)
    return node


def merge_patch(document: Mapping[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    """The deep merge of `PATCH /config` (RFC 7386): null deletes. Neither argument changes."""
    merged = dict(document)
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping):
            before = merged.get(key)
            merged[key] = merge_patch(before if isinstance(before, Mapping) else {}, value)
        else:
            merged[key] = value
    return merged
