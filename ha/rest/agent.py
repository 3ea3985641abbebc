"""What the REST server needs from the running agent."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ha.config.model import Config
from ha.core.events import Signal
from ha.core.state import State
from ha.etcd.store import Store


class Agent(Protocol):
    state: State
    store: Store
    decided_at: float  # when the rules last ran, on `ha.clock`

    @property
    def config(self) -> Config: ...

    @property
    def server_facts(self) -> Mapping[str, Any]:
        """From the last look at PostgreSQL, under Patroni's names; empty while it is down.

        `postmaster_start_time`, `server_version`, and `replayed_timestamp` and `paused` on a
        standby; `replication` if anybody streams from it.
        """

    def poke(self) -> None:
        """Runs the rules, after a member's request has changed the state."""

    def signal(self, signal: Signal) -> None: ...

    def announce(self, details: Mapping[str, Any]) -> None:
        """Replaces the extra fields of the member key, such as `scheduled_restart`; {} clears."""

    def reload(self) -> None:
        """Reads the configuration files again, as on SIGHUP."""

    async def until(self, condition: Callable[[], bool], timeout: float) -> bool:
        """Waits for a condition on `state`, which is checked whenever the rules have run."""
