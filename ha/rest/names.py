"""Host names, looked up so that slow or absent DNS holds nothing up."""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread
from typing import TypeVar

from ha.clock import now

T = TypeVar("T")

REFRESH_S = 5.0
_RETRY_S = 1.0


def in_own_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """For a call that may hang: it takes no worker from a pool, and does not hold up the exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)


@dataclass(slots=True)
class _Entry:
    addresses: tuple[str, ...] = ()
    fresh_until: float = 0
    lookup: asyncio.Future[None] | None = None


class Names:
    """A name keeps its last addresses until a look-up gives others."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def known(self, host: str) -> tuple[str, ...]:
        """Never waits. It starts a look-up if one is due."""
        entry = self._entries.get(host) or self._entries.setdefault(host, _first_entry(host))
        if now() >= entry.fresh_until and (entry.lookup is None or entry.lookup.done()):
            entry.lookup = in_own_thread(lambda: _look_up(host, entry))
        return entry.addresses

    async def resolve(self, host: str) -> tuple[str, ...]:
        """Waits only for a name that has never had an address."""
        if not self.known(host) and (lookup := self._entries[host].lookup):
            await asyncio.shield(lookup)
        if addresses := self._entries[host].addresses:
            return addresses
        raise OSError(f"cannot resolve {host}")


def _addresses(host: str, flags: int = 0) -> tuple[str, ...]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags)
    except (OSError, ValueError):
        return ()
    return tuple(dict.fromkeys(str(address[0]) for *_, address in found))


def _first_entry(host: str) -> _Entry:
    literal = _addresses(host, socket.AI_NUMERICHOST)
    return _Entry(literal, float("inf")) if literal else _Entry()


def _look_up(host: str, entry: _Entry) -> None:
    found = _addresses(host)
    entry.addresses = found or entry.addresses
    entry.fresh_until = now() + (REFRESH_S if found else _RETRY_S)
