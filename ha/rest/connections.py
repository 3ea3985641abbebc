"""Accepts connections, and keeps their number and their idle time bounded."""

import asyncio
import socket
import ssl
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, cast

from ha.clock import now
from ha.config.model import Address
from ha.errors import HaError

MAX_CONNECTIONS = 256
HEAD_TIMEOUT_S = 3.0  # for the TLS handshake and a request's headers
IDLE_S = 20.0
MEMBER_IDLE_S = 120.0


class ListenError(HaError):
    """The REST port cannot be opened."""


def listen(address: Address) -> socket.socket:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, where = min(found, key=lambda info: info[0])  # IPv4, if the name has both
        both = address.host == "::"
        listener = socket.create_server(where, family=family, backlog=512, dualstack_ipv6=both)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise ListenError(f"cannot listen on {address} (restapi.listen): {cause}") from error
    listener.setblocking(False)
    return listener


class Connection(asyncio.Protocol):
    """Stands between the socket and the HTTP server, from before the TLS handshake on."""

    def __init__(self, http: asyncio.Protocol, sock: socket.socket, address: str) -> None:
        self.address = address
        self.deadline = now() + HEAD_TIMEOUT_S
        self.busy = False
        self.from_member = False
        self.closed = asyncio.Event()
        self._http = http
        self._socket = sock
        self._transport: asyncio.Transport | None = None

    def answered(self) -> None:
        self.busy = False
        self.deadline = now() + (MEMBER_IDLE_S if self.from_member else IDLE_S)

    def drop(self) -> None:
        if self._transport:
            self._transport.abort()
        else:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # fails the handshake

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.deadline = min(self.deadline, now() + HEAD_TIMEOUT_S)
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self._http.connection_lost(exc)


class Connections:
    def __init__(self, http: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None) -> None:
        self.tls = tls
        self._http = http
        self._open: dict[Connection, None] = {}  # oldest first
        self._tasks: set[asyncio.Task[None]] = set()

    async def accept(self, listener: socket.socket) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            try:
                sock, peer = await loop.sock_accept(listener)
            except OSError:  # out of descriptors, or the caller has already left
                await asyncio.sleep(0.05)
                continue
            if len(self._open) >= MAX_CONNECTIONS:
                self._drop(self._least_needed())
            connection = Connection(self._http(), sock, peer[0].removeprefix("::ffff:"))
            self._open[connection] = None
            task = asyncio.create_task(self._carry(connection, sock))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(0)  # a full backlog must not starve the loop

    def drop_overdue(self) -> None:
        moment = now()
        for connection in [c for c in self._open if not c.busy and moment >= c.deadline]:
            self._drop(connection)

    async def close(self) -> None:
        for connection in list(self._open):
            self._drop(connection)
        await asyncio.gather(*self._tasks)

    async def _carry(self, connection: Connection, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await loop.connect_accepted_socket(lambda: connection, sock, ssl=self.tls)
            await connection.closed.wait()
        except OSError:
            sock.close()
        finally:
            self._open.pop(connection, None)

    def _least_needed(self) -> Connection:
        """The oldest one of the most demanding caller, sparing heartbeats and running commands."""
        held = Counter(c.address for c in self._open if not c.from_member)
        return min(self._open, key=lambda c: (c.from_member, c.busy, -held[c.address]))

    def _drop(self, connection: Connection) -> None:
        del self._open[connection]
        connection.drop()
