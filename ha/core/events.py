"""What the outside tells the core."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ha.core.actions import Action
from ha.core.local import Local
from ha.core.settings import Settings, Tags
from ha.core.wal_files import WalFiles


@dataclass(frozen=True, slots=True)
class Node:
    """This node's configuration, as far as decisions depend on it."""

    name: str
    api_url: str
    conn_url: str
    instance: str = field(default="", kw_only=True)  # drawn anew by each agent process
    settings: Settings = field(default_factory=Settings)
    tags: Tags = field(default_factory=Tags)
    config: Mapping[str, Any] = field(default_factory=dict)  # written if `/config` is missing
    details: Mapping[str, Any] = field(default_factory=dict)  # published, never decided on
    may_bootstrap: bool = True
    clones_without_leader: bool = False
    clones_over_data: bool = False
    may_rewind: bool = True
    may_replace_diverged: bool = False
    has_pre_promote: bool = False
    has_archive: bool = False  # a `restore_command`
    delayed: bool = False
    watchdog_failed: bool = False
    use_slots: bool = True
    permanent_slots: frozenset[str] = frozenset()
    logical_slots: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Guarded:
    """The guard's state. No deadline means disarmed."""

    deadline: float | None = None
    pid: int | None = None
    fired: bool = False


@dataclass(frozen=True, slots=True)
class Granted:
    lease: int
    ttl: float


@dataclass(frozen=True, slots=True)
class Kept:
    """The unarchived WAL that a node holds."""

    held: WalFiles
    unlisted: WalFiles  # its own, from before any leader kept account


class Damage(Enum):
    DIVERGED = auto()  # a rewind can mend it
    BEYOND_REPAIR = auto()  # only a new clone can


@dataclass(frozen=True, slots=True)
class Failed:
    """The action did not complete. A write that failed may still commit."""

    cause: str
    damage: Damage | None = None
    cancelled: bool = False


@dataclass(frozen=True, slots=True)
class Done:
    action: Action
    began: float  # the `now` at which it was decided, so no later than any request was sent
    result: object = None


class Signal(Enum):
    CHANGED = auto()  # etcd's watch saw something
    SHUT_DOWN = auto()
    RESTART = auto()
    REINITIALIZE = auto()


Event = Done | Local | Guarded | Node | Signal
