"""What members say to each other over their REST ports."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Asks for a promise. It names no duration: that comes from the `/sync` value acted on."""

    leader: str
    conn_url: str


@dataclass(frozen=True, slots=True)
class Seal:
    """Asks a voter to leave the leader of this `/sync` revision for good."""

    revision: int
    peer_lease: float


@dataclass(frozen=True, slots=True)
class FailsafeCall:
    name: str
    conn_url: str
    api_url: str
    slots: Mapping[str, int] = field(default_factory=dict)
    ttl: float = 0


@dataclass(frozen=True, slots=True)
class Report:
    """A member's answer to a candidate."""

    is_ha: bool
    has_permit: bool  # it may be taking writes
    may_lead: bool
    priority: int = 1
    has_data: bool = True
    timeline: int = 0
    position: int | None = None
    epoch: int | None = None  # of the cluster when it last led or streamed; None if unknown
    silent_for: float = 0  # since its last promise
    sealed_revision: int = 0
    sealed_position: int | None = None
    delayed: bool = False
    instance: str = ""
