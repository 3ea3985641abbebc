"""A member's tags, from its own file or as another member published them."""

from collections.abc import Mapping
from typing import Any

from ha.config import spelling, values
from ha.config.reader import Field, Report, Table, closest, pick
from ha.config.tree import tree_of
from ha.core.settings import Tags

_PRIORITIES = {"nofailover": "failover_priority", "nosync": "sync_priority"}
TAGS: Table = {
    **dict.fromkeys((*_PRIORITIES, "noloadbalance", "clonefrom"), values.truthy),
    **dict.fromkeys(_PRIORITIES.values(), values.integer()),
    "nostream": values.boolean,
    "replicatefrom": values.line,
}


def _priority(field: Field, found: Mapping[str, Any], switch: str) -> int:
    """The switch wins when the two disagree."""
    key = _PRIORITIES[switch]
    priority: int = found.get(key, 1)
    if switch not in found or found[switch] == (priority <= 0):
        return priority
    if key in found:
        field[key].say(f"ignored: it contradicts {switch}")
    return 0 if found[switch] else 1


def _own(field: Field) -> Any:
    if isinstance(field.value, int) and spelling.has_leading_zero(field.node.text):
        field.say_unlike_patroni(f'"{field.node.text}"', f"publishes {field.value}")
        return field.node.text
    return field.node.plain()


def tags_section(field: Field) -> tuple[Tags, dict[str, Any]]:
    """The tags that decisions use, and the ones to publish, the user's own included."""
    own = [name for name in field.entries() if name not in TAGS]
    for name in own:
        if meant := closest(name, TAGS):
            field[name].say(f"published as a tag of your own; did you mean {meant}?")
    found = field.section({**TAGS, **dict.fromkeys(own, _own)})
    tags = Tags(
        failover_priority=_priority(field, found, "nofailover"),
        sync_priority=_priority(field, found, "nosync"),
        **pick(found, "noloadbalance", "clonefrom", "nostream", "replicatefrom"),
    )
    # A switch that is off is published only to overrule a priority.
    published = {
        name: value
        for name, value in found.items()
        if value is not False or name in own or _PRIORITIES.get(name) in found
    }
    return tags, published


def tags_from(mapping: object) -> Tags:
    """Another member's tags. What cannot be read counts as absent."""
    known = pick(mapping, *TAGS) if isinstance(mapping, Mapping) else {}
    found = Field(tree_of(known, "tags"), Report()).read(tags_section)
    return found[0] if found else Tags()
