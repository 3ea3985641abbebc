"""What a checker answers."""

from collections.abc import Sequence
from typing import Literal

from lab.history import Event

Safety = Literal["safe", "unsafe", "unknown"]
Result = tuple[Safety, str] | None

_EXAMPLES = 5


def some(things: Sequence[object]) -> str:
    shown = ", ".join(map(str, things[:_EXAMPLES]))
    return shown + (", ..." if len(things) > _EXAMPLES else "")


def some_ids(writes: Sequence[Event]) -> str:
    return f"id {some([write['id'] for write in writes[: _EXAMPLES + 1]])}"
