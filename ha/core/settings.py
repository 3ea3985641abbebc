"""The settings that decisions depend on. Durations are in seconds, lags in bytes."""

from dataclasses import dataclass
from enum import Enum

# The values of synchronous_commit that wait for no standby.
UNREPLICATED_COMMITS = ("off", "false", "no", "0", "local")


class SyncMode(Enum):
    OFF = "off"
    PRIORITY = "on"  # `synchronous_mode: true`
    QUORUM = "quorum"


@dataclass(frozen=True, slots=True)
class Settings:
    """The cluster-wide settings from `/config`, with Patroni's defaults."""

    ttl: float = 30
    loop_wait: float = 10
    retry_timeout: float = 10
    peer_lease: float = 0  # 0 means off
    sync_mode: SyncMode = SyncMode.OFF
    sync_strict: bool = False
    sync_strict_auto: bool = False  # strict while the roster has three members that could vote
    sync_node_count: int = 1
    failsafe_mode: bool = False
    pause: bool = False
    maximum_lag_on_failover: int = 1048576
    maximum_lag_on_syncnode: int = -1
    check_timeline: bool = False
    primary_start_timeout: float = 300
    primary_stop_timeout: float = 0
    max_timelines_history: int = 0
    member_slots_ttl: float = 1800

    @property
    def synchronous(self) -> bool:
        return self.sync_mode is not SyncMode.OFF

    @property
    def patience(self) -> float:
        """How long a candidate waits for a better one."""
        return self.peer_lease or 2


@dataclass(frozen=True, slots=True)
class Tags:
    """A member's tags. `nofailover` and `nosync` are folded into the priorities."""

    failover_priority: int = 1  # 0 or less: never promoted
    sync_priority: int = 1  # 0 or less: never a voter
    noloadbalance: bool = False
    clonefrom: bool = False
    nostream: bool = False
    replicatefrom: str | None = None
